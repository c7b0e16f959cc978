/* Streams a schedule through workers: decides how each file is read, and by how many. */
#ifndef LDR_LOAD_DISPATCH_H
#define LDR_LOAD_DISPATCH_H

#include "host/device/ring.h"
#include "host/load/spool.h"
#include "host/load/worker.h"

/* Slots beyond the threads, so that a worker need not wait for the upload that it just queued. */
enum { LDR_SPARE_SLOTS = 4 };

/* What stays the same from one run to the next. */
struct ldr_pipeline {
    ldr_pipeline_options options;
    size_t cores;
    ldr_ring ring;
    size_t slot_bytes, slot_count;
    ldr_uploader *uploader; /* made by the first run that has a GPU target */
    ldr_checker *checker;
    int band_depth; /* see ldr_pipeline_begin_bands */
    ldr_spool spool;
    ldr_profile profile;
};

static inline char *ldr_slot_at(const ldr_pipeline *pipeline, size_t slot) {
    return pipeline->ring.data + slot * pipeline->slot_bytes;
}

/* Runs transfers that all have a source and are in range. Uploads may still be pending after it. */
ldr_status ldr_dispatch(ldr_pipeline *pipeline, ldr_transfers *transfers, ldr_run_targets *run,
                        ldr_progress *progress, ldr_error *error);
/* Reads and checks the rest of the digests that are worth completing. */
ldr_status ldr_dispatch_last_checks(ldr_pipeline *pipeline, ldr_progress *progress,
                                    ldr_error *error);

#endif
