/* Which floats a cast of the raw layout must leave alone: scales, zero points, and packed values
 * that are labelled as floats. The encoding may be unknown, so names and dtypes decide. */
#ifndef LDR_QUANT_UNCAST_H
#define LDR_QUANT_UNCAST_H

#include "host/formats/checkpoint.h"

/* Sets one flag for each tensor. `quantised` is whether a configuration says so. False when memory
 * runs out. */
bool ldr_find_uncast(const ldr_checkpoint *checkpoint, bool quantised, bool *uncast);

#endif
