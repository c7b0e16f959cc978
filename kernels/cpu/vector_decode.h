/* The decoding step for x86 vectors of any width. vector_steps.h includes it, and it also needs the
 * functions load_bytes, load_signed_bytes, widen_signed_bytes, load_nibble_words, look_up,
 * halves_of and in_order. */
#include "kernels/codecs.h"

enum { PAIR = 2 * FLOATS, LEAD_ROWS = 4 };

typedef int32_t integers __attribute__((vector_size(sizeof(vector))));

INLINED floats to_floats(words values) {
    return OP(cvtepi32_ps)((vector)values);
}

INLINED floats load_singles(const float *in) {
    return OP(loadu_ps)(in);
}

INLINED float load_half(const uint8_t *in) {
    return _cvtsh_ss((unsigned short)ldr_halfword_at(in, 0));
}

INLINED words choose(integers mask, words if_set, words otherwise) {
    return ((words)mask & if_set) | (~(words)mask & otherwise);
}

/* Where a tile's values go. Its type is no constant: a branch that always goes one way costs less
 * than three times the code would. */
typedef struct sink {
    char *row;
    int64_t pitch;
    ldr_element type;
    vector highest; /* of the magnitudes' high halves so far */
} sink;

INLINED sink sink_of(const ldr_copy *tile) {
    return (sink){tile->destination,
                  ldr_byte_offset(tile->destination_strides, tile->destination_type, 1, 0),
                  tile->destination_type,
                  {0}};
}

INLINED void next_row(sink *out) {
    out->row += out->pitch;
}

/* Two vectors at once, so that checking and rounding take half as many instructions. */
INLINED void put(sink *out, int64_t column, floats first, floats second) {
    const halfwords high = (halfwords)halves_of(first, second, 1);
    out->highest = OP(max_epu16)(out->highest, (vector)(high & 0x7fff));
    if (__builtin_expect(out->type == LDR_ELEMENT_BF16, 1)) {
        const halfwords low = (halfwords)halves_of(first, second, 0);
        /* The average's top bit is set above the tie, and at it if `high` is odd. */
        const vector mean = OP(avg_epu16)((vector)(low | (high & 1)), OP(set1_epi16)(0x7ffe));
        store(out->row + 2 * column, in_order((vector)(high + ((halfwords)mean >> 15))));
    } else if (out->type == LDR_ELEMENT_F32) {
        store(out->row + 4 * column, (vector)first);
        store(out->row + 4 * column + VECTOR_BYTES, (vector)second);
    } else {
        store(out->row + 2 * column, to_f16(first, second));
    }
}

/* The few values that are too close to tell by their high halves count as not finite. */
INLINED bool stayed_finite(const sink *out) {
    const uint16_t limit = (uint16_t)(ldr_overflow_threshold(out->type) >> 16);
    return !any_set((vector)((halfwords)out->highest >= limit));
}

INLINED words lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (words)load(numbers);
}

/* ---- ggml's blocks ---- */

INLINED words load_fields(const uint8_t *block, ldr_block_fields fields, int64_t lane) {
    return (words)load_bytes(block + fields.byte + lane) >> fields.start &
           ((1U << fields.width) - 1);
}

/* A vector of a block's values, from value i on. */
INLINED floats block_values(ldr_codec codec, const uint8_t *block, unsigned i,
                            const float *levels) {
    const unsigned lane = i % LDR_RUN_VALUES;
    const ldr_block_run run = ldr_run_at(codec, block, i - lane);
    const float d = codec == LDR_CODEC_MXFP4 ? ldr_e8m0(*block) : load_half(block + run.d_at);
    words codes = codec == LDR_CODEC_Q8_0 ? (words)load_signed_bytes(block + run.low.byte + lane)
                                          : load_fields(block, run.low, lane);
    if (run.high.width)
        codes |= load_fields(block, run.high, lane) << run.low.width;
    if (codec == LDR_CODEC_Q5_0 || codec == LDR_CODEC_Q5_1)
        codes |= (run.fifth_bits >> lane << 4) >> lane_numbers() & 16;
    floats values = ldr_block_has_levels(codec) ? look_up(levels, (vector)codes)
                                                : to_floats(codes - (uint32_t)run.offset);
    values *= d * (float)run.d_times;
    if (run.m_at)
        values -= load_half(block + run.m_at) * (float)run.m_times;
    return values;
}

