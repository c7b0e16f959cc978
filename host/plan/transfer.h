/* The compiled form of a load: a flat list of strided copies from sources to targets. */
#ifndef LDR_PLAN_TRANSFER_H
#define LDR_PLAN_TRANSFER_H

#include "host/formats/checkpoint.h"

/* One ldr_copy with offsets in place of its two pointers. Never empty. The update's factors are in
 * host memory. Transfers of one list may read the same bytes, but never write the same bytes. */
typedef struct ldr_transfer {
    const ldr_source *source; /* NULL to write zeros, over a range that is then contiguous */
    uint64_t source_offset;   /* bytes */
    size_t target;            /* position in the run's targets */
    uint64_t target_offset;   /* bytes */
    ldr_copy copy;            /* with NULL pointers */
    /* For a copy that decodes, the matrix. The pipeline reads its scales. */
    const struct ldr_packed *packed;
} ldr_transfer;

typedef LDR_LIST(ldr_transfer) ldr_transfers;

/* The transfer that reads a piece of a stored tensor, or decodes it. It has no destination yet. */
ldr_transfer ldr_transfer_of_piece(const ldr_stored *stored, const ldr_piece *piece);
/* The part of a transfer that starts at (row, column) and has that many rows and columns. */
ldr_transfer ldr_transfer_slice(const ldr_transfer *transfer, int64_t row, int64_t rows,
                                int64_t column, int64_t columns);
/* The same transfer with its rows and columns exchanged. */
ldr_transfer ldr_transfer_swapped(const ldr_transfer *transfer);
/* Replaces the item at `index`, which is `whole` either way round, with the first half of its rows,
 * and appends the rest. A half of more than `multiple` rows is rounded down to a multiple of it.
 * `whole` has two rows or more, and lies outside the list. */
ldr_status ldr_transfers_halve(ldr_transfers *transfers, size_t index, const ldr_transfer *whole,
                               int64_t multiple, ldr_error *error);
/* The copy of a run of bytes, with NULL pointers. */
ldr_copy ldr_copy_of_bytes(uint64_t bytes);

#endif
