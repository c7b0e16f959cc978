# Run at installation: copies the shared libraries that `program` needs, by their sonames, to lib/.
# Those that the manylinux standard expects of every system stay out.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\\+\\+)\\.so")
list(FILTER libraries EXCLUDE REGEX "/libloader\\.so[^/]*$")
find_program(dpkg_query dpkg-query)

foreach(library ${libraries})
  get_filename_component(soname ${library} NAME)
  get_filename_component(file ${library} REALPATH)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${soname})

  # Each library's licence goes with it, where the system can say what that is.
  if(dpkg_query)
    get_filename_component(name ${file} NAME)
    execute_process(COMMAND ${dpkg_query} --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX MATCH "^[^:]+" package "${owner}")
    if(package AND EXISTS /usr/share/doc/${package}/copyright)
      get_filename_component(licence /usr/share/doc/${package}/copyright REALPATH)
      file(INSTALL ${licence} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/licenses RENAME ${package})
    endif()
  endif()
endforeach()
