/* Progress of one public call, which may take several runs of the pipeline. */
#ifndef LDR_BASE_PROGRESS_H
#define LDR_BASE_PROGRESS_H

#include "host/base/error.h"

typedef struct ldr_progress {
    ldr_progress_fn report; /* may be NULL */
    void *context;
    uint64_t done, total;
} ldr_progress;

/* Adds `bytes` and tells the caller, who may cancel. `progress` may be NULL. */
static inline ldr_status ldr_progress_add(ldr_progress *progress, uint64_t bytes,
                                          ldr_error *error) {
    if (!progress)
        return LDR_OK;
    progress->done += bytes;
    if (progress->report && !progress->report(progress->context, progress->done, progress->total))
        return ldr_fail(error, LDR_ERROR_CANCELLED, "cancelled");
    return LDR_OK;
}

static inline bool ldr_progress_stand_still(void *outer, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return ldr_progress_add(outer, 0, NULL) == LDR_OK;
}

/* For work on the side: `outer` does not advance, but can cancel it. */
static inline ldr_progress ldr_progress_still(ldr_progress *outer) {
    return (ldr_progress){.report = ldr_progress_stand_still, .context = outer};
}

#endif
