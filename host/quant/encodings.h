/* The table of encodings: which stored tensors make a packed matrix, and at what shapes. */
#ifndef LDR_QUANT_ENCODINGS_H
#define LDR_QUANT_ENCODINGS_H

#include "host/quant/config.h"

/* If `values` holds a matrix's packed values, finds the rest of it and checks it against the
 * configuration. Otherwise *packed is NULL. All that it makes is in the arena. */
ldr_status ldr_find_packed(const ldr_checkpoint *checkpoint, const ldr_quantisation *quantisation,
                           const ldr_stored *values, ldr_arena *arena, ldr_packed **packed,
                           ldr_error *error);

#endif
