loader_test(test_cpu_only.c)
target_sources(test_cpu_only PRIVATE ${PROJECT_SOURCE_DIR}/host/device/cpu_only/gpu.c)

file(GLOB programs CONFIGURE_DEPENDS test_gpu_*.c)
if(NOT TARGET loader_cuda)
  foreach(program ${programs})
    get_filename_component(name ${program} NAME_WE)
    add_test(NAME ${name} COMMAND sh -c "echo 'skipped: this build has no CUDA'; exit 77")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
  return()
endif()

# The simulated driver, in a folder of its own so that no program finds it by accident. Like a real
# one it is not instrumented. Its fibers have no shadow stacks, and its thread-local storage is
# static because GCC 12's LeakSanitizer can crash on the dynamic kind.
enable_language(CXX)
file(GLOB sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(simulator SHARED ${sources})
target_include_directories(simulator PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(simulator SYSTEM PRIVATE ${LOADER_CUDA_INCLUDE})
target_link_libraries(simulator PRIVATE Threads::Threads)
target_compile_options(simulator PRIVATE -O2 -fno-sanitize=all -fcf-protection=none
                                         -ftls-model=initial-exec)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/simulator/exports.map)
set_target_properties(
  simulator PROPERTIES CXX_STANDARD 17 OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator
  LINK_OPTIONS "LINKER:-z,defs,--version-script=${exports}")
add_dependencies(test_support simulator)
target_compile_definitions(test_support PUBLIC TEST_HAS_CUDA)

# These run on the simulated driver here, and unchanged on a real GPU from the bundle.
add_library(gpu_test_support STATIC loads.c rig.c)
target_link_libraries(gpu_test_support PUBLIC test_support)
foreach(program ${programs})
  get_filename_component(name ${program} NAME_WE)
  loader_test(${program})
  target_link_libraries(${name} PRIVATE gpu_test_support)
  add_dependencies(${name} loader_cli)
endforeach()

add_executable(gpu-speed speed.c)
target_link_libraries(gpu-speed PRIVATE loader_core)
