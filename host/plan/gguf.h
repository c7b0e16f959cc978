/* What a plan needs to know of GGUF beyond its layout's rules. */
#ifndef LDR_PLAN_GGUF_H
#define LDR_PLAN_GGUF_H

#include "host/plan/bound_outputs.h"

/* The forms other than the gguf layout that a file's tensors may have, counted from 0: the weights
 * that `wanted` marks, in `layout`. *exists is false past the last. */
ldr_status ldr_gguf_variant(ldr_binding *binding, const ldr_layout_tensors *usual, size_t number,
                            const bool *wanted, ldr_layout_tensors *layout, bool *exists,
                            ldr_error *error);
/* For --format gguf: sets the outputs' metadata, and leaves out of the layout what llama.cpp keeps
 * in another file. */
ldr_status ldr_prepare_gguf(ldr_bound_outputs *bound, ldr_layout_tensors *layout,
                            const ldr_warnings *warnings, ldr_error *error);

#endif
