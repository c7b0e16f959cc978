/* The tensors that a load holds, and what each is made of. It involves no device. */
#ifndef LDR_PLAN_BOUND_OUTPUTS_H
#define LDR_PLAN_BOUND_OUTPUTS_H

#include "host/plan/binding.h"
#include "host/plan/outputs.h"

/* An output is a pack at a position or, in the raw layout, a stored tensor. */
typedef struct ldr_recipe {
    const ldr_pack *pack;
    ldr_position position;
    const ldr_stored *stored;
} ldr_recipe;

typedef struct ldr_blueprint {
    ldr_arena arena;
    const ldr_binding *binding;
    ldr_manifest manifest;
    ldr_recipe *recipes; /* one per output */
    uint64_t bytes;      /* of all outputs but aliases */
    ldr_dtype dtype;     /* of most of the model; NONE in the raw layout */
} ldr_blueprint;

/* Free it after a failure too. */
ldr_status ldr_blueprint_build(const ldr_binding *binding, const ldr_settings *settings,
                               ldr_blueprint *blueprint, ldr_error *error);
void ldr_blueprint_free(ldr_blueprint *blueprint);

#endif
