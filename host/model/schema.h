/* A variant's tables worked out for one configuration: the description, and every part's size. */
#ifndef LDR_MODEL_SCHEMA_H
#define LDR_MODEL_SCHEMA_H

#include "host/model/expression.h"
#include "host/plugin/registry.h"

enum { LDR_MAX_LAYERS = 16384, LDR_MAX_EXPANDED_ROWS = 1 << 20 };

/* One part with its indices filled in. */
typedef struct ldr_weight {
    const ldr_part *part;
    const char *target, *source; /* the source is NULL for zeros */
    int64_t rows, columns;       /* a vector has one column */
    int64_t groups;              /* along the split axis; its length if the part states none */
    uint32_t split;
    int64_t indices[LDR_MAX_INDICES]; /* the layer first; -1 where one does not apply */
} ldr_weight;

static inline int64_t ldr_weight_layer(const ldr_weight *weight) {
    return weight->indices[0];
}

typedef struct ldr_schema {
    ldr_arena arena;
    const ldr_variant *variant;
    ldr_scope scope; /* with the values, and no index in force */
    json_t *values;
    int64_t index_counts[LDR_MAX_INDICES];
    int64_t layers, kv_heads, head_dim, vocab;
    bool tied;
    LDR_LIST(ldr_weight) weights;       /* those before the layers, the layers', those after them */
    const ldr_weight *embedding, *head; /* NULL if the model has none */
} ldr_schema;

/* `context` gives the configuration and the probe, which must outlive the schema. `overrides`, an
 * object or NULL, replaces values by name. Free the schema after a failure too. */
ldr_status ldr_schema_build(const ldr_variant *variant, const ldr_scope *context,
                            const json_t *overrides, ldr_schema *schema, ldr_error *error);
void ldr_schema_free(ldr_schema *schema);

/* Calls `visit` for each row of a table and each value of the indices in its first field, a
 * pattern. Neighbouring rows with the same index are visited together, value by value. */
typedef ldr_status (*ldr_visit_fn)(void *context, const void *row, const ldr_scope *scope,
                                   ldr_error *error);
ldr_status ldr_schema_expand(const ldr_schema *schema, ldr_table table, ldr_visit_fn visit,
                             void *context, ldr_error *error);
/* A pattern with the scope's indices filled in, in `arena`. A NULL pattern gives NULL. */
ldr_status ldr_name_of(const char *pattern, const ldr_scope *scope, ldr_arena *arena,
                       const char **name, ldr_error *error);

/* The pipeline stage that holds a layer, or a weight. */
int ldr_layer_stage(int64_t layer, int64_t layers, int pp);
int ldr_weight_stage(const ldr_schema *schema, const ldr_weight *weight, int pp);

#endif
