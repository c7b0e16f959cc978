/* Operands are the arrays in host memory that a copy reads beside its source, such as an adapter's
 * factors. Every chunk of a tensor needs them, so they go to its GPU once, ahead of the chunks.
 *
 * A GPU has a bounded space for them. A run whose operands exceed it is cut into waves:
 *
 *     send operands | stream their tensors | send the next operands | stream ...
 */
#ifndef LDR_LOAD_OPERANDS_H
#define LDR_LOAD_OPERANDS_H

#include "host/load/dispatch.h"

/* ldr_dispatch, for transfers of which some may go to GPUs. */
ldr_status ldr_dispatch_in_waves(ldr_pipeline *pipeline, ldr_transfers *transfers,
                                 ldr_run_targets *run, ldr_progress *progress, ldr_error *error);

#endif
