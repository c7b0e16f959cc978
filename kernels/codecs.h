/* The bit layouts of packed weights, written once for the reference, the vector code and CUDA.
 * Words are little-endian, and field 0 is the lowest bits. The arithmetic needs the default
 * floating-point mode, and a compiler that contracts nothing. */
#ifndef LDR_KERNELS_CODECS_H
#define LDR_KERNELS_CODECS_H

#include "kernels/convert.h"

/* The CUDA kernel reads memory its own way. */
#ifndef LDR_LOAD
#define LDR_LOAD(type, pointer) (*(const type *)(pointer))
#define LDR_DECODER LDR_ELEMENTWISE
#endif

LDR_ELEMENTWISE float ldr_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LDR_ELEMENTWISE uint32_t ldr_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LDR_ELEMENTWISE uint32_t ldr_field(uint32_t value, int at, int count) {
    return value >> at & ((1U << count) - 1);
}

LDR_DECODER uint32_t ldr_byte_at(const uint8_t *bytes, int at) {
    return LDR_LOAD(uint8_t, bytes + at);
}

LDR_DECODER uint32_t ldr_halfword_at(const uint8_t *bytes, int at) {
    return ldr_byte_at(bytes, at) | ldr_byte_at(bytes, at + 1) << 8;
}

/* ---- Small floats ---- */

/* E4M3:  | sign | exponent (4), bias 7 | mantissa (3) |
 * It has subnormals and no infinity. The largest is 448, and all ones after the sign is NaN. */
LDR_ELEMENTWISE float ldr_e4m3(uint32_t byte) {
    uint32_t magnitude = byte & 0x7f, bits = (magnitude << 20) + (120U << 23);
    if (magnitude < 8)
        bits = ldr_bits_of((float)magnitude / 512);
    return ldr_float_of(magnitude == 0x7f ? LDR_F32_NAN : bits | (byte & 0x80) << 24);
}

/* E8M0 is 2^(byte - 127). Byte 0 is a subnormal of fp32, and 255 is NaN. */
LDR_ELEMENTWISE float ldr_e8m0(uint32_t byte) {
    return ldr_float_of(byte == 0 ? 0x00400000U : byte == 255 ? LDR_F32_NAN : byte << 23);
}

/* E2M1:  | sign | 0, 0.5, 1, 1.5, 2, 3, 4 or 6 (3) |  The constant lists them doubled. */
LDR_ELEMENTWISE float ldr_e2m1(uint32_t nibble) {
    float magnitude = (float)ldr_field(0xc8643210U, 4 * (int)(nibble & 7), 4) / 2;
    return nibble & 8 ? -magnitude : magnitude;
}

/* ---- Codecs with their scales in other tensors ---- */

/* AWQ:  field   0 1 2 3 4 5 6 7
 *       output  0 2 4 6 1 3 5 7 */
LDR_ELEMENTWISE int ldr_awq_field(int output) {
    return output % 8 / 2 + output % 2 * 4;
}

/* The bit of its cell at which a value starts.
 *
 *     NIBBLES              a byte:  field  0 1      NIBBLES_HIGH_FIRST   field  0 1
 *                                   input  0 1                           input  1 0
 *     WORDS_2, _4 and _8   a word of 32 bits, whose field i, of that width, is input i */
LDR_ELEMENTWISE int ldr_field_start(ldr_codec codec, int32_t output, int32_t input) {
    switch (codec) {
    case LDR_CODEC_NIBBLES:
        return input % 2 * 4;
    case LDR_CODEC_NIBBLES_HIGH_FIRST:
        return 4 - input % 2 * 4;
    case LDR_CODEC_WORDS_2:
        return input % 16 * 2;
    case LDR_CODEC_WORDS_4:
        return input % 8 * 4;
    case LDR_CODEC_WORDS_8:
        return input % 4 * 8;
    case LDR_CODEC_AWQ:
        return ldr_awq_field(output) * 4;
    default:
        return 0;
    }
}

LDR_ELEMENTWISE int ldr_field_width(ldr_codec codec) {
    ldr_cell cell = ldr_cell_of(codec);
    return 8 * cell.bytes >> (cell.output_shift + cell.input_shift);
}

