/* Where each weight sits in the tensors of a layout, for any tensor-parallel position. Reading a
 * checkpoint and filling a load use the same map, which is why any layout converts to any other. */
#ifndef LDR_LAYOUT_LAYOUT_H
#define LDR_LAYOUT_LAYOUT_H

#include "host/model/schema.h"

/* One tensor of a layout: weights that follow each other along their rows. */
typedef struct ldr_layout_tensor {
    const char *name;
    const ldr_weight **members;
    size_t count;
    bool transposed; /* held as [columns, rows] */
    bool interleaved;
} ldr_layout_tensor;

typedef struct ldr_packing {
    ldr_layout_tensor *packs; /* in the order of the weights */
    size_t count;
} ldr_packing;

/* For the fused, hf or parts layout. `tied` is whether the head is the embedding's matrix. */
ldr_status ldr_packing_build(const ldr_schema *schema, ldr_layout layout, bool tied,
                             ldr_arena *arena, ldr_packing *packing, ldr_error *error);

typedef struct ldr_position {
    int index, count; /* t of tp */
} ldr_position;

#define LDR_UNSPLIT ((ldr_position){0, 1})

/* The rectangle of a weight that one position holds, and where. Its rows form `runs` runs of
 * run_rows each, and run u starts at row first_row + u * step of the pack. Rows of a run past
 * `rows` are padding. */
typedef struct ldr_slice {
    int64_t row, rows, column, columns;
    int64_t runs, run_rows, first_row, step;
} ldr_slice;

/* Whether the model splits that way; the rest need it to. */
ldr_status ldr_check_split(const ldr_schema *schema, int tp, int pp, ldr_error *error);
bool ldr_weight_splits(const ldr_weight *weight, int tp);
ldr_slice ldr_slice_of(const ldr_layout_tensor *pack, size_t member, ldr_position position);
/* The pack's rows and columns at any position, before it is transposed. */
ldr_extent ldr_pack_extent(const ldr_layout_tensor *pack, int tp);
/* Its shape as a tensor; returns the number of axes. */
int ldr_pack_shape(const ldr_layout_tensor *pack, int tp, int64_t shape[2]);

#endif
