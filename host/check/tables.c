/* Checks an example against what the fused layout promises to engines, and against its modules. */
#include "host/check/plugin.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/model/description.h"

typedef enum width { NONE, HIDDEN, VOCABULARY, QKV, ATTENDED, FFN } width;

/* The tensors that every family shares. A plugin's own are free in shape. */
static const struct promise {
    const char *name; /* after "layers.N." */
    width shape[2];
} promises[] = {
    {"embedding", {VOCABULARY, HIDDEN}},     {"lm_head", {VOCABULARY, HIDDEN}},
    {"final_norm.weight", {HIDDEN}},         {"final_norm.bias", {HIDDEN}},
    {"attn_norm.weight", {HIDDEN}},          {"attn_norm.bias", {HIDDEN}},
    {"attn.qkv.weight", {HIDDEN, QKV}},      {"attn.qkv.bias", {QKV}},
    {"attn.out.weight", {ATTENDED, HIDDEN}}, {"attn.out.bias", {HIDDEN}},
    {"ffn_norm.weight", {HIDDEN}},           {"ffn_norm.bias", {HIDDEN}},
    {"ffn.gate.weight", {HIDDEN, FFN}},      {"ffn.gate.bias", {FFN}},
    {"ffn.up.weight", {HIDDEN, FFN}},        {"ffn.up.bias", {FFN}},
    {"ffn.down.weight", {FFN, HIDDEN}},      {"ffn.down.bias", {HIDDEN}},
};

static const struct promise *promise_for(const char *name) {
    if (ldr_starts_with(name, "layers.")) {
        name += strlen("layers.");
        name += strspn(name, "0123456789.");
    }
    for (size_t i = 0; i < LDR_COUNT(promises); i++)
        if (ldr_equal(name, promises[i].name))
            return &promises[i];
    return NULL;
}

static long long value_of(const ldr_schema *schema, const char *name, int64_t layer) {
    return json_integer_value(ldr_value_of(schema, name, layer));
}

/* What one of `tp` ranks holds. */
static int64_t size_of(const ldr_schema *schema, width which, int64_t layer, int tp) {
    int64_t heads = value_of(schema, "heads", layer) / tp;
    const int64_t sizes[] = {
        [HIDDEN] = value_of(schema, "hidden", layer),
        [VOCABULARY] = (schema->vocab + tp - 1) / tp,
        [QKV] = heads + 2 * LDR_MAX(value_of(schema, "kv_heads", layer) / tp, 1),
        [ATTENDED] = heads,
        [FFN] = value_of(schema, "ffn", layer) / tp,
    };
    int64_t size = sizes[which];
    if ((which == QKV || which == ATTENDED) &&
        !ldr_multiply(size, value_of(schema, "head_dim", layer), &size))
        return INT64_MAX;
    return size;
}

static ldr_status keep_promises(const ldr_example *example, int tp, const char *advice,
                                ldr_error *error) {
    const ldr_schema *schema = &example->schema;
    for (size_t i = 0; i < example->fused.count; i++) {
        const ldr_layout_tensor *tensor = &example->fused.items[i];
        int64_t layer = ldr_weight_layer(ldr_first_weight(tensor));
        const struct promise *promise = promise_for(tensor->name);
        /* A newer family states the widths of its attention and its ends, which need not be the
         * usual ones. */
        bool varies =
            promise && (strstr(tensor->name, ".attn.") || promise->shape[0] == VOCABULARY);
        if (!promise || (varies && !schema->tables->family->variant))
            continue;
        ldr_geometry geometry = ldr_geometry_of(tensor, (ldr_position){0, tp, 1});
        int64_t found[LDR_MAX_WEIGHT_AXES + 1] = {0}, expected[2];
        int ndim = ldr_geometry_shape(&geometry, found), expected_ndim = promise->shape[1] ? 2 : 1;
        for (int axis = 0; axis < expected_ndim; axis++)
            expected[axis] = size_of(schema, promise->shape[axis], layer, tp);
        if (ndim == expected_ndim && memcmp(found, expected, ndim * sizeof *found) == 0)
            continue;
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has the shape %s at tp %d, where engines expect %s (hidden %lld, heads "
                        "%lld, kv_heads %lld, head_dim %lld, ffn %lld, vocab %lld). %s",
                        tensor->name, ldr_shape_text(found, ndim).text, tp,
                        ldr_shape_text(expected, expected_ndim).text,
                        value_of(schema, "hidden", layer), value_of(schema, "heads", layer),
                        value_of(schema, "kv_heads", layer), value_of(schema, "head_dim", layer),
                        value_of(schema, "ffn", layer), value_of(schema, "vocab", layer), advice);
    }
    return LDR_OK;
}

