#include "host/model/description.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/model/values.h"

#include <string.h>

/* The part of a configuration that describes the text model. */
static json_t *text_part(const ldr_tables *tables, const json_t *file) {
    json_t *part = tables->text_config ? json_object_get(file, tables->text_config) : NULL;
    return json_is_object(part) ? part : (json_t *)file;
}

/* A key that is absent takes its default. One that is null stays null, as in transformers. */
static ldr_status apply_defaults(ldr_schema *schema, ldr_error *error) {
    json_t *stated = text_part(schema->tables, schema->scope.file);
    schema->scope.config = schema->config = json_object();
    if (!schema->config || (stated && json_object_update(schema->config, stated) != 0))
        return ldr_out_of_memory(error);
    for (const char *const *text = schema->tables->defaults; *text; text++) {
        json_t *defaults;
        LDR_TRY(ldr_hjson_parse(*text, strlen(*text), LDR_SYNTAX_HJSON, "its defaults", &defaults,
                                error));
        bool is_object = json_is_object(defaults);
        const char *key;
        json_t *value;
        int failed = 0;
        json_object_foreach(defaults, key, value) {
            if (!json_object_get(schema->config, key))
                failed |= json_object_set(schema->config, key, value);
        }
        json_decref(defaults);
        if (!is_object)
            return ldr_fail(error, LDR_ERROR_MODEL, "its defaults are not keys and values");
        if (failed)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

const json_t *ldr_value_of(const ldr_schema *schema, const char *name, int64_t layer) {
    const json_t *own = json_object_get(json_array_get(schema->layer_values, (size_t)layer), name);
    return own ? own : json_object_get(schema->values, name);
}

static long long dimension(const ldr_schema *schema, const char *name, int64_t layer) {
    return json_integer_value(ldr_value_of(schema, name, layer));
}

static ldr_status check_heads(const ldr_schema *schema, int64_t layer, ldr_error *error) {
    long long heads = dimension(schema, "heads", layer), kv = dimension(schema, "kv_heads", layer);
    if (heads % kv == 0)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%lld heads cannot share %lld key/value heads", heads,
                    kv);
}

static ldr_status describe_layers(ldr_schema *schema, ldr_error *error) {
    if (schema->tables->layer_values.count == 0)
        return LDR_OK;
    schema->layer_values = json_array();
    ldr_scope scope = schema->scope;
    for (int64_t layer = 0; layer < schema->layers; layer++) {
        json_t *values = json_object();
        if (json_array_append_new(schema->layer_values, values) != 0)
            return ldr_out_of_memory(error);
        scope.indices[0] = layer;
        scope.layer_values = values;
        LDR_TRY(ldr_evaluate_values(schema->tables->layer_values, &scope, NULL, values, error));
        LDR_TRY(check_heads(schema, layer, error));
    }
    return LDR_OK;
}

ldr_status ldr_describe(ldr_schema *schema, const json_t *overrides, ldr_error *error) {
    LDR_TRY(apply_defaults(schema, error));
    schema->scope.values = schema->values = json_object();
    if (!schema->values)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_evaluate_values(schema->tables->values, &schema->scope, overrides, schema->values,
                                error));
    for (const char *const *name = ldr_dimensions; *name; name++)
        if (dimension(schema, *name, -1) == 0)
            return ldr_fail(error, LDR_ERROR_MODEL, "the plugin's values lack %s", *name);
    schema->layers = dimension(schema, "layers", -1);
    schema->vocab = dimension(schema, "vocab", -1);
    schema->tied = json_is_true(json_object_get(schema->values, "tied"));
    if (schema->layers > LDR_MAX_LAYERS)
        return ldr_fail(error, LDR_ERROR_MODEL, "the model has %lld layers, and the limit is %d",
                        (long long)schema->layers, LDR_MAX_LAYERS);
    LDR_TRY(check_heads(schema, -1, error));
    return describe_layers(schema, error);
}

void ldr_warn_of_description(const ldr_schema *schema, const char *path,
                             const ldr_warnings *warnings) {
    const char *name;
    json_t *value;
    json_object_foreach(schema->values, name, value) {
        if (ldr_starts_with(name, "_warning") && json_is_string(value))
            ldr_warn(warnings, "%s: %s", path, json_string_value(value));
    }
}

/* NULL when memory runs out. */
static json_t *per_layer(const ldr_schema *schema) {
    json_t *lists = json_object(), *value;
    const char *name;
    int failed = 0;
    json_object_foreach(json_array_get(schema->layer_values, 0), name, value) {
        if (name[0] == '_')
            continue;
        json_t *list = json_array();
        for (int64_t layer = 0; layer < schema->layers; layer++) {
            json_t *own = (json_t *)ldr_value_of(schema, name, layer);
            failed |= json_array_append(list, own ? own : json_null());
        }
        failed |= json_object_set_new(lists, name, list);
    }
    if (failed)
        json_decref(lists);
    return failed ? NULL : lists;
}

json_t *ldr_description(const ldr_schema *schema, bool tied) {
    json_t *description = json_object(), *value;
    const char *name;
    int failed = 0;
    json_object_foreach(schema->values, name, value) {
        if (name[0] != '_')
            failed |= json_object_set(description, name, value);
    }
    if (schema->layer_values)
        failed |= json_object_set_new(description, "per_layer", per_layer(schema));
    if (failed | json_object_set_new(description, "tied", json_boolean(tied))) {
        json_decref(description);
        return NULL;
    }
    return description;
}

/* transformers 5 writes `dtype`, and reads the earlier `torch_dtype` too. The configuration of a
 * tower or a text model may have its own. */
static bool set_dtype(json_t *config, const char *name, bool required) {
    bool modern = json_object_get(config, "dtype") != NULL;
    if (modern && json_object_set_new(config, "dtype", json_string(name)) != 0)
        return false;
    return (!json_object_get(config, "torch_dtype") && (modern || !required)) ||
           json_object_set_new(config, "torch_dtype", json_string(name)) == 0;
}

ldr_status ldr_hf_config(const ldr_schema *schema, ldr_dtype dtype, bool tied, json_t **config,
                         ldr_error *error) {
    const ldr_tables *tables = schema->tables;
    bool afresh = !schema->scope.file || tables->foreign_config;
    *config = afresh ? json_object() : json_deep_copy(schema->scope.file);
    if (!*config)
        return ldr_out_of_memory(error);
    json_t *text = text_part(tables, *config), *part;
    LDR_TRY(
        ldr_evaluate_keys(tables->hf_config, &schema->scope, schema->layer_values, text, error));
    const char *name = ldr_dtype_of(dtype)->torch_name, *key;
    bool done = !name || set_dtype(*config, name, true);
    json_object_foreach(name && tables->text_config ? *config : NULL, key, part) {
        if (json_object_get(part, "model_type"))
            done &= set_dtype(part, name, false);
    }
    done &= json_object_set_new(*config, "tie_word_embeddings", json_boolean(tied)) == 0 &&
            json_object_set_new(text, "tie_word_embeddings", json_boolean(tied)) == 0;
    return done ? LDR_OK : ldr_out_of_memory(error);
}
