# A client of loader.h alone: it links the shared library, and cannot include the library's headers.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(loader_cli ${sources})
target_link_libraries(loader_cli PRIVATE loader loader_server PkgConfig::JANSSON m)
set_target_properties(loader_cli PROPERTIES OUTPUT_NAME loader BUILD_RPATH_USE_ORIGIN ON)
