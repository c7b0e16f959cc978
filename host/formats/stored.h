/* How readers add tensors to a checkpoint. These keep the guarantees of ldr_stored. */
#ifndef LDR_FORMATS_STORED_H
#define LDR_FORMATS_STORED_H

#include "host/formats/checkpoint.h"

/* Consecutive elements of a tensor's dtype. */
typedef struct ldr_run {
    const ldr_source *source;
    uint64_t offset; /* bytes */
    int64_t elements;
} ldr_run;

/* In each, `tensor` gives the name, file, dtype, shape, shard and flags. Its name and shape are
 * copied, and the new tensor is the last of checkpoint->tensors. */

/* A tensor whose element 0 is at byte `offset` and that may not reach past byte `end`. `strides`
 * has one entry per axis, in elements; NULL means row-major and contiguous. */
ldr_status ldr_stored_add_view(ldr_checkpoint *checkpoint, const ldr_stored *tensor,
                               const ldr_source *source, uint64_t offset, uint64_t end,
                               const int64_t *strides, ldr_error *error);
/* A tensor whose elements, in row-major order, are those of the runs. */
ldr_status ldr_stored_add_runs(ldr_checkpoint *checkpoint, const ldr_stored *tensor,
                               const ldr_run *runs, size_t count, ldr_error *error);
/* A tensor whose pieces the caller has made and checked. They must outlive the checkpoint's use,
 * as they do in its arena. */
ldr_status ldr_stored_add(ldr_checkpoint *checkpoint, const ldr_stored *tensor, ldr_error *error);

#endif
