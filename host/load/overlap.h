/* Proves that views write no byte twice, however they interleave. */
#ifndef LDR_LOAD_OVERLAP_H
#define LDR_LOAD_OVERLAP_H

#include "host/load/pipeline.h"
#include "host/load/view.h"

/* Each view goes to the target at its own position, which ends with the view's last element. Sets
 * *found to a view that writes a byte twice, or one that another writes; else to `count`. False
 * when memory runs out. */
bool ldr_find_overlap(const ldr_view *views, const ldr_target *targets, size_t count,
                      size_t *found);

#endif
