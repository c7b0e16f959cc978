/* ISA-L computes the CRC. Without AVX-512 it takes only 16 bytes a step, so with AVX2 a long
 * message is first folded into a short one that has the same CRC.
 *
 * The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, as the Chorba method uses. With
 * bits as coefficients, squaring a polynomial only doubles its exponents, so the same holds if they
 * count words of 256 bits. A word can therefore be cleared without changing the CRC, if it is XORed
 * into the words 145 (300 - 155), 183, 211 and 300 places after it. Seen from the later word:
 *
 *     word[n] = message[n] ^ word[n - 145] ^ word[n - 183] ^ word[n - 211] ^ word[n - 300]
 *
 * Only the last 300 words remain, so one row of that length holds all that is needed. */
#include "host/load/crc.h"

#include <isa-l/crc.h>

#ifdef __x86_64__
#include <immintrin.h>

#define WITH_AVX2 __attribute__((target("avx2")))

enum {
    ROW_WORDS = 300,
    ROW_BYTES = ROW_WORDS * sizeof(__m256i),
    FEWEST_ROWS = 4 /* ISA-L still takes one row, so shorter messages gain little */
};

/* That formula for a part of the row, which holds the words 300 places back. */
WITH_AVX2 static inline void gather(__m256i *row, const __m256i_u *message, int start, int end,
                                    const __m256i *first, const __m256i *second,
                                    const __m256i *third) {
#pragma GCC unroll 4
    for (int i = 0; i < end - start; i++)
        row[start + i] ^= message[start + i] ^ first[i] ^ second[i] ^ third[i];
}

/* Replaces the previous row of 300 words with the next. `cleared` is the row itself, or zeros for
 * the last row, whose words stay and so add nothing to later ones. */
WITH_AVX2 static void next_row(__m256i *row, const __m256i_u *message, const __m256i *cleared) {
    gather(row, message, 0, 145, row + 155, row + 117, row + 89);
    gather(row, message, 145, 183, cleared, row + 262, row + 234);
    gather(row, message, 183, 211, cleared + 38, cleared, row + 272);
    gather(row, message, 211, ROW_WORDS, cleared + 66, cleared + 28, cleared);
}

WITH_AVX2 static uint32_t crc_of_rows(uint32_t crc, const __m256i_u *message, size_t rows) {
    static const __m256i zeros[ROW_WORDS];
    /* A CRC's starting value acts as if it were XORed into the first four bytes. */
    __m256i row[ROW_WORDS] = {{~crc}};
    for (size_t i = 0; i < rows; i++)
        next_row(row, message + i * ROW_WORDS, i + 1 < rows ? row : zeros);
    /* ISA-L inverts its starting value, and this row needs none. */
    return crc32_gzip_refl(UINT32_MAX, (const unsigned char *)row, sizeof row);
}
#endif

uint32_t ldr_crc32(uint32_t crc, const void *bytes, size_t length) {
    size_t done = 0;
#ifdef __x86_64__
    size_t rows = length / ROW_BYTES;
    if (rows >= FEWEST_ROWS && __builtin_cpu_supports("avx2") &&
        !(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))) {
        crc = crc_of_rows(crc, bytes, rows);
        done = rows * ROW_BYTES;
    }
#endif
    return crc32_gzip_refl(crc, (const unsigned char *)bytes + done, length - done);
}
