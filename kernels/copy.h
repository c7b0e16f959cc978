/* The one kernel: a strided copy of a matrix, with optional decoding, cast and low-rank update.
 * The reference, the vector code and the CUDA code give the same bits. */
#ifndef LDR_KERNELS_COPY_H
#define LDR_KERNELS_COPY_H

#include "kernels/packing.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ldr_element {
    LDR_ELEMENT_F16,
    LDR_ELEMENT_BF16,
    LDR_ELEMENT_F32,
    LDR_ELEMENT_F64,
    LDR_ELEMENT_BITS8,
    LDR_ELEMENT_BITS16,
    LDR_ELEMENT_BITS32,
    LDR_ELEMENT_BITS64
} ldr_element;

static inline int64_t ldr_element_bytes(ldr_element element) {
    static const int64_t bytes[] = {2, 2, 4, 8, 1, 2, 4, 8};
    return bytes[element];
}

/* Distances between neighbours, in elements. Never negative. */
typedef struct ldr_strides {
    int64_t row, column;
} ldr_strides;

/* Element (i, j) becomes, with each step rounded to fp32:
 *
 *     sum = 0;  for k in 0..rank-1:  sum = fma(row_factors(i, k), column_factors(j, k), sum)
 *     value = (source(i, j) + sum * scale) * (row_gains(i) * column_gains(j))
 *
 * Factor (i, k) is at factors[i + k * pitch]. The two axes are alike, so a copy can swap them. */
typedef struct ldr_update {
    int64_t rank; /* 0 for no update */
    const float *row_factors, *column_factors;
    int64_t row_pitch, column_pitch;
    const float *row_gains, *column_gains; /* NULL for none */
    float scale;
} ldr_update;

/* With equal element types and no update, bits move unchanged. Otherwise both types are floats,
 * the value passes through fp32 as in PyTorch, and it is rounded to nearest even. The destination
 * is aligned to its element, and the source need not be. Source strides may be 0.
 *
 * A packed source is first decoded to fp32. Its type is then BITS8, it starts at the cell that
 * holds element (0, 0), and its strides are the bytes between neighbouring cells. */
typedef struct ldr_copy {
    const void *source;
    void *destination;
    int64_t rows, columns;
    ldr_strides source_strides, destination_strides;
    ldr_element source_type, destination_type;
    ldr_update update;
    ldr_decoding decoding;
} ldr_copy;

static inline int64_t ldr_byte_offset(ldr_strides strides, ldr_element type, int64_t row,
                                      int64_t column) {
    return (row * strides.row + column * strides.column) * ldr_element_bytes(type);
}

/* Whether an element's value depends on its row and column, so that the shape must be kept. */
static inline bool ldr_copy_needs_shape(const ldr_copy *copy) {
    return copy->update.rank > 0 || copy->decoding.codec != LDR_CODEC_NONE;
}

/* Bytes from the start of the source to the element, or to its cell. */
int64_t ldr_source_offset(const ldr_copy *copy, int64_t row, int64_t column);
/* The rows of the source: fewer than the copy's if a cell holds several. */
int64_t ldr_source_rows(const ldr_copy *copy);
/* How many of the copy's rows lie in the first `source_rows` of those. */
int64_t ldr_rows_within(const ldr_copy *copy, int64_t source_rows);

/* Bytes from the first to the end of the last element: of one row in the source, of all rows in the
 * source, and in the target. */
uint64_t ldr_row_span(const ldr_copy *copy);
uint64_t ldr_source_span(const ldr_copy *copy);
uint64_t ldr_target_span(const ldr_copy *copy);
uint64_t ldr_bytes_written(const ldr_copy *copy);

/* The part that starts at (row, column) and has that many rows and columns. NULL stays NULL. */
ldr_copy ldr_copy_part(const ldr_copy *copy, int64_t row, int64_t rows, int64_t column,
                       int64_t columns);
/* The copy that reads rows 0, step, 2 * step, ... of the source, `rows` of them, and has no update.
 */
ldr_copy ldr_copy_stepped(const ldr_copy *copy, int64_t step, int64_t rows);
/* The same copy with its rows and columns exchanged. */
ldr_copy ldr_copy_swapped(const ldr_copy *copy);

/* Each returns true if a finite source value became infinite. */
bool ldr_copy_reference(const ldr_copy *copy);
/* The fastest code that this processor runs. */
bool ldr_copy_cpu(const ldr_copy *copy);

#ifdef __cplusplus
}
#endif
#endif
