/* The codecs against each format's formula, and the vector code against the reference. */
#include "kernels/codecs.h"
#include "kernels/cpu/steps.h"
#include "tests/support/copies.h"
#include "tests/support/support.h"

#include <float.h>
#include <stdlib.h>

static int bits(int value, int at, int count) {
    return value >> at & ((1 << count) - 1);
}

/* For finite values. */
static float half(const uint8_t *bytes) {
    int all = bytes[0] | bytes[1] << 8, exponent = bits(all, 10, 5), mantissa = bits(all, 0, 10);
    float magnitude =
        exponent ? ldexpf((float)(1024 + mantissa), exponent - 25) : ldexpf((float)mantissa, -24);
    return all >> 15 ? -magnitude : magnitude;
}

static int nib(const uint8_t *x, int i) {
    return bits(x[16 * (i / 32) + i % 16], 4 * (i / 16 % 2), 4);
}

static int two(const uint8_t *x, int i) {
    return bits(x[32 * (i / 128) + i % 32], 2 * (i / 32 % 4), 2);
}

static int top(const uint8_t *x, int i) {
    return bits(x[i % 32], i / 32, 1);
}

static float k_quant(const uint8_t *b, const uint8_t *q, int fifth, int i) {
    const uint8_t *s = b + 4;
    int j = i / 32, code = bits(q[32 * (i / 64) + i % 32], 4 * (j % 2), 4) + 16 * fifth;
    int scale = j < 4 ? s[j] & 63 : bits(s[j + 4], 0, 4) + 16 * bits(s[j - 4], 6, 2);
    int minimum = j < 4 ? s[j + 4] & 63 : bits(s[j + 4], 4, 4) + 16 * bits(s[j], 6, 2);
    return half(b) * (float)scale * (float)code - half(b + 2) * (float)minimum;
}

/* Value i of block b, by the formulas that were checked against ggml and gguf-py. */
static float ggml_value(ldr_codec codec, const uint8_t *b, int i) {
    static const float table[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};
    static const float fp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    const int j = i / 16;
    switch (codec) {
    case LDR_CODEC_Q8_0:
        return half(b) * (float)(int8_t)b[2 + i];
    case LDR_CODEC_Q4_0:
        return half(b) * (float)(nib(b + 2, i) - 8);
    case LDR_CODEC_Q4_1:
        return half(b) * (float)nib(b + 4, i) + half(b + 2);
    case LDR_CODEC_Q5_0:
        return half(b) * (float)(nib(b + 6, i) + 16 * bits(b[2 + i / 8], i % 8, 1) - 16);
    case LDR_CODEC_Q5_1:
        return half(b) * (float)(nib(b + 8, i) + 16 * bits(b[4 + i / 8], i % 8, 1)) + half(b + 2);
    case LDR_CODEC_IQ4_NL:
        return half(b) * table[nib(b + 2, i)];
    case LDR_CODEC_MXFP4:
        return ldexpf(1, b[0] - 127) * fp4[nib(b + 1, i)];
    case LDR_CODEC_Q2_K:
        return half(b + 80) * (float)bits(b[j], 0, 4) * (float)two(b + 16, i) -
               half(b + 82) * (float)bits(b[j], 4, 4);
    case LDR_CODEC_Q3_K:
        return half(b + 108) *
               (float)(bits(b[96 + j % 8], 4 * (j / 8), 4) +
                       16 * bits(b[104 + j % 4], 2 * (j / 4), 2) - 32) *
               (float)(two(b + 32, i) + 4 * top(b, i) - 4);
    case LDR_CODEC_Q4_K:
        return k_quant(b, b + 16, 0, i);
    case LDR_CODEC_Q5_K:
        return k_quant(b, b + 48, top(b + 16, i), i);
    case LDR_CODEC_Q6_K:
        return half(b + 208) * (float)(int8_t)b[192 + j] *
               (float)(bits(b[64 * (i / 128) + i % 64], 4 * (i / 64 % 2), 4) +
                       16 * two(b + 128, i) - 32);
    default:
        return half(b) *
               (float)(bits(b[4 + i / 64], 4 * (i / 32 % 2), 4) +
                       16 * bits(b[2] | b[3] << 8, 2 * (i / 32), 2) - 32) *
               table[nib(b + 8, i)];
    }
}

