#include "host/placement/summary.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/info.h"
#include "host/placement/modules.h"
#include "host/plan/chosen_layout.h"
#include "host/plan/quantised.h"

#include <stdlib.h>

typedef struct tally {
    uint64_t params, trainable;
    uint64_t per_device; /* on the fullest stage */
    uint64_t in_stage;   /* on `stage`; parameters arrive stage by stage */
    int stage;
} tally;

typedef struct table_row {
    const char *name, *type;
    int depth;
    int64_t layer, width_in, width_out; /* -1 where there is none */
    tally counts;
} table_row;

typedef struct parameter {
    const char *name;
    uint64_t elements, per_device;
    int stage;
    bool trainable;
    const ldr_weight *weight; /* from which its modules are derived; else NULL */
    uint64_t packed_bytes;    /* 0 if its dtype gives its size */
} parameter;

typedef struct table {
    const ldr_settings *settings;
    uint64_t zero3; /* at least 1 */
    ldr_arena arena;
    LDR_LIST(table_row *) rows;
    ldr_map by_name;
    const ldr_layout_tensor **held_in; /* with --quantize, by weight: its tensor in the load */
    tally total, other;
    uint64_t bytes;
} table;

static int depth_of(const char *name) {
    int depth = 1;
    for (; *name; name++)
        depth += *name == '.';
    return depth;
}

static bool is_shown(const table *all, int depth) {
    return all->settings->depth < 0 || depth <= all->settings->depth;
}

static table_row *add_row(table *all, table_row row) {
    table_row *kept = row.name ? ldr_arena_copy(&all->arena, &row, 1, sizeof row) : NULL;
    return kept && LDR_PUSH(&all->rows, kept) && ldr_map_put(&all->by_name, row.name, 0, kept)
               ? kept
               : NULL;
}

