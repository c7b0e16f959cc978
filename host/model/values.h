/* Works out a table of named expressions, each when it is first needed. */
#ifndef LDR_MODEL_VALUES_H
#define LDR_MODEL_VALUES_H

#include "host/model/expression.h"
#include "host/plugin/plugin.h"

/* The sizes that every family must give. NULL ends the list. */
extern const char *const ldr_dimensions[];

/* Sets a dotted name, as in ldr_value. It takes over `value`. False when memory runs out. */
bool ldr_set_path(json_t *root, const char *path, json_t *value);
/* Sets each row's value in `object`, which is the scope's values or its layer's, so that rows can
 * name each other. `overrides`, an object or NULL, replaces rows by name. */
ldr_status ldr_evaluate_values(ldr_table table, const ldr_scope *scope, const json_t *overrides,
                               json_t *object, ldr_error *error);
/* Sets keys of a configuration. A null leaves its key as it was. */
ldr_status ldr_evaluate_keys(ldr_table table, const ldr_scope *scope, const json_t *layer_values,
                             json_t *config, ldr_error *error);

#endif
