/* The encoders' arithmetic, where each step rounds to fp32. The loops over a block's values are
 * steps, and those here are their reference. */
#include "kernels/encode.h"

#include "kernels/codecs.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/steps.h"

#include <float.h>

#define E4M3_LARGEST 448.0F

static uint32_t largest(const float *values, int64_t count) {
    uint32_t most = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t magnitude = ldr_bits_of(values[i]) & LDR_F32_MAGNITUDE;
        most = magnitude > most ? magnitude : most;
    }
    return most;
}

static void to_e4m3(const float *values, int64_t count, float factor, bool divides,
                    uint8_t *codes) {
    for (int64_t i = 0; i < count; i++) {
        float scaled = divides ? values[i] / factor + 0.0F : values[i] * factor;
        float magnitude = fminf(fabsf(scaled), E4M3_LARGEST);
        uint32_t code = magnitude < 1.0F / 64
                            ? (uint32_t)rintf(magnitude * 512)
                            : (uint32_t)ldr_shift_rounding(ldr_bits_of(magnitude), 20) - (120 << 3);
        codes[i] = (uint8_t)(code | ldr_bits_of(scaled) >> 31 << 7);
    }
}

/* A block so small that 1 / d is infinite has a d of zero in fp16. ggml then writes codes of 0. */
static uint8_t low_byte(float value) {
    return isfinite(value) ? (uint8_t)(int32_t)value : 0;
}

static void to_q8_0(const float *values, float reciprocal, uint8_t *codes) {
    for (int i = 0; i < LDR_GGML_BLOCK; i++)
        codes[i] = low_byte(roundf(values[i] * reciprocal));
}

static void to_q4_0(const float *values, float reciprocal, uint8_t *codes) {
    memset(codes, 0, LDR_GGML_BLOCK / 2);
    for (int i = 0; i < LDR_GGML_BLOCK; i++) {
        uint8_t code = low_byte(values[i] * reciprocal + 8.5F);
        codes[i % 16] |= (uint8_t)((code < 15 ? code : 15) << i / 16 * 4);
    }
}

static int first_of_magnitude(const float *values, uint32_t magnitude) {
    int i = 0;
    while ((ldr_bits_of(values[i]) & LDR_F32_MAGNITUDE) != magnitude)
        i++;
    return i;
}

const ldr_encoding_steps ldr_reference_encoding = {largest, first_of_magnitude, to_e4m3, to_q8_0,
                                                   to_q4_0};

/* compressed-tensors: s = a / 448, and the code is x / s. */
static bool encode_fp8_rows(const ldr_encoding_steps *steps, const ldr_encoding_job *job) {
    for (int64_t row = 0; row < job->rows; row++) {
        const float *values = job->values + row * job->width;
        uint32_t most = steps->largest(values, job->width);
        if (most >= LDR_F32_INFINITY)
            return false;
        float scale = ldr_float_of(most) / E4M3_LARGEST;
        job->scales[row] = scale = scale == 0 ? FLT_EPSILON : scale;
        steps->to_e4m3(values + job->first_column, job->columns, scale, true,
                       job->codes + row * job->columns);
    }
    return true;
}

/* transformers: r = (1 / a) * 448, s = 1 / r, and the code is x * r. Where r would be infinite, it
 * is 1: transformers does that for a = 0, and writes NaN for an a below 1.4e-36. */
static bool encode_fp8_blocks(const ldr_encoding_steps *steps, const ldr_encoding_job *job) {
    float *scale = job->scales;
    for (int64_t top = 0; top < job->rows; top += LDR_FP8_BLOCK) {
        for (int64_t left = 0; left < job->columns; left += LDR_FP8_BLOCK) {
            const float *corner = job->values + top * job->width + job->first_column + left;
            uint32_t most = 0;
            for (int64_t row = 0; row < LDR_FP8_BLOCK; row++) {
                uint32_t of_row = steps->largest(corner + row * job->width, LDR_FP8_BLOCK);
                most = of_row > most ? of_row : most;
            }
            if (most >= LDR_F32_INFINITY)
                return false;
            float factor = most ? 1 / ldr_float_of(most) * E4M3_LARGEST : 1;
            factor = isfinite(factor) ? factor : 1;
            *scale++ = 1 / factor;
            for (int64_t row = 0; row < LDR_FP8_BLOCK; row++)
                steps->to_e4m3(corner + row * job->width, LDR_FP8_BLOCK, factor, false,
                               job->codes + (top + row) * job->columns + left);
        }
    }
    return true;
}

/* ggml: d = a / 127 for Q8_0. For Q4_0 it is the first value of that magnitude over -8. The codes
 * come from 1 / d, before d is rounded to fp16. */
static bool encode_ggml(const ldr_encoding_steps *steps, const ldr_encoding_job *job) {
    const bool q8_0 = job->encoder == LDR_ENCODER_Q8_0;
    const int bytes = ldr_cell_of(q8_0 ? LDR_CODEC_Q8_0 : LDR_CODEC_Q4_0).bytes;
    uint8_t *block = job->codes;
    for (int64_t row = 0; row < job->rows; row++) {
        const float *values = job->values + row * job->width + job->first_column;
        for (int64_t done = 0; done < job->columns; done += LDR_GGML_BLOCK, block += bytes) {
            const float *x = values + done;
            uint32_t most = steps->largest(x, LDR_GGML_BLOCK);
            if (most >= LDR_F32_INFINITY)
                return false;
            float d = q8_0 ? ldr_float_of(most) / 127
                           : (most ? x[steps->first_of_magnitude(x, most)] : 0.0F) / -8;
            uint16_t half = (uint16_t)ldr_f32_to_f16(ldr_bits_of(d));
            if (ldr_beyond_infinity(LDR_ELEMENT_F16, half) >= 0)
                return false;
            memcpy(block, &half, sizeof half);
            (q8_0 ? steps->to_q8_0 : steps->to_q4_0)(x, d != 0 ? 1 / d : 0, block + sizeof half);
        }
    }
    return true;
}

/* Not inlined, so that no arithmetic moves across the change of mode. */
__attribute__((noinline)) static bool encode(const ldr_encoding_steps *steps,
                                             const ldr_encoding_job *job) {
    if (job->encoder == LDR_ENCODER_FP8_ROWS)
        return encode_fp8_rows(steps, job);
    return job->encoder == LDR_ENCODER_FP8_BLOCKS ? encode_fp8_blocks(steps, job)
                                                  : encode_ggml(steps, job);
}

bool ldr_encode_with(const ldr_encoding_steps *steps, const ldr_encoding_job *job) {
    ldr_float_mode mode = ldr_float_mode_reset();
    bool finite = encode(steps, job);
    ldr_float_mode_restore(mode);
    return finite;
}

bool ldr_encode_reference(const ldr_encoding_job *job) {
    return ldr_encode_with(&ldr_reference_encoding, job);
}

bool ldr_encode_cpu(const ldr_encoding_job *job) {
    return ldr_encode_with((*ldr_usable_steps())->encoding, job);
}
