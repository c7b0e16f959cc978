#include "tests/support/copies.h"

#include "kernels/cpu/steps.h"
#include "tests/support/support.h"

#include <stdlib.h>

enum { HIGHEST_RANK = 35, MOST_PADDING = 9, LONGEST_PACKED_SIDE = 768 };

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

/* Buffers end where the copy does, so that a sanitizer sees any access past it. */
void compare_with_reference(ldr_copy copy, size_t misalignment, const char *what) {
    size_t size = ldr_target_span(&copy) + misalignment;
    void *expected, *actual;
    ck_assert(!posix_memalign(&expected, 64, size) && !posix_memalign(&actual, 64, size));
    copy.destination = (char *)memset(expected, 0xa5, size) + misalignment;
    bool overflowed = ldr_copy_reference(&copy);
    for (size_t i = 0; ldr_usable_steps()[i]; i++) {
        copy.destination = (char *)memset(actual, 0xa5, size) + misalignment;
        if (ldr_copy_with(ldr_usable_steps()[i], &copy) != overflowed ||
            memcmp(actual, expected, size) != 0)
            ck_abort_msg("kernel %zu differs from the reference: %s", i, what);
    }
    free(expected);
    free(actual);
}

static const ldr_scales *random_scales(uint64_t *seed, ldr_codec codec, bool by_outputs,
                                       int64_t outputs, int64_t inputs) {
    static const uint32_t group_sizes[] = {16, 32, 128, 24, INT32_MAX};
    static int32_t groups[LONGEST_PACKED_SIDE];
    static float numbers[2 * LONGEST_PACKED_SIDE * (LONGEST_PACKED_SIDE / 16 + 1) + 16];
    static ldr_scales scales;
    scales = (ldr_scales){.block_outputs = one_in(seed, 4) ? 128 : 1,
                          .group_inputs = group_sizes[random_next(seed) % LDR_COUNT(group_sizes)],
                          .zero = one_in(seed, 2) ? 8 : 0};
    uint32_t blocks = (uint32_t)(outputs - 1) / scales.block_outputs + 1;
    uint32_t count = (uint32_t)(inputs - 1) / scales.group_inputs + 1;
    scales.block_stride = by_outputs ? 1 : count;
    scales.group_stride = by_outputs ? blocks : 1;
    fill_with_floats(seed, numbers, (2 * blocks * count + 16) * sizeof *numbers,
                     one_in(seed, 4) ? 200 : 0);
    for (int64_t i = 0; i < inputs; i++)
        groups[i] = (int32_t)(random_next(seed) % count);
    bool nibbles = codec == LDR_CODEC_NIBBLES || codec == LDR_CODEC_NIBBLES_HIGH_FIRST;
    scales.levels = nibbles && one_in(seed, 2) ? numbers : NULL;
    scales.scales = numbers + 16;
    scales.zeros = one_in(seed, 2) ? scales.scales + blocks * count : NULL;
    scales.groups = one_in(seed, 4) ? groups : NULL;
    return &scales;
}

ldr_copy random_decoding_copy(uint64_t *seed, ldr_codec codec, int64_t longest) {
    const ldr_cell cell = ldr_cell_of(codec);
    const int64_t side = LONGEST_PACKED_SIDE, step = one_in(seed, 6) ? 2 : 1;
    const int64_t across = one_in(seed, 10) ? 2 : 1;
    const bool by_outputs = (cell.bytes == 4) != one_in(seed, 8);
    ldr_copy copy = {.rows = side,
                     .columns = side,
                     .source_strides = {(side >> cell.input_shift) * cell.bytes, cell.bytes},
                     .source_type = LDR_ELEMENT_BITS8,
                     .destination_type = random_float_type(seed),
                     .decoding = {.codec = (uint8_t)codec, .output_step = 1, .input_step = 1}};
    if (by_outputs)
        copy.source_strides = (ldr_strides){cell.bytes, (side >> cell.output_shift) * cell.bytes};
    int64_t rows = random_side(seed, longest), columns = random_side(seed, longest);
    int64_t unit = one_in(seed, 2) ? 1 : 32;
    int64_t row = random_between(seed, 0, side - rows * step) / unit * unit;
    int64_t column = random_between(seed, 0, side - columns * across) / unit * unit;
    if (!ldr_codec_has_blocks(codec))
        copy.decoding.scales =
            random_scales(seed, codec, by_outputs, row + rows * step, column + columns * across);
    copy = ldr_copy_part(&copy, row, rows * step, column, columns);
    copy = ldr_copy_swapped(&copy);
    copy = ldr_copy_stepped(&copy, across, columns);
    copy = ldr_copy_swapped(&copy);
    copy = ldr_copy_stepped(&copy, step, rows);
    copy.destination_strides = random_strides(seed, rows, columns);
    if (one_in(seed, 5))
        copy.update = random_update(seed, rows, columns);
    return one_in(seed, 2) ? ldr_copy_swapped(&copy) : copy;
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
