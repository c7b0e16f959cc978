add_executable(loader-bench main.c measure.c limit.c library.c gpu.c suite.c)
target_link_libraries(loader-bench PRIVATE loader_core)
add_dependencies(loader-bench plugins faults)
if(TARGET loader_cuda)
  target_compile_definitions(loader-bench PRIVATE BENCH_CUDA)
endif()

add_executable(bench-server server.c experts.c)
target_link_libraries(bench-server PRIVATE test_support)
add_dependencies(bench-server loader_cli)

add_executable(bench-remote remote.c measure.c ../support/origin.c)
target_link_libraries(bench-remote PRIVATE loader_core ${CURL_LINK_LIBRARIES})
