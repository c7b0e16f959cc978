/* The tensors that a load holds, and what each is made of. It involves no device. */
#ifndef LDR_PLAN_BOUND_OUTPUTS_H
#define LDR_PLAN_BOUND_OUTPUTS_H

#include "host/formats/outputs.h"
#include "host/plan/binding.h"

/* A layout's tensor that is quantised on the way: a matrix of fp32, and the part that is encoded.
 */
typedef struct ldr_encoded {
    ldr_encoding_job job;  /* with NULL pointers */
    ldr_position position; /* at which the tensor is that matrix */
    size_t codes;          /* the output that holds them; any scales are the next */
} ldr_encoded;

/* An output is a layout's tensor at a position, unless one of the other fields says otherwise. */
typedef struct ldr_output_source {
    const ldr_layout_tensor *tensor;
    ldr_position position;
    /* That tensor, whole. The raw layout has it always, and beside it `tensor` where an adapter may
     * change the values. */
    const ldr_stored *stored;
    const ldr_component *component; /* that component of the packed tensor */
    const ldr_encoded *encoded;     /* its codes or scales */
} ldr_output_source;

typedef struct ldr_bound_outputs {
    ldr_arena arena;
    const ldr_binding *binding;
    ldr_outputs outputs;
    ldr_output_source *made_of; /* one per output */
    uint64_t bytes;             /* of all outputs but aliases */
    ldr_dtype dtype;            /* of most of the model; NONE if no family is known */
    ldr_map made; /* small stored tensors that the planner has made, by their content */
} ldr_bound_outputs;

/* Free it after a failure too. */
ldr_status ldr_bind_outputs(const ldr_binding *binding, const ldr_settings *settings,
                            ldr_registry *registry, const ldr_warnings *warnings,
                            ldr_bound_outputs *bound, ldr_error *error);
void ldr_bound_outputs_free(ldr_bound_outputs *bound);

/* For the steps of ldr_bind_outputs. A NULL name or shape means that memory ran out. */
ldr_status ldr_add_output(ldr_bound_outputs *bound, ldr_output output, ldr_output_source made_of,
                          ldr_error *error);

#endif
