/* Turns outputs into transfers. Each function appends those of one tensor, whose rows and columns
 * are the tensor's own, and proves that they write each of its bytes exactly once. */
#ifndef LDR_PLAN_COMPILE_H
#define LDR_PLAN_COMPILE_H

#include "host/plan/bound_outputs.h"
#include "host/plan/transfer.h"

/* A LoRA delta's factors in host memory. */
typedef struct ldr_factors {
    const float *inputs;  /* A, as [r, in] */
    const float *outputs; /* B, transposed: [r, out] */
    const float *gains;   /* DoRA: [out]; else NULL */
} ldr_factors;

/* `factors` has one entry per delta of the binding, filled for those that this tensor has. */
ldr_status ldr_compile_tensor(const ldr_binding *binding, const ldr_layout_tensor *tensor,
                              ldr_position position, ldr_dtype dtype, const ldr_factors *factors,
                              size_t target, ldr_transfers *transfers, ldr_error *error);
ldr_status ldr_compile_stored(const ldr_stored *stored, ldr_dtype dtype, bool transposed,
                              size_t target, ldr_transfers *transfers, ldr_error *error);
/* For an output that is encoded, these give its matrix of fp32. */
ldr_status ldr_compile_output(const ldr_bound_outputs *bound, size_t output,
                              const ldr_factors *factors, size_t target, ldr_transfers *transfers,
                              ldr_error *error);

#endif
