file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(loader_kernels STATIC ${sources})
target_include_directories(loader_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(loader_kernels PUBLIC m)
