#include "host/plan/quantised.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/plan/components.h"

#include <inttypes.h>

enum { MOST_RANKS_SUGGESTED = 64 };

static const struct encoder {
    const char *name;
    ldr_dtype dtype;
    ldr_grain block;
    const char *scale_suffix; /* NULL if the blocks hold their scales */
} encoders[] = {
    [LDR_ENCODER_FP8_ROWS] = {"fp8", LDR_F8_E4M3, {1, 1}, "_scale"},
    [LDR_ENCODER_FP8_BLOCKS] = {"fp8-block",
                                LDR_F8_E4M3,
                                {LDR_FP8_BLOCK, LDR_FP8_BLOCK},
                                "_scale_inv"},
    [LDR_ENCODER_Q8_0] = {"q8_0", LDR_Q8_0, {1, 32}, NULL},
    [LDR_ENCODER_Q4_0] = {"q4_0", LDR_Q4_0, {1, 32}, NULL},
};

static bool is_gguf(const ldr_binding *binding) {
    return binding->layout == LDR_LAYOUT_GGUF;
}

static bool layout_holds(const ldr_binding *binding, bool ggml_blocks) {
    return binding->layout == LDR_LAYOUT_HF || (ggml_blocks && is_gguf(binding));
}

/* The other formats each have one layout. */
static bool layout_is_free(const ldr_settings *settings) {
    return settings->format != LDR_FORMAT_GGUF && settings->format != LDR_FORMAT_PADDLE;
}

static const ldr_packed *kept_packed(const ldr_binding *binding, const ldr_settings *settings,
                                     const ldr_layout_tensor *tensor) {
    return binding->quantised && !ldr_decodes(settings) ? ldr_packed_in(binding, tensor) : NULL;
}

size_t ldr_outputs_per_tensor(const ldr_binding *binding, const ldr_settings *settings,
                              const ldr_layout_tensor *tensor) {
    const ldr_packed *packed = kept_packed(binding, settings, tensor);
    return packed ? packed->count : settings->quantize ? 2 : 1;
}

bool ldr_holds_experts_apart(const ldr_binding *binding, const ldr_settings *settings) {
    const ldr_schema *schema = &binding->schema;
    if (settings->quantize == LDR_ENCODER_FP8_ROWS)
        return json_is_true(json_object_get(schema->values, "_fp8_experts_apart"));
    for (size_t i = 0; i < binding->hf.count; i++) {
        const ldr_layout_tensor *tensor = &binding->hf.items[i];
        const ldr_packed *packed = kept_packed(binding, settings, tensor);
        if (packed && ldr_first_weight(tensor)->experts && packed->components->stored->ndim == 2 &&
            !ldr_codec_has_blocks(packed->codec))
            return true;
    }
    return false;
}

/* ---- Which tensors are encoded ---- */

typedef enum verdict { NOT_MEANT, ENCODED, LEFT_OUT } verdict;

static bool is_an_end(const ldr_schema *schema, const ldr_weight *weight) {
    return weight == schema->embedding || weight == schema->head;
}

/* A router's outputs decide between experts, and it is tiny. So is a gate with one output. */
static bool is_meant(const ldr_binding *binding, const ldr_weight *weight) {
    if (is_an_end(&binding->schema, weight))
        return is_gguf(binding);
    return weight->row->flags & LDR_WEIGHT_LINEAR && weight->row->ndim == 2 && weight->rows > 1 &&
           !strstr(weight->role, "router");
}

/* By the whole tensor, so that every split decides alike. */
static verdict judge(const ldr_binding *binding, const ldr_settings *settings,
                     const ldr_layout_tensor *tensor) {
    const struct encoder *encoder = &encoders[settings->quantize];
    for (size_t i = 0; i < tensor->count; i++)
        if (!settings->quantize || !is_meant(binding, tensor->members[i].weight))
            return NOT_MEANT;
    const ldr_geometry whole = ldr_geometry_of(tensor, LDR_UNSPLIT);
    /* Engines look for scales only beside the weight of a linear module. */
    const bool is_module = !whole.stacked && !ldr_ends_with(tensor->name, "_weight");
    return tensor->transposed || (encoder->scale_suffix && !is_module) ||
                   whole.extent.rows % encoder->block.outputs != 0 ||
                   whole.extent.columns % encoder->block.inputs != 0
               ? LEFT_OUT
               : ENCODED;
}