static ldr_status add_module(void *context, const void *entry, const ldr_scope *scope,
                             ldr_error *error) {
    table *all = context;
    const ldr_module *module = entry;
    table_row row = {NULL, module->type, depth_of(module->name), scope->indices[0], -1, -1, {0}};
    bool present = is_shown(all, row.depth);
    if (present)
        LDR_TRY(ldr_evaluate_condition(module->when, scope, &present, error));
    if (!present)
        return LDR_OK;
    if (module->width_in)
        LDR_TRY(ldr_evaluate_size(module->width_in, scope, 0, &row.width_in, error));
    if (module->width_out)
        LDR_TRY(ldr_evaluate_size(module->width_out, scope, 0, &row.width_out, error));
    const char *stored;
    LDR_TRY(ldr_name_of(module->name, scope, &all->arena, &row.name, error));
    LDR_TRY(ldr_name_of(module->stored, scope, &all->arena, &stored, error));
    const table_row *kept = add_row(all, row);
    if (!kept || (stored && !ldr_map_put(&all->by_name, stored, 0, kept)))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static void count_in(tally *counts, const parameter *counted) {
    if (counts->stage != counted->stage)
        counts->in_stage = 0;
    counts->stage = counted->stage;
    counts->in_stage += counted->per_device;
    counts->per_device = LDR_MAX(counts->per_device, counts->in_stage);
    counts->params += counted->elements;
    counts->trainable += counted->trainable ? counted->elements : 0;
}

/* Counts a parameter in each module that holds it. With `invent`, for a model whose modules no
 * plugin lists, each prefix of its name is a module. */
static ldr_status count_in_rows(table *all, const parameter *counted, bool invent, bool *found,
                                ldr_error *error) {
    char prefix[LDR_MAX_NAME_BYTES];
    const char *name = counted->name;
    int depth = 1;
    *found = false;
    for (const char *dot = strchr(name, '.'); dot && is_shown(all, depth);
         dot = strchr(dot + 1, '.'), depth++) {
        size_t length = (size_t)(dot - name);
        if (length >= sizeof prefix)
            break;
        *(char *)mempcpy(prefix, name, length) = '\0';
        table_row *row = ldr_map_get(&all->by_name, prefix, 0);
        if (!row && invent) {
            const char *kept = ldr_arena_string(&all->arena, prefix);
            ldr_derived_module module = ldr_derive_module(counted->weight, name, length);
            row = add_row(all, (table_row){kept,
                                           module.type,
                                           depth,
                                           module.layer,
                                           module.width_in,
                                           module.width_out,
                                           {0}});
            if (!row)
                return ldr_out_of_memory(error);
        }
        if (row)
            count_in(&row->counts, counted);
        *found |= row != NULL;
    }
    return LDR_OK;
}

/* `repeat` marks a tied matrix's second name: it shows in its module, and counts once in all. */
static ldr_status count_parameter(table *all, parameter counted, ldr_dtype dtype, bool repeat,
                                  bool invent, ldr_error *error) {
    bool found;
    counted.per_device = ldr_divide_up(counted.per_device, all->zero3);
    LDR_TRY(count_in_rows(all, &counted, invent, &found, error));
    if (repeat) {
        counted.elements = counted.packed_bytes = 0;
        if (counted.stage == 0)
            counted.per_device = 0;
    }
    if (!found)
        count_in(&all->other, &counted);
    count_in(&all->total, &counted);
    const ldr_dtype_info *type = ldr_dtype_of(dtype);
    all->bytes += counted.packed_bytes
                      ? counted.packed_bytes
                      : counted.elements / type->block_elements * type->block_bytes;
    if (all->bytes > LDR_MAX_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL, "the model is larger than any memory");
    return LDR_OK;
}

static uint64_t elements_of(const ldr_stored *stored) {
    uint64_t elements = 1;
    for (int axis = 0; axis < stored->ndim; axis++)
        elements *= (uint64_t)stored->shape[axis];
    return elements;
}

static uint64_t tensor_elements(const ldr_layout_tensor *tensor, ldr_position position) {
    ldr_geometry geometry = ldr_geometry_of(tensor, position);
    return ldr_geometry_elements(&geometry);
}

/* Adds the factors of each delta whose tensor starts in this one. */
static ldr_status count_factors(table *all, const ldr_binding *binding,
                                const ldr_layout_tensor *tensor, parameter counted, bool invent,
                                ldr_error *error) {
    ldr_geometry geometry = ldr_geometry_of(tensor, LDR_UNSPLIT);
    for (int64_t at = 0; at < geometry.sheets * (int64_t)tensor->count; at++) {
        const ldr_weight *weight = tensor->members[at / geometry.sheets].weight;
        int64_t sheet = geometry.first_sheet + at % geometry.sheets;
        const ldr_bound_delta *delta = ldr_origin_of(binding, weight, sheet)->delta;
        if (!delta || ldr_first_weight(delta->tensor) != weight ||
            LDR_MAX(delta->tensor->sheet, 0) != sheet)
            continue;
        const ldr_stored *added[] = {delta->lora->a, delta->lora->b, delta->lora->magnitude};
        for (size_t i = 0; i < LDR_COUNT(added); i++) {
            counted.elements = counted.per_device = added[i] ? elements_of(added[i]) : 0;
            if (added[i])
                LDR_TRY(count_parameter(all, counted, added[i]->dtype, false, invent, error));
        }
    }
    return LDR_OK;
}

static ldr_status count_tensor(table *all, const ldr_binding *binding,
                               const ldr_layout_tensor *tensor, ldr_error *error) {
    const ldr_schema *schema = &binding->schema;
    const ldr_settings *settings = all->settings;
    const ldr_weight *weight = ldr_first_weight(tensor);
    if (weight->row->flags & LDR_WEIGHT_BUFFER)
        return LDR_OK;
    const ldr_origin *origin = ldr_origin_of(binding, weight, LDR_MAX(tensor->sheet, 0));
    bool invent = schema->tables->modules.count == 0;
    /* peft trains a bias where it is, and a saved module as a copy beside the original. */
    bool trained = origin->delta && origin->delta->lora->replacement_is_trained;
    bool copied = trained && !ldr_ends_with(tensor->name, ".bias");
    bool frozen = origin->count > 0 && origin->slices[0].stored->frozen;
    parameter counted = {tensor->name,
                         tensor_elements(tensor, LDR_UNSPLIT),
                         tensor_elements(tensor, (ldr_position){0, settings->tp, settings->ep}),
                         ldr_weight_stage(schema, weight, settings->pp),
                         binding->adapter ? trained && !copied : !frozen,
                         weight,
                         0};
    const ldr_layout_tensor *held =
        all->held_in ? all->held_in[weight - schema->weights.items] : NULL;
    counted.packed_bytes =
        ldr_quantised_bytes(binding, settings, held ? held : tensor, counted.elements);
    ldr_dtype dtype = settings->dtype ? settings->dtype : origin->dtype;
    LDR_TRY(count_parameter(all, counted, dtype, schema->tied && weight == schema->head, invent,
                            error));
    counted.trainable = true;
    counted.packed_bytes = 0;
    if (copied)
        LDR_TRY(count_parameter(all, counted, dtype, false, invent, error));
    return binding->adapter ? count_factors(all, binding, tensor, counted, invent, error) : LDR_OK;
}

/* Whether a weight is quantised depends on how the load holds it, which may not be as the modules
 * do. */
static ldr_status find_held(table *all, const ldr_binding *binding, ldr_error *error) {
    const ldr_weight *weights = binding->schema.weights.items;
    ldr_layout_tensors layout;
    /* Only a layout file needs the registry, and it cannot go with --quantize. */
    LDR_TRY(ldr_chosen_layout(binding, all->settings, NULL, &all->arena, &layout, error));
    all->held_in = LDR_NEW(&all->arena, const ldr_layout_tensor *, binding->schema.weights.count);
    if (!all->held_in)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < layout.count; i++)
        for (size_t j = 0; j < layout.items[i].count; j++)
            all->held_in[layout.items[i].members[j].weight - weights] = &layout.items[i];
    return LDR_OK;
}