LDR_DECODER int64_t ldr_scale_index(const ldr_scales *scales, int32_t output, int32_t input) {
    uint32_t group =
        scales->groups ? (uint32_t)LDR_LOAD(int32_t, scales->groups + (input - scales->first_input))
                       : (uint32_t)input / scales->group_inputs;
    return (int64_t)((uint32_t)output / scales->block_outputs) * scales->block_stride +
           (int64_t)group * scales->group_stride - scales->first;
}

LDR_DECODER float ldr_scale_at(const ldr_scales *scales, int64_t at) {
    const uint8_t *stored = scales->stored_scales;
    switch (scales->form) {
    case LDR_SCALES_F16:
        return ldr_float_of(ldr_f16_to_f32(LDR_LOAD(uint16_t, stored + 2 * at)));
    case LDR_SCALES_BF16:
        return ldr_float_of((uint32_t)LDR_LOAD(uint16_t, stored + 2 * at) << 16);
    case LDR_SCALES_E8M0:
        return ldr_e8m0(LDR_LOAD(uint8_t, stored + at));
    case LDR_SCALES_E4M3:
        return ldr_e4m3(LDR_LOAD(uint8_t, stored + at)) / scales->divisor;
    default:
        return LDR_LOAD(float, scales->scales + at);
    }
}

LDR_DECODER float ldr_scaled_value(ldr_codec codec, const ldr_scales *scales, const uint8_t *cell,
                                   int32_t output, int32_t input) {
    int start = ldr_field_start(codec, output, input);
    uint32_t field = ldr_field(ldr_byte_at(cell, start / 8), start % 8, ldr_field_width(codec));
    float level = codec == LDR_CODEC_E4M3 ? ldr_e4m3(field)
                  : codec == LDR_CODEC_I8 ? (float)((int)(field ^ 0x80) - 128)
                  : scales->levels        ? LDR_LOAD(float, scales->levels + field)
                                          : (float)field;
    int64_t at = ldr_scale_index(scales, output, input);
    float zero = scales->zeros ? LDR_LOAD(float, scales->zeros + at) : scales->zero;
    if (scales->zero_bytes)
        zero += (float)LDR_LOAD(uint8_t, scales->zero_bytes + at);
    return (level - zero) * ldr_scale_at(scales, at);
}

/* ---- ggml's blocks ---- */

enum { LDR_RUN_VALUES = 16 };

/* A field of each of 16 neighbouring bytes of a block. Its width is 0 if there is none. */
typedef struct ldr_block_fields {
    int byte, start, width;
} ldr_block_fields;

/* In every block, values come in runs of 16 that lie side by side and share their factors. With d
 * and m the fp16 numbers at those bytes of the block, value j of a run is
 *
 *     (d * d_times) * level(code) - m * m_times
 *     code = low[j] + (high[j] << low.width) + 16 * (bit j of fifth_bits)
 *
 * and the level is code - offset, unless ldr_block_level says otherwise. */
typedef struct ldr_block_run {
    ldr_block_fields low, high;
    uint32_t fifth_bits;
    int offset;
    int d_at, d_times;
    int m_at, m_times; /* m_at is 0 if the block has no m */
} ldr_block_run;

/* `width` bits each, in rounds over `span` bytes: the first round takes the lowest field of each
 * byte, the next round the field above, and once the bytes are full, the next `span` begin.
 *
 *     width 4, span 16:   byte         0  1 .. 15 | 16 .. 31
 *                         low field    0  1 .. 15 | 32 .. 47
 *                         high field  16 17 .. 31 | 48 .. 63 */
LDR_ELEMENTWISE ldr_block_fields ldr_in_rounds(int byte, int width, int span, unsigned i) {
    unsigned round = i / (unsigned)span, rounds = 8U / (unsigned)width;
    ldr_block_fields fields = {byte + (int)(round / rounds) * span + (int)(i % (unsigned)span),
                               (int)(round % rounds) * width, width};
    return fields;
}

/* Eight scales S and eight minimums M, of 6 bits each, in 12 bytes:
 *
 *     bytes 0..3    | top 2 of S4..S7 | S0..S3 (6) |
 *     bytes 4..7    | top 2 of M4..M7 | M0..M3 (6) |
 *     bytes 8..11   | low 4 of M4..M7 | low 4 of S4..S7 | */