ldr_status ldr_check_shapes(ldr_example *example, ldr_error *error) {
    json_t *config = NULL;
    ldr_status status =
        ldr_hf_config(&example->schema, LDR_F32, example->schema.tied, &config, error);
    json_decref(config);
    LDR_TRY(status);
    ldr_table layouts = example->schema.tables->layouts;
    for (uint32_t i = 0; i < layouts.count; i++) {
        ldr_layout_choice choice = {.name = LDR_ROWS(ldr_value, layouts)[i].name};
        ldr_layout_tensors layout;
        LDR_TRY(
            ldr_layout_build(&example->schema, &choice, &example->schema.arena, &layout, error));
    }
    return keep_promises(example, 1, "Check its rows, columns and LDR_PART_TARGET_TRANSPOSED",
                         error);
}

static ldr_status check_stages(const ldr_schema *schema, ldr_error *error) {
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        bool is_last =
            weight == schema->head || ldr_starts_with(weight->row->fused.pattern, "final_norm.");
        bool goes_last = weight->row->last_stage;
        if (is_last && !goes_last)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s must come after the layers%s",
                            weight->row->fused.pattern,
                            schema->tables->family->variant ? ": it needs LDR_PART_LAST_STAGE"
                                                            : "");
        if (weight == schema->embedding && goes_last)
            return ldr_fail(error, LDR_ERROR_MODEL, "embedding must come before the layers");
    }
    return LDR_OK;
}

ldr_status ldr_check_splits(ldr_example *example, ldr_error *error) {
    LDR_TRY(ldr_check_split(&example->schema, LDR_CHECK_TP, LDR_CHECK_PP, 1, error));
    LDR_TRY(check_stages(&example->schema, error));
    return keep_promises(example, LDR_CHECK_TP, "Check its split", error);
}

typedef struct ownership {
    ldr_example *example;
    bool *owned; /* one per tensor of the hf layout */
} ownership;

static ldr_status visit_module(void *context, const void *row, const ldr_scope *scope,
                               ldr_error *error) {
    const ownership *owners = context;
    const ldr_module *module = row;
    const char *name, *widths[] = {module->width_in, module->width_out};
    bool present;
    int64_t size;
    ldr_status status = ldr_evaluate_condition(module->when, scope, &present, error);
    for (size_t i = 0; status == LDR_OK && present && i < LDR_COUNT(widths); i++)
        if (widths[i])
            status = ldr_evaluate_size(widths[i], scope, 0, &size, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "module %s: ", module->name);
    if (status != LDR_OK || !present)
        return status;
    LDR_TRY(ldr_name_of(module->stored ? module->stored : module->name, scope,
                        &owners->example->schema.arena, &name, error));
    for (size_t i = 0; i < owners->example->hf.count; i++) {
        const char *source = owners->example->hf.items[i].name;
        owners->owned[i] |= ldr_starts_with(source, name) && source[strlen(name)] == '.';
    }
    return LDR_OK;
}

static ldr_status check_alias(const ldr_variant *variant, const ldr_alias *alias,
                              ldr_error *error) {
    for (uint32_t i = 0; i < variant->parts.count; i++) {
        const char *source = LDR_ROWS(ldr_part, variant->parts)[i].source;
        if (source && ldr_equal(source, alias->source))
            return LDR_OK;
    }
    return ldr_fail(error, LDR_ERROR_MODEL, "the alias %s stands for %s, which is no part's source",
                    alias->stored, alias->source);
}

ldr_status ldr_check_modules(ldr_example *example, ldr_error *error) {
    const ldr_tables *tables = example->schema.tables;
    const ldr_variant *variant = tables->family->variant;
    for (uint32_t i = 0; variant && i < variant->aliases.count; i++)
        LDR_TRY(check_alias(variant, &LDR_ROWS(ldr_alias, variant->aliases)[i], error));
    ownership owners = {example, LDR_NEW(&example->schema.arena, bool, example->hf.count)};
    if (!owners.owned)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_schema_expand(&example->schema, tables->modules, visit_module, &owners, error));
    for (size_t i = 0; tables->modules.count > 0 && i < example->hf.count; i++)
        if (!owners.owned[i])
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s lies in no module, so a device map would miss it. Add a row to "
                            "modules",
                            example->hf.items[i].name);
    return LDR_OK;
}
