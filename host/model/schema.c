#include "host/model/schema.h"

#include "host/base/text.h"
#include "host/model/description.h"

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
    const char *name = walk->scope.index_names[index];
    const void *row = row_at(walk, position);
    /* A part's source may have an index that its target lacks: those parts are then stacked. */
    bool is_part = walk->table.rows == walk->schema->variant->parts.rows;
    return ldr_pattern_uses(*(const char *const *)row, name) ||
           (is_part && ldr_pattern_uses(((const ldr_part *)row)->source, name));
}

static ldr_status expand_rows(expansion *walk, size_t first, size_t end, size_t index,
                              ldr_error *error) {
    while (first < end && index == walk->scope.index_count) {
        if (++walk->visits > LDR_MAX_EXPANDED_ROWS)
            return ldr_fail(error, LDR_ERROR_MODEL, "the model has more than %d parts",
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
    ldr_table table = schema->variant->indices;
    ldr_scope *scope = &schema->scope;
    if (table.count >= LDR_MAX_INDICES)
        return ldr_fail(error, LDR_ERROR_MODEL, "the plugin declares more than %d indices",
                        LDR_MAX_INDICES - 1);
    for (size_t i = 0; i < LDR_MAX_INDICES; i++)
        scope->indices[i] = -1;
    scope->index_names[0] = "layer";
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

static ldr_status measure_weight(const ldr_scope *scope, ldr_weight *weight, ldr_error *error) {
    const ldr_part *part = weight->part;
    LDR_TRY(ldr_evaluate_size(part->rows, scope, 1, &weight->rows, error));
    if (part->columns)
        LDR_TRY(ldr_evaluate_size(part->columns, scope, 1, &weight->columns, error));
    int64_t length = part->split == LDR_SPLIT_COLUMNS ? weight->columns : weight->rows;
    weight->groups = length;
    if (part->groups)
        LDR_TRY(ldr_evaluate_size(part->groups, scope, 1, &weight->groups, error));
    if (length % weight->groups != 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "its %lld groups do not divide its length of %lld",
                        (long long)weight->groups, (long long)length);
    uint32_t transposed = LDR_PART_TARGET_TRANSPOSED | LDR_PART_SOURCE_TRANSPOSED;
    if (!part->columns && (part->split == LDR_SPLIT_COLUMNS || part->flags & transposed))
        return ldr_fail(error, LDR_ERROR_MODEL, "a vector has no columns to split or transpose");
    if (part->split == LDR_SPLIT_PADDED && part->groups)
        return ldr_fail(error, LDR_ERROR_MODEL, "a padded split cannot keep groups whole");
    if (!part->groups && (part->split == LDR_SPLIT_SHARED || part->flags & LDR_PART_INTERLEAVED))
        return ldr_fail(error, LDR_ERROR_MODEL, "a shared or interleaved part needs its groups");
    uint64_t bytes;
    if (!ldr_shape_bytes(LDR_F64, (int64_t[]){weight->rows, weight->columns}, 2, &bytes))
        return ldr_fail(error, LDR_ERROR_MODEL, "it is too large");
    return LDR_OK;
}

static ldr_status add_weight(void *context, const void *row, const ldr_scope *scope,
                             ldr_error *error) {
    ldr_schema *schema = context;
    ldr_weight weight = {.part = row, .columns = 1};
    weight.split = weight.part->split;
    memcpy(weight.indices, scope->indices, sizeof weight.indices);
    bool present;
    ldr_status status = ldr_evaluate_condition(weight.part->when, scope, &present, error);
    if (status == LDR_OK && present)
        status = measure_weight(scope, &weight, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "%s: ", weight.part->target);
    if (status != LDR_OK || !present)
        return status;
    LDR_TRY(ldr_name_of(weight.part->target, scope, &schema->arena, &weight.target, error));
    LDR_TRY(ldr_name_of(weight.part->source, scope, &schema->arena, &weight.source, error));
    return LDR_PUSH(&schema->weights, weight) ? LDR_OK : ldr_out_of_memory(error);
}

static size_t depth_of(const ldr_schema *schema, const ldr_weight *weight) {
    if (ldr_weight_layer(weight) >= 0)
        return (size_t)ldr_weight_layer(weight) + 1;
    return weight->part->flags & LDR_PART_LAST_STAGE ? (size_t)schema->layers + 1 : 0;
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

static ldr_status find_ends(ldr_schema *schema, ldr_error *error) {
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        if (weight->source && ldr_equal(weight->target, "embedding"))
            schema->embedding = weight;
        if (weight->source && ldr_equal(weight->target, "lm_head"))
            schema->head = weight;
    }
    const ldr_weight *embedding = schema->embedding, *head = schema->head;
    schema->tied &= embedding && head;
    if (schema->tied &&
        (embedding->rows != head->rows || embedding->columns != head->columns ||
         embedding->split != head->split || embedding > head ||
         (embedding->part->flags ^ head->part->flags) & ~(uint32_t)LDR_PART_LAST_STAGE))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "to be tied, lm_head must follow embedding and have its size, split and "
                        "flags");
    return LDR_OK;
}

ldr_status ldr_schema_build(const ldr_variant *variant, const ldr_scope *context,
                            const json_t *overrides, ldr_schema *schema, ldr_error *error) {
    *schema = (ldr_schema){.variant = variant, .scope = *context};
    LDR_TRY(ldr_evaluate_values(schema, overrides, error));
    LDR_TRY(declare_indices(schema, error));
    LDR_TRY(ldr_schema_expand(schema, variant->parts, add_weight, schema, error));
    LDR_TRY(order_weights(schema, error));
    return find_ends(schema, error);
}

void ldr_schema_free(ldr_schema *schema) {
    json_decref(schema->values);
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
    return weight->part->flags & LDR_PART_LAST_STAGE ? pp - 1 : 0;
}
