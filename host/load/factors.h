/* An adapter's factors in host memory as fp32, loaded when a tensor first needs them. */
#ifndef LDR_LOAD_FACTORS_H
#define LDR_LOAD_FACTORS_H

#include "host/load/pipeline.h"
#include "host/plan/compile.h"

/* Zero it, and set the binding and the warnings. */
typedef struct ldr_factor_store {
    const ldr_binding *binding;
    const ldr_warnings *warnings;
    bool warned;
    ldr_factors *factors;    /* one per delta */
    LDR_LIST(size_t) wanted; /* deltas that have their memory and are still to be read */
    ldr_arena arena;
} ldr_factor_store;

/* Notes the deltas of an output. */
ldr_status ldr_factors_want(ldr_factor_store *store, const ldr_output_source *output,
                            ldr_error *error);
/* Reads what was noted. For DoRA that takes a pass over the weight, to measure its rows. The
 * progress stands still meanwhile, but can cancel. */
ldr_status ldr_factors_load(ldr_factor_store *store, ldr_pipeline *pipeline, ldr_progress *progress,
                            ldr_error *error);
void ldr_factor_store_free(ldr_factor_store *store);

#endif
