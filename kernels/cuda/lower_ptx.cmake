# Copies the PTX in INPUT to OUTPUT, declared as version 8.0 at most, which every CUDA 12 driver
# compiles. The assembler then refuses any instruction that is newer than that.
file(READ ${INPUT} ptx)
string(REGEX MATCH "\n\\.version ([0-9.]+)" declaration "${ptx}")
if(CMAKE_MATCH_1 VERSION_GREATER 8.0)
  string(REPLACE "${declaration}" "\n.version 8.0" ptx "${ptx}")
endif()
file(WRITE ${OUTPUT} "${ptx}")
