# 1.0/ holds the headers as first released, and is never edited: what was built against them must
# keep working. The headers of a later release are imitated by adding a field to every struct.
set(released ${CMAKE_CURRENT_SOURCE_DIR}/1.0)
set(later ${CMAKE_CURRENT_BINARY_DIR}/later)
file(READ ${released}/loader/plugin.h header)
string(REGEX REPLACE "(} ldr_(value|part|alias|module|buffer|variant|plugin);)"
                     "    uint64_t later[3];\n\\1" header "${header}")
string(REPLACE "LDR_PLUGIN_MINOR 0" "LDR_PLUGIN_MINOR 7" header "${header}")
file(CONFIGURE OUTPUT ${later}/loader/plugin.h CONTENT "@header@" @ONLY)

loader_test(test_abi.c)
loader_test(test_plugin_tools.c)
target_compile_definitions(test_plugin_tools PRIVATE TEST_COMPILER="${CMAKE_C_COMPILER}")
add_dependencies(test_plugin_tools loader_cli gpt2 frozen-plugins)

function(abi_plugin name headers)
  add_library(abi-${name} MODULE plugin.c)
  target_include_directories(abi-${name} SYSTEM PRIVATE ${headers})
  target_compile_definitions(abi-${name} PRIVATE ${ARGN})
  target_compile_options(abi-${name} PRIVATE -Wno-missing-field-initializers)
  set_target_properties(abi-${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/abi)
  add_dependencies(test_abi abi-${name})
endfunction()

abi_plugin(released ${released})
abi_plugin(larger ${later})
abi_plugin(newer ${later} USES_LATER_FIELD)
abi_plugin(major ${released} ldr_plugin_v1=ldr_plugin_v3)

add_executable(abi-client client.c)
target_include_directories(abi-client BEFORE PRIVATE ${released})
target_link_libraries(abi-client PRIVATE loader)
set_target_properties(abi-client PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/abi)
add_dependencies(test_abi abi-client loader_cli)

# The plugins of that release, built against its header.
file(GLOB frozen_plugins CONFIGURE_DEPENDS 1.0/plugins/*.c)
add_custom_target(frozen-plugins)
foreach(source ${frozen_plugins})
  get_filename_component(name ${source} NAME_WE)
  add_library(frozen-${name} MODULE ${source})
  target_include_directories(frozen-${name} PRIVATE ${released})
  set_target_properties(frozen-${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compat/plugins)
  add_dependencies(frozen-plugins frozen-${name})
endforeach()

loader_test(test_released.c)
add_dependencies(test_released frozen-plugins loader_cli)
pkg_check_modules(CLIENT_NEEDS REQUIRED IMPORTED_TARGET jansson libxxhash)
foreach(name snapshot every-call attach)
  add_executable(frozen-${name} 1.0/clients/${name}.c)
  target_include_directories(frozen-${name} BEFORE PRIVATE ${released})
  target_link_libraries(frozen-${name} PRIVATE PkgConfig::CLIENT_NEEDS)
  set_target_properties(frozen-${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compat)
  add_dependencies(test_released frozen-${name})
endforeach()
target_link_libraries(frozen-snapshot PRIVATE loader)
target_link_libraries(frozen-every-call PRIVATE loader)
