# Never instrumented: it runs before a sanitizer is ready, and passes every call on to it.
add_library(faults_linked OBJECT faults.c)
target_include_directories(faults_linked PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(faults_linked PRIVATE -fno-sanitize=all -fno-builtin)
target_link_libraries(faults_linked PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)

add_library(faults MODULE)
target_link_libraries(faults PRIVATE faults_linked)

target_link_libraries(test_pipeline PRIVATE faults_linked)
target_link_libraries(test_reader_faults PRIVATE faults_linked)
target_link_libraries(test_allocations PRIVATE faults_linked)
target_link_libraries(test_slices PRIVATE faults_linked)
add_dependencies(test_faults faults loader_cli)
add_dependencies(test_server_faults faults)
add_dependencies(test_server_busy faults)
