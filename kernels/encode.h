/* Quantises rows of fp32, with the arithmetic of each format's own tool. */
#ifndef LDR_KERNELS_ENCODE_H
#define LDR_KERNELS_ENCODE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum ldr_encoder {
    LDR_ENCODER_NONE,
    LDR_ENCODER_FP8_ROWS,   /* E4M3, and a scale for each row */
    LDR_ENCODER_FP8_BLOCKS, /* E4M3, and a scale for each square of LDR_FP8_BLOCK */
    LDR_ENCODER_Q8_0,
    LDR_ENCODER_Q4_0
} ldr_encoder;

enum { LDR_FP8_BLOCK = 128 };

/* Of each row, only `columns` from `first_column` on are encoded, but a row's scale is that of its
 * whole width. Rows and columns are whole blocks. Codes and scales are written densely. */
typedef struct ldr_encoding_job {
    ldr_encoder encoder;
    const float *values;
    int64_t rows, width;
    int64_t first_column, columns;
    uint8_t *codes;
    float *scales; /* unused for ggml's blocks */
} ldr_encoding_job;

/* Each returns false if a value is not finite, or too large for the format's scale. */
bool ldr_encode_reference(const ldr_encoding_job *job);
/* The fastest code that this processor runs. */
bool ldr_encode_cpu(const ldr_encoding_job *job);

#endif
