/* Whether the weights that a layout puts in one tensor fit together. Private to layout/. */
#ifndef LDR_LAYOUT_JOINS_H
#define LDR_LAYOUT_JOINS_H

#include "host/layout/layout.h"
#include "host/layout/rules.h"

ldr_status ldr_check_joins(const ldr_schema *schema, const ldr_layout_tensors *layout,
                           ldr_error *error);
/* Fails if the rules take only some of the weights that a tensor of `otherwise` holds. */
ldr_status ldr_check_whole_takings(const ldr_rules *rules, const ldr_layout_tensors *otherwise,
                                   ldr_error *error);

#endif