INLINED void decode_pair(ldr_codec codec, const uint8_t *block, unsigned i, const float *levels,
                         sink *out, int64_t column) {
    put(out, column, block_values(codec, block, i, levels),
        block_values(codec, block, i + FLOATS, levels));
}

INLINED bool decode_blocks(ldr_codec codec, const ldr_copy *tile) {
    const ldr_cell cell = ldr_cell_of(codec);
    const unsigned size = 1U << cell.input_shift, first = (unsigned)tile->decoding.input % size;
    const int64_t columns = tile->columns;
    float levels[16];
    for (uint32_t code = 0; ldr_block_has_levels(codec) && code < 16; code++)
        levels[code] = ldr_block_level(codec, code);
    sink out = sink_of(tile);
    for (int64_t row = 0; row < tile->rows; row++, next_row(&out)) {
        const uint8_t *block = (const uint8_t *)tile->source + row * tile->source_strides.row;
        unsigned i = first;
        for (int64_t column = 0; column < columns; block += cell.bytes, i = 0) {
            prefetch((const char *)block, RUN_LEAD_BYTES);
            if (i == 0 && columns - column >= size) {
                /* Unrolled, the places of a whole block's fields are constants. */
                LDR_UNROLLED
                for (; i < size; i += PAIR, column += PAIR)
                    decode_pair(codec, block, i, levels, &out, column);
            }
            for (; i < size && column < columns; i += PAIR, column += PAIR)
                decode_pair(codec, block, i, levels, &out, column);
        }
    }
    return stayed_finite(&out);
}

/* ---- Codecs with their scales in other tensors ---- */

/* Moved to the top of an fp16, below its highest exponent bit, an E4M3 is its value over 256, even
 * if subnormal. Only a NaN carries into that bit when 1 is added to it. */
INLINED floats e4m3_over_256(const uint8_t *in) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vector) / 2)));
    halves bits = (halves)widen_signed_bytes(in) << 7 & 0xbf80;
    bits |= (bits + 0x80) & 0x4000;
    return load_floats((const char *)&bits, LDR_ELEMENT_F16);
}

/* Where in its word of eight nibbles each lane's starts. */
INLINED words nibble_starts(ldr_codec codec) {
    words starts;
    LDR_UNROLLED
    for (int lane = 0; lane < FLOATS; lane++)
        starts[lane] = (uint32_t)(ldr_field_start(codec, lane, lane) +
                                  (codec == LDR_CODEC_AWQ ? 0 : lane % 8 / 2 * 8));
    return starts;
}

INLINED words load_nibbles(ldr_codec codec, const uint8_t *in, int64_t column) {
    return (words)load_nibble_words(in + (uint64_t)column / 2) >> nibble_starts(codec) & 15;
}

INLINED floats levels_along_inputs(ldr_codec codec, const uint8_t *in, int64_t column,
                                   const float *levels) {
    if (codec == LDR_CODEC_E4M3)
        return e4m3_over_256(in + column) * 256;
    if (codec == LDR_CODEC_I8)
        return to_floats((words)load_signed_bytes(in + column));
    if (codec == LDR_CODEC_U8)
        return to_floats((words)load_bytes(in + column));
    words codes = load_nibbles(codec, in, column);
    return levels ? look_up(levels, (vector)codes) : to_floats(codes);
}

/* For inputs whose groups are shuffled. `values` is at the row's group 0. */
INLINED floats gather(const float *values, const int32_t *groups) {
    floats gathered;
    LDR_UNROLLED
    for (int lane = 0; lane < FLOATS; lane++)
        gathered[lane] = values[groups[lane]];
    return gathered;
}

/* The processor's own prefetcher cannot follow the short rows of a tile. */
INLINED void prefetch_row(const void *row, int64_t bytes, int64_t pitch) {
    for (int64_t byte = 0; bytes < RUN_LEAD_BYTES / 4 && byte < bytes + LDR_LINE_BYTES;
         byte += LDR_LINE_BYTES)
        prefetch(row, LEAD_ROWS * pitch + byte);
}

/* The inputs of one output. Its scales and zero points start at the first column's group, or with
 * `groups` at group 0. */
typedef struct input_row {
    const uint8_t *cells;
    const float *scales, *zeros;
    const int32_t *groups;
    int64_t skipped; /* inputs of that group before the first column */
} input_row;

