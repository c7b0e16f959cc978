# Run at build time: writes `output` from `template` and from what `program --help` prints.
execute_process(COMMAND ${program} --help OUTPUT_VARIABLE help RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${program} --help failed: ${failed}")
endif()

# A long entry has its text on the next line.
string(REGEX REPLACE "\n    +" "  " help "${help}")
string(REGEX MATCH "\nCommands[^\n]*((\n  [^\n]+)+)" commands "${help}")
set(commands "${CMAKE_MATCH_1}")
string(REGEX MATCH "(\n\n[A-Z][A-Za-z ]*:(\n  --[^\n]+)+)+" options "${help}")
if(NOT commands OR NOT options)
  message(FATAL_ERROR "found no commands or no options in what ${program} --help prints")
endif()

string(REGEX REPLACE "\n\n([^\n]+):" "\n.SS \\1" options "${options}")
# An entry's text starts at two spaces or, where the columns touch, after its capitalised value.
foreach(section commands options)
  string(REPLACE "-" "\\-" text "${${section}}")
  string(REGEX REPLACE "\n  (([^ \n]+ )*[^ \n]+)  +" "\n.TP\n.B \\1\n\\\\&" text "${text}")
  string(REGEX REPLACE "\n  ([^\n]*[A-Z]]?) ([a-z])" "\n.TP\n.B \\1\n\\2" text "${text}")
  string(STRIP "${text}" text)
  set(${section} "${text}\n")
endforeach()
configure_file(${template} ${output} @ONLY)
file(TOUCH ${output})
