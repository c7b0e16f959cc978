/* An adapter in the raw layout. A family that fits the model says which weights each stored tensor
 * holds. Otherwise each tensor that the adapter names is one weight, of a family made up here. */
#include "host/base/text.h"
#include "host/plan/binding.h"

/* A base model's checkpoint lacks the first segment of the adapter's names. */
static const ldr_stored *stored_for(const ldr_binding *binding, const ldr_lora_delta *lora) {
    const ldr_stored *stored = ldr_names_find(&binding->stored_names, lora->name, 0);
    const char *dot = strchr(lora->name, '.');
    return stored || !dot ? stored : ldr_names_find(&binding->stored_names, dot + 1, 0);
}

typedef struct lone_weight {
    ldr_weight_row row;
    ldr_member member;
} lone_weight;

static ldr_status add_weight(ldr_binding *binding, const ldr_lora_delta *lora,
                             const ldr_stored *stored, ldr_error *error) {
    const ldr_stored *values = lora->replacement ? lora->replacement : stored;
    ldr_extent extent = ldr_matrix_extent(values->dtype, values->shape, values->ndim);
    int64_t elements = extent.rows * extent.columns;
    if (!ldr_dtype_castable(stored->dtype) || values->ndim > LDR_MAX_WEIGHT_AXES || elements == 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: an adapter cannot change %s, which is %s %s",
                        stored->file, stored->name, ldr_dtype_of(stored->dtype)->name,
                        ldr_shape_text(stored->shape, stored->ndim).text);
    bool transposed = values->ndim == 2 && lora->transposed && !lora->embedding;
    ldr_weight weight = {.role = lora->name,
                         .name = lora->name,
                         .groups = 1,
                         .stack = -1,
                         .sheets = 1,
                         .first_sheet = binding->schema.sheets++};
    for (int axis = 0; axis < values->ndim; axis++)
        weight.shape[axis] = values->shape[transposed ? 1 - axis : axis];
    weight.columns = values->ndim < 2 ? 1 : weight.shape[values->ndim - 1];
    weight.rows = elements / weight.columns;
    lone_weight *lone = LDR_NEW(&binding->arena, lone_weight, 1);
    if (!lone)
        return ldr_out_of_memory(error);
    lone->row.ndim = values->ndim;
    weight.row = &lone->row;
    binding->hf.items[binding->hf.count++] = (ldr_layout_tensor){
        lora->name, .members = &lone->member, .count = 1, .sheet = -1, .transposed = transposed};
    binding->held_as[stored - binding->checkpoint->tensors.items] =
        &binding->hf.items[binding->hf.count - 1];
    return LDR_PUSH(&binding->schema.weights, weight) ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status bind_by_stored_names(ldr_binding *binding, const ldr_warnings *warnings,
                                       ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    size_t changes = binding->adapter->changes.count;
    ldr_schema_free(&binding->schema);
    binding->plugin = NULL;
    binding->tables = (ldr_tables){0};
    binding->tied = false;
    binding->stray_delta = NULL;
    binding->hf = (ldr_layout_tensors){LDR_NEW(&binding->arena, ldr_layout_tensor, changes), 0};
    binding->origins = LDR_NEW(&binding->arena, ldr_origin, changes);
    binding->held_as =
        LDR_NEW(&binding->arena, const ldr_layout_tensor *, checkpoint->tensors.count);
    if (!binding->hf.items || !binding->origins || !binding->held_as)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < changes; i++) {
        const ldr_lora_delta *lora = &binding->adapter->changes.items[i];
        const ldr_stored *stored = stored_for(binding, lora);
        if (stored && !binding->held_as[stored - checkpoint->tensors.items])
            LDR_TRY(add_weight(binding, lora, stored, error));
    }
    for (size_t i = 0; i < binding->hf.count; i++)
        binding->hf.items[i].members->weight = &binding->schema.weights.items[i];
    LDR_TRY(ldr_find_deltas(binding, error));
    for (size_t i = 0; i < binding->delta_count; i++) {
        const ldr_bound_delta *delta = &binding->deltas[i];
        if (!delta->lora->replacement)
            LDR_TRY(ldr_hold(binding, delta->tensor, stored_for(binding, delta->lora), LDR_UNSPLIT,
                             error));
    }
    return ldr_bind_adapter(binding, warnings, error);
}

/* Whoever reads the stored tensors ties them by the configuration, and would get one of the two
 * matrices wrong. With no family, the vocabulary's size shows which they are. */
static ldr_status check_tie(const ldr_binding *binding, bool tied, int64_t vocab,
                            ldr_error *error) {
    const ldr_schema *schema = &binding->schema;
    for (size_t i = 0; tied && i < binding->delta_count; i++) {
        const ldr_lora_delta *lora = binding->deltas[i].lora;
        const ldr_weight *weight = ldr_first_weight(binding->deltas[i].tensor);
        bool is_end = binding->complete ? weight == schema->embedding || weight == schema->head
                                        : weight->row->ndim == 2 && weight->rows == vocab;
        if (is_end && (lora->a || lora->replacement_is_trained))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s trains %s, which unties the embedding from the head, and the raw "
                            "layout cannot show that. Merge it first: loader export MODEL --lora "
                            "ADAPTER --layout hf --out MERGED",
                            binding->adapter->checkpoint.path, lora->name);
    }
    return LDR_OK;
}

ldr_status ldr_bind_raw_adapter(ldr_binding *binding, const ldr_warnings *warnings,
                                ldr_error *error) {
    const json_t *config = binding->checkpoint->config;
    bool tied = binding->plugin ? binding->schema.tied
                                : json_is_true(json_object_get(config, "tie_word_embeddings"));
    int64_t vocab = binding->plugin ? binding->schema.vocab
                                    : json_integer_value(json_object_get(config, "vocab_size"));
    ldr_status status = binding->complete ? LDR_OK : bind_by_stored_names(binding, warnings, error);
    if (status == LDR_ERROR_MODEL && binding->quantised)
        ldr_error_append(error, " (The model is quantised: merge it with --dequantize)");
    return status == LDR_OK ? check_tie(binding, tied, vocab, error) : status;
}