START_TEST(ggml_blocks_follow_their_formulas) {
    const ldr_cell cell = ldr_cell_of(_i);
    uint64_t seed = 1;
    uint8_t block[256];
    float decoded[256];
    for (int round = 0; round < 300;) {
        fill_with_floats(&seed, block, sizeof block, 1);
        ldr_copy copy = {.source = block,
                         .destination = decoded,
                         .rows = 1,
                         .columns = 1 << cell.input_shift,
                         .source_strides = {cell.bytes, cell.bytes},
                         .destination_strides = {256, 1},
                         .source_type = LDR_ELEMENT_BITS8,
                         .destination_type = LDR_ELEMENT_F32,
                         .decoding = {.codec = (uint8_t)_i, .output_step = 1, .input_step = 1}};
        ldr_copy_reference(&copy);
        if (!isfinite(decoded[0]))
            continue;
        for (int i = 0; i < copy.columns; i++)
            if (ldr_bits_of(decoded[i]) != ldr_bits_of(ggml_value(_i, block, i)))
                ck_abort_msg("value %d is %a, not %a", i, decoded[i], ggml_value(_i, block, i));
        round++;
    }
}
END_TEST

START_TEST(small_floats_have_their_values) {
    for (int byte = 0; byte < 256; byte++) {
        int exponent = bits(byte, 3, 4), mantissa = bits(byte, 0, 3);
        float magnitude =
            exponent ? ldexpf((float)(8 + mantissa), exponent - 10) : ldexpf((float)mantissa, -9);
        if (bits(byte, 0, 7) == 127)
            ck_assert(isnan(ldr_e4m3(byte)));
        else
            ck_assert_uint_eq(ldr_bits_of(ldr_e4m3(byte)),
                              ldr_bits_of(byte >> 7 ? -magnitude : magnitude));
        ck_assert(byte == 255 ? isnan(ldr_e8m0(byte)) : ldr_e8m0(byte) == ldexpf(1, byte - 127));
    }
    ck_assert(ldr_e4m3(0x7e) == 448 && ldr_e2m1(5) == 3 && ldr_e2m1(15) == -6);
    ck_assert(signbit(ldr_e2m1(8)));
}
END_TEST

START_TEST(vector_decoding_matches_the_reference) {
    for (uint64_t round = 0; round < 60; round++) {
        uint64_t seed = round * LDR_CODEC_COUNT + (uint64_t)_i;
        ldr_copy copy = random_decoding_copy(&seed, _i, round % 6 ? 70 : 384);
        size_t shift = (size_t)random_between(&seed, 0, 3), size = shift + ldr_source_span(&copy);
        char *source = malloc(size);
        /* A tile with a NaN in it is left to the reference. */
        fill_with_floats(&seed, source, size, round % 3 ? 0 : round % 2 ? 1 : 300);
        copy.source = source + shift;
        compare_with_reference(copy, 0, text_of("round %d", (int)round));
        free(source);
    }
}
END_TEST

START_TEST(one_nan_among_e4m3_codes_is_found_anywhere) {
    enum { ROWS = 3, COLUMNS = 96 };
    const float scale = 0.25F;
    const ldr_scales how = {.scales = &scale,
                            .block_outputs = 128,
                            .group_inputs = 128,
                            .block_stride = 1,
                            .group_stride = 1};
    uint8_t cells[ROWS * COLUMNS];
    const ldr_copy copy = {
        .source = cells,
        .rows = ROWS,
        .columns = COLUMNS,
        .source_strides = {COLUMNS, 1},
        .destination_strides = {COLUMNS, 1},
        .source_type = LDR_ELEMENT_BITS8,
        .destination_type = LDR_ELEMENT_BF16,
        .decoding = {.scales = &how, .codec = LDR_CODEC_E4M3, .output_step = 1, .input_step = 1}};
    for (int at = 0; at <= ROWS * COLUMNS; at++) { /* the last round has none */
        for (int i = 0; i < ROWS * COLUMNS; i++)
            cells[i] = (uint8_t)((i == at ? 0x7f : i % 0x7f) | (i % 3 ? 0 : 0x80));
        compare_with_reference(copy, 0, text_of("a NaN at %d", at));
    }
}
END_TEST

