/* Model-parallel ranks each save the norms whole, which shows whether their files belong together.
 */
#ifndef LDR_CHECKPOINT_REPEATS_H
#define LDR_CHECKPOINT_REPEATS_H

#include "host/formats/checkpoint.h"

/* Fails with LDR_ERROR_MODEL if a tensor that every shard repeats differs between two of them.
 * Unless `culprit` is NULL, it then receives that of the later shard. */
ldr_status ldr_check_repeats(const ldr_checkpoint *checkpoint, const ldr_stored **culprit,
                             ldr_error *error);

#endif