uint64_t ldr_quantised_bytes(const ldr_binding *binding, const ldr_settings *settings,
                             const ldr_layout_tensor *tensor, uint64_t values) {
    const ldr_packed *packed = kept_packed(binding, settings, tensor);
    uint64_t all = 0, bytes = 0;
    for (size_t i = 0; packed && i < packed->count; i++, all += bytes) {
        const ldr_stored *stored = packed->components[i].stored;
        ldr_shape_bytes(stored->dtype, stored->shape, stored->ndim, &bytes);
    }
    if (packed)
        return (uint64_t)((double)all *
                          ((double)values / (double)(packed->outputs * packed->inputs)));
    if (judge(binding, settings, tensor) != ENCODED)
        return 0;
    const struct encoder *encoder = &encoders[settings->quantize];
    const ldr_dtype_info *type = ldr_dtype_of(encoder->dtype);
    int64_t per_scale = settings->quantize == LDR_ENCODER_FP8_ROWS
                            ? ldr_first_weight(tensor)->columns
                            : encoder->block.outputs * encoder->block.inputs;
    return values / type->block_elements * type->block_bytes +
           (encoder->scale_suffix ? values / (uint64_t)per_scale * sizeof(float) : 0);
}

/* Ranks get the very blocks of the whole tensor. A row's scale needs all of the row. */
static ldr_status plan_encoding(const ldr_settings *settings, ldr_output_source made_of,
                                ldr_encoded *encoded, ldr_error *error) {
    const struct encoder *encoder = &encoders[settings->quantize];
    const ldr_layout_tensor *tensor = made_of.tensor;
    ldr_geometry geometry = ldr_geometry_of(tensor, made_of.position);
    const ldr_extent extent = geometry.extent, whole = ldr_geometry_of(tensor, LDR_UNSPLIT).extent;
    *encoded = (ldr_encoded){.job = {.encoder = settings->quantize,
                                     .rows = geometry.sheets * extent.rows,
                                     .width = extent.columns,
                                     .columns = extent.columns},
                             .position = made_of.position};
    for (size_t i = 0; i < tensor->count; i++) {
        ldr_slice slice = ldr_next_slice(&geometry);
        int64_t rows = extent.rows == whole.rows
                           ? extent.rows
                           : slice.run_rows * (tensor->interleaved ? (int64_t)tensor->count : 1);
        bool cuts_rows = rows % encoder->block.outputs != 0;
        if (cuts_rows || slice.columns % encoder->block.inputs != 0)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is to be quantised as %s, and its %s go in runs of %" PRId64
                            ", which a share of %" PRId64 " would cut",
                            tensor->name, encoder->name, cuts_rows ? "outputs" : "inputs",
                            cuts_rows ? encoder->block.outputs : encoder->block.inputs,
                            cuts_rows ? rows : slice.columns);
        if (settings->quantize == LDR_ENCODER_FP8_ROWS && extent.columns < whole.columns) {
            encoded->position = LDR_UNSPLIT;
            encoded->job.width = whole.columns;
            encoded->job.first_column = slice.column;
        }
    }
    return LDR_OK;
}

static ldr_status add_encoded(ldr_bound_outputs *bound, ldr_encoded encoded, ldr_output output,
                              ldr_output_source made_of, ldr_error *error) {
    const struct encoder *encoder = &encoders[encoded.job.encoder];
    const bool by_row = encoded.job.encoder == LDR_ENCODER_FP8_ROWS;
    encoded.codes = bound->outputs.count;
    made_of.encoded = ldr_arena_copy(&bound->arena, &encoded, 1, sizeof encoded);
    if (!made_of.encoded)
        return ldr_out_of_memory(error);
    output.dtype = encoder->dtype;
    LDR_TRY(ldr_add_output(bound, output, made_of, error));
    if (!encoder->scale_suffix)
        return LDR_OK;
    const int64_t shape[] = {encoded.job.rows / encoder->block.outputs,
                             by_row ? 1 : encoded.job.columns / encoder->block.inputs};
    output.name = ldr_component_name(&bound->arena, output.name, 0, encoder->scale_suffix);
    output.dtype = LDR_F32;
    output.shape = ldr_arena_copy(&bound->arena, shape, 2, sizeof *shape);
    output.split_axis = by_row && output.split_axis == 1 ? -1 : output.split_axis;
    return ldr_add_output(bound, output, made_of, error);
}

/* ---- Adding, and what to do instead ---- */

/* With a NULL `bound`, it only checks. */
static ldr_status add_quantised(ldr_bound_outputs *bound, const ldr_binding *binding,
                                const ldr_settings *settings, ldr_output output,
                                ldr_output_source made_of, ldr_error *error) {
    ldr_encoded encoded;
    if (kept_packed(binding, settings, made_of.tensor))
        return ldr_add_components(bound, binding, output, made_of, error);
    if (judge(binding, settings, made_of.tensor) != ENCODED)
        return bound ? ldr_add_output(bound, output, made_of, error) : LDR_OK;
    LDR_TRY(plan_encoding(settings, made_of, &encoded, error));
    return bound ? add_encoded(bound, encoded, output, made_of, error) : LDR_OK;
}