/* Random copies are seldom as regular as the tables need. */
START_TEST(decoding_by_tables_matches_the_reference) {
    enum { OUTPUTS = 384, INPUTS = 320, GRID = OUTPUTS * INPUTS / 32 };
    static const ldr_codec codecs[] = {LDR_CODEC_NIBBLES, LDR_CODEC_NIBBLES_HIGH_FIRST,
                                       LDR_CODEC_WORDS_4, LDR_CODEC_AWQ};
    static const uint32_t group_sizes[] = {32, 64, 96, INT32_MAX};
    static uint8_t cells[OUTPUTS * INPUTS / 2];
    static float grid[GRID], zeros[GRID], levels[16];
    const ldr_codec codec = codecs[_i % 4];
    const ldr_cell cell = ldr_cell_of(codec);
    const bool in_words = cell.bytes == 4;
    uint64_t seed = (uint64_t)_i;
    fill_with_floats(&seed, cells, sizeof cells, 1);
    fill_with_floats(&seed, levels, sizeof levels, 0);
    for (int i = 0; i < GRID; i++) { /* some repeat, and some share an exponent or its low bits */
        grid[i] = ldexpf((float)random_between(&seed, -3, 3), (int)random_between(&seed, -20, 0));
        zeros[i] = (float)random_between(&seed, 7, 8);
    }
    if (random_next(&seed) % 4 == 0)
        grid[random_next(&seed) % OUTPUTS] = random_next(&seed) % 2 ? NAN : 3e4F;
    const ldr_scales how = {.scales = grid,
                            .zeros = random_next(&seed) % 2 ? zeros : NULL,
                            .zero = (float)(random_next(&seed) % 2 * 8),
                            .levels = !in_words && random_next(&seed) % 2 ? levels : NULL,
                            .block_outputs = 1,
                            .group_inputs = group_sizes[_i / 4 % 4],
                            .block_stride = in_words ? 1 : INPUTS / 32,
                            .group_stride = in_words ? OUTPUTS : 1};
    const ldr_copy whole = {
        .source = cells,
        .rows = OUTPUTS,
        .columns = INPUTS,
        .source_strides = in_words ? (ldr_strides){4, (OUTPUTS >> cell.output_shift) * 4}
                                   : (ldr_strides){INPUTS / 2, 1},
        .source_type = LDR_ELEMENT_BITS8,
        .destination_type = _i / 16 % 2 ? LDR_ELEMENT_F16 : LDR_ELEMENT_BF16,
        .decoding = {.scales = &how, .codec = (uint8_t)codec, .output_step = 1, .input_step = 1}};
    for (int round = 0; round < 6; round++) {
        int64_t row = 4 * random_between(&seed, 0, 3), column = 32 * random_between(&seed, 0, 3);
        ldr_copy part = ldr_copy_part(&whole, row, OUTPUTS - 64, column, INPUTS - column);
        part.destination_strides =
            round == 0 ? (ldr_strides){1, part.rows} : (ldr_strides){INPUTS + round % 2, 1};
        compare_with_reference(part, round == 4 ? 2 : 0, text_of("round %d", round));
    }
}
END_TEST

/* ---- Encoding ---- */

enum { WIDTH = 3 * LDR_FP8_BLOCK, COUNT = LDR_FP8_BLOCK * WIDTH };
static float values[COUNT], scales[LDR_FP8_BLOCK];
static uint8_t codes[2 * COUNT];

static ldr_encoding_job job_of(ldr_encoder encoder, int64_t rows, int64_t width) {
    return (ldr_encoding_job){encoder, values, rows, width, 0, width, codes, scales};
}

START_TEST(q8_0_rounds_ties_away_from_zero) {
    memcpy(values, (float[]){127, 0.5F, -0.5F, 2.5F, -126.5F, 0.49999997F}, 6 * sizeof(float));
    ldr_encoding_job job = job_of(LDR_ENCODER_Q8_0, 1, 32);
    ck_assert(ldr_encode_cpu(&job));
    ck_assert_mem_eq(codes, "\x00\x3c\x7f\x01\xff\x03\x81\x00", 8);
}
END_TEST

