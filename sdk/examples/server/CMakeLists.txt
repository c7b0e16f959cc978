cmake_minimum_required(VERSION 3.18)
project(weight_server LANGUAGES C)

find_package(Loader REQUIRED)
add_executable(weight-server server.c)
target_link_libraries(weight-server PRIVATE Loader::loader)
