/* A placement as people and transformers read it. */
#include "host/base/text.h"
#include "host/placement/modules.h"
#include "host/placement/placement.h"

#define PEFT_PREFIX "base_model.model."

typedef struct contents {
    int64_t first_layer, last_layer, tensors;
    bool ends;
    int first_rank, last_rank;
} contents;

typedef struct mapper {
    const ldr_schema *schema;
    const ldr_placement *placement;
    size_t *unit_devices; /* of all that is outside the layers, then of each layer */
    const char *prefix;
    json_t *map;
} mapper;

static json_t *device_id(const ldr_budget *budget) {
    return budget->device == LDR_HOST ? json_string("cpu") : json_integer(budget->device);
}

static json_t *layer_json(int64_t layer) {
    return layer < 0 ? json_null() : json_integer(layer);
}

static json_t *budget_json(const ldr_budget *budget, const contents *held) {
    json_t *ranks = json_array();
    for (int rank = held->first_rank; held->tensors > 0 && rank <= held->last_rank; rank++) {
        if (json_array_append_new(ranks, json_integer(rank)) != 0) {
            json_decref(ranks);
            return NULL;
        }
    }
    bool empty = held->tensors == 0;
    return json_pack("{s:o,s:I,s:I,s:I,s:I,s:o,s:o,s:b,s:I,s:o}", "id", device_id(budget), "budget",
                     (json_int_t)budget->available, "bytes", (json_int_t)budget->bytes, "allocated",
                     (json_int_t)budget->allocated, "reserve", (json_int_t)budget->reserve,
                     "first_layer", layer_json(empty ? -1 : held->first_layer), "last_layer",
                     layer_json(empty ? -1 : held->last_layer), "ends", held->ends, "tensors",
                     (json_int_t)held->tensors, "ranks", ranks);
}

static bool add_devices(const ldr_outputs *outputs, const ldr_placement *placement,
                        ldr_arena *scratch, json_t *report) {
    contents *all = LDR_NEW(scratch, contents, placement->budget_count);
    if (!all || json_object_set_new(report, "devices", json_array()) != 0)
        return false;
    for (size_t i = 0; i < outputs->count; i++) {
        const ldr_output *output = &outputs->items[i];
        contents *held = &all[placement->locations[i].budget];
        if (held->tensors == 0)
            *held = (contents){-1, -1, 0, false, output->rank, output->rank};
        held->tensors += output->alias_of == LDR_NO_ALIAS;
        held->last_rank = output->rank;
        held->ends |= output->layer < 0 && outputs->layout != LDR_LAYOUT_RAW;
        if (held->first_layer < 0)
            held->first_layer = output->layer;
        if (output->layer > held->last_layer)
            held->last_layer = output->layer;
    }
    for (size_t i = 0; i < placement->budget_count; i++)
        if (json_array_append_new(json_object_get(report, "devices"),
                                  budget_json(&placement->budgets[i], &all[i])) != 0)
            return false;
    return true;
}

static bool map_name(const mapper *out, const char *prefix, const char *name, size_t budget) {
    json_t *key = json_sprintf("%s%s", prefix, name);
    bool ok = key && json_object_set_new(out->map, json_string_value(key),
                                         device_id(&out->placement->budgets[budget])) == 0;
    json_decref(key);
    return ok;
}

static bool is_inside(const char *name, const char *module) {
    return ldr_starts_with(name, module) && name[strlen(module)] == '.';
}

/* The keys are the outermost modules of each layer, and the innermost ones elsewhere. */
static bool is_key(ldr_table table, const ldr_module *module) {
    const ldr_module *modules = LDR_ROWS(ldr_module, table);
    bool layered = ldr_pattern_uses(module->name, "layer");
    for (const ldr_module *other = modules; other < modules + table.count; other++)
        if (layered ? is_inside(module->name, other->name) && ldr_pattern_uses(other->name, "layer")
                    : is_inside(other->name, module->name))
            return false;
    return true;
}

