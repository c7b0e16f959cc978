#include "host/plan/bound_outputs.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/layout/record.h"
#include "host/model/description.h"
#include "host/plan/chosen_layout.h"
#include "host/plan/gguf.h"
#include "host/plan/quantised.h"
#include "host/quant/uncast.h"

enum { MAX_OUTPUTS = 1 << 22 };

static ldr_dtype cast(ldr_dtype stored, ldr_dtype wanted) {
    return wanted != LDR_DTYPE_NONE && ldr_dtype_castable(stored) ? wanted : stored;
}

static ldr_status reserve(ldr_bound_outputs *bound, size_t count, ldr_error *error) {
    if (count > MAX_OUTPUTS)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "one process can hold %d tensors, and this load has %zu. Load it by rank",
                        MAX_OUTPUTS, count);
    bound->outputs.items = LDR_NEW(&bound->arena, ldr_output, count);
    bound->made_of = LDR_NEW(&bound->arena, ldr_output_source, count);
    bound->outputs.count = bound->bytes = 0;
    return bound->outputs.items && bound->made_of ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_add_output(ldr_bound_outputs *bound, ldr_output output, ldr_output_source made_of,
                          ldr_error *error) {
    if (!output.name || !output.shape)
        return ldr_out_of_memory(error);
    bool fits = ldr_shape_bytes(output.dtype, output.shape, output.ndim, &output.bytes);
    if (fits && output.alias_of == LDR_NO_ALIAS)
        bound->bytes += output.bytes;
    if (!fits || bound->bytes > LDR_MAX_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL, "with %s, the model is larger than any memory",
                        output.name);
    bound->made_of[bound->outputs.count] = made_of;
    bound->outputs.items[bound->outputs.count++] = output;
    return LDR_OK;
}

static ldr_status list_raw(ldr_bound_outputs *bound, const ldr_settings *settings,
                           ldr_error *error) {
    static const int64_t no_axes[1];
    const ldr_binding *binding = bound->binding;
    const ldr_checkpoint *checkpoint = settings->dequantize ? binding->checkpoint : binding->stored;
    bool *uncast = LDR_NEW(&bound->arena, bool, checkpoint->tensors.count);
    if (!uncast || (settings->dtype && !settings->dequantize &&
                    !ldr_find_uncast(checkpoint, binding->quantised, uncast)))
        return ldr_out_of_memory(error);
    LDR_TRY(reserve(bound, checkpoint->tensors.count, error));
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *stored = &checkpoint->tensors.items[i];
        ldr_output output = {
            .name = stored->name,
            .dtype = uncast[i] ? stored->dtype : cast(stored->dtype, settings->dtype),
            .ndim = stored->ndim,
            .shape = stored->ndim ? stored->shape : no_axes,
            .rank = LDR_MAX(settings->rank, 0),
            .layer = -1,
            .split_axis = -1,
            .alias_of = LDR_NO_ALIAS,
        };
        /* Shards repeat each name, so they count as positions in a list. */
        if (checkpoint->shard_count > 1)
            output.name = ldr_arena_format(&bound->arena, "%d.%s", stored->shard, stored->name);
        ldr_output_source made_of = {.stored = stored, .position = LDR_UNSPLIT};
        if (binding->held_as && (made_of.tensor = binding->held_as[i])) {
            /* The adapter may replace it with one of another shape. */
            ldr_geometry geometry = ldr_geometry_of(made_of.tensor, LDR_UNSPLIT);
            int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
            output.ndim = ldr_geometry_shape(&geometry, shape);
            output.shape = ldr_arena_copy(&bound->arena, shape, (size_t)output.ndim, sizeof *shape);
        }
        LDR_TRY(ldr_add_output(bound, output, made_of, error));
    }
    /* Beside names that it does not describe, a configuration would keep an export from loading. */
    ldr_layout stored_layout = checkpoint->exported.layout;
    if (checkpoint->shard_count == 1 &&
        (stored_layout == LDR_LAYOUT_UNSET || stored_layout == LDR_LAYOUT_HF ||
         stored_layout == LDR_LAYOUT_RAW))
        bound->outputs.config = json_incref(checkpoint->config);
    if (!checkpoint->weights_prefix[0]) {
        bound->outputs.probes = json_incref(checkpoint->exported.probes);
        return LDR_OK;
    }
    bound->outputs.probes = json_pack("{s:s}", "nested", checkpoint->weights_prefix);
    return bound->outputs.probes ? LDR_OK : ldr_out_of_memory(error);
}

