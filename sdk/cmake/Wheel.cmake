# The "wheel" component: what goes into the Python package, beside its sources.
#
#   _native.abi3.so   bin/loader   lib/libloader.so.1   lib/loader/plugins/   lib/<dependencies>
if(NOT SKBUILD)
  return()
endif()

# A wheel holds no symbolic links, so the library's file takes its soname.
get_target_property(soversion loader SOVERSION)
set_target_properties(loader PROPERTIES VERSION ${soversion} INSTALL_RPATH $ORIGIN)
set_target_properties(loader_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
set_target_properties(python_module PROPERTIES INSTALL_RPATH $ORIGIN/lib)
# Unlike DT_RUNPATH, DT_RPATH also serves the dependencies of dependencies.
foreach(target loader loader_cli python_module)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

install(TARGETS python_module DESTINATION . COMPONENT wheel)
install(TARGETS loader_cli DESTINATION bin COMPONENT wheel)
install(TARGETS loader LIBRARY DESTINATION lib COMPONENT wheel NAMELINK_SKIP)
install_plugins(lib/loader/plugins COMPONENT wheel)
install(CODE "set(program \"$<TARGET_FILE:loader_cli>\")" COMPONENT wheel)
install(SCRIPT cmake/BundleDependencies.cmake COMPONENT wheel)
