/* GGUF's keys, to and from a model's configuration. The keys that all architectures share are here,
 * and a family's `to_gguf` and `from_gguf` add to them. */
#ifndef LDR_MODEL_GGUF_H
#define LDR_MODEL_GGUF_H

#include "host/model/schema.h"

/* In both, `context` gives the probe. `family` is NULL for a 1.0 plugin's, which claims none. */
ldr_status ldr_claims_gguf(const ldr_family *family, const json_t *keys, const ldr_scope *context,
                           bool *claims, ldr_error *error);
/* A new Hugging Face configuration. Release it after a failure too. */
ldr_status ldr_config_from_gguf(const ldr_family *family, const json_t *keys,
                                const ldr_scope *context, json_t **config, ldr_error *error);
/* Fails if llama.cpp would compute something else, and warns if it would only past some length.
 * Release *keys after a failure too. */
ldr_status ldr_keys_for_gguf(const ldr_schema *schema, bool tied, const ldr_warnings *warnings,
                             json_t **keys, ldr_error *error);

#endif
