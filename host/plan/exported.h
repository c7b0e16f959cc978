/* The layout in which one of our own exports holds a family's weights. */
#ifndef LDR_PLAN_EXPORTED_H
#define LDR_PLAN_EXPORTED_H

#include "host/plan/binding.h"

/* It follows the export's recorded rules, where it has them, and fails if they are of another
 * plugin with this one's name. */
ldr_status ldr_exported_layout(const ldr_binding *binding, ldr_arena *arena,
                               ldr_layout_tensors *layout, ldr_error *error);

static inline bool ldr_exported_tied(const ldr_checkpoint *checkpoint) {
    return json_is_true(json_object_get(checkpoint->exported.probes, "tied"));
}

#endif
