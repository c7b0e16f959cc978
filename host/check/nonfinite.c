#include "host/check/nonfinite.h"

#include "host/base/checked.h"

#include <string.h>

/* With `mask` applied, the bits of a NaN lie in a range, and those of an infinity just below it. */
typedef struct encoding {
    size_t bytes; /* 0 for a type without NaN */
    uint64_t mask, lowest_nan, highest_nan;
    bool has_infinity;
} encoding;

static const encoding encodings[LDR_DTYPE_COUNT] = {
    [LDR_F16] = {2, 0x7FFF, 0x7C01, 0x7FFF, true},
    [LDR_BF16] = {2, 0x7FFF, 0x7F81, 0x7FFF, true},
    [LDR_F32] = {4, INT32_MAX, 0x7F800001, INT32_MAX, true},
    [LDR_C64] = {4, INT32_MAX, 0x7F800001, INT32_MAX, true},
    [LDR_F64] = {8, INT64_MAX, 0x7FF0000000000001, INT64_MAX, true},
    [LDR_F8_E5M2] = {1, 0x7F, 0x7D, 0x7F, true},
    [LDR_F8_E4M3] = {1, 0x7F, 0x7F, 0x7F, false},
    [LDR_F8_E8M0] = {1, 0xFF, 0xFF, 0xFF, false},
    [LDR_F8_E4M3FNUZ] = {1, 0xFF, 0x80, 0x80, false},
    [LDR_F8_E5M2FNUZ] = {1, 0xFF, 0x80, 0x80, false},
};

enum { BLOCK_BYTES = 1024 };

typedef uint64_t lanes __attribute__((vector_size(16)));

/* The quick test of a block, for types whose sign is masked: adding the distance from the lowest
 * value that is not finite to the sign bit carries into that bit, in each element on its own. */
static bool is_finite_block(const encoding *type, const char *block) {
    uint64_t ones = UINT64_MAX / (UINT64_MAX >> (64 - 8 * type->bytes)), sign = type->mask + 1;
    uint64_t mask = type->mask * ones;
    uint64_t distance = (sign - (type->lowest_nan - type->has_infinity)) * ones;
    lanes seen = {0};
    for (size_t i = 0; i < BLOCK_BYTES; i += sizeof(lanes)) {
        lanes bits;
        memcpy(&bits, block + i, sizeof bits);
        seen |= (bits & mask) + distance;
    }
    return ((seen[0] | seen[1]) & sign * ones) == 0;
}

static void count_each(const encoding *type, const char *bytes, size_t size,
                       ldr_nonfinite *counts) {
    for (size_t i = 0; i < size; i += type->bytes) {
        uint64_t bits = 0;
        for (size_t k = 0; k < type->bytes; k++)
            bits |= (uint64_t)(uint8_t)bytes[i + k] << 8 * k;
        bits &= type->mask;
        counts->nan += bits >= type->lowest_nan && bits <= type->highest_nan;
        counts->infinite += type->has_infinity && bits == type->lowest_nan - 1;
    }
}

void ldr_count_nonfinite(ldr_dtype dtype, const void *bytes, size_t size, ldr_nonfinite *counts) {
    const encoding *type = &encodings[dtype];
    for (size_t done = 0; type->bytes > 0 && done < size; done += BLOCK_BYTES) {
        const char *block = (const char *)bytes + done;
        size_t length = LDR_MIN(size - done, BLOCK_BYTES);
        bool finite = type->mask == 0xFF ? !memchr(block, (int)type->lowest_nan, length)
                                         : length == BLOCK_BYTES && is_finite_block(type, block);
        if (!finite)
            count_each(type, block, length, counts);
    }
}
