cmake_minimum_required(VERSION 3.18)
project(Loader VERSION 0.1.0 LANGUAGES C)

option(LOADER_TESTS "Build the tests and benchmarks" ON)
option(LOADER_WERROR "Treat warnings as errors" OFF)
set(LOADER_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Contraction would fuse a multiply and an add in some kernels only, and their bits would differ.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off $<$<BOOL:${LOADER_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
if(LOADER_SANITIZE)
  add_compile_options(-fsanitize=${LOADER_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${LOADER_SANITIZE})
  add_compile_definitions(LDR_SANITIZED)
else()
  add_link_options(LINKER:-z,defs)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARY_NEEDS REQUIRED IMPORTED_TARGET libuv jansson>=2.14 libxxhash>=0.8 zlib
                  libpcre2-8 libisal nettle expat)
# Only its headers: the library is opened when the first URL is used.
pkg_check_modules(CURL REQUIRED libcurl>=7.78)

add_subdirectory(plugins)
add_subdirectory(kernels)
add_subdirectory(host)
add_subdirectory(sdk)
if(LOADER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
