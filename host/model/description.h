/* A variant's named values: what an engine is told, and what an export's configuration says. */
#ifndef LDR_MODEL_DESCRIPTION_H
#define LDR_MODEL_DESCRIPTION_H

#include "host/model/schema.h"

/* Fills schema->values, and the dimensions that the host itself needs. */
ldr_status ldr_evaluate_values(ldr_schema *schema, const json_t *overrides, ldr_error *error);
/* The public values. `tied` is whether one matrix serves as both embedding and head. NULL when
 * memory runs out. */
json_t *ldr_description(const ldr_schema *schema, bool tied);
/* A new Hugging Face configuration for these weights. A dtype of NONE is left as it was. */
ldr_status ldr_hf_config(const ldr_schema *schema, ldr_dtype dtype, bool tied, json_t **config,
                         ldr_error *error);

#endif
