/* Which modules peft gives LoRA factors, by adapter_config.json. It ignores factors of any other.
 */
#ifndef LDR_FORMATS_PEFT_TARGETS_H
#define LDR_FORMATS_PEFT_TARGETS_H

#include "host/formats/peft/patterns.h"

#include <jansson.h>

/* A list of names, each a path or its end from a dot; or one expression for the whole path. */
typedef struct ldr_module_set {
    ldr_map names;
    ldr_regex expression;
} ldr_module_set;

typedef struct ldr_targets {
    bool stated; /* and understood */
    bool ties_ends;
    ldr_module_set included, excluded;
    ldr_module_set parameters; /* target_parameters */
    const json_t *saved, *layers;
    ldr_characters layers_text;
    ldr_regex layer_number;
} ldr_targets;

typedef enum ldr_targeting { LDR_TARGET_UNKNOWN, LDR_TARGETED, LDR_NOT_TARGETED } ldr_targeting;

/* It borrows from `root`. Free the result after a failure too. */
ldr_status ldr_targets_read(const json_t *root, const ldr_warnings *warnings, ldr_targets *targets,
                            ldr_error *error);
/* Fails only for lack of memory. */
ldr_status ldr_targets_judge(const ldr_targets *targets, const char *module, ldr_targeting *verdict,
                             ldr_error *error);
bool ldr_targets_name_parameter(const ldr_targets *targets, const char *parameter);
void ldr_targets_free(ldr_targets *targets);

#endif
