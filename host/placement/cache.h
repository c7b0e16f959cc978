/* The key/value cache that --context and --batch ask room for. */
#ifndef LDR_PLACEMENT_CACHE_H
#define LDR_PLACEMENT_CACHE_H

#include "host/plan/bound_outputs.h"

/* Sets, for each layer, what one rank keeps. Without --context it leaves `bytes` as they are. */
ldr_status ldr_cache_bytes(const ldr_bound_outputs *bound, const ldr_settings *settings,
                           uint64_t *bytes, ldr_error *error);

#endif