START_TEST(q4_0_takes_the_first_of_the_largest) {
    memcpy(values, (float[]){1, 8, -8, 0.5F}, 4 * sizeof(float));
    values[16] = -3;
    ldr_encoding_job job = job_of(LDR_ENCODER_Q4_0, 1, 64);
    ck_assert(ldr_encode_cpu(&job));
    ck_assert_mem_eq(codes, "\x00\xbc\xb7\x80\x8f\x88", 6);
    ck_assert_mem_eq(codes + 18, "\x00\x80\x88", 3); /* zeros have a d of -0 */
}
END_TEST

START_TEST(fp8_rounds_to_the_nearest_even_code) {
    ldr_encoding_job job = job_of(LDR_ENCODER_FP8_ROWS, 2, WIDTH);
    for (uint32_t code = 0; code < 0x7e; code++) {
        float tie = (ldr_e4m3(code) + ldr_e4m3(code + 1)) / 2;
        memcpy(values + 3 * code, (float[]){nextafterf(tie, 0), tie, -nextafterf(tie, 500)},
               3 * sizeof(float));
    }
    values[WIDTH - 2] = -0.0F;
    values[WIDTH - 1] = 448;
    ck_assert(ldr_encode_cpu(&job));
    for (uint32_t code = 0; code < 0x7e; code++)
        ck_assert_mem_eq(codes + 3 * code, ((uint8_t[]){code, code + code % 2, 0x81 + code}), 3);
    ck_assert(codes[WIDTH - 2] == 0 && codes[WIDTH - 1] == 0x7e);
    ck_assert(scales[0] == 1 && scales[1] == FLT_EPSILON);
}
END_TEST

START_TEST(vector_encoding_matches_the_reference) {
    static uint8_t expected[sizeof codes];
    static float expected_scales[LDR_FP8_BLOCK];
    for (uint64_t round = 0; round < 12; round++) {
        uint64_t seed = round;
        int exponent = round % 4 ? -12 : -150 + (int)round;
        for (int i = 0; i < COUNT; i++)
            values[i] = ldexpf((float)random_between(&seed, -254, 254), exponent + i / WIDTH % 9);
        ldr_encoding_job job = job_of(_i, LDR_FP8_BLOCK, WIDTH);
        job.first_column = round % 2 ? LDR_FP8_BLOCK : 0;
        job.columns -= job.first_column + (_i == LDR_ENCODER_FP8_ROWS ? (int64_t)round : 0);
        ck_assert(ldr_encode_reference(&job));
        memcpy(expected, codes, sizeof codes);
        memcpy(expected_scales, scales, sizeof scales);
        for (size_t i = 0; ldr_usable_steps()[i]; i++) {
            memset(codes, 0, (size_t)job.columns);
            ck_assert(ldr_encode_with(ldr_usable_steps()[i]->encoding, &job));
            ck_assert(memcmp(codes, expected, sizeof codes) == 0);
            ck_assert_mem_eq(scales, expected_scales, sizeof scales);
        }
    }
}
END_TEST

START_TEST(what_no_scale_can_hold_is_reported) {
    const float wrong[] = {NAN, -INFINITY, 1e8F};
    ldr_encoding_job job = job_of(_i, LDR_FP8_BLOCK, WIDTH);
    for (size_t i = 0; i < LDR_COUNT(wrong); i++) {
        values[COUNT - 1] = wrong[i];
        bool fits = i == 2 && _i <= LDR_ENCODER_FP8_BLOCKS;
        ck_assert(ldr_encode_cpu(&job) == fits && ldr_encode_reference(&job) == fits);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, ggml_blocks_follow_their_formulas, LDR_CODEC_Q8_0, LDR_CODEC_COUNT);
    tcase_add_test(tests, small_floats_have_their_values);
    tcase_add_loop_test(tests, vector_decoding_matches_the_reference, 1, LDR_CODEC_COUNT);
    tcase_add_test(tests, one_nan_among_e4m3_codes_is_found_anywhere);
    tcase_add_loop_test(tests, decoding_by_tables_matches_the_reference, 0, 64);
    tcase_add_test(tests, q8_0_rounds_ties_away_from_zero);
    tcase_add_test(tests, q4_0_takes_the_first_of_the_largest);
    tcase_add_test(tests, fp8_rounds_to_the_nearest_even_code);
    tcase_add_loop_test(tests, vector_encoding_matches_the_reference, 1, LDR_ENCODER_Q4_0 + 1);
    tcase_add_loop_test(tests, what_no_scale_can_hold_is_reported, 1, LDR_ENCODER_Q4_0 + 1);
}
