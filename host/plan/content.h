/* What, beside the files' bytes, decides a model's tensors. */
#ifndef LDR_PLAN_CONTENT_H
#define LDR_PLAN_CONTENT_H

#include "host/formats/outputs.h"

/* The content options, with what opening chose in place of what was stated, so that a stated
 * default equals none. Equal for every rank. NULL when memory runs out. */
json_t *ldr_content_of(const ldr_outputs *outputs, const ldr_settings *settings);

#endif
