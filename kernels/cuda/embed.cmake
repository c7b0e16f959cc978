# Writes the file INPUT as the C array ldr_cuda_image, to OUTPUT.
file(READ ${INPUT} digits HEX)
string(REGEX REPLACE "(................................)" "\\1\n" digits "${digits}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${digits}")
file(WRITE ${OUTPUT} "_Alignas(16) const unsigned char ldr_cuda_image[] = {\n${bytes}};\n")