/* llama.cpp needs vectors and routers in fp32, and its converter leaves in fp16 what it cannot
 * quantise. */
static ldr_dtype wanted_dtype(const ldr_binding *binding, const ldr_settings *settings,
                              const ldr_weight *weight) {
    if (binding->layout != LDR_LAYOUT_GGUF)
        return settings->dtype;
    if (weight->row->ndim < 2 || ldr_equal(weight->role, "router"))
        return LDR_F32;
    return settings->quantize && !settings->dtype ? LDR_F16 : settings->dtype;
}

static ldr_status choose_dtype(const ldr_binding *binding, const ldr_layout_tensor *tensor,
                               ldr_dtype wanted, ldr_dtype *dtype, ldr_error *error) {
    /* Over all of a stack's sheets, so that every rank gets the same dtype. */
    int64_t first = LDR_MAX(tensor->sheet, 0);
    int64_t end = tensor->sheet < 0 ? ldr_first_weight(tensor)->sheets : first + 1;
    *dtype = ldr_origin_of(binding, ldr_first_weight(tensor), first)->dtype;
    bool mixed = false;
    uint32_t flags = 0;
    for (size_t i = 0; i < tensor->count; i++) {
        flags |= tensor->members[i].weight->row->flags;
        /* In 16 bits, adding 1 would round a small weight away. */
        if (tensor->members[i].flags & LDR_NAMING_PLUS_ONE)
            wanted = LDR_F32;
        for (int64_t sheet = first; sheet < end; sheet++) {
            const ldr_origin *origin = ldr_origin_of(binding, tensor->members[i].weight, sheet);
            mixed |= origin->dtype != *dtype;
            for (size_t j = 0; j < origin->count; j++)
                mixed |= origin->slices[j].stored->dtype != *dtype;
        }
    }
    if (flags & LDR_WEIGHT_KEEPS_FP32 && wanted != LDR_DTYPE_NONE && (mixed || wanted != *dtype))
        wanted = LDR_F32;
    if (!(flags & LDR_WEIGHT_NEVER_CAST))
        *dtype = cast(mixed ? LDR_F32 : *dtype, wanted);
    else if (mixed)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the sources of %s differ in dtype, and it may not be cast", tensor->name);
    return LDR_OK;
}

static ldr_status list_rank(ldr_bound_outputs *bound, const ldr_layout_tensors *layout,
                            const ldr_settings *settings, int rank, ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    const ldr_schema *schema = &binding->schema;
    ldr_position position = {rank % settings->tp, settings->tp, settings->ep};
    size_t embedding = LDR_NO_ALIAS;
    for (const ldr_layout_tensor *tensor = layout->items; tensor < layout->items + layout->count;
         tensor++) {
        const ldr_weight *weight = ldr_first_weight(tensor);
        if (ldr_weight_stage(schema, weight, settings->pp) != rank / settings->tp % settings->pp)
            continue;
        ldr_geometry geometry = ldr_geometry_of(tensor, position);
        if (geometry.sheets == 0)
            continue;
        int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
        bool tied_head = binding->tied && weight == schema->head;
        /* A layout may hold the two ends of a tie differently. */
        const ldr_layout_tensor *twin =
            tied_head && embedding != LDR_NO_ALIAS ? bound->made_of[embedding].tensor : NULL;
        bool shares = twin && twin->transposed == tensor->transposed && twin->pad == tensor->pad;
        ldr_output output = {
            .name = tensor->name,
            .ndim = ldr_geometry_shape(&geometry, shape),
            .rank = rank,
            .layer = ldr_weight_layer(weight),
            .split_axis = ldr_split_axis(tensor),
            .linear = tensor->transposed,
            .alias_of = shares ? embedding : LDR_NO_ALIAS,
            .tied_copy = tied_head && !shares,
        };
        output.shape = ldr_arena_copy(&bound->arena, shape, (size_t)output.ndim, sizeof *shape);
        LDR_TRY(choose_dtype(binding, tensor, wanted_dtype(binding, settings, weight),
                             &output.dtype, error));
        if (weight == schema->embedding)
            embedding = bound->outputs.count;
        LDR_TRY(ldr_add_tensor(bound, settings, layout, output,
                               (ldr_output_source){.tensor = tensor, .position = position}, error));
    }
    return LDR_OK;
}

