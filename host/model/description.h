/* A family's named values: what an engine is told, and what an export's configuration says. */
#ifndef LDR_MODEL_DESCRIPTION_H
#define LDR_MODEL_DESCRIPTION_H

#include "host/model/schema.h"

/* Fills the schema's configuration, its values and those of each layer. */
ldr_status ldr_describe(ldr_schema *schema, const json_t *overrides, ldr_error *error);
/* Passes on the text of each value whose name starts with _warning. `path` is the configuration's.
 */
void ldr_warn_of_description(const ldr_schema *schema, const char *path,
                             const ldr_warnings *warnings);
/* A value as a layer sees it, or with -1 as the whole model does. NULL if there is none. */
const json_t *ldr_value_of(const ldr_schema *schema, const char *name, int64_t layer);

/* The public values, with a list under "per_layer" for each that depends on the layer. `tied` is
 * whether one matrix serves as both embedding and head. NULL when memory runs out. */
json_t *ldr_description(const ldr_schema *schema, bool tied);
/* A new Hugging Face configuration for these weights. A dtype of NONE is left as it was. */
ldr_status ldr_hf_config(const ldr_schema *schema, ldr_dtype dtype, bool tied, json_t **config,
                         ldr_error *error);

#endif
