/* A family's tables worked out for one configuration: the description, and every weight's size. */
#ifndef LDR_MODEL_SCHEMA_H
#define LDR_MODEL_SCHEMA_H

#include "host/base/dtype.h"
#include "host/model/expression.h"
#include "host/plugin/tables.h"

enum { LDR_MAX_LAYERS = 16384, LDR_MAX_EXPANDED_ROWS = 1 << 20, LDR_MAX_SHEETS = 1 << 21 };

/* One row of the tables with its indices filled in, such as a layer's query projection. It is a
 * matrix, [outputs, inputs]: the last axis is the columns, and a vector is one column. A stack, as
 * of experts, is one weight with a sheet for each. */
typedef struct ldr_weight {
    const ldr_weight_row *row;
    const char *role;
    const char *name; /* in the hf layout, of its first sheet; NULL for zeros */
    bool joined;      /* that tensor holds other weights too */
    int64_t shape[LDR_MAX_WEIGHT_AXES];
    int64_t rows, columns;
    int64_t groups; /* along the split axis; its length if the row states none */
    uint32_t split;
    int64_t indices[LDR_MAX_INDICES]; /* the layer first; -1 where one does not apply */

    int stack;          /* the index that counts its sheets; -1 if it is no stack */
    bool experts;       /* expert parallelism deals the sheets. In other stacks, `split` does */
    int64_t sheets;     /* at least 1 */
    size_t first_sheet; /* among those of all the weights */
} ldr_weight;

static inline int64_t ldr_weight_layer(const ldr_weight *weight) {
    return weight->indices[0];
}

/* For messages. */
static inline const char *ldr_weight_label(const ldr_weight *weight) {
    return weight->name ? weight->name : weight->role;
}

typedef struct ldr_schema {
    ldr_arena arena;
    const ldr_tables *tables;
    ldr_scope scope;                        /* with the values, and no index in force */
    json_t *config, *values, *layer_values; /* the last is a list, or NULL */
    int64_t index_counts[LDR_MAX_INDICES];
    int64_t layers, vocab;
    bool tied;
    LDR_LIST(ldr_weight) weights; /* those before the layers, the layers', those after them */
    size_t sheets;
    const ldr_weight *embedding, *head; /* NULL if the model has none */
} ldr_schema;

/* `context` gives the configuration's file and the probe, which must outlive the schema, as must
 * the tables. `overrides`, an object or NULL, replaces values by name. Free the schema after a
 * failure too. */
ldr_status ldr_schema_build(const ldr_tables *tables, const ldr_scope *context,
                            const json_t *overrides, ldr_schema *schema, ldr_error *error);
void ldr_schema_free(ldr_schema *schema);

/* Calls `visit` for each row of a table and each value of the indices in its first field, a
 * pattern. Neighbouring rows with the same index are visited together, value by value. */
typedef ldr_status (*ldr_visit_fn)(void *context, const void *row, const ldr_scope *scope,
                                   ldr_error *error);
ldr_status ldr_schema_expand(const ldr_schema *schema, ldr_table table, ldr_visit_fn visit,
                             void *context, ldr_error *error);
/* With the weight's indices in force, and if it is a stack, that sheet. */
ldr_scope ldr_weight_scope(const ldr_schema *schema, const ldr_weight *weight, int64_t sheet);
/* A pattern with the scope's indices filled in, in `arena`. A NULL pattern gives NULL. */
ldr_status ldr_name_of(const char *pattern, const ldr_scope *scope, ldr_arena *arena,
                       const char **name, ldr_error *error);

/* The pipeline stage that holds a layer, or a weight. */
int ldr_layer_stage(int64_t layer, int64_t layers, int pp);
int ldr_weight_stage(const ldr_schema *schema, const ldr_weight *weight, int pp);

#endif
