# Each file is one plugin, and lands in the same folder under loader/plugins, beside libloader.
# families/ has those that the first release lacked: they come after any that a user installs.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
add_custom_target(plugins)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  get_filename_component(folder ${source} DIRECTORY)
  add_library(plugin-${name} MODULE ${source})
  target_include_directories(plugin-${name} PRIVATE ${PROJECT_SOURCE_DIR}/sdk/include)
  set_target_properties(plugin-${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/loader/plugins/${folder})
  add_dependencies(plugins plugin-${name})
endforeach()
