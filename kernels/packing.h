/* How a matrix of [outputs, inputs] is packed. kernels/codecs.h has the bit layouts. */
#ifndef LDR_KERNELS_PACKING_H
#define LDR_KERNELS_PACKING_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define LDR_ELEMENTWISE static __host__ __device__ __forceinline__
#else
#define LDR_ELEMENTWISE static inline __attribute__((always_inline))
#endif

/* A cell is the fewest bytes that hold whole values: a byte, a word or a block.
 * X(codec, bytes of a cell, log2 of the outputs in a cell, log2 of the inputs in a cell) */
#define LDR_SCALED_CODECS(X)       \
    X(E4M3, 1, 0, 0)               \
    X(I8, 1, 0, 0)                 \
    X(U8, 1, 0, 0)                 \
    X(NIBBLES, 1, 0, 1)            \
    X(NIBBLES_HIGH_FIRST, 1, 0, 1) \
    X(WORDS_2, 4, 0, 4)            \
    X(WORDS_4, 4, 0, 3)            \
    X(WORDS_8, 4, 0, 2)            \
    X(AWQ, 4, 3, 0)
/* ggml's blocks, which hold their own scales. */
#define LDR_BLOCK_CODECS(X) \
    X(Q8_0, 34, 0, 5)       \
    X(Q4_0, 18, 0, 5)       \
    X(Q4_1, 20, 0, 5)       \
    X(Q5_0, 22, 0, 5)       \
    X(Q5_1, 24, 0, 5)       \
    X(IQ4_NL, 18, 0, 5)     \
    X(MXFP4, 17, 0, 5)      \
    X(Q2_K, 84, 0, 8)       \
    X(Q3_K, 110, 0, 8)      \
    X(Q4_K, 144, 0, 8)      \
    X(Q5_K, 176, 0, 8)      \
    X(Q6_K, 210, 0, 8)      \
    X(IQ4_XS, 136, 0, 8)
#define LDR_CODECS(X) LDR_SCALED_CODECS(X) LDR_BLOCK_CODECS(X)

typedef enum ldr_codec {
    LDR_CODEC_NONE,
#define X(name, ...) LDR_CODEC_##name,
    LDR_CODECS(X)
#undef X
        LDR_CODEC_COUNT
} ldr_codec;

LDR_ELEMENTWISE bool ldr_codec_has_blocks(ldr_codec codec) {
    return codec >= LDR_CODEC_Q8_0;
}

typedef struct ldr_cell {
    int bytes, output_shift, input_shift;
} ldr_cell;

LDR_ELEMENTWISE ldr_cell ldr_cell_of(ldr_codec codec) {
    switch (codec) {
#define X(name, ...)                   \
    case LDR_CODEC_##name: {           \
        ldr_cell cell = {__VA_ARGS__}; \
        return cell;                   \
    }
        LDR_CODECS(X)
#undef X
    default: {
        ldr_cell byte = {1, 0, 0};
        return byte;
    }
    }
}

/* The vector code takes only fp32. A GPU is sent scales as they are stored. */
typedef enum ldr_scale_form {
    LDR_SCALES_F32,
    LDR_SCALES_F16,
    LDR_SCALES_BF16,
    LDR_SCALES_E8M0,
    LDR_SCALES_E4M3 /* each is divided by `divisor` */
} ldr_scale_form;

static inline int64_t ldr_scale_bytes(ldr_scale_form form) {
    return form == LDR_SCALES_F32 ? 4 : form <= LDR_SCALES_BF16 ? 2 : 1;
}

/* What a scaled codec needs beside its cells. The value at (output, input) is
 *
 *     (level - zero) * scale
 *
 * with each step rounded to fp32. Its level is the number in its cell, or levels[that number]. Its
 * scale and its zero are at the same place in their arrays: see ldr_scale_index. */
typedef struct ldr_scales {
    union {
        const float *scales;
        const uint8_t *stored_scales; /* for the other forms */
    };
    const float *zeros;        /* NULL if every one is `zero`, plus its zero_bytes if any */
    const uint8_t *zero_bytes; /* NULL for the vector code */
    const int32_t *groups;     /* of each input from first_input; NULL for input / group_inputs */
    const float *levels;       /* 16, for the two codecs of nibbles; may be NULL */
    int64_t first;             /* the index of scales[0]: the arrays hold a part of the matrix */
    uint32_t block_outputs, group_inputs;
    uint32_t block_stride, group_stride; /* one of them is 1 */
    uint32_t count, input_count;         /* the lengths of scales and of groups */
    int32_t first_input;
    float zero, divisor;
    uint8_t form; /* an ldr_scale_form */
} ldr_scales;

/* Where a copy's element (0, 0) lies in the packed matrix, whose sides are below 2^31. */
typedef struct ldr_decoding {
    const ldr_scales *scales; /* NULL for ggml's blocks */
    int32_t output, input;
    int16_t output_step, input_step; /* the copy takes every so-many-th */
    uint8_t codec;                   /* an ldr_codec; NONE if the source is not packed */
    bool transposed;                 /* the copy's rows are inputs, and its columns outputs */
} ldr_decoding;

/* The cell of the copy's `index`-th output or input, counted from that of its first. Where a cell
 * holds only one, the source's stride already skips those that the copy does not take. */
LDR_ELEMENTWISE int64_t ldr_cell_index(const ldr_decoding *decoding, ldr_cell cell, bool of_output,
                                       int64_t index) {
    int shift = of_output ? cell.output_shift : cell.input_shift;
    int64_t first = of_output ? decoding->output : decoding->input;
    int64_t step = !shift ? 1 : of_output ? decoding->output_step : decoding->input_step;
    return ((first + index * step) >> shift) - (first >> shift);
}

#endif
