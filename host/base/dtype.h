/* Element types. */
#ifndef LDR_BASE_DTYPE_H
#define LDR_BASE_DTYPE_H

#include "kernels/copy.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum ldr_dtype {
    LDR_DTYPE_NONE, /* unknown; as a setting, "auto" */
    LDR_F16,
    LDR_BF16,
    LDR_F32,
    LDR_F64,
    LDR_BOOL,
    LDR_U8,
    LDR_I8,
    LDR_U16,
    LDR_I16,
    LDR_U32,
    LDR_I32,
    LDR_U64,
    LDR_I64,
    LDR_C64,
    LDR_F8_E4M3,
    LDR_F8_E5M2,
    LDR_F8_E8M0,
    LDR_F8_E4M3FNUZ,
    LDR_F8_E5M2FNUZ,
    LDR_F6_E2M3,
    LDR_F6_E3M2,
    LDR_F4,
/* ggml's blocks, LDR_Q8_0 and so on. They run along the last axis. */
#define X(name, ...) LDR_##name,
    LDR_BLOCK_CODECS(X)
#undef X
        LDR_DTYPE_COUNT
} ldr_dtype;

typedef struct ldr_dtype_info {
    const char *name;       /* safetensors', or ggml's for its blocks */
    const char *torch_name; /* after "torch."; NULL if there is none */
    uint32_t block_elements, block_bytes;
    ldr_element element; /* what the kernels move: one element, or one byte of a packed type */
    ldr_codec codec;     /* of ggml's blocks; else NONE */
} ldr_dtype_info;

const ldr_dtype_info *ldr_dtype_of(ldr_dtype dtype);
/* From that name, or from PyTorch's with or without "torch.". NONE if unknown. */
ldr_dtype ldr_dtype_named(const char *name);
ldr_dtype ldr_dtype_from_torch(const char *name);

/* Floats of 16 bits or more. */
static inline bool ldr_dtype_castable(ldr_dtype dtype) {
    return dtype >= LDR_F16 && dtype <= LDR_F64;
}

/* False if a size is negative, the tensor exceeds LDR_MAX_BYTES, or it ends inside a block.
 * With ggml's blocks, each row must end with one. */
bool ldr_shape_bytes(ldr_dtype dtype, const int64_t *shape, int ndim, uint64_t *bytes);

/* Plans see every tensor as a matrix: its last axis is the columns, and the others are the rows.
 * A vector or a scalar is one column, and so are the bytes of a packed type. For ggml's blocks,
 * the columns are a row's bytes. */
typedef struct ldr_extent {
    int64_t rows, columns;
} ldr_extent;

/* For a shape that ldr_shape_bytes accepts. An empty tensor has no rows. */
ldr_extent ldr_matrix_extent(ldr_dtype dtype, const int64_t *shape, int ndim);

#endif
