/* Makes each weight's role its own. Private to the schema. */
#ifndef LDR_MODEL_ROLES_H
#define LDR_MODEL_ROLES_H

#include "host/model/schema.h"

/* In a 1.0 plugin, the parts of one fused tensor arrive with one role. Three of attn.qkv become
 * attn.q, attn.k and attn.v, and others are numbered: "up#0". In a newer family, a role that a
 * model has twice is a fault. It also marks the weights that the hf layout joins. */
ldr_status ldr_settle_roles(ldr_schema *schema, ldr_error *error);

#endif
