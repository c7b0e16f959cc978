/* Each band of a tensor that is transposed, or split by columns, wants a part of every stored row.
 * A disk gives those parts alone, but a network cannot, and would send the tensor once for each
 * band. So its bytes are fetched once, into a file without a name, for as long as bands want them.
 */
#ifndef LDR_LOAD_SPOOL_H
#define LDR_LOAD_SPOOL_H

#include "host/load/pipeline.h"

/* Zero it. Without `place` it does nothing. */
typedef struct ldr_spool {
    const char *place; /* its files go in this folder; or beside it, if that is no folder */
    LDR_LIST(struct ldr_spooled *) ranges;
    bool fetching;
} ldr_spool;

/* Turns such transfers to the spool, and fills that through the pipeline. It drops the ranges that
 * these transfers no longer want. */
ldr_status ldr_spool_transfers(ldr_spool *spool, ldr_pipeline *pipeline, ldr_transfers *transfers,
                               ldr_progress *progress, ldr_error *error);
void ldr_spool_free(ldr_spool *spool);

#endif