/* Of a stack's tensors it tries the first, as the others are cut like it. */
static bool splits(const ldr_binding *binding, const ldr_settings *settings,
                   const ldr_layout_tensors *layout, int tp, int ep) {
    if (tp % ep != 0 || ldr_check_split(&binding->schema, tp, 1, ep, NULL) != LDR_OK)
        return false;
    for (const ldr_layout_tensor *tensor = layout->items; tensor < layout->items + layout->count;
         tensor++) {
        for (int index = 0; tensor->sheet <= 0 && index < tp; index++) {
            ldr_output_source made_of = {.tensor = tensor, .position = {index, tp, ep}};
            ldr_geometry geometry = ldr_geometry_of(tensor, made_of.position);
            int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
            ldr_output output = {.ndim = ldr_geometry_shape(&geometry, shape)};
            if (geometry.sheets > 0 &&
                add_quantised(NULL, binding, settings, output, made_of, NULL) != LDR_OK)
                return false;
        }
    }
    return true;
}

static void suggest(const ldr_binding *binding, const ldr_settings *settings,
                    const ldr_layout_tensors *layout, ldr_error *error) {
    int found = 0;
    for (int tp = 1; settings->tp > 1 && tp <= MOST_RANKS_SUGGESTED; tp++) {
        bool plain = splits(binding, settings, layout, tp, 1);
        if (!plain && (tp == 1 || !splits(binding, settings, layout, tp, tp)))
            continue;
        ldr_error_append(error, "%s%d", found++ ? ", " : ". These values of tp would do: ", tp);
        if (!plain)
            ldr_error_append(error, " with --ep %d", tp);
    }
    ldr_error_append(
        error, ". %s",
        settings->quantize
            ? "Without --quantize, any split does"
            : "With --dequantize it is an ordinary model, for any layout, split or adapter");
}

ldr_status ldr_add_tensor(ldr_bound_outputs *bound, const ldr_settings *settings,
                          const ldr_layout_tensors *layout, ldr_output output,
                          ldr_output_source made_of, ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    const ldr_packed *packed = kept_packed(binding, settings, made_of.tensor);
    if (packed && !layout_holds(binding, ldr_codec_has_blocks(packed->codec)))
        return ldr_fail(
            error, LDR_ERROR_MODEL,
            "%s is quantised as %s, which the %s layout cannot hold. Use %s--dequantize",
            packed->name, packed->encoding, ldr_layout_name(binding->layout),
            layout_is_free(settings) ? "--layout hf or raw, or " : "");
    if (!packed && !settings->quantize)
        return ldr_add_output(bound, output, made_of, error);
    ldr_status status = add_quantised(bound, binding, settings, output, made_of, error);
    if (status != LDR_ERROR_MODEL)
        return status;
    if (packed && ldr_codec_has_blocks(packed->codec) && made_of.tensor->transposed)
        ldr_error_append(error, ". With --layout gguf it stays packed");
    suggest(binding, settings, layout, error);
    return status;
}

/* ---- The configuration ---- */

/* Adds, as a key, the module of each tensor whose weight is marked. False when memory runs out. */
static bool add_modules(const ldr_schema *schema, const ldr_layout_tensors *layout,
                        const bool *marked, json_t *modules) {
    for (size_t i = 0; i < layout->count; i++) {
        const ldr_layout_tensor *tensor = &layout->items[i];
        size_t length = ldr_stem_length(tensor->name, 1);
        if (!marked[ldr_first_weight(tensor) - schema->weights.items] || length == 0)
            continue;
        if (json_object_setn_new(modules, tensor->name, length - 1, json_true()) != 0)
            return false;
    }
    return true;
}

/* The modules that an engine would take for quantised, and that are not. Some engines know them by
 * their stored names, and transformers by the names that it gives them in memory. */
