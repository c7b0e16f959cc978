/* The layout that a load gives: one of the host's, a file's, or the one that an export records. */
#ifndef LDR_PLAN_CHOSEN_LAYOUT_H
#define LDR_PLAN_CHOSEN_LAYOUT_H

#include "host/plan/binding.h"

/* For any layout but raw. A fault of a layout file's is LDR_ERROR_USAGE. The registry says which
 * roles there are. */
ldr_status ldr_chosen_layout(const ldr_binding *binding, const ldr_settings *settings,
                             ldr_registry *registry, ldr_arena *arena, ldr_layout_tensors *layout,
                             ldr_error *error);

#endif
