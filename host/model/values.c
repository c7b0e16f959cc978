#include "host/model/values.h"

#include "host/base/text.h"

#include <math.h>
#include <stdlib.h>

#define EACH_LAYER ".{layer}"

enum { MAX_DEPTH = 32 };

const char *const ldr_dimensions[] = {"layers",   "hidden", "heads", "kv_heads",
                                      "head_dim", "ffn",    "vocab", NULL};

bool ldr_set_path(json_t *root, const char *path, json_t *value) {
    for (const char *dot; value && (dot = strchr(path, '.')); path = dot + 1) {
        bool list = (dot[1] >= '0' && dot[1] <= '9') || ldr_equal(dot, EACH_LAYER);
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
    for (const char *const *dimension = ldr_dimensions; *dimension; dimension++)
        if (ldr_equal(name, *dimension))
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

typedef struct evaluation {
    const ldr_value *rows;
    size_t count;
    bool *started; /* one per row; NULL for the keys of a configuration */
    ldr_scope scope;
    const json_t *overrides;
    json_t *object;
    int depth;
    bool explained; /* the error already names the row that is at fault */
} evaluation;

static ldr_status evaluate_row(evaluation *run, const ldr_value *row, ldr_error *error) {
    const json_t *given = json_object_get(run->overrides, row->name);
    ldr_result result = ldr_result_of(given);
    ldr_status status = given ? LDR_OK : ldr_evaluate(row->expression, &run->scope, &result, error);
    if (status == LDR_OK)
        status = check_value(row->name, &result, error);
    if (status == LDR_ERROR_MODEL && !run->explained && !strstr(row->expression, "refuse("))
        ldr_error_prepend(error, "cannot work out %s = %s: ", row->name, row->expression);
    run->explained = status != LDR_OK;
    if (status != LDR_OK || (result.kind == LDR_NULL && (!run->started || strchr(row->name, '.'))))
        return status;
    return ldr_set_path(run->object, row->name, ldr_result_json(&result))
               ? LDR_OK
               : ldr_out_of_memory(error);
}

static ldr_status demand(void *context, const char *name, size_t length, bool wanted,
                         bool *declared, ldr_error *error) {
    evaluation *run = context;
    if (json_object_getn(run->object, name, length))
        return LDR_OK;
    if (++run->depth > MAX_DEPTH)
        return ldr_fail(error, LDR_ERROR_MODEL, "its values are nested too deeply");
    for (size_t i = 0; i < run->count; i++) {
        const char *other = run->rows[i].name;
        if (strncmp(other, name, length) != 0 || !strchr(".", other[length]))
            continue;
        *declared = true;
        wanted &= !run->started[i];
        run->started[i] |= wanted;
        if (wanted)
            LDR_TRY(evaluate_row(run, &run->rows[i], error));
    }
    run->depth--;
    return LDR_OK;
}

ldr_status ldr_evaluate_values(ldr_table table, const ldr_scope *scope, const json_t *overrides,
                               json_t *object, ldr_error *error) {
    evaluation run = {.rows = table.rows,
                      .count = table.count,
                      .started = calloc(table.count + 1, sizeof(bool)),
                      .scope = *scope,
                      .overrides = overrides,
                      .object = object};
    run.scope.demand = demand;
    run.scope.demand_context = &run;
    ldr_status status = run.started ? LDR_OK : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < run.count; i++) {
        if (run.started[i])
            continue;
        run.started[i] = true;
        status = evaluate_row(&run, &run.rows[i], error);
    }
    free(run.started);
    return status;
}

ldr_status ldr_evaluate_keys(ldr_table table, const ldr_scope *scope, const json_t *layer_values,
                             json_t *config, ldr_error *error) {
    for (uint32_t i = 0; i < table.count; i++) {
        const ldr_value *row = &LDR_ROWS(ldr_value, table)[i];
        evaluation run = {.scope = *scope, .object = config};
        bool each_layer = layer_values && ldr_ends_with(row->name, EACH_LAYER);
        for (size_t layer = 0; layer < (each_layer ? json_array_size(layer_values) : 1); layer++) {
            if (each_layer) {
                run.scope.indices[0] = (int64_t)layer;
                run.scope.layer_values = json_array_get(layer_values, layer);
            }
            LDR_TRY(evaluate_row(&run, row, error));
        }
    }
    return LDR_OK;
}
