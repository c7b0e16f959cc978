/* The CRC against zlib's. */
#include "host/load/crc.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <zlib.h>

/* The bytes end where their allocation does, so that a sanitizer sees a read past them. */
static void compare_with_zlib(uint64_t *seed, size_t length) {
    size_t misalignment = (size_t)random_between(seed, 1, 64);
    unsigned char *memory = malloc(misalignment + length), *bytes = memory + misalignment;
    for (size_t i = 0; i < length; i++)
        bytes[i] = (unsigned char)random_next(seed);
    const uint32_t starts[] = {0, UINT32_MAX, (uint32_t)random_next(seed)};
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        ck_assert_msg(ldr_crc32(starts[i], bytes, length) == crc32_z(starts[i], bytes, length),
                      "%zu bytes after the CRC %#x", length, starts[i]);
    free(memory);
}

START_TEST(lengths_around_whole_rows_give_zlibs_crc) {
    enum { ROW_BYTES = 9600 };
    uint64_t seed = 1;
    compare_with_zlib(&seed, 0);
    for (size_t whole = ROW_BYTES; whole <= (size_t)8 * ROW_BYTES; whole += ROW_BYTES)
        for (size_t length = whole - 1; length <= whole + 1; length++)
            compare_with_zlib(&seed, length);
}
END_TEST

START_TEST(random_lengths_give_zlibs_crc) {
    uint64_t seed = 2;
    for (int round = 0; round < 100; round++)
        compare_with_zlib(&seed,
                          (size_t)random_between(&seed, 1, 1 << random_between(&seed, 12, 21)));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, lengths_around_whole_rows_give_zlibs_crc);
    tcase_add_test(tests, random_lengths_give_zlibs_crc);
}
