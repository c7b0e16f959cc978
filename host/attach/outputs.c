#include "host/attach/outputs.h"

#include "host/base/text.h"

/* Outputs are lists, which parse several times as fast as objects:
 * [name, dtype, shape, rank, layer, split axis, linear, alias or -1, tied copy]. */
static json_t *encode_output(const ldr_output *output) {
    json_t *shape = json_array();
    for (int axis = 0; axis < output->ndim; axis++)
        if (json_array_append_new(shape, json_integer(output->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    json_int_t alias = output->alias_of == LDR_NO_ALIAS ? -1 : (json_int_t)output->alias_of;
    return json_pack("[ssoiIibIb]", output->name, ldr_dtype_of(output->dtype)->name, shape,
                     output->rank, (json_int_t)output->layer, output->split_axis, output->linear,
                     alias, output->tied_copy);
}

json_t *ldr_wire_encode_outputs(const ldr_outputs *outputs) {
    json_t *list = json_array();
    for (size_t i = 0; i < outputs->count; i++)
        if (json_array_append_new(list, encode_output(&outputs->items[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    json_t *all_ranks =
        outputs->all_ranks ? ldr_wire_encode_outputs(outputs->all_ranks) : json_null();
    return json_pack("{so so ss si si si si ss* sO* sO* sO* sO*}", "all_ranks", all_ranks,
                     "outputs", list, "layout", ldr_layout_name(outputs->layout), "tp", outputs->tp,
                     "pp", outputs->pp, "ep", outputs->ep, "rank", outputs->rank, "plugin",
                     outputs->plugin, "config", outputs->config, "probes", outputs->probes, "rules",
                     outputs->rules, "metadata", outputs->metadata);
}

static ldr_status decode_shape(const json_t *encoded, ldr_arena *arena, ldr_output *output,
                               ldr_error *error) {
    output->ndim = (int)json_array_size(encoded);
    int64_t *shape = LDR_NEW(arena, int64_t, (size_t)output->ndim + 1);
    if (!shape)
        return ldr_out_of_memory(error);
    for (int axis = 0; axis < output->ndim; axis++) {
        const json_t *size = json_array_get(encoded, (size_t)axis);
        shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    output->shape = shape;
    if (!json_is_array(encoded) || output->dtype == LDR_DTYPE_NONE ||
        !ldr_shape_bytes(output->dtype, shape, output->ndim, &output->bytes))
        return ldr_wire_malformed(error, "type or shape of a tensor");
    return LDR_OK;
}

static ldr_status decode_output(json_t *encoded, ldr_arena *arena, const ldr_outputs *outputs,
                                ldr_output *output, ldr_error *error) {
    const char *name, *dtype;
    json_t *shape;
    json_int_t layer, alias;
    int linear, tied_copy;
    if (json_unpack(encoded, "[ssoiIibIb]", &name, &dtype, &shape, &output->rank, &layer,
                    &output->split_axis, &linear, &alias, &tied_copy) != 0 ||
        alias >= (json_int_t)outputs->count || output->rank < 0 || output->rank >= LDR_MAX_RANKS)
        return ldr_wire_malformed(error, "list of tensors");
    output->dtype = ldr_dtype_named(dtype);
    output->layer = layer;
    output->linear = linear;
    output->alias_of = alias < 0 ? LDR_NO_ALIAS : (size_t)alias;
    output->tied_copy = tied_copy;
    output->name = ldr_arena_string(arena, name);
    return output->name ? decode_shape(shape, arena, output, error) : ldr_out_of_memory(error);
}

static ldr_status decode_tensors(json_t *encoded, ldr_arena *arena, ldr_outputs *outputs,
                                 ldr_error *error) {
    json_t *list;
    const char *layout, *plugin = NULL;
    outputs->ep = 1;
    if (json_unpack(encoded, "{so ss si si s?i si s?s}", "outputs", &list, "layout", &layout, "tp",
                    &outputs->tp, "pp", &outputs->pp, "ep", &outputs->ep, "rank", &outputs->rank,
                    "plugin", &plugin) != 0)
        return ldr_wire_malformed(error, "manifest");
    outputs->layout = ldr_layout_named(layout);
    if (!json_is_array(list) || outputs->layout == LDR_LAYOUT_UNSET || outputs->tp < 1 ||
        outputs->pp < 1)
        return ldr_wire_malformed(error, "manifest");
    outputs->plugin = plugin ? ldr_arena_string(arena, plugin) : NULL;
    outputs->items = LDR_NEW(arena, ldr_output, json_array_size(list) + 1);
    if (!outputs->items || (plugin && !outputs->plugin))
        return ldr_out_of_memory(error);
    outputs->count = json_array_size(list);
    for (size_t i = 0; i < outputs->count; i++)
        LDR_TRY(decode_output(json_array_get(list, i), arena, outputs, &outputs->items[i], error));
    return LDR_OK;
}

ldr_status ldr_wire_decode_outputs(json_t *encoded, ldr_arena *arena, ldr_outputs *outputs,
                                   ldr_error *error) {
    outputs->config = json_incref(json_object_get(encoded, "config"));
    outputs->probes = json_incref(json_object_get(encoded, "probes"));
    outputs->rules = json_incref(json_object_get(encoded, "rules"));
    outputs->metadata = json_incref(json_object_get(encoded, "metadata"));
    LDR_TRY(decode_tensors(encoded, arena, outputs, error));
    json_t *encoded_ranks = json_object_get(encoded, "all_ranks");
    if (!json_is_object(encoded_ranks))
        return LDR_OK;
    /* It borrows the JSON. */
    ldr_outputs *all_ranks = ldr_arena_copy(arena, outputs, 1, sizeof *outputs);
    outputs->all_ranks = all_ranks;
    return all_ranks ? decode_tensors(encoded_ranks, arena, all_ranks, error)
                     : ldr_out_of_memory(error);
}
