# Each file is one plugin. They land beside libloader, which looks for them there.
file(GLOB tables CONFIGURE_DEPENDS *.c)
add_custom_target(plugins)
foreach(table ${tables})
  get_filename_component(name ${table} NAME_WE)
  add_library(plugin-${name} MODULE ${table})
  target_include_directories(plugin-${name} PRIVATE ${PROJECT_SOURCE_DIR}/sdk/include)
  set_target_properties(plugin-${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/loader/plugins)
  add_dependencies(plugins plugin-${name})
endforeach()
