/* The outputs of a model whose weights stay packed, or are quantised on the way. */
#ifndef LDR_PLAN_QUANTISED_H
#define LDR_PLAN_QUANTISED_H

#include "host/plan/bound_outputs.h"

/* How many outputs a tensor of the layout becomes, at most. */
size_t ldr_outputs_per_tensor(const ldr_binding *binding, const ldr_settings *settings,
                              const ldr_layout_tensor *tensor);

/* Whether the hf layout has a tensor for each expert, even in a family that publishes stacks. A
 * packed expert stays the matrix that it is stored as, and transformers may want them so in FP8. */
bool ldr_holds_experts_apart(const ldr_binding *binding, const ldr_settings *settings);

/* What so many values of a tensor take, with their scales; 0 if it is held as floats. */
uint64_t ldr_quantised_bytes(const ldr_binding *binding, const ldr_settings *settings,
                             const ldr_layout_tensor *tensor, uint64_t values);

/* Adds an output of the layout: as it is, as its packed components, or as its codes and scales. */
ldr_status ldr_add_tensor(ldr_bound_outputs *bound, const ldr_settings *settings,
                          const ldr_layout_tensors *layout, ldr_output output,
                          ldr_output_source made_of, ldr_error *error);

/* Has the outputs' configuration say what they hold, and warns of what --quantize leaves out. */
ldr_status ldr_state_quantisation(ldr_bound_outputs *bound, const ldr_settings *settings,
                                  const ldr_layout_tensors *layout, const ldr_warnings *warnings,
                                  ldr_error *error);

#endif
