#include "tests/support/copies.h"

#include "tests/support/support.h"

enum { HIGHEST_RANK = 35, MOST_PADDING = 9 };

static bool one_in(uint64_t *seed, int64_t count) {
    return random_between(seed, 1, count) == 1;
}

static int64_t random_side(uint64_t *seed, int64_t longest) {
    int64_t side = random_between(seed, 1, one_in(seed, 4) ? 3 : longest);
    return side > 32 && one_in(seed, 3) ? side / 32 * 32 : side;
}

static ldr_strides random_strides(uint64_t *seed, int64_t rows, int64_t columns) {
    bool transposed = one_in(seed, 2);
    int64_t inner = one_in(seed, 5) ? random_between(seed, 2, 3) : 1;
    int64_t outer = (transposed ? rows : columns) * inner;
    if (one_in(seed, 2))
        outer = one_in(seed, 2) ? (outer + 31) / 32 * 32 : outer + random_between(seed, 1, 40);
    return transposed ? (ldr_strides){inner, outer} : (ldr_strides){outer, inner};
}

static const float *random_factors(uint64_t *seed) {
    enum { STARTS = 64 };
    static float factors[HIGHEST_RANK * (LONGEST_RANDOM_COPY + MOST_PADDING) + STARTS];
    static bool filled;
    uint64_t own_seed = 1;
    for (size_t i = 0; !filled && i < LDR_COUNT(factors); i++)
        factors[i] = (float)random_between(&own_seed, -9999, 9999) / 7001;
    filled = true;
    return factors + random_between(seed, 0, STARTS - 1);
}

static ldr_update random_update(uint64_t *seed, int64_t rows, int64_t columns) {
    ldr_update update = {.rank = random_between(seed, 1, one_in(seed, 4) ? HIGHEST_RANK : 4)};
    update.row_factors = random_factors(seed);
    update.column_factors = random_factors(seed);
    update.row_pitch = rows + random_between(seed, 0, MOST_PADDING);
    update.column_pitch = columns + random_between(seed, 0, MOST_PADDING);
    update.row_gains = one_in(seed, 3) ? random_factors(seed) : NULL;
    update.column_gains = one_in(seed, 3) ? random_factors(seed) : NULL;
    update.scale = *random_factors(seed);
    return update;
}

static ldr_element random_float_type(uint64_t *seed) {
    return one_in(seed, 12) ? LDR_ELEMENT_F64
                            : (ldr_element)random_between(seed, LDR_ELEMENT_F16, LDR_ELEMENT_F32);
}

ldr_copy random_copy(uint64_t *seed, int64_t longest) {
    ldr_copy copy = {0};
    copy.rows = random_side(seed, longest);
    copy.columns = random_side(seed, longest);
    copy.source_strides = random_strides(seed, copy.rows, copy.columns);
    copy.destination_strides = random_strides(seed, copy.rows, copy.columns);
    /* Views that repeat or overlap their elements, as expand and as_strided make. */
    if (one_in(seed, 12))
        copy.source_strides.row = random_between(seed, 0, 2);
    if (one_in(seed, 12))
        copy.source_strides.column = random_between(seed, 0, 2);
    if (one_in(seed, 6)) {
        copy.source_type = (ldr_element)random_between(seed, LDR_ELEMENT_BITS8, LDR_ELEMENT_BITS64);
        copy.destination_type = copy.source_type;
        return copy;
    }
    copy.source_type = random_float_type(seed);
    copy.destination_type = random_float_type(seed);
    if (one_in(seed, 4))
        copy.update = random_update(seed, copy.rows, copy.columns);
    return copy;
}

void fill_with_floats(uint64_t *seed, void *bytes, size_t size, int64_t wild_every) {
    unsigned char *out = bytes;
    for (size_t i = 0; i < size; i++) {
        uint64_t bits = random_next(seed);
        /* As a top byte, 0x30 to 0x45 gives fp16's subnormals and normals, but no overflow. */
        out[i] = (unsigned char)((bits & 0x80) | (0x30 + (bits >> 8) % 0x16));
        if (wild_every && (bits >> 32) % (uint64_t)wild_every == 0)
            out[i] = (unsigned char)(bits >> 16);
    }
}
