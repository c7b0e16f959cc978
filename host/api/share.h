/* Weights as a message: the outputs, where each tensor lies, and one descriptor per block. */
#ifndef LDR_API_SHARE_H
#define LDR_API_SHARE_H

#include "host/api/handles.h"

/* Maps what ldr_weights_share sent, and fills all of `weights` but the report and the lease. The
 * message's "report" is changed to name GPUs by this process's ordinals. */
ldr_status ldr_weights_receive(json_t *message, const int *descriptors, size_t descriptor_count,
                               ldr_weights *weights, ldr_error *error);

#endif
