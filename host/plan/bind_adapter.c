/* Matches an adapter's changes to the tensors of the hf layout. */
#include "host/base/text.h"
#include "host/plan/binding.h"

static ldr_status check_factors(const ldr_bound_delta *edit, ldr_error *error) {
    const ldr_lora_delta *change = edit->change;
    ldr_extent extent = ldr_pack_extent(edit->pack, 1);
    int64_t outputs = edit->outputs_are_columns ? extent.columns : extent.rows;
    int64_t inputs = edit->outputs_are_columns ? extent.rows : extent.columns;
    const ldr_part *part = edit->pack->members[0]->part;
    if (!part->columns || part->flags & LDR_PART_NEVER_CAST)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s is no matrix that an adapter can update",
                        change->a->file, change->name);
    ldr_extent lengths = {outputs, 1};
    if (change->magnitude)
        lengths = ldr_matrix_extent(change->magnitude->dtype, change->magnitude->shape,
                                    change->magnitude->ndim);
    if (change->b->shape[0] == outputs && change->a->shape[1] == inputs &&
        lengths.rows * lengths.columns == outputs)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: the update of %s has %lld inputs and %lld outputs%s, but the model's "
                    "tensor has %lld and %lld. The adapter was trained on another model",
                    change->a->file, change->name, (long long)change->a->shape[1],
                    (long long)change->b->shape[0],
                    lengths.rows * lengths.columns == outputs ? "" : " (or another magnitude)",
                    (long long)inputs, (long long)outputs);
}

static ldr_status add_edit(ldr_binding *binding, const ldr_layout_tensor *pack,
                           const ldr_lora_delta *change, ldr_error *error) {
    ldr_bound_delta *edit = &binding->edits[binding->edit_count++];
    *edit = (ldr_bound_delta){change, pack, change->embedding};
    if (change->a)
        LDR_TRY(check_factors(edit, error));
    for (size_t i = 0; i < pack->count; i++)
        ldr_origin_of(binding, pack->members[i])->edit = edit;
    return change->replacement
               ? ldr_hold(binding, pack, change->replacement, LDR_UNSPLIT, false, error)
               : LDR_OK;
}

/* A saved copy of a tied matrix replaces both, as they are one parameter in the live model. A
 * module that was trained on its own, or an update, unties them. */
static ldr_status settle_tie(ldr_binding *binding, ldr_error *error) {
    ldr_origin *ends[] = {ldr_origin_of(binding, binding->schema.embedding),
                          ldr_origin_of(binding, binding->schema.head)};
    static const ldr_lora_delta none = {0};
    const ldr_lora_delta *changes[2];
    for (int i = 0; i < 2; i++)
        changes[i] = ends[i]->edit ? ends[i]->edit->change : &none;
    for (int i = 0; i < 2; i++) {
        const ldr_lora_delta *change = changes[i];
        ldr_origin *other = ends[!i];
        if (change->replacement && !change->replacement_is_trained && !changes[!i]->replacement)
            *other = (ldr_origin){ends[i]->holdings, ends[i]->count, ends[i]->dtype, other->edit};
        else if (change->replacement)
            binding->tied = false;
        binding->tied &= !change->a;
    }
    if (binding->checkpoint->format && (ends[0]->count == 0 || ends[1]->count == 0))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: the adapter resizes only one of the tied embedding and lm_head; the "
                        "other is missing from it",
                        binding->adapter->checkpoint.path);
    return LDR_OK;
}

/* A part's rows are a linear layer's outputs however it is stored, so the plugin has dealt with
 * fan_in_fan_out wherever it applies. Elsewhere peft ignores it, with a warning too. */
static void check_orientation(const ldr_binding *binding, const ldr_warnings *warnings) {
    for (size_t i = 0; i < binding->edit_count; i++) {
        const ldr_bound_delta *edit = &binding->edits[i];
        if (edit->change->transposed && !edit->change->embedding && !edit->pack->transposed) {
            ldr_warn(warnings, "the adapter's fan_in_fan_out is ignored for %s, which is [out, in]",
                     edit->pack->name);
            return;
        }
    }
}

ldr_status ldr_bind_adapter(ldr_binding *binding, const ldr_warnings *warnings, ldr_error *error) {
    const ldr_adapter *adapter = binding->adapter;
    bool *used = LDR_NEW(&binding->arena, bool, adapter->changes.count);
    binding->edits = LDR_NEW(&binding->arena, ldr_bound_delta, binding->hf.count);
    if (!used || !binding->edits)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < binding->hf.count; i++) {
        const ldr_layout_tensor *pack = &binding->hf.packs[i];
        const ldr_alias *alias;
        const ldr_lora_delta *change =
            ldr_find_source(&binding->schema, &binding->changed_names, pack->members[0], 0, &alias);
        /* Rows that an alias reorders are not in the hf order that an update is defined in. */
        if (!change || (alias && alias->flags))
            continue;
        used[change - adapter->changes.items] = true;
        LDR_TRY(add_edit(binding, pack, change, error));
    }
    for (size_t i = 0; i < adapter->changes.count; i++)
        if (!used[i])
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s: the adapter changes %s, and this model has no such tensor (%zu of "
                            "its %zu changes match). Was it trained on another model?",
                            adapter->checkpoint.path, adapter->changes.items[i].name,
                            binding->edit_count, adapter->changes.count);
    check_orientation(binding, warnings);
    return binding->tied ? settle_tie(binding, error) : LDR_OK;
}
