/* Fills memory with outputs of a model: compiles them, runs the pipeline, and answers for
 * overflows. One fill serves one public call, over any number of runs. */
#ifndef LDR_LOAD_FILL_H
#define LDR_LOAD_FILL_H

#include "host/load/factors.h"
#include "host/load/view.h"

/* Bytes of one output, from `offset` on, wanted in `target`. */
typedef struct ldr_request {
    size_t output;
    uint64_t offset;
    ldr_target target;
    const ldr_view *view; /* if set, this view of a raw output is wanted instead */
} ldr_request;

/* The scales of an encoded tensor's first rows, until they are asked for. */
typedef struct ldr_kept_scales {
    float *values;
    int64_t rows;
} ldr_kept_scales;

typedef struct ldr_fill {
    const ldr_bound_outputs *bound;
    const ldr_settings *settings;
    const ldr_warnings *warnings;
    ldr_pipeline *pipeline;
    ldr_factor_store factors;
    bool *overflowed; /* one per output */
    size_t overflow_count;
    ldr_kept_scales *scales; /* one per output, once anything is encoded */
    size_t cores;            /* likewise set then */
} ldr_fill;

/* Free it after a failure too. `ring_bytes` is as in ldr_pipeline_options. */
ldr_status ldr_fill_init(ldr_fill *fill, const ldr_bound_outputs *bound,
                         const ldr_settings *settings, const ldr_warnings *warnings,
                         uint64_t ring_bytes, ldr_error *error);
ldr_status ldr_fill_run(ldr_fill *fill, const ldr_request *requests, size_t count,
                        ldr_progress *progress, ldr_error *error);
/* Counts an overflow of `what`, and fails or warns as the settings say. */
ldr_status ldr_fill_overflowed(ldr_fill *fill, const char *what, ldr_dtype dtype, ldr_error *error);
/* The same, but of an output that is encoded, a request means bytes of its matrix of fp32. */
ldr_status ldr_fill_values(ldr_fill *fill, const ldr_request *requests, size_t count,
                           ldr_progress *progress, ldr_error *error);
void ldr_fill_free(ldr_fill *fill);

#endif
