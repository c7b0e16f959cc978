set(sources)
foreach(folder base json options storage storage/* formats formats/* checkpoint plugin model layout quant
               plan placement device load export check attach api)
  file(GLOB found CONFIGURE_DEPENDS ${folder}/*.c)
  list(APPEND sources ${found})
endforeach()

add_library(loader_objects OBJECT ${sources})
target_include_directories(loader_objects PUBLIC ${PROJECT_SOURCE_DIR}
                                                 ${PROJECT_SOURCE_DIR}/sdk/include)
target_include_directories(loader_objects SYSTEM PUBLIC ${CURL_INCLUDE_DIRS})
target_compile_definitions(loader_objects PRIVATE LDR_VERSION="${PROJECT_VERSION}")
target_link_libraries(loader_objects PUBLIC loader_kernels PkgConfig::LIBRARY_NEEDS
                                            Threads::Threads ${CMAKE_DL_LIBS} m)
if(TARGET loader_cuda)
  file(GLOB gpu_sources CONFIGURE_DEPENDS device/cuda/*.c)
  target_link_libraries(loader_objects PUBLIC loader_cuda)
else()
  set(gpu_sources device/cpu_only/gpu.c)
endif()
target_sources(loader_objects PRIVATE ${gpu_sources})

# The same code with its inner functions reachable, for tests.
add_library(loader_core STATIC)
target_link_libraries(loader_core PUBLIC loader_objects)

add_library(loader SHARED)
target_link_libraries(loader PRIVATE loader_objects)
target_include_directories(loader PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/sdk/include>)
set_target_properties(loader PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)
add_dependencies(loader plugins)

add_subdirectory(server)
add_subdirectory(cli)
