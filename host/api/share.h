/* Weights as a message: the outputs, where each tensor lies, and one descriptor per block. */
#ifndef LDR_API_SHARE_H
#define LDR_API_SHARE_H

#include "host/api/handles.h"

/* The last step of a shareable load: writes down once what every client is told. */
ldr_status ldr_weights_make_table(ldr_weights *weights, ldr_error *error);

/* Maps what ldr_weights_share sent, and fills all of `weights` but the report and the lease. The
 * message's "report" is changed to name GPUs by this process's ordinals. `stated` is its dtype
 * option. */
ldr_status ldr_weights_receive(json_t *message, const int *descriptors, size_t descriptor_count,
                               ldr_dtype stated, ldr_weights *weights, ldr_error *error);

/* For weights that were attached with a table: fills the outputs of `described`, which is zeroed,
 * and which ldr_weights_free frees after a failure too. */
ldr_status ldr_weights_read_outputs(const ldr_weights *weights, ldr_weights *described,
                                    ldr_error *error);

#endif
