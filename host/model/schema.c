#include "host/model/schema.h"

#include "host/base/text.h"
#include "host/model/description.h"
#include "host/model/roles.h"

#include <stdlib.h>

typedef struct expansion {
    const ldr_schema *schema;
    ldr_table table;
    ldr_scope scope;
    ldr_visit_fn visit;
    void *context;
    size_t visits;
} expansion;

static const void *row_at(const expansion *walk, size_t position) {
    return (const char *)walk->table.rows + position * walk->table.stride;
}

static bool row_uses(const expansion *walk, size_t position, size_t index) {
    return ldr_pattern_uses(*(const char *const *)row_at(walk, position),
                            walk->scope.index_names[index]);
}

static ldr_status expand_rows(expansion *walk, size_t first, size_t end, size_t index,
                              ldr_error *error) {
    while (first < end && index == walk->scope.index_count) {
        if (++walk->visits > LDR_MAX_EXPANDED_ROWS)
            return ldr_fail(error, LDR_ERROR_MODEL, "the model has more than %d weights",
                            LDR_MAX_EXPANDED_ROWS);
        LDR_TRY(walk->visit(walk->context, row_at(walk, first++), &walk->scope, error));
    }
    for (size_t next; first < end; first = next) {
        bool indexed = row_uses(walk, first, index);
        for (next = first + 1; next < end && row_uses(walk, next, index) == indexed;)
            next++;
        for (int64_t value = 0; value < (indexed ? walk->schema->index_counts[index] : 1);
             value++) {
            walk->scope.indices[index] = indexed ? value : -1;
            if (index == 0)
                walk->scope.layer_values =
                    indexed ? json_array_get(walk->schema->layer_values, (size_t)value) : NULL;
            LDR_TRY(expand_rows(walk, first, next, index + 1, error));
        }
    }
    return LDR_OK;
}

ldr_status ldr_schema_expand(const ldr_schema *schema, ldr_table table, ldr_visit_fn visit,
                             void *context, ldr_error *error) {
    expansion walk = {schema, table, schema->scope, visit, context, 0};
    return expand_rows(&walk, 0, table.count, 0, error);
}

ldr_scope ldr_weight_scope(const ldr_schema *schema, const ldr_weight *weight, int64_t sheet) {
    ldr_scope scope = schema->scope;
    memcpy(scope.indices, weight->indices, sizeof scope.indices);
    scope.layer_values = json_array_get(schema->layer_values, (size_t)ldr_weight_layer(weight));
    if (weight->stack >= 0)
        scope.indices[weight->stack] = sheet;
    return scope;
}

