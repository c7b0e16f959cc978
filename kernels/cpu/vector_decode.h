/* The decoding step for x86 vectors of any width. vector_steps.h includes it, and it also needs the
 * functions load_bytes, load_signed_bytes, load_nibble_words and look_up. */
#include "kernels/codecs.h"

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

/* A vector of fp32 goes to an fp32 destination as bits, so this is where NaN gets its one form. */
INLINED void store_decoded(float *out, floats values) {
    integers is_nan = (integers)((words)values & LDR_F32_MAGNITUDE) > (int32_t)LDR_F32_INFINITY;
    store(out, (vector)choose(is_nan, (words){0} + LDR_F32_NAN, (words)values));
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

INLINED void decode_run(ldr_codec codec, const uint8_t *block, unsigned i, const float *levels,
                        float *out) {
    const ldr_block_run run = ldr_run_at(codec, block, i);
    const float d = codec == LDR_CODEC_MXFP4 ? ldr_e8m0(*block) : load_half(block + run.d_at);
    LDR_UNROLLED
    for (int64_t lane = 0; lane < LDR_RUN_VALUES; lane += FLOATS) {
        words codes = codec == LDR_CODEC_Q8_0
                          ? (words)load_signed_bytes(block + run.low.byte + lane)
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
        store_decoded(out + lane, values);
    }
}

INLINED void decode_blocks(ldr_codec codec, const ldr_copy *tile, float *out, int64_t pitch) {
    const ldr_cell cell = ldr_cell_of(codec);
    const unsigned size = 1U << cell.input_shift, first = (unsigned)tile->decoding.input % size;
    const int64_t columns = tile->columns;
    float levels[16];
    for (uint32_t code = 0; ldr_block_has_levels(codec) && code < 16; code++)
        levels[code] = ldr_block_level(codec, code);
    for (int64_t row = 0; row < tile->rows; row++, out += pitch) {
        const uint8_t *block = (const uint8_t *)tile->source + row * tile->source_strides.row;
        unsigned i = first;
        for (int64_t column = 0; column < columns; block += cell.bytes, i = 0) {
            if (i == 0 && columns - column >= size) {
                /* Unrolled, the places of a whole block's fields are constants. */
                LDR_UNROLLED
                for (; i < size; i += LDR_RUN_VALUES, column += LDR_RUN_VALUES)
                    decode_run(codec, block, i, levels, out + column);
            }
            for (; i < size && column < columns; i += LDR_RUN_VALUES, column += LDR_RUN_VALUES)
                decode_run(codec, block, i, levels, out + column);
        }
    }
}

/* ---- Codecs with their scales in other tensors ---- */

INLINED floats e4m3_levels(const uint8_t *in) {
    words bytes = (words)load_signed_bytes(in), magnitudes = bytes & 0x7f;
    words bits = choose((integers)magnitudes < 8, (words)(to_floats(magnitudes) * (1.0F / 512)),
                        (magnitudes << 20) + (120U << 23));
    return (floats)(bits | (bytes & ~LDR_F32_MAGNITUDE) | (words)(magnitudes == 0x7f));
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
        return e4m3_levels(in + column);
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

/* A row of the tile is inputs of one output, and a vector has one scale. */
INLINED void decode_along_inputs(ldr_codec codec, const ldr_copy *tile, float *out, int64_t pitch) {
    const ldr_decoding decoding = tile->decoding;
    const ldr_scales how = *decoding.scales;
    const int64_t columns = tile->columns,
                  first_group = (uint32_t)decoding.input / how.group_inputs;
    for (int64_t row = 0; row < tile->rows; row++, out += pitch) {
        const uint8_t *in = (const uint8_t *)tile->source + row * tile->source_strides.row;
        uint32_t output = (uint32_t)(decoding.output + row * decoding.output_step);
        int64_t at = (int64_t)(output / how.block_outputs) * how.block_stride - how.first;
        for (int64_t column = 0; how.groups && column < columns; column += FLOATS) {
            const int32_t *groups = how.groups + (decoding.input - how.first_input) + column;
            floats zeros = how.zeros ? gather(how.zeros + at, groups) : OP(set1_ps)(how.zero);
            store_decoded(out + column,
                          (levels_along_inputs(codec, in, column, how.levels) - zeros) *
                              gather(how.scales + at, groups));
        }
        for (int64_t column = 0, group = first_group; !how.groups && column < columns; group++) {
            const float scale = how.scales[at + group];
            const float zero = how.zeros ? how.zeros[at + group] : how.zero;
            int64_t end = (group + 1) * how.group_inputs - decoding.input;
            for (end = end < columns ? end : columns; column < end; column += FLOATS)
                store_decoded(out + column,
                              (levels_along_inputs(codec, in, column, how.levels) - zero) * scale);
        }
    }
}

/* A row of the tile is outputs of one input, and so are neighbouring scales. */
INLINED void decode_along_outputs(bool awq, const ldr_copy *tile, float *out, int64_t pitch) {
    const ldr_decoding decoding = tile->decoding;
    const ldr_scales how = *decoding.scales;
    const ldr_cell cell = ldr_cell_of(decoding.codec);
    const int width = ldr_field_width(decoding.codec);
    const int64_t columns = tile->columns;
    for (int64_t row = 0; row < tile->rows; row++, out += pitch) {
        const int32_t input = decoding.input + (int32_t)row;
        const int start = (int)ldr_field((uint32_t)input, 0, cell.input_shift) * width;
        const uint8_t *in = (const uint8_t *)tile->source +
                            ldr_cell_index(&decoding, cell, false, row) * tile->source_strides.row;
        const int64_t at = ldr_scale_index(&how, decoding.output, input);
        for (int64_t column = 0; column < columns; column += FLOATS) {
            words codes = awq ? load_nibbles(LDR_CODEC_AWQ, in, column)
                              : (words)load(in + 4 * column) >> start & ((1U << width) - 1);
            floats zeros =
                how.zeros ? load_singles(how.zeros + at + column) : OP(set1_ps)(how.zero);
            store_decoded(out + column,
                          (to_floats(codes) - zeros) * load_singles(how.scales + at + column));
        }
    }
}

/* ---- The step ---- */

#define X(name, ...)                                                                  \
    NOT_INLINED void decode_##name(const ldr_copy *tile, float *out, int64_t pitch) { \
        decode_blocks(LDR_CODEC_##name, tile, out, pitch);                            \
    }
LDR_BLOCK_CODECS(X)
#undef X

NOT_INLINED bool decode_scaled(const ldr_copy *tile, float *out, int64_t pitch) {
    const ldr_decoding *decoding = &tile->decoding;
    const ldr_scales *how = decoding->scales;
    const ldr_codec codec = decoding->codec;
    if (ldr_cell_of(codec).bytes == 4) {
        if (!decoding->transposed || decoding->output_step != 1 || how->block_outputs != 1 ||
            how->block_stride != 1)
            return false;
        if (codec == LDR_CODEC_AWQ)
            decode_along_outputs(true, tile, out, pitch);
        else
            decode_along_outputs(false, tile, out, pitch);
        return true;
    }
    if (decoding->transposed || how->group_stride != 1 ||
        (!how->groups && how->group_inputs < decoding->input + tile->columns &&
         how->group_inputs % FLOATS != 0))
        return false;
    if (codec == LDR_CODEC_E4M3)
        decode_along_inputs(LDR_CODEC_E4M3, tile, out, pitch);
    else if (codec == LDR_CODEC_I8)
        decode_along_inputs(LDR_CODEC_I8, tile, out, pitch);
    else if (codec == LDR_CODEC_U8)
        decode_along_inputs(LDR_CODEC_U8, tile, out, pitch);
    else if (codec == LDR_CODEC_NIBBLES)
        decode_along_inputs(LDR_CODEC_NIBBLES, tile, out, pitch);
    else
        decode_along_inputs(LDR_CODEC_NIBBLES_HIGH_FIRST, tile, out, pitch);
    return true;
}

static bool decode(const ldr_copy *tile, float *out, int64_t pitch) {
    static void (*const of_blocks[LDR_CODEC_COUNT])(const ldr_copy *, float *, int64_t) = {
#define X(name, ...) [LDR_CODEC_##name] = decode_##name,
        LDR_BLOCK_CODECS(X)
#undef X
    };
    const ldr_codec codec = tile->decoding.codec;
    if (tile->source_strides.column != ldr_cell_of(codec).bytes)
        return false;
    if (!ldr_codec_has_blocks(codec))
        return decode_scaled(tile, out, pitch);
    if (!tile->decoding.transposed)
        of_blocks[codec](tile, out, pitch);
    return !tile->decoding.transposed;
}
