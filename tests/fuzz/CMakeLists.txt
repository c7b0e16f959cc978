option(LOADER_FUZZ "Link the libFuzzer targets; needs clang" OFF)

add_executable(fuzz-seeds seeds.c quantised_seeds.c ../support/model.c ../support/pickles.c)
target_link_libraries(fuzz-seeds PRIVATE loader_core)

# Every build compiles the targets, so that they keep up with the code that they call.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
if(NOT LOADER_FUZZ)
  add_library(fuzz_objects OBJECT harness.c ${targets})
  target_link_libraries(fuzz_objects PRIVATE loader_core)
  return()
endif()

target_compile_options(loader_objects PRIVATE -fsanitize=fuzzer-no-link)
add_custom_target(fuzzers)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source} harness.c)
  target_link_libraries(${name} PRIVATE loader_core)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endforeach()
