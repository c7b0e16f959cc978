/* Fills views from tensors that are already in host memory, such as a server's. */
#ifndef LDR_LOAD_FROM_MEMORY_H
#define LDR_LOAD_FROM_MEMORY_H

#include "host/load/fill.h"

/* `fill` has only its settings and warnings; free it afterwards. Each request has a view, its
 * output is a position in `tensors`, and its target is also at its own position in `targets`. */
ldr_status ldr_fill_from_memory(ldr_fill *fill, const ldr_tensor *tensors,
                                const ldr_request *requests, ldr_target *targets, size_t count,
                                ldr_progress *progress, ldr_error *error);

#endif
