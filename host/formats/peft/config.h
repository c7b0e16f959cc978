/* adapter_config.json: whether a plain merge is right for the adapter, and each module's scale. */
#ifndef LDR_FORMATS_PEFT_CONFIG_H
#define LDR_FORMATS_PEFT_CONFIG_H

#include "host/formats/peft/patterns.h"
#include "host/json/hjson.h"

/* A number, and the patterns of module paths that override it. */
typedef struct ldr_module_setting {
    const char *patterns_key;
    double fallback;
    ldr_pattern_table patterns;
} ldr_module_setting;

typedef struct ldr_lora_config {
    const char *path;
    ldr_module_setting rank, alpha;
    bool rank_stabilised, decomposed, fan_in_fan_out;
    bool trains_biases;
    const json_t *modules_to_save; /* borrowed; may be NULL */
} ldr_lora_config;

/* Refuses by name whatever is not W += s·B·A. Free the result after a failure too. */
ldr_status ldr_lora_config_read(const char *path, json_t *root, ldr_lora_config *config,
                                ldr_error *error);
void ldr_lora_config_free(ldr_lora_config *config);

/* The rank and s of a module, such as "model.layers.0.mlp.up_proj". */
ldr_status ldr_lora_config_scale(const ldr_lora_config *config, const char *module, int64_t *rank,
                                 float *scale, ldr_error *error);
/* Whether the module is, or lies in, one of modules_to_save. */
bool ldr_lora_config_saves(const ldr_lora_config *config, const char *module);

#endif
