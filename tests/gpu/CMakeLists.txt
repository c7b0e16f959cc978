# The simulated driver, and tests that run on it here and unchanged on a real GPU.
if(TARGET loader_cuda)
  enable_language(CXX)
  file(GLOB sources CONFIGURE_DEPENDS simulator/*.cpp)
  add_library(simulator SHARED ${sources})
  target_include_directories(simulator PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(simulator SYSTEM PRIVATE ${LOADER_CUDA_INCLUDE})
  target_link_libraries(simulator PRIVATE Threads::Threads)
  # Like a real driver it is not instrumented, and its fibers have no shadow stacks. Its folder is
  # its own, so that no program finds it by accident.
  target_compile_options(simulator PRIVATE -O2 -fno-sanitize=all -fcf-protection=none)
  set_target_properties(
    simulator PROPERTIES CXX_STANDARD 17 OUTPUT_NAME cuda SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator
    LINK_OPTIONS "LINKER:-z,defs,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/simulator/exports.map")
  add_dependencies(test_support simulator)
  target_compile_definitions(test_support PUBLIC TEST_HAS_CUDA)
endif()

file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(program ${programs})
  loader_test(${program})
endforeach()
target_sources(test_gpu_kernel PRIVATE rig.c)