ldr_status ldr_name_of(const char *pattern, const ldr_scope *scope, ldr_arena *arena,
                       const char **name, ldr_error *error) {
    char expanded[LDR_MAX_NAME_BYTES];
    *name = NULL;
    if (!pattern)
        return LDR_OK;
    LDR_TRY(ldr_expand_pattern(pattern, strlen(pattern), scope, expanded, error));
    *name = ldr_arena_string(arena, expanded);
    return *name ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status declare_indices(ldr_schema *schema, ldr_error *error) {
    ldr_table table = schema->tables->indices;
    ldr_scope *scope = &schema->scope;
    if (table.count >= LDR_MAX_INDICES)
        return ldr_fail(error, LDR_ERROR_MODEL, "the plugin declares more than %d indices",
                        LDR_MAX_INDICES - 1);
    schema->index_counts[0] = schema->layers;
    for (uint32_t i = 0; i < table.count; i++) {
        const ldr_value *index = &LDR_ROWS(ldr_value, table)[i];
        scope->index_names[i + 1] = index->name;
        LDR_TRY(
            ldr_evaluate_size(index->expression, scope, 0, &schema->index_counts[i + 1], error));
    }
    scope->index_count = table.count + 1;
    return LDR_OK;
}

static ldr_status count_sheets(const ldr_schema *schema, ldr_weight *weight, ldr_error *error) {
    const char *stack = weight->row->stack;
    for (size_t i = 1; stack && i < schema->scope.index_count; i++)
        if (ldr_equal(stack, schema->scope.index_names[i]) && weight->indices[i] < 0)
            weight->stack = (int)i;
    if (stack && weight->stack < 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "its stack, %s, must be an index that is declared and not in its role",
                        stack);
    weight->experts = stack && ldr_equal(stack, "expert");
    weight->sheets = stack ? schema->index_counts[weight->stack] : 1;
    return LDR_OK;
}

static const char *split_problem(const ldr_weight *weight) {
    const ldr_weight_row *row = weight->row;
    bool turned = (row->hf.flags | row->fused.flags) & LDR_NAMING_TRANSPOSED;
    bool divides_stack = weight->stack >= 0 && !weight->experts;
    if (row->ndim != 2 && (row->split == LDR_SPLIT_COLUMNS || turned))
        return row->ndim < 2 ? "a vector has no columns to split or transpose"
                             : "only a matrix can be transposed, or split by columns";
    if (row->split == LDR_SPLIT_PADDED && (row->groups || row->ndim > 2 || weight->stack >= 0))
        return "a padded split cannot keep groups whole";
    if (divides_stack)
        return row->split == LDR_SPLIT_COLUMNS ? "a stack has no columns to split" : NULL;
    if (row->split == LDR_SPLIT_SHARED && !row->groups)
        return "a shared weight needs its groups";
    return row->ndim == 0 && row->split != LDR_SPLIT_NONE ? "a scalar cannot be split" : NULL;
}

static ldr_status measure_weight(const ldr_scope *scope, ldr_weight *weight, ldr_error *error) {
    const ldr_weight_row *row = weight->row;
    int64_t stacked[LDR_MAX_WEIGHT_AXES + 1] = {weight->sheets};
    for (int axis = 0; axis < row->ndim; axis++) {
        LDR_TRY(ldr_evaluate_size(row->axes[axis], scope, 1, &weight->shape[axis], error));
        stacked[axis + 1] = weight->shape[axis];
    }
    uint64_t bytes;
    if (!ldr_shape_bytes(LDR_F64, stacked, row->ndim + 1, &bytes))
        return ldr_fail(error, LDR_ERROR_MODEL, "it is too large");
    ldr_extent extent = ldr_matrix_extent(LDR_F64, weight->shape, row->ndim);
    weight->rows = extent.rows;
    weight->columns = extent.columns;
    const char *problem = split_problem(weight);
    if (problem)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s", problem);
    int64_t length = row->ndim ? weight->shape[row->split == LDR_SPLIT_COLUMNS] : 1;
    weight->groups = length;
    if (row->groups)
        LDR_TRY(ldr_evaluate_size(row->groups, scope, 1, &weight->groups, error));
    if (row->groups && length % weight->groups != 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "its %lld groups do not divide its length of %lld",
                        (long long)weight->groups, (long long)length);
    return LDR_OK;
}

static ldr_status add_weight(void *context, const void *entry, const ldr_scope *scope,
                             ldr_error *error) {
    ldr_schema *schema = context;
    const ldr_weight_row *row = entry;
    ldr_weight weight = {.row = row, .role = row->role, .split = row->split, .stack = -1};
    memcpy(weight.indices, scope->indices, sizeof weight.indices);
    bool present;
    ldr_status status = ldr_evaluate_condition(row->when, scope, &present, error);
    if (status == LDR_OK && present)
        status = count_sheets(schema, &weight, error);
    if (status == LDR_OK && weight.sheets > 0)
        status = measure_weight(scope, &weight, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "%s: ", row->fused.pattern);
    if (status != LDR_OK || weight.sheets == 0)
        return status;
    weight.first_sheet = schema->sheets;
    schema->sheets += (size_t)weight.sheets;
    if (schema->sheets > LDR_MAX_SHEETS)
        return ldr_fail(error, LDR_ERROR_MODEL, "the model has more than %d matrices",
                        LDR_MAX_SHEETS);
    ldr_scope first = ldr_weight_scope(schema, &weight, 0);
    LDR_TRY(ldr_name_of(row->hf.pattern, &first, &schema->arena, &weight.name, error));
    return LDR_PUSH(&schema->weights, weight) ? LDR_OK : ldr_out_of_memory(error);
}

static size_t depth_of(const ldr_schema *schema, const ldr_weight *weight) {
    if (ldr_weight_layer(weight) >= 0)
        return (size_t)ldr_weight_layer(weight) + 1;
    return weight->row->last_stage ? (size_t)schema->layers + 1 : 0;
}

/* A counting sort, which keeps the table's order within each layer. */
static ldr_status order_weights(ldr_schema *schema, ldr_error *error) {
    size_t count = schema->weights.count, depths = (size_t)schema->layers + 2;
    size_t *starts = LDR_NEW(&schema->arena, size_t, depths + 1);
    ldr_weight *ordered = starts ? calloc(count + 1, sizeof *ordered) : NULL;
    if (!ordered)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++)
        starts[depth_of(schema, &schema->weights.items[i]) + 1]++;
    for (size_t depth = 1; depth < depths; depth++)
        starts[depth] += starts[depth - 1];
    for (size_t i = 0; i < count; i++)
        ordered[starts[depth_of(schema, &schema->weights.items[i])]++] = schema->weights.items[i];
    free(schema->weights.items);
    schema->weights.items = ordered;
    schema->weights.capacity = count;
    return LDR_OK;
}

