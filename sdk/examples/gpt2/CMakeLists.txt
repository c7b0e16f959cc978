cmake_minimum_required(VERSION 3.18)
project(gpt2 LANGUAGES C)

find_package(Loader REQUIRED)
loader_add_plugin(gpt2 gpt2.c)
install(TARGETS gpt2 DESTINATION ${Loader_PLUGIN_DIR})
