/* The live model's modules, for a family that does not list them: each start of a tensor's name is
 * one, and its block says what it is. */
#ifndef LDR_PLACEMENT_MODULES_H
#define LDR_PLACEMENT_MODULES_H

#include "host/plan/binding.h"

/* The tensors under the names that the modules have: transformers' own, or the hf ones for a family
 * that lists its modules. */
ldr_status ldr_live_tensors(const ldr_binding *binding, ldr_arena *arena, ldr_layout_tensors *live,
                            ldr_error *error);

typedef struct ldr_derived_module {
    const char *type;
    int64_t layer, width_in, width_out; /* -1 where there is none */
} ldr_derived_module;

/* The module that the first `length` bytes of a weight's name are. `weight` may be NULL. */
ldr_derived_module ldr_derive_module(const ldr_weight *weight, const char *name, size_t length);

/* How much of a tensor's name is its key in a device map: its layer, or else the outermost module
 * that does not hold the layers. `layered` is any tensor in a layer. */
size_t ldr_unit_module(const ldr_layout_tensor *tensor, const ldr_layout_tensor *layered);

#endif