static bool are_alike(const ldr_weight *a, const ldr_weight *b) {
    return a->rows == b->rows && a->columns == b->columns && a->split == b->split &&
           a->row->flags == b->row->flags && a->row->hf.flags == b->row->hf.flags;
}

static ldr_status find_ends(ldr_schema *schema, ldr_error *error) {
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        if (weight->name && ldr_equal(weight->row->role, "embedding"))
            schema->embedding = weight;
        if (weight->name && ldr_equal(weight->row->role, "head"))
            schema->head = weight;
    }
    schema->tied &= schema->embedding && schema->head;
    if (schema->tied &&
        (schema->embedding > schema->head || !are_alike(schema->embedding, schema->head)))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "to be tied, the head must follow the embedding and have its size, split "
                        "and flags");
    return LDR_OK;
}

ldr_status ldr_schema_build(const ldr_tables *tables, const ldr_scope *context,
                            const json_t *overrides, ldr_schema *schema, ldr_error *error) {
    *schema = (ldr_schema){.tables = tables, .scope = *context};
    for (size_t i = 0; i < LDR_MAX_INDICES; i++)
        schema->scope.indices[i] = -1;
    schema->scope.index_names[0] = "layer";
    schema->scope.index_count = 1;
    LDR_TRY(ldr_describe(schema, overrides, error));
    LDR_TRY(declare_indices(schema, error));
    LDR_TRY(ldr_schema_expand(schema, tables->rows, add_weight, schema, error));
    LDR_TRY(order_weights(schema, error));
    LDR_TRY(ldr_settle_roles(schema, error));
    return find_ends(schema, error);
}

void ldr_schema_free(ldr_schema *schema) {
    json_decref(schema->config);
    json_decref(schema->values);
    json_decref(schema->layer_values);
    free(schema->weights.items);
    ldr_arena_free(&schema->arena);
    *schema = (ldr_schema){0};
}

int ldr_layer_stage(int64_t layer, int64_t layers, int pp) {
    int64_t each = layers / pp, longer = layers % pp, in_longer = longer * (each + 1);
    return (int)(layer < in_longer ? layer / (each + 1) : longer + (layer - in_longer) / each);
}

int ldr_weight_stage(const ldr_schema *schema, const ldr_weight *weight, int pp) {
    if (ldr_weight_layer(weight) >= 0)
        return ldr_layer_stage(ldr_weight_layer(weight), schema->layers, pp);
    return weight->row->last_stage ? pp - 1 : 0;
}
