/* Fills outputs that are quantised on the way. A scale depends on all of a block, so their values
 * pass through bands of fp32, and threads then encode those. */
#ifndef LDR_LOAD_ENCODE_H
#define LDR_LOAD_ENCODE_H

#include "host/load/fill.h"

/* Every request is for the codes or the scales of an encoded tensor. */
ldr_status ldr_fill_encoded(ldr_fill *fill, const ldr_request *requests, size_t count,
                            ldr_progress *progress, ldr_error *error);

#endif
