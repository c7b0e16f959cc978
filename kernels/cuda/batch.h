/* What the host passes to the CUDA copy kernel: several copies per launch, as its one argument. */
#ifndef LDR_KERNELS_CUDA_BATCH_H
#define LDR_KERNELS_CUDA_BATCH_H

#include "kernels/copy.h"

#define LDR_CUDA_KERNEL_NAME "ldr_copy_batch"

enum {
    LDR_CUDA_TILE = 64,     /* a block copies a square of this many elements a side */
    LDR_CUDA_THREADS = 256, /* per block, along x */
    LDR_CUDA_BATCH_JOBS = 16
};

enum {
    LDR_JOB_TRANSPOSES = 1 << 0 /* the destination's neighbours lie down the rows */
};

/* An ldr_copy with device addresses. The source's neighbours lie along the columns. */
typedef struct ldr_cuda_job {
    uint64_t source, destination;
    int64_t rows, columns;
    ldr_strides source_steps, destination_steps; /* in bytes */
    uint64_t row_factors, column_factors;
    uint64_t row_gains, column_gains; /* 0 for none */
    uint32_t rank, row_pitch, column_pitch;
    float scale;
    uint32_t target; /* its bit in the overflow flags */
    uint8_t source_type, destination_type;
    uint16_t flags;        /* LDR_JOB_ */
    ldr_decoding decoding; /* its pointer is unused */
    ldr_scales scales;     /* with device addresses */
} ldr_cuda_job;

typedef struct ldr_cuda_batch {
    uint64_t overflow_flags;                 /* 32-bit words */
    uint32_t tile_ends[LDR_CUDA_BATCH_JOBS]; /* job j has the blocks below this, after job j - 1 */
    ldr_cuda_job jobs[LDR_CUDA_BATCH_JOBS];
} ldr_cuda_batch;

/* The compiled kernel, as a fatbin, and the text of the PTX that it was assembled from. */
extern const unsigned char ldr_cuda_image[], ldr_cuda_ptx[];

#endif
