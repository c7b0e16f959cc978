# A client of loader.h: it links the shared library. Of the library's insides it has only the helpers
# of host/base that come with the server.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(loader_cli ${sources})
target_include_directories(loader_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(loader_cli PRIVATE loader loader_server PkgConfig::JANSSON m)
set_target_properties(loader_cli PROPERTIES OUTPUT_NAME loader BUILD_RPATH_USE_ORIGIN ON)
