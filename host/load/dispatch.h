/* Streams a schedule through reader threads: decides how each file is read, and by how many. */
#ifndef LDR_LOAD_DISPATCH_H
#define LDR_LOAD_DISPATCH_H

#include "host/load/worker.h"

/* Slots beyond the threads, so that a reader need not wait for the upload that it just queued. */
enum { LDR_SPARE_SLOTS = 4 };

/* What stays the same from one run to the next. */
typedef struct ldr_pipeline_state {
    ldr_pipeline_options options;
    size_t cores;
    char *ring;
    size_t slot_bytes, slot_count;
    ldr_profile profile;
} ldr_pipeline_state;

/* Runs transfers that all have a source and are in range. Uploads may still be pending after it. */
ldr_status ldr_dispatch(ldr_pipeline_state *state, ldr_transfers *transfers, ldr_run_targets *run,
                        ldr_progress *progress, ldr_error *error);

#endif
