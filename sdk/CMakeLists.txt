add_subdirectory(python)

include(cmake/EmbedTemplate.cmake)
loader_embed_template(loader_cli)

# Built here too, so that warnings and static analysis cover them.
include(cmake/LoaderPlugin.cmake)
add_library(loader_plugin_headers INTERFACE)
add_library(Loader::plugin ALIAS loader_plugin_headers)
target_include_directories(loader_plugin_headers INTERFACE
                           $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
if(LOADER_TESTS)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  loader_add_plugin(gpt2 examples/gpt2/gpt2.c)
  add_executable(weight-server examples/server/server.c)
  target_link_libraries(weight-server PRIVATE loader)
endif()

include(cmake/Install.cmake)
include(cmake/Wheel.cmake)
if(NOT SKBUILD)
  include(cmake/Package.cmake)
endif()