LDR_DECODER void ldr_six_bit_factors(const uint8_t *bytes, int j, ldr_block_run *run) {
    uint32_t scale = ldr_byte_at(bytes, j % 4), minimum = ldr_byte_at(bytes, 4 + j % 4);
    uint32_t low = ldr_byte_at(bytes, 8 + j % 4);
    run->d_times = (int)(j < 4 ? scale & 63 : (low & 15) | scale >> 6 << 4);
    run->m_times = (int)(j < 4 ? minimum & 63 : low >> 4 | minimum >> 6 << 4);
    run->m_at = 2;
}

/* The run that starts at value i of a block. The drawings give sizes in bytes. */
LDR_DECODER ldr_block_run ldr_run_at(ldr_codec codec, const uint8_t *block, unsigned i) {
    ldr_block_run run = {{0, 0, 0}, {0, 0, 0}, 0, 0, 0, 1, 0, -1};
    const int sixteenth = (int)(i / 16), eighth = (int)(i / 32);
    switch (codec) {
    case LDR_CODEC_Q8_0: /* | d 2 | signed values 32 | */
        run.low = ldr_in_rounds(2, 8, 32, i);
        break;
    case LDR_CODEC_Q4_0: /* | d 2 | nibbles 16 | */
        run.low = ldr_in_rounds(2, 4, 16, i);
        run.offset = 8;
        break;
    case LDR_CODEC_Q4_1: /* | d 2 | m 2 | nibbles 16 |  m is added */
        run.low = ldr_in_rounds(4, 4, 16, i);
        run.m_at = 2;
        break;
    case LDR_CODEC_Q5_0: /* | d 2 | fifth bits 4 | nibbles 16 | */
        run.low = ldr_in_rounds(6, 4, 16, i);
        run.fifth_bits = ldr_halfword_at(block, 2 + 2 * sixteenth);
        run.offset = 16;
        break;
    case LDR_CODEC_Q5_1: /* | d 2 | m 2 | fifth bits 4 | nibbles 16 |  m is added */
        run.low = ldr_in_rounds(8, 4, 16, i);
        run.fifth_bits = ldr_halfword_at(block, 4 + 2 * sixteenth);
        run.m_at = 2;
        break;
    case LDR_CODEC_IQ4_NL: /* | d 2 | nibbles 16 | */
        run.low = ldr_in_rounds(2, 4, 16, i);
        break;
    case LDR_CODEC_MXFP4: /* | d as E8M0 1 | E2M1 nibbles 16 | */
        run.low = ldr_in_rounds(1, 4, 16, i);
        break;
    case LDR_CODEC_Q2_K: /* | a run's minimum (high nibble) and scale 16 | pairs 64 | d 2 | m 2 | */
        run.low = ldr_in_rounds(16, 2, 32, i);
        run.d_at = 80;
        run.m_at = 82;
        run.d_times = (int)(ldr_byte_at(block, sixteenth) & 15);
        run.m_times = (int)(ldr_byte_at(block, sixteenth) >> 4);
        break;
    case LDR_CODEC_Q3_K: /* | third bits 32 | pairs 64 | scales: low nibbles 8, top pairs 4 | d 2 |
                          */
        run.low = ldr_in_rounds(32, 2, 32, i);
        run.high = ldr_in_rounds(0, 1, 32, i);
        run.offset = 4;
        run.d_at = 108;
        run.d_times =
            (int)(ldr_field(ldr_byte_at(block, 96 + sixteenth % 8), sixteenth / 8 * 4, 4) |
                  ldr_field(ldr_byte_at(block, 104 + sixteenth % 4), sixteenth / 4 * 2, 2) << 4) -
            32;
        break;
    case LDR_CODEC_Q4_K: /* | d 2 | m 2 | six-bit factors 12 | nibbles 128 | */
        run.low = ldr_in_rounds(16, 4, 32, i);
        ldr_six_bit_factors(block + 4, eighth, &run);
        break;
    case LDR_CODEC_Q5_K: /* | d 2 | m 2 | six-bit factors 12 | fifth bits 32 | nibbles 128 | */
        run.low = ldr_in_rounds(48, 4, 32, i);
        run.high = ldr_in_rounds(16, 1, 32, i);
        ldr_six_bit_factors(block + 4, eighth, &run);
        break;
    case LDR_CODEC_Q6_K: /* | nibbles 128 | top pairs 64 | a run's signed scale 16 | d 2 | */
        run.low = ldr_in_rounds(0, 4, 64, i);
        run.high = ldr_in_rounds(128, 2, 32, i);
        run.offset = 32;
        run.d_at = 208;
        run.d_times = (int)(ldr_byte_at(block, 192 + sixteenth) ^ 0x80) - 128;
        break;
    default: /* IQ4_XS  | d 2 | scales: top pairs 2, low nibbles 4 | nibbles 128 | */
        run.low = ldr_in_rounds(8, 4, 16, i);
        run.d_times = (int)(ldr_field(ldr_byte_at(block, 4 + eighth / 2), eighth % 2 * 4, 4) |
                            ldr_field(ldr_halfword_at(block, 2), 2 * eighth, 2) << 4) -
                      32;
    }
    return run;
}