/* For groups that are shuffled, or shorter than two vectors. */
INLINED floats inputs_at(ldr_codec codec, const ldr_scales *how, const input_row *in,
                         int64_t column) {
    const floats levels = levels_along_inputs(codec, in->cells, column, how->levels);
    if (in->groups) {
        floats zeros = in->zeros ? gather(in->zeros, in->groups + column) : OP(set1_ps)(how->zero);
        return (levels - zeros) * gather(in->scales, in->groups + column);
    }
    const uint32_t group = (uint32_t)(in->skipped + column) / how->group_inputs;
    return (levels - (in->zeros ? in->zeros[group] : how->zero)) * in->scales[group];
}

/* E4M3 has no zero point here. 256 times the scale is exact, or else not finite. */
INLINED floats group_values(ldr_codec codec, const ldr_scales *how, const uint8_t *cells,
                            int64_t column, float zero, float scale) {
    if (codec == LDR_CODEC_E4M3)
        return e4m3_over_256(cells + column) * (256 * scale);
    return (levels_along_inputs(codec, cells, column, how->levels) - zero) * scale;
}

INLINED void decode_groups(ldr_codec codec, const ldr_scales *how, const input_row *in,
                           int64_t columns, sink *out) {
    for (int64_t column = 0, group = 0, end = -in->skipped; column < columns; group++) {
        const float scale = in->scales[group], zero = in->zeros ? in->zeros[group] : how->zero;
        end = end + how->group_inputs < columns ? end + how->group_inputs : columns;
        do {
            put(out, column, group_values(codec, how, in->cells, column, zero, scale),
                group_values(codec, how, in->cells, column + FLOATS, zero, scale));
            column += PAIR;
        } while (column < end);
    }
}

/* A row of the tile is inputs of one output, and a vector has one scale. */
INLINED bool decode_along_inputs(ldr_codec codec, bool in_pairs, const ldr_copy *tile) {
    const ldr_decoding decoding = tile->decoding;
    const ldr_scales how = *decoding.scales;
    const int64_t columns = tile->columns, pitch = tile->source_strides.row;
    const int64_t group = how.groups ? 0 : (uint32_t)decoding.input / how.group_inputs;
    const int64_t scale_bytes = (uint32_t)columns / how.group_inputs * (int64_t)sizeof(float);
    sink out = sink_of(tile);
    for (int64_t row = 0; row < tile->rows; row++, next_row(&out)) {
        uint32_t output = (uint32_t)(decoding.output + row * decoding.output_step);
        uint32_t block = how.block_outputs > 1 ? output / how.block_outputs : output;
        int64_t at = (int64_t)block * how.block_stride - how.first + group;
        input_row in = {.cells = (const uint8_t *)tile->source + row * pitch,
                        .scales = how.scales + at,
                        .zeros = how.zeros ? how.zeros + at : NULL,
                        .groups =
                            how.groups ? how.groups + (decoding.input - how.first_input) : NULL,
                        .skipped = decoding.input - group * how.group_inputs};
        prefetch_row(in.cells, columns >> ldr_cell_of(codec).input_shift, pitch);
        prefetch_row(in.scales, scale_bytes, 2 * (int64_t)sizeof(float) * how.block_stride);
        if (in_pairs)
            decode_groups(codec, &how, &in, columns, &out);
        for (int64_t column = 0; !in_pairs && column < columns; column += PAIR)
            put(&out, column, inputs_at(codec, &how, &in, column),
                inputs_at(codec, &how, &in, column + FLOATS));
    }
    return stayed_finite(&out);
}

/* The outputs of one input: a field of each word, or for AWQ each nibble. */
typedef struct output_row {
    const uint8_t *cells;
    const float *scales, *zeros;
    float zero;
    int start;
    uint32_t mask;
} output_row;

INLINED floats outputs_at(bool awq, const output_row *in, int64_t column) {
    words codes = awq ? load_nibbles(LDR_CODEC_AWQ, in->cells, column)
                      : (words)load(in->cells + 4 * column) >> in->start & in->mask;
    floats zeros = __builtin_expect(in->zeros != NULL, 1) ? load_singles(in->zeros + column)
                                                          : OP(set1_ps)(in->zero);
    return (to_floats(codes) - zeros) * load_singles(in->scales + column);
}

