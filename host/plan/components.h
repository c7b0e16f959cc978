/* A layout tensor whose weights stay packed is held as its components: values, scales and so on.
 * Their transfers follow from those that would decode it. Each of those moves a rectangle of a
 * packed matrix, and so, if it is cut on the grain, a rectangle of each component. */
#ifndef LDR_PLAN_COMPONENTS_H
#define LDR_PLAN_COMPONENTS_H

#include "host/plan/bound_outputs.h"
#include "host/plan/transfer.h"

/* The first packed matrix that the tensor has any of; NULL if it has none. */
const ldr_packed *ldr_packed_in(const ldr_binding *binding, const ldr_layout_tensor *tensor);

/* Adds the components of an output whose tensor is packed. With a NULL `bound`, it only checks. */
ldr_status ldr_add_components(ldr_bound_outputs *bound, const ldr_binding *binding,
                              ldr_output decoded, ldr_output_source made_of, ldr_error *error);

/* As ldr_compile_output, for an output that has a component. */
ldr_status ldr_compile_component(const ldr_bound_outputs *bound, size_t output, size_t target,
                                 ldr_transfers *transfers, ldr_error *error);

#endif
