/* Which part of each weight a rank holds, and where that lies in its tensor. */
#ifndef LDR_LAYOUT_SLICE_H
#define LDR_LAYOUT_SLICE_H

#include "host/layout/layout.h"

typedef struct ldr_position {
    int index, count; /* t of tp */
    int ep;           /* divides the count */
} ldr_position;

#define LDR_UNSPLIT ((ldr_position){0, 1, 1})

/* The rectangle of a weight's sheet that one position holds. Its rows form `runs` runs of run_rows
 * each, and run u starts at row first_row + u * step of the tensor's sheet. Rows of a run past
 * `rows` are padding.
 *
 * With 8 query heads and 4 key/value heads, position 1 of 2 holds q4..q7, k2, k3, v2 and v3:
 *
 *     joined        q4 q5 q6 q7 k2 k3 v2 v3      k: 1 run of 2 heads, from head 4
 *     interleaved   q4 q5 k2 v2 q6 q7 k3 v3      k: 2 runs of 1 head, from head 2, step 4 */
typedef struct ldr_slice {
    int64_t row, rows, column, columns;
    int64_t runs, run_rows, first_row, step;
    uint32_t flags;     /* the member's */
    int64_t group_rows; /* the member's */
} ldr_slice;

/* A tensor at one position. */
typedef struct ldr_geometry {
    const ldr_layout_tensor *tensor;
    ldr_position position;       /* within one sheet */
    int64_t first_sheet, sheets; /* with no sheets, the position lacks the tensor */
    bool stacked;                /* the sheets are its first axis */
    ldr_extent extent;           /* of one sheet, before it is transposed */
    /* In the tensor's matrix (see ldr_matrix_extent), the weights' rows are the columns. */
    bool turned;
    int64_t runs;
    size_t next_member; /* these two are ldr_next_slice's */
    int64_t next_row;
} ldr_geometry;

/* Whether the model splits that way; the rest need it to. */
ldr_status ldr_check_split(const ldr_schema *schema, int tp, int pp, int ep, ldr_error *error);
bool ldr_weight_splits(const ldr_weight *weight, int tp, int ep);

ldr_geometry ldr_geometry_of(const ldr_layout_tensor *tensor, ldr_position position);
/* The slices of the members, one after another. */
ldr_slice ldr_next_slice(ldr_geometry *geometry);
/* Returns the number of axes. */
int ldr_geometry_shape(const ldr_geometry *geometry, int64_t shape[LDR_MAX_WEIGHT_AXES + 1]);
uint64_t ldr_geometry_elements(const ldr_geometry *geometry);
/* The axis that tensor-parallel ranks divide; -1 if each has all of it. */
int ldr_split_axis(const ldr_layout_tensor *tensor);
int64_t ldr_fewest_groups(const ldr_layout_tensor *tensor);

/* Rows of a tensor's sheet: `first`, first + step, and so on. */
typedef struct ldr_row_run {
    int64_t first, step;
} ldr_row_run;

/* Where the weight's rows `row`, row + stride, ... lie. It cuts *count back to those that are
 * evenly spaced there. */
ldr_row_run ldr_slice_rows(const ldr_slice *slice, int64_t row, int64_t stride, int64_t *count);

#endif