/* A row of the tile is outputs of one input, and so are neighbouring scales. */
INLINED bool decode_along_outputs(bool awq, const ldr_copy *tile) {
    const ldr_decoding decoding = tile->decoding;
    const ldr_scales how = *decoding.scales;
    const int shift = awq ? 0 : ldr_cell_of(decoding.codec).input_shift;
    const int width = ldr_field_width(decoding.codec);
    const int64_t rows = tile->rows, columns = tile->columns, pitch = tile->source_strides.row;
    const uint8_t *source = tile->source;
    sink out = sink_of(tile);
    output_row in = {.zero = how.zero, .mask = (1U << width) - 1};
    for (int64_t row = 0, group_end = 0; row < rows; row++, next_row(&out)) {
        const int32_t input = decoding.input + (int32_t)row;
        in.start = (int)ldr_field((uint32_t)input, 0, shift) * width;
        in.cells = source + ((input >> shift) - (decoding.input >> shift)) * pitch;
        if (row == group_end) {
            int64_t at = ldr_scale_index(&how, decoding.output, input);
            in.scales = how.scales + at;
            in.zeros = how.zeros ? how.zeros + at : NULL;
            group_end += how.groups ? 1 : how.group_inputs - (uint32_t)input % how.group_inputs;
        }
        if (awq)
            prefetch_row(in.cells, columns / 2, pitch);
        for (int64_t column = 0; column < columns; column += PAIR)
            put(&out, column, outputs_at(awq, &in, column), outputs_at(awq, &in, column + FLOATS));
    }
    return stayed_finite(&out);
}

/* ---- The step ---- */

#define X(name, ...)                                       \
    NOT_INLINED bool decode_##name(const ldr_copy *tile) { \
        return decode_blocks(LDR_CODEC_##name, tile);      \
    }
LDR_BLOCK_CODECS(X)
#undef X

/* The usual case is compiled apart, so that its loop keeps everything in registers. */
#define ALONG_INPUTS(name)                                                                       \
    NOT_INLINED __attribute__((noinline)) bool decode_##name(const ldr_copy *tile, bool pairs) { \
        return pairs ? decode_along_inputs(LDR_CODEC_##name, true, tile)                         \
                     : decode_along_inputs(LDR_CODEC_##name, false, tile);                       \
    }
ALONG_INPUTS(E4M3)
ALONG_INPUTS(I8)
ALONG_INPUTS(U8)
ALONG_INPUTS(NIBBLES)
ALONG_INPUTS(NIBBLES_HIGH_FIRST)
#undef ALONG_INPUTS

NOT_INLINED bool decode_scaled(const ldr_copy *tile) {
    const ldr_decoding *decoding = &tile->decoding;
    const ldr_scales *how = decoding->scales;
    const ldr_codec codec = decoding->codec;
    if (ldr_cell_of(codec).bytes == 4) {
        if (!decoding->transposed || decoding->output_step != 1 || how->block_outputs != 1 ||
            how->block_stride != 1)
            return false;
        return codec == LDR_CODEC_AWQ ? decode_along_outputs(true, tile)
                                      : decode_along_outputs(false, tile);
    }
    const bool one_group = how->group_inputs >= decoding->input + tile->columns;
    if (decoding->transposed || how->group_stride != 1 ||
        (!how->groups && !one_group && how->group_inputs % FLOATS != 0))
        return false;
    const bool pairs = !how->groups && (one_group || how->group_inputs % PAIR == 0);
    if (codec == LDR_CODEC_E4M3)
        return decode_E4M3(tile, pairs && !how->zeros && ldr_bits_of(how->zero) == 0);
    if (codec == LDR_CODEC_I8)
        return decode_I8(tile, pairs);
    if (codec == LDR_CODEC_U8)
        return decode_U8(tile, pairs);
    return codec == LDR_CODEC_NIBBLES ? decode_NIBBLES(tile, pairs)
                                      : decode_NIBBLES_HIGH_FIRST(tile, pairs);
}

static bool decode(const ldr_copy *tile) {
    static bool (*const of_blocks[LDR_CODEC_COUNT])(const ldr_copy *) = {
#define X(name, ...) [LDR_CODEC_##name] = decode_##name,
        LDR_BLOCK_CODECS(X)
#undef X
    };
    const ldr_codec codec = tile->decoding.codec;
    if (tile->source_strides.column != ldr_cell_of(codec).bytes || tile->decoding.input_step != 1)
        return false;
    if (!ldr_codec_has_blocks(codec))
        return decode_scaled(tile);
    return !tile->decoding.transposed && of_blocks[codec](tile);
}