static ldr_status count_family(table *all, const ldr_binding *binding, ldr_error *error) {
    if (all->settings->quantize)
        LDR_TRY(find_held(all, binding, error));
    ldr_layout_tensors live;
    LDR_TRY(ldr_live_tensors(binding, &all->arena, &live, error));
    LDR_TRY(ldr_schema_expand(&binding->schema, binding->tables.modules, add_module, all, error));
    for (size_t i = 0; i < live.count; i++)
        LDR_TRY(count_tensor(all, binding, &live.items[i], error));
    return LDR_OK;
}

static ldr_status count_raw(table *all, const ldr_bound_outputs *bound, ldr_error *error) {
    /* Two names for one parameter share their pieces. */
    ldr_map seen = {0};
    ldr_status status = LDR_OK;
    for (size_t i = 0; status == LDR_OK && i < bound->outputs.count; i++) {
        const ldr_stored *stored = bound->made_of[i].stored;
        const ldr_output *output = &bound->outputs.items[i];
        const char *key = ldr_arena_format(&all->arena, "%p", (const void *)stored->pieces);
        bool repeat = key && stored->piece_count > 0 && ldr_map_get(&seen, key, 0);
        parameter counted = {
            output->name, elements_of(stored), elements_of(stored), 0, !stored->frozen, NULL, 0};
        status = key && ldr_map_put(&seen, key, 0, stored)
                     ? count_parameter(all, counted, output->dtype, repeat, true, error)
                     : ldr_out_of_memory(error);
    }
    ldr_map_free(&seen);
    return status;
}

static ldr_status fill_table(table *all, const ldr_bound_outputs *bound, ldr_error *error) {
    LDR_TRY(bound->binding->complete ? count_family(all, bound->binding, error)
                                     : count_raw(all, bound, error));
    if (all->other.params > 0 &&
        !add_row(all, (table_row){"other params", "n/a", 1, -1, -1, -1, all->other}))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static json_t *sizes_json(const int64_t input[2], int64_t width) {
    if (width < 0)
        return json_null();
    return json_pack(width ? "[I,I,I]" : "[I,I]", (json_int_t)input[0], (json_int_t)input[1],
                     (json_int_t)width);
}

static json_t *row_json(const table_row *row, const int64_t input[2]) {
    const tally *counts = &row->counts;
    json_t *object =
        json_pack("{s:o,s:o,s:I,s:I,s:s,s:i,s:o}", "name", ldr_json_text(row->name), "type",
                  ldr_json_text(row->type), "params", (json_int_t)counts->params,
                  "params_per_device", (json_int_t)counts->per_device, "mode",
                  counts->params > 0 && counts->trainable == 0 ? "eval" : "train", "depth",
                  row->depth, "layer", row->layer < 0 ? json_null() : json_integer(row->layer));
    if (input[0] > 0 &&
        (json_object_set_new(object, "in_sizes", sizes_json(input, row->width_in)) != 0 ||
         json_object_set_new(object, "out_sizes", sizes_json(input, row->width_out)) != 0)) {
        json_decref(object);
        return NULL;
    }
    return object;
}

static json_t *table_json(const table *all) {
    json_t *rows = json_array();
    for (size_t i = 0; i < all->rows.count; i++) {
        if (json_array_append_new(rows, row_json(all->rows.items[i], all->settings->input_shape))) {
            json_decref(rows);
            return NULL;
        }
    }
    return json_pack("{s:I,s:I,s:I,s:I,s:o}", "total_params", (json_int_t)all->total.params,
                     "trainable_params", (json_int_t)all->total.trainable, "params_per_device",
                     (json_int_t)all->total.per_device, "bytes", (json_int_t)all->bytes, "rows",
                     rows);
}

ldr_status ldr_summarise(const ldr_bound_outputs *bound, const ldr_settings *settings,
                         json_t **summary, ldr_error *error) {
    int64_t zero3 = settings->zero3;
    if (zero3 == 0 && settings->tp * settings->pp == 1)
        zero3 = bound->binding->checkpoint->zero3_ranks;
    table all = {.settings = settings, .zero3 = (uint64_t)LDR_MAX(zero3, 1)};
    ldr_status status = fill_table(&all, bound, error);
    *summary = status == LDR_OK ? table_json(&all) : NULL;
    if (status == LDR_OK && !*summary)
        status = ldr_out_of_memory(error);
    free(all.rows.items);
    ldr_map_free(&all.by_name);
    ldr_arena_free(&all.arena);
    return status;
}
