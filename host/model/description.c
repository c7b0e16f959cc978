#include "host/model/description.h"

#include "host/base/text.h"

#include <math.h>

static const char *const dimensions[] = {"layers",   "hidden", "heads", "kv_heads",
                                         "head_dim", "ffn",    "vocab"};

/* Takes over `value`. False when memory runs out. */
static bool set_path(json_t *root, const char *path, json_t *value) {
    for (const char *dot; value && (dot = strchr(path, '.')); path = dot + 1) {
        bool list = dot[1] >= '0' && dot[1] <= '9';
        json_t *inner = json_object_getn(root, path, (size_t)(dot - path));
        if (list ? !json_is_array(inner) : !json_is_object(inner)) {
            inner = list ? json_array() : json_object();
            if (json_object_setn_new(root, path, (size_t)(dot - path), inner) != 0) {
                json_decref(value);
                return false;
            }
        }
        if (list)
            return json_array_append_new(inner, value) == 0;
        root = inner;
    }
    return json_object_set_new(root, path, value) == 0;
}

static ldr_status check_value(const char *name, ldr_result *result, ldr_error *error) {
    int64_t size;
    for (size_t i = 0; i < LDR_COUNT(dimensions); i++)
        if (ldr_equal(name, dimensions[i]))
            return ldr_result_size(result, 1, &size, error);
    if (ldr_equal(name, "tied")) {
        bool tied;
        LDR_TRY(ldr_result_condition(result, &tied, error));
        *result = (ldr_result){.kind = LDR_BOOLEAN, .number = tied};
    }
    bool numeric = ldr_equal(name, "norm_eps") || ldr_equal(name, "rope_theta");
    if (result->kind == LDR_NUMBER ? !isfinite(result->number)
                                   : numeric && result->kind != LDR_NULL)
        return ldr_fail(error, LDR_ERROR_MODEL, "%.*s is not a finite number",
                        result->key ? result->key_length : 2, result->key ? result->key : "it");
    return LDR_OK;
}

/* Evaluates each row into `object`. Null is stored only under a plain name, and if `keep_null`. */
static ldr_status evaluate_table(ldr_table table, const ldr_scope *scope, const json_t *overrides,
                                 bool keep_null, json_t *object, ldr_error *error) {
    for (uint32_t i = 0; i < table.count; i++) {
        const ldr_value *row = &LDR_ROWS(ldr_value, table)[i];
        const json_t *given = json_object_get(overrides, row->name);
        ldr_result result = ldr_result_of(given);
        ldr_status status = given ? LDR_OK : ldr_evaluate(row->expression, scope, &result, error);
        if (status == LDR_OK)
            status = check_value(row->name, &result, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error, "cannot work out %s = %s: ", row->name, row->expression);
            return status;
        }
        if (result.kind == LDR_NULL && (!keep_null || strchr(row->name, '.')))
            continue;
        if (!set_path(object, row->name, ldr_result_json(&result)))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static int64_t dimension(const ldr_schema *schema, const char *name) {
    return json_integer_value(json_object_get(schema->values, name));
}

ldr_status ldr_evaluate_values(ldr_schema *schema, const json_t *overrides, ldr_error *error) {
    schema->scope.values = schema->values = json_object();
    if (!schema->values)
        return ldr_out_of_memory(error);
    LDR_TRY(evaluate_table(schema->variant->values, &schema->scope, overrides, true, schema->values,
                           error));
    for (size_t i = 0; i < LDR_COUNT(dimensions); i++)
        if (dimension(schema, dimensions[i]) == 0)
            return ldr_fail(error, LDR_ERROR_MODEL, "the plugin's values lack %s", dimensions[i]);
    schema->layers = dimension(schema, "layers");
    schema->kv_heads = dimension(schema, "kv_heads");
    schema->head_dim = dimension(schema, "head_dim");
    schema->vocab = dimension(schema, "vocab");
    schema->tied = json_is_true(json_object_get(schema->values, "tied"));
    if (schema->layers > LDR_MAX_LAYERS)
        return ldr_fail(error, LDR_ERROR_MODEL, "the model has %lld layers, and the limit is %d",
                        (long long)schema->layers, LDR_MAX_LAYERS);
    if (dimension(schema, "heads") % schema->kv_heads != 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "%lld heads cannot share %lld key/value heads",
                        (long long)dimension(schema, "heads"), (long long)schema->kv_heads);
    return LDR_OK;
}

json_t *ldr_description(const ldr_schema *schema, bool tied) {
    json_t *description = json_object(), *value;
    const char *name;
    int failed = 0;
    json_object_foreach(schema->values, name, value) {
        if (name[0] != '_')
            failed |= json_object_set(description, name, value);
    }
    if (failed | json_object_set_new(description, "tied", json_boolean(tied))) {
        json_decref(description);
        return NULL;
    }
    return description;
}

/* transformers 5 writes `dtype`, and reads the earlier `torch_dtype` too. */
static bool set_dtype(json_t *config, ldr_dtype dtype) {
    const char *name = ldr_dtype_of(dtype)->torch_name;
    bool modern = json_object_get(config, "dtype") != NULL;
    if (!name)
        return true;
    if (modern && json_object_set_new(config, "dtype", json_string(name)) != 0)
        return false;
    return (modern && !json_object_get(config, "torch_dtype")) ||
           json_object_set_new(config, "torch_dtype", json_string(name)) == 0;
}

ldr_status ldr_hf_config(const ldr_schema *schema, ldr_dtype dtype, bool tied, json_t **config,
                         ldr_error *error) {
    bool afresh = !schema->scope.config || schema->variant->flags & LDR_VARIANT_FOREIGN_CONFIG;
    *config = afresh ? json_object() : json_deep_copy(schema->scope.config);
    if (!*config)
        return ldr_out_of_memory(error);
    LDR_TRY(
        evaluate_table(schema->variant->hf_config, &schema->scope, NULL, false, *config, error));
    if (!set_dtype(*config, dtype) ||
        json_object_set_new(*config, "tie_word_embeddings", json_boolean(tied)) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}
