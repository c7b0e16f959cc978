# Writes the file INPUT and a final zero as the C array NAME, to OUTPUT.
file(READ ${INPUT} digits HEX)
string(REGEX REPLACE "(................................)" "\\1\n" digits "${digits}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${digits}")
file(WRITE ${OUTPUT} "_Alignas(16) const unsigned char ${NAME}[] = {\n${bytes}0};\n")