LDR_ELEMENTWISE bool ldr_block_has_levels(ldr_codec codec) {
    return codec == LDR_CODEC_IQ4_NL || codec == LDR_CODEC_IQ4_XS || codec == LDR_CODEC_MXFP4;
}

/* For the codecs with levels. ggml's E2M1 has no -0. The constants list, from their lowest byte,
 * -127 -104 -83 -65 -49 -35 -22 -10 and 1 13 25 38 53 69 89 113, each without its sign. */
LDR_ELEMENTWISE float ldr_block_level(ldr_codec codec, uint32_t code) {
    if (codec == LDR_CODEC_MXFP4)
        return code == 8 ? 0.0F : ldr_e2m1(code);
    uint64_t magnitudes = code < 8 ? 0x0a1623314153687fULL : 0x7159453526190d01ULL;
    float magnitude = (float)(uint32_t)(magnitudes >> code % 8 * 8 & 0xff);
    return code < 8 ? -magnitude : magnitude;
}

LDR_DECODER float ldr_half_at(const uint8_t *bytes, int at) {
    return ldr_float_of(ldr_f16_to_f32(ldr_halfword_at(bytes, at)));
}

LDR_DECODER float ldr_block_value(ldr_codec codec, const uint8_t *block, unsigned i) {
    const int j = (int)(i % LDR_RUN_VALUES);
    const ldr_block_run run = ldr_run_at(codec, block, i - (unsigned)j);
    uint32_t code = ldr_field(ldr_byte_at(block, run.low.byte + j), run.low.start, run.low.width) |
                    ldr_field(run.fifth_bits, j, 1) << 4;
    if (run.high.width)
        code |= ldr_field(ldr_byte_at(block, run.high.byte + j), run.high.start, run.high.width)
                << run.low.width;
    float level = ldr_block_has_levels(codec) ? ldr_block_level(codec, code)
                  : codec == LDR_CODEC_Q8_0   ? (float)((int)(code ^ 0x80) - 128)
                                              : (float)((int)code - run.offset);
    float d =
        codec == LDR_CODEC_MXFP4 ? ldr_e8m0(ldr_byte_at(block, 0)) : ldr_half_at(block, run.d_at);
    float value = d * (float)run.d_times * level;
    return run.m_at ? value - ldr_half_at(block, run.m_at) * (float)run.m_times : value;
}

/* ---- Any codec ---- */

/* The fp32 bits of a copy's element (row, column), with one NaN for all. `strides` are in bytes. */
LDR_DECODER uint32_t ldr_decoded(const ldr_decoding *decoding, const uint8_t *source,
                                 ldr_strides strides, int64_t row, int64_t column) {
    const ldr_codec codec = (ldr_codec)decoding->codec;
    const ldr_cell cell = ldr_cell_of(codec);
    const bool transposed = decoding->transposed;
    const uint8_t *at = source + ldr_cell_index(decoding, cell, !transposed, row) * strides.row +
                        ldr_cell_index(decoding, cell, transposed, column) * strides.column;
    int32_t output =
        decoding->output + (int32_t)(transposed ? column : row) * decoding->output_step;
    int32_t input = decoding->input + (int32_t)(transposed ? row : column) * decoding->input_step;
    float value = ldr_codec_has_blocks(codec)
                      ? ldr_block_value(codec, at, ldr_field((uint32_t)input, 0, cell.input_shift))
                      : ldr_scaled_value(codec, decoding->scales, at, output, input);
    return (uint32_t)ldr_from_f32(LDR_ELEMENT_F32, ldr_bits_of(value));
}

#endif