static ldr_status list_skipped(ldr_bound_outputs *bound, const ldr_settings *settings,
                               const ldr_layout_tensors *layout, json_t **names, ldr_error *error) {
    const ldr_schema *schema = &bound->binding->schema;
    bool *skipped = LDR_NEW(&bound->arena, bool, schema->weights.count);
    if (!skipped)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < layout->count; i++) {
        const ldr_layout_tensor *tensor = &layout->items[i];
        const ldr_weight *weight = ldr_first_weight(tensor);
        skipped[weight - schema->weights.items] =
            (weight == schema->head || weight->row->flags & LDR_WEIGHT_LINEAR) &&
            !ldr_ends_with(tensor->name, "bias") &&
            judge(bound->binding, settings, tensor) != ENCODED;
    }
    ldr_layout_tensors in_memory;
    LDR_TRY(ldr_layout_build(schema, &(ldr_layout_choice){.name = "transformers"}, &bound->arena,
                             &in_memory, error));
    json_t *modules = json_object(), *ignored;
    const char *name;
    bool listed = (*names = json_array()) && add_modules(schema, layout, skipped, modules) &&
                  add_modules(schema, &in_memory, skipped, modules);
    json_object_foreach(modules, name, ignored) {
        listed = listed && json_array_append_new(*names, json_string(name)) == 0;
    }
    json_decref(modules);
    if (listed)
        return LDR_OK;
    json_decref(*names);
    return ldr_out_of_memory(error);
}

static json_t *fp8_arguments(const char *strategy, bool dynamic) {
    return json_pack("{s:i,s:s,s:s,s:b,s:b}", "num_bits", 8, "type", "float", "strategy", strategy,
                     "symmetric", true, "dynamic", dynamic);
}

static json_t *fp8_config(ldr_encoder encoder, json_t *skipped) {
    if (encoder == LDR_ENCODER_FP8_BLOCKS)
        return json_pack("{s:s,s:s,s:s,s:[i,i],s:o}", "quant_method", "fp8", "activation_scheme",
                         "dynamic", "fmt", "e4m3", "weight_block_size", LDR_FP8_BLOCK,
                         LDR_FP8_BLOCK, "modules_to_not_convert", skipped);
    return json_pack("{s:s,s:s,s:s,s:{s:{s:[s],s:o,s:o}},s:o}", "quant_method",
                     "compressed-tensors", "format", "float-quantized", "quantization_status",
                     "compressed", "config_groups", "group_0", "targets", "Linear", "weights",
                     fp8_arguments("channel", false), "input_activations",
                     fp8_arguments("token", true), "ignore", skipped);
}

static ldr_status check_encoded(const ldr_binding *binding, const ldr_settings *settings,
                                const ldr_layout_tensors *layout, const ldr_warnings *warnings,
                                ldr_error *error) {
    size_t counts[LEFT_OUT + 1] = {0};
    const char *example = NULL, *name = encoders[settings->quantize].name;
    const char *unstacked =
        encoders[settings->quantize].scale_suffix ? ", and that is not stacked over experts" : "";
    if (!layout_holds(binding, !encoders[settings->quantize].scale_suffix))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the %s layout cannot hold weights that are quantised as %s. %s",
                        ldr_layout_name(binding->layout), name,
                        layout_is_free(settings) ? "Use --layout hf"
                        : is_gguf(binding)       ? "Use q8_0 or q4_0"
                                                 : "Leave out --quantize");
    for (size_t i = 0; i < layout->count; i++) {
        verdict found = judge(binding, settings, &layout->items[i]);
        example = counts[found]++ == 0 && found == LEFT_OUT ? layout->items[i].name : example;
    }
    if (counts[ENCODED] == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has no linear weight that %s can hold: that needs a matrix of whole "
                        "blocks that has its outputs as rows%s",
                        binding->checkpoint->path, name, unstacked);
    if (example)
        ldr_warn(warnings,
                 "%zu linear weights, such as %s, are not quantised: %s needs a matrix of whole "
                 "blocks that has its outputs as rows%s",
                 counts[LEFT_OUT], example, name, unstacked);
    return LDR_OK;
}

ldr_status ldr_state_quantisation(ldr_bound_outputs *bound, const ldr_settings *settings,
                                  const ldr_layout_tensors *layout, const ldr_warnings *warnings,
                                  ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    json_t *stated = binding->unpacked.quantisation.stated;
    if (!settings->quantize && (!binding->quantised || settings->dequantize))
        return LDR_OK;
    if (settings->quantize)
        LDR_TRY(check_encoded(binding, settings, layout, warnings, error));
    if (settings->quantize && encoders[settings->quantize].scale_suffix) {
        json_t *skipped;
        LDR_TRY(list_skipped(bound, settings, layout, &skipped, error));
        stated = fp8_config(settings->quantize, skipped);
    } else {
        stated = stated && !settings->quantize ? json_incref(stated)
                                               : json_pack("{s:s}", "quant_method", "ggml");
    }
    json_t *config = stated ? ldr_config_quantised_as(bound->outputs.config, stated) : NULL;
    json_decref(stated);
    json_decref(bound->outputs.config);
    bound->outputs.config = config;
    return config ? LDR_OK : ldr_out_of_memory(error);
}