/* `rank` is -1 for all of them. */
static ldr_status list_ranks(ldr_bound_outputs *bound, const ldr_layout_tensors *layout,
                             const ldr_settings *settings, int rank, ldr_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < layout->count; i++)
        count += ldr_outputs_per_tensor(bound->binding, settings, &layout->items[i]);
    LDR_TRY(reserve(bound, count * (rank < 0 ? (size_t)settings->tp : 1), error));
    bound->outputs.rank = rank;
    if (rank >= 0)
        return list_rank(bound, layout, settings, rank, error);
    for (rank = 0; rank < settings->tp * settings->pp; rank++)
        LDR_TRY(list_rank(bound, layout, settings, rank, error));
    return LDR_OK;
}

/* From the weights, not the outputs, so that every rank of an export finds the same one. */
static ldr_dtype model_dtype(const ldr_binding *binding, ldr_dtype wanted) {
    double elements[LDR_DTYPE_COUNT] = {0};
    ldr_dtype commonest = LDR_DTYPE_NONE;
    for (size_t i = 0; i < binding->schema.weights.count; i++) {
        const ldr_weight *weight = &binding->schema.weights.items[i];
        ldr_dtype dtype = ldr_origin_of(binding, weight, 0)->dtype;
        elements[dtype] += (double)weight->sheets * (double)weight->rows * (double)weight->columns;
        if (ldr_dtype_castable(dtype) && elements[dtype] > elements[commonest])
            commonest = dtype;
    }
    return cast(commonest, wanted);
}

/* Paddle's files name each tensor by a count over the whole model. */
static ldr_status separate(ldr_bound_outputs *bound, ldr_layout_tensors *layout,
                           const ldr_settings *settings, ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    if (settings->ep > 1)
        return ldr_fail(error, LDR_ERROR_MODEL, "Paddle's files cannot state a split by --ep");
    LDR_TRY(ldr_layout_separate(&binding->schema, binding->tied, &bound->arena, layout, error));
    LDR_TRY(list_ranks(bound, layout, settings, -1, error));
    bound->outputs.all_ranks =
        ldr_arena_copy(&bound->arena, &bound->outputs, 1, sizeof bound->outputs);
    return bound->outputs.all_ranks ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status list_layout(ldr_bound_outputs *bound, const ldr_settings *settings,
                              ldr_registry *registry, const ldr_warnings *warnings,
                              ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    ldr_outputs *outputs = &bound->outputs;
    outputs->plugin = binding->plugin->name;
    outputs->probes = json_incref(binding->probes);
    LDR_TRY(ldr_check_split(&binding->schema, settings->tp, settings->pp, settings->ep, error));
    LDR_TRY(ldr_hf_config(&binding->schema, bound->dtype, binding->tied, &outputs->config, error));
    ldr_layout_tensors layout;
    LDR_TRY(ldr_chosen_layout(binding, settings, registry, &bound->arena, &layout, error));
    if (settings->format == LDR_FORMAT_GGUF)
        LDR_TRY(ldr_prepare_gguf(bound, &layout, warnings, error));
    LDR_TRY(ldr_state_quantisation(bound, settings, &layout, warnings, error));
    outputs->rules = ldr_layout_record(binding->plugin->major, &layout, &binding->hf);
    if (!outputs->rules)
        return ldr_out_of_memory(error);
    if (outputs->layout == LDR_LAYOUT_PARTS)
        LDR_TRY(separate(bound, &layout, settings, error));
    return list_ranks(bound, &layout, settings, settings->rank, error);
}

ldr_status ldr_bind_outputs(const ldr_binding *binding, const ldr_settings *settings,
                            ldr_registry *registry, const ldr_warnings *warnings,
                            ldr_bound_outputs *bound, ldr_error *error) {
    *bound = (ldr_bound_outputs){
        .binding = binding,
        .outputs = {.layout = binding->layout,
                    .tp = settings->tp,
                    .pp = settings->pp,
                    .ep = settings->ep,
                    .rank = settings->rank},
        .dtype = binding->complete ? model_dtype(binding, settings->dtype) : LDR_DTYPE_NONE,
    };
    return binding->layout == LDR_LAYOUT_RAW
               ? list_raw(bound, settings, error)
               : list_layout(bound, settings, registry, warnings, error);
}

void ldr_bound_outputs_free(ldr_bound_outputs *bound) {
    json_decref(bound->outputs.config);
    json_decref(bound->outputs.probes);
    json_decref(bound->outputs.rules);
    json_decref(bound->outputs.metadata);
    ldr_map_free(&bound->made);
    ldr_arena_free(&bound->arena);
}
