# A client of loader.h, linked into the command and not into libloader. It has its own copy of the
# protocol's code, the table of options and the helpers that the library does not export.
pkg_check_modules(SERVER_NEEDS REQUIRED IMPORTED_TARGET libmicrohttpd libuv jansson)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(loader_server STATIC ${sources} ../attach/client.c ../attach/stream.c ../base/dtype.c
                                 ../base/error.c ../base/list.c ../base/text.c ../options/table.c
                                 ../base/arena.c ../storage/path.c)
target_include_directories(loader_server PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(loader_server PUBLIC loader PRIVATE PkgConfig::SERVER_NEEDS Threads::Threads)
