/* The tensors that a load holds, and what each is made of. It involves no device. */
#ifndef LDR_PLAN_BOUND_OUTPUTS_H
#define LDR_PLAN_BOUND_OUTPUTS_H

#include "host/formats/outputs.h"
#include "host/plan/binding.h"

/* An output is a layout's tensor at a position or, in the raw layout, a stored tensor. */
typedef struct ldr_output_source {
    const ldr_layout_tensor *tensor;
    ldr_position position;
    const ldr_stored *stored;
} ldr_output_source;

typedef struct ldr_bound_outputs {
    ldr_arena arena;
    const ldr_binding *binding;
    ldr_outputs outputs;
    ldr_output_source *made_of; /* one per output */
    uint64_t bytes;             /* of all outputs but aliases */
    ldr_dtype dtype;            /* of most of the model; NONE if no family is known */
} ldr_bound_outputs;

/* Free it after a failure too. */
ldr_status ldr_bind_outputs(const ldr_binding *binding, const ldr_settings *settings,
                            ldr_registry *registry, ldr_bound_outputs *bound, ldr_error *error);
void ldr_bound_outputs_free(ldr_bound_outputs *bound);

#endif
