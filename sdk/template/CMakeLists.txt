cmake_minimum_required(VERSION 3.18)
project(my-family LANGUAGES C)

# The plugin needs only its copies of the headers. Later releases of loader keep loading it.
add_library(plugin MODULE my-family.c)
target_include_directories(plugin PRIVATE include)
target_link_options(plugin PRIVATE LINKER:-z,defs)
set_target_properties(plugin PROPERTIES OUTPUT_NAME my-family PREFIX "" C_STANDARD 11
                      C_VISIBILITY_PRESET hidden)

# `cmake --install` puts it beside the plugins of an installed loader.
find_package(Loader QUIET)
if(Loader_FOUND)
  install(TARGETS plugin DESTINATION ${Loader_PLUGIN_DIR})
endif()