static ldr_status map_module(void *context, const void *row, const ldr_scope *scope,
                             ldr_error *error) {
    const mapper *out = context;
    const ldr_module *module = row;
    bool present;
    LDR_TRY(ldr_evaluate_condition(module->when, scope, &present, error));
    const char *patterns[] = {module->stored, module->name};
    for (size_t i = 0; present && i < LDR_COUNT(patterns); i++) {
        char name[LDR_MAX_NAME_BYTES];
        if (!patterns[i])
            continue;
        LDR_TRY(ldr_expand_pattern(patterns[i], strlen(patterns[i]), scope, name, error));
        if (!map_name(out, out->prefix, name, out->unit_devices[scope->indices[0] + 1]))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status map_listed_modules(mapper *out, ldr_arena *scratch, ldr_error *error) {
    ldr_table modules = out->schema->tables->modules;
    ldr_module *keys = LDR_NEW(scratch, ldr_module, modules.count);
    if (!keys)
        return ldr_out_of_memory(error);
    ldr_table table = {keys, 0, sizeof *keys};
    for (uint32_t i = 0; i < modules.count; i++)
        if (is_key(modules, &LDR_ROWS(ldr_module, modules)[i]))
            keys[table.count++] = LDR_ROWS(ldr_module, modules)[i];
    return ldr_schema_expand(out->schema, table, map_module, out, error);
}

static ldr_status map_modules(const ldr_bound_outputs *bound, mapper *out, ldr_arena *scratch,
                              ldr_error *error) {
    out->unit_devices = LDR_NEW(scratch, size_t, (size_t)out->schema->layers + 1);
    if (!out->unit_devices)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < bound->outputs.count; i++)
        out->unit_devices[bound->outputs.items[i].layer + 1] = out->placement->locations[i].budget;
    if (out->schema->tables->modules.count > 0)
        return map_listed_modules(out, scratch, error);
    ldr_layout_tensors live;
    LDR_TRY(ldr_live_tensors(bound->binding, scratch, &live, error));
    const ldr_layout_tensor *layered = live.items;
    while (layered + 1 < live.items + live.count && ldr_weight_layer(ldr_first_weight(layered)) < 0)
        layered++;
    for (const ldr_layout_tensor *tensor = live.items; tensor < live.items + live.count; tensor++) {
        /* A 1.0 plugin that lists no modules gets its tensors as the keys. */
        size_t length = out->schema->tables->family->variant ? strlen(tensor->name)
                                                             : ldr_unit_module(tensor, layered);
        const char *key = ldr_arena_text(scratch, tensor->name, length);
        if (!key || !map_name(out, out->prefix, key,
                              out->unit_devices[ldr_weight_layer(ldr_first_weight(tensor)) + 1]))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status add_device_map(const ldr_bound_outputs *bound, const ldr_placement *placement,
                                 bool peft, ldr_arena *scratch, json_t *report, ldr_error *error) {
    const ldr_outputs *outputs = &bound->outputs;
    mapper out = {&bound->binding->schema, placement, NULL, peft ? PEFT_PREFIX : "", json_object()};
    if (json_object_set_new(report, "device_map", out.map) != 0)
        return ldr_out_of_memory(error);
    size_t first = outputs->count ? placement->locations[0].budget : 0;
    bool raw = outputs->layout == LDR_LAYOUT_RAW;
    bool whole =
        raw && (!outputs->count || placement->locations[outputs->count - 1].budget == first);
    if ((peft || whole) && !map_name(&out, "", "", first))
        return ldr_out_of_memory(error);
    for (size_t i = 0; raw && !whole && i < outputs->count; i++)
        if (!map_name(&out, out.prefix, outputs->items[i].name, placement->locations[i].budget))
            return ldr_out_of_memory(error);
    return raw ? LDR_OK : map_modules(bound, &out, scratch, error);
}

ldr_status ldr_report_placement(const ldr_bound_outputs *bound, const ldr_placement *placement,
                                bool peft, json_t *report, ldr_error *error) {
    ldr_arena scratch = {0};
    ldr_status status = add_devices(&bound->outputs, placement, &scratch, report)
                            ? LDR_OK
                            : ldr_out_of_memory(error);
    if (status == LDR_OK && !ldr_is_split(&bound->outputs))
        status = add_device_map(bound, placement, peft, &scratch, report, error);
    ldr_arena_free(&scratch);
    return status;
}
