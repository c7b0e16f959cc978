# The installed tree. Its parts find each other by relative paths, so it can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME loader)
set(plugin_folder ${CMAKE_INSTALL_LIBDIR}/loader/plugins)
set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Loader)
get_directory_property(plugin_targets DIRECTORY ${PROJECT_SOURCE_DIR}/plugins BUILDSYSTEM_TARGETS)
list(FILTER plugin_targets INCLUDE REGEX "^plugin-")
# Each goes to the folder that it has in the build, under `destination`.
function(install_plugins destination)
  foreach(target ${plugin_targets})
    get_target_property(built ${target} LIBRARY_OUTPUT_DIRECTORY)
    file(RELATIVE_PATH inside ${PROJECT_BINARY_DIR}/lib/loader/plugins ${built})
    install(TARGETS ${target} DESTINATION ${destination}/${inside} ${ARGN})
  endforeach()
endfunction()
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

set_target_properties(loader_cli PROPERTIES EXPORT_NAME cli INSTALL_RPATH $ORIGIN/${bin_to_lib})
set_target_properties(loader_plugin_headers PROPERTIES EXPORT_NAME plugin)
install(TARGETS loader loader_cli loader_plugin_headers EXPORT LoaderTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install_plugins(${plugin_folder})
install(DIRECTORY include/loader TYPE INCLUDE)

configure_package_config_file(cmake/LoaderConfig.cmake.in LoaderConfig.cmake
                              INSTALL_DESTINATION ${cmake_folder} PATH_VARS plugin_folder)
write_basic_package_version_file(LoaderConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/loader.pc.in loader.pc @ONLY)
install(EXPORT LoaderTargets NAMESPACE Loader:: DESTINATION ${cmake_folder})
install(FILES cmake/LoaderPlugin.cmake ${CMAKE_CURRENT_BINARY_DIR}/LoaderConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/LoaderConfigVersion.cmake DESTINATION ${cmake_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/loader.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(data ${CMAKE_INSTALL_DATADIR})
install(FILES share/loader.bash DESTINATION ${data}/bash-completion/completions RENAME loader)
install(FILES share/loader.zsh DESTINATION ${data}/zsh/site-functions RENAME _loader)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/conf examples DESTINATION ${data}/loader)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs/ DESTINATION ${data}/doc/loader OPTIONAL)

# The man page comes from the command's own help, so it is made only where the command can run.
if(NOT CMAKE_CROSSCOMPILING AND NOT LOADER_SANITIZE)
  set(manual ${CMAKE_CURRENT_BINARY_DIR}/loader.1)
  add_custom_command(
    OUTPUT ${manual}
    COMMAND ${CMAKE_COMMAND} -D program=$<TARGET_FILE:loader_cli> -D version=${PROJECT_VERSION}
            -D template=share/loader.1.in -D output=${manual} -P cmake/MakeManual.cmake
    DEPENDS loader_cli share/loader.1.in cmake/MakeManual.cmake
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    VERBATIM)
  add_custom_target(manual ALL DEPENDS ${manual})
  install(FILES ${manual} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()
