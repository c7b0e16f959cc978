#include "host/plan/bound_outputs.h"

#include "host/base/checked.h"
#include "host/model/description.h"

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

static ldr_status add_output(ldr_bound_outputs *bound, ldr_output output, ldr_output_source made_of,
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
    const ldr_checkpoint *checkpoint = bound->binding->checkpoint;
    LDR_TRY(reserve(bound, checkpoint->tensors.count, error));
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *stored = &checkpoint->tensors.items[i];
        ldr_output output = {
            .name = stored->name,
            .dtype = cast(stored->dtype, settings->dtype),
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
        LDR_TRY(add_output(bound, output, (ldr_output_source){.stored = stored}, error));
    }
    /* Beside names that it does not describe, a configuration would keep an export from loading. */
    ldr_layout stored_layout = checkpoint->exported.layout;
    if (checkpoint->shard_count == 1 && stored_layout != LDR_LAYOUT_FUSED &&
        stored_layout != LDR_LAYOUT_PARTS)
        bound->outputs.config = json_incref(checkpoint->config);
    if (!checkpoint->weights_prefix[0]) {
        bound->outputs.probes = json_incref(checkpoint->exported.probes);
        return LDR_OK;
    }
    bound->outputs.probes = json_pack("{s:s}", "nested", checkpoint->weights_prefix);
    return bound->outputs.probes ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status choose_dtype(const ldr_binding *binding, const ldr_layout_tensor *pack,
                               ldr_dtype wanted, ldr_dtype *dtype, ldr_error *error) {
    *dtype = ldr_origin_of(binding, pack->members[0])->dtype;
    bool mixed = false;
    for (size_t i = 0; i < pack->count; i++) {
        const ldr_origin *origin = ldr_origin_of(binding, pack->members[i]);
        mixed |= origin->dtype != *dtype;
        for (size_t j = 0; j < origin->count; j++)
            mixed |= origin->holdings[j].stored->dtype != *dtype;
    }
    if (!(pack->members[0]->part->flags & LDR_PART_NEVER_CAST))
        *dtype = cast(mixed ? LDR_F32 : *dtype, wanted);
    else if (mixed)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the sources of %s differ in dtype, and it may not be cast", pack->name);
    return LDR_OK;
}

static int split_axis_of(const ldr_layout_tensor *pack) {
    for (size_t i = 0; i < pack->count; i++)
        if (pack->members[i]->split != LDR_SPLIT_NONE)
            return (pack->members[i]->split == LDR_SPLIT_COLUMNS) != pack->transposed;
    return -1;
}

static ldr_status list_rank(ldr_bound_outputs *bound, const ldr_packing *packing,
                            const ldr_settings *settings, int rank, ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    const ldr_schema *schema = &binding->schema;
    ldr_position position = {rank % settings->tp, settings->tp};
    size_t embedding = LDR_NO_ALIAS;
    for (const ldr_layout_tensor *pack = packing->packs; pack < packing->packs + packing->count;
         pack++) {
        const ldr_weight *weight = pack->members[0];
        if (ldr_weight_stage(schema, weight, settings->pp) != rank / settings->tp % settings->pp)
            continue;
        int64_t shape[2];
        bool tied_head = binding->tied && weight == schema->head;
        ldr_output output = {
            .name = pack->name,
            .ndim = ldr_pack_shape(pack, settings->tp, shape),
            .rank = rank,
            .layer = ldr_weight_layer(weight),
            .split_axis = split_axis_of(pack),
            .linear = pack->transposed,
            .alias_of = tied_head ? embedding : LDR_NO_ALIAS,
            .tied_copy = tied_head && embedding == LDR_NO_ALIAS,
        };
        output.shape = ldr_arena_copy(&bound->arena, shape, 2, sizeof shape[0]);
        LDR_TRY(choose_dtype(binding, pack, settings->dtype, &output.dtype, error));
        if (weight == schema->embedding)
            embedding = bound->outputs.count;
        LDR_TRY(add_output(bound, output, (ldr_output_source){pack, position, NULL}, error));
    }
    return LDR_OK;
}

/* `rank` is -1 for all of them. */
static ldr_status list_ranks(ldr_bound_outputs *bound, const ldr_packing *packing,
                             const ldr_settings *settings, int rank, ldr_error *error) {
    LDR_TRY(reserve(bound, packing->count * (rank < 0 ? (size_t)settings->tp : 1), error));
    bound->outputs.rank = rank;
    if (rank >= 0)
        return list_rank(bound, packing, settings, rank, error);
    for (rank = 0; rank < settings->tp * settings->pp; rank++)
        LDR_TRY(list_rank(bound, packing, settings, rank, error));
    return LDR_OK;
}

/* From the weights, not the outputs, so that every rank of an export finds the same one. */
static ldr_dtype model_dtype(const ldr_binding *binding, ldr_dtype wanted) {
    double elements[LDR_DTYPE_COUNT] = {0};
    ldr_dtype commonest = LDR_DTYPE_NONE;
    for (size_t i = 0; i < binding->schema.weights.count; i++) {
        const ldr_weight *weight = &binding->schema.weights.items[i];
        ldr_dtype dtype = binding->origins[i].dtype;
        elements[dtype] += (double)weight->rows * (double)weight->columns;
        if (ldr_dtype_castable(dtype) && elements[dtype] > elements[commonest])
            commonest = dtype;
    }
    return cast(commonest, wanted);
}

static ldr_status list_packed(ldr_bound_outputs *bound, const ldr_settings *settings,
                              ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    ldr_outputs *outputs = &bound->outputs;
    outputs->layout = settings->layout == LDR_LAYOUT_UNSET ? LDR_LAYOUT_FUSED : settings->layout;
    if (settings->format == LDR_FORMAT_PADDLE)
        outputs->layout = LDR_LAYOUT_PARTS;
    outputs->plugin = binding->plugin->tables.name;
    outputs->probes = json_incref(binding->probes);
    bound->dtype = model_dtype(binding, settings->dtype);
    LDR_TRY(ldr_check_split(&binding->schema, settings->tp, settings->pp, error));
    LDR_TRY(ldr_hf_config(&binding->schema, bound->dtype, binding->tied, &outputs->config, error));
    ldr_packing packing = binding->hf;
    if (outputs->layout != LDR_LAYOUT_HF)
        LDR_TRY(ldr_packing_build(&binding->schema, outputs->layout, binding->tied, &bound->arena,
                                  &packing, error));
    if (outputs->layout == LDR_LAYOUT_PARTS) {
        LDR_TRY(list_ranks(bound, &packing, settings, -1, error));
        outputs->all_ranks = ldr_arena_copy(&bound->arena, outputs, 1, sizeof *outputs);
        if (!outputs->all_ranks)
            return ldr_out_of_memory(error);
    }
    return list_ranks(bound, &packing, settings, settings->rank, error);
}

ldr_status ldr_bind_outputs(const ldr_binding *binding, const ldr_settings *settings,
                            ldr_bound_outputs *bound, ldr_error *error) {
    *bound = (ldr_bound_outputs){
        .binding = binding,
        .outputs = {.layout = LDR_LAYOUT_RAW,
                    .tp = settings->tp,
                    .pp = settings->pp,
                    .rank = settings->rank},
    };
    return binding->plugin ? list_packed(bound, settings, error) : list_raw(bound, settings, error);
}

void ldr_bound_outputs_free(ldr_bound_outputs *bound) {
    json_decref(bound->outputs.config);
    json_decref(bound->outputs.probes);
    ldr_arena_free(&bound->arena);
}
