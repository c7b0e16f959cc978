/* Transfers that decode may need scales, which lie elsewhere in the files. All of a large model's
 * would take gigabytes, so they are read in waves of a bounded size:
 *
 *     read scales | stream their matrices | read the next scales | stream ...
 */
#ifndef LDR_LOAD_SCALES_H
#define LDR_LOAD_SCALES_H

#include "host/load/pipeline.h"

/* Runs transfers that have all that they need. */
typedef ldr_status (*ldr_run_fn)(ldr_pipeline *pipeline, ldr_transfers *transfers,
                                 ldr_target *targets, size_t target_count, ldr_progress *progress,
                                 ldr_error *error);

/* Runs any transfers through `run`. `wave_bytes` is 0 for the default. */
ldr_status ldr_run_with_scales(ldr_run_fn run, size_t wave_bytes, ldr_pipeline *pipeline,
                               ldr_transfers *transfers, ldr_target *targets, size_t target_count,
                               ldr_progress *progress, ldr_error *error);

#endif
