/* Matches an adapter's deltas to tensors, by their hf names or by those of the live model. */
#include "host/base/checked.h"
#include "host/plan/binding.h"

#include <string.h>

typedef struct finder {
    ldr_binding *binding;
    ldr_names names;
    bool *placed;    /* one per delta of the adapter */
    bool *untouched; /* one per weight */
} finder;

static ldr_status place_delta(finder *find, const ldr_layout_tensor *tensor,
                              const ldr_lora_delta *lora, ldr_error *error) {
    ldr_binding *binding = find->binding;
    ldr_bound_delta *delta = &binding->deltas[binding->delta_count++];
    *delta = (ldr_bound_delta){lora, tensor, lora->embedding};
    /* A stack's factors are put in joined order as they load. Else each row would be a transfer. */
    ldr_layout_tensor as_loaded = *tensor;
    as_loaded.interleaved &= lora->sheets == 1;
    ldr_geometry geometry = ldr_geometry_of(&as_loaded, LDR_UNSPLIT);
    ldr_slice *slices = LDR_NEW(&binding->arena, ldr_slice, tensor->count);
    for (size_t i = 0; slices && i < tensor->count; i++) {
        const ldr_weight *weight = tensor->members[i].weight;
        slices[i] = ldr_next_slice(&geometry);
        find->untouched[weight - binding->schema.weights.items] = false;
        for (int64_t sheet = 0; sheet < geometry.sheets; sheet++) {
            ldr_origin *origin = ldr_origin_of(binding, weight, geometry.first_sheet + sheet);
            origin->delta = delta;
            origin->in_delta = &slices[i];
        }
    }
    return slices ? LDR_OK : ldr_out_of_memory(error);
}

/* peft wraps a module once for each of its target_parameters, and names the factors after the
 * wrapper alone: the last parameter's are the module's, the one before has its base_layer's. */
static const ldr_lora_delta *find_wrapper(const finder *find, const ldr_layout_tensors *form,
                                          const ldr_layout_tensor *tensor) {
    const ldr_targets *targets = &find->binding->adapter->targets;
    const char *last = strrchr(tensor->name, '.');
    if (!last || !ldr_targets_name_parameter(targets, tensor->name))
        return NULL;
    char name[2 * LDR_MAX_NAME_BYTES];
    size_t module = (size_t)(last + 1 - tensor->name);
    char *end = mempcpy(name, tensor->name, module);
    for (const ldr_layout_tensor *later = tensor + 1; later < form->items + form->count; later++) {
        if (strncmp(later->name, tensor->name, module) != 0 || strchr(later->name + module, '.'))
            break;
        if (ldr_targets_name_parameter(targets, later->name) && end < name + LDR_MAX_NAME_BYTES)
            end = stpcpy(end, "base_layer.");
    }
    stpcpy(end, "weight");
    const ldr_lora_delta *lora = ldr_names_find(&find->names, name, 0);
    return lora && lora->of_parameter ? lora : NULL;
}

static ldr_status find_in(finder *find, const ldr_layout_tensors *form, ldr_error *error) {
    ldr_binding *binding = find->binding;
    for (size_t i = 0; i < form->count; i++) {
        const ldr_layout_tensor *tensor = &form->items[i];
        const ldr_lora_delta *lora = ldr_names_find(&find->names, tensor->name, 0);
        if (!lora || lora->of_parameter)
            lora = find_wrapper(find, form, tensor);
        bool *placed = lora ? &find->placed[lora - binding->adapter->changes.items] : NULL;
        /* peft knows no form that reorders the rows of a head. */
        if (!lora || *placed || tensor->members[0].flags & LDR_NAMING_PAIRED)
            continue;
        *placed = true;
        if (lora->of_parameter) {
            ldr_lora_delta *settled = ldr_arena_copy(&binding->arena, lora, 1, sizeof *lora);
            if (!settled)
                return ldr_out_of_memory(error);
            LDR_TRY(ldr_adapter_settle(binding->adapter, tensor->name,
                                       ldr_geometry_of(tensor, LDR_UNSPLIT).sheets, settled,
                                       error));
            lora = settled;
        }
        LDR_TRY(place_delta(find, tensor, lora, error));
    }
    return LDR_OK;
}

static ldr_status find_in_forms(finder *find, ldr_error *error) {
    ldr_binding *binding = find->binding;
    const ldr_adapter *adapter = binding->adapter;
    for (size_t i = 0; i < adapter->changes.count; i++)
        LDR_TRY(ldr_names_add(&find->names, adapter->changes.items[i].name, 0,
                              &adapter->changes.items[i], error));
    for (size_t i = 0; i < binding->schema.weights.count; i++)
        find->untouched[i] = true;
    LDR_TRY(find_in(find, &binding->hf, error));
    ldr_layout_choice choice;
    for (size_t number = 0; binding->delta_count < adapter->changes.count &&
                            ldr_stored_form(&binding->tables, number, &choice);
         number++) {
        ldr_layout_tensors form;
        choice.wanted = find->untouched;
        LDR_TRY(ldr_layout_build(&binding->schema, &choice, &binding->arena, &form, error));
        LDR_TRY(find_in(find, &form, error));
    }
    for (size_t i = 0; i < adapter->changes.count && !binding->stray_delta; i++)
        binding->stray_delta = find->placed[i] ? NULL : &adapter->changes.items[i];
    return LDR_OK;
}

ldr_status ldr_find_deltas(ldr_binding *binding, ldr_error *error) {
    size_t count = binding->adapter->changes.count;
    finder find = {.binding = binding,
                   .names = {.base_prefix = binding->stored_names.base_prefix},
                   .placed = LDR_NEW(&binding->arena, bool, count),
                   .untouched = LDR_NEW(&binding->arena, bool, binding->schema.weights.count)};
    binding->deltas = LDR_NEW(&binding->arena, ldr_bound_delta, count);
    binding->delta_count = 0;
    ldr_status status = find.placed && find.untouched && binding->deltas
                            ? find_in_forms(&find, error)
                            : ldr_out_of_memory(error);
    ldr_names_free(&find.names);
    return status;
}

/* Whether A runs along the second or the third axis of a stack depends on peft's release and on the
 * model, but is the same throughout an adapter. Any stack of sheets that are not square shows it.
 * In a single matrix A runs along the last axis, even if that holds the outputs. */
static ldr_status orient_stacks(ldr_binding *binding, ldr_error *error) {
    const ldr_bound_delta *square = NULL;
    bool known = false, along_last = false;
    for (size_t i = 0; i < binding->delta_count && !known; i++) {
        const ldr_bound_delta *delta = &binding->deltas[i];
        ldr_geometry geometry = ldr_geometry_of(delta->tensor, LDR_UNSPLIT);
        if (!delta->lora->of_parameter || !geometry.stacked)
            continue;
        known = geometry.extent.rows != geometry.extent.columns;
        along_last = delta->lora->a->shape[1] ==
                     (geometry.turned ? geometry.extent.rows : geometry.extent.columns);
        square = known ? NULL : delta;
    }
    if (square)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: the adapter changes only square experts, such as %s, and releases of "
                        "peft differ in which way such factors lie. Apply this adapter with peft",
                        square->lora->a->file, square->lora->name);
    for (size_t i = 0; i < binding->delta_count; i++) {
        ldr_bound_delta *delta = &binding->deltas[i];
        ldr_geometry geometry = ldr_geometry_of(delta->tensor, LDR_UNSPLIT);
        if (delta->lora->of_parameter)
            delta->outputs_are_columns = (along_last || !geometry.stacked) == geometry.turned;
    }
    return LDR_OK;
}

static ldr_status check_factors(const ldr_bound_delta *delta, ldr_error *error) {
    const ldr_lora_delta *lora = delta->lora;
    ldr_geometry geometry = ldr_geometry_of(delta->tensor, LDR_UNSPLIT);
    int64_t outputs = delta->outputs_are_columns ? geometry.extent.columns : geometry.extent.rows;
    int64_t inputs = delta->outputs_are_columns ? geometry.extent.rows : geometry.extent.columns;
    const ldr_weight_row *row = ldr_first_weight(delta->tensor)->row;
    if (row->ndim != 2 || (geometry.stacked && !lora->of_parameter) ||
        row->flags & LDR_WEIGHT_NEVER_CAST)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s is no matrix that an adapter can update",
                        lora->a->file, lora->name);
    ldr_extent lengths = {outputs, 1};
    if (lora->magnitude)
        lengths = ldr_matrix_extent(lora->magnitude->dtype, lora->magnitude->shape,
                                    lora->magnitude->ndim);
    if (lora->b->shape[0] == outputs && lora->a->shape[1] == inputs &&
        lengths.rows * lengths.columns == outputs)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: the update of %s has %lld inputs and %lld outputs%s, but the model's "
                    "tensor has %lld and %lld. The adapter was trained on another model",
                    lora->a->file, lora->name, (long long)lora->a->shape[1],
                    (long long)lora->b->shape[0],
                    lengths.rows * lengths.columns == outputs ? "" : " (or another magnitude)",
                    (long long)inputs, (long long)outputs);
}

/* A saved copy of a tied matrix replaces both, as they are one parameter in the live model. A
 * module that was trained on its own, or an update, unties them. */
static ldr_status settle_tie(ldr_binding *binding, ldr_error *error) {
    ldr_origin *ends[] = {ldr_origin_of(binding, binding->schema.embedding, 0),
                          ldr_origin_of(binding, binding->schema.head, 0)};
    static const ldr_lora_delta none = {0};
    const ldr_lora_delta *loras[2];
    for (int i = 0; i < 2; i++)
        loras[i] = ends[i]->delta ? ends[i]->delta->lora : &none;
    for (int i = 0; i < 2; i++) {
        const ldr_lora_delta *lora = loras[i];
        if (lora->replacement && !lora->replacement_is_trained && !loras[!i]->replacement)
            ldr_follow_origin(ends[!i], ends[i]);
        else if (lora->replacement)
            binding->tied = false;
        binding->tied &= !lora->a;
    }
    if (binding->checkpoint->format && (ends[0]->count == 0 || ends[1]->count == 0))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: the adapter resizes only one of the tied embedding and lm_head; the "
                        "other is missing from it",
                        binding->adapter->checkpoint.path);
    return LDR_OK;
}

/* A weight's rows are a linear layer's outputs however it is stored, so the plugin has dealt with
 * fan_in_fan_out wherever it applies. Elsewhere peft ignores it, with a warning too. */
static void check_orientation(const ldr_binding *binding, const ldr_warnings *warnings) {
    for (size_t i = 0; i < binding->delta_count; i++) {
        const ldr_bound_delta *delta = &binding->deltas[i];
        if (delta->lora->transposed && !delta->lora->embedding && !delta->tensor->transposed) {
            ldr_warn(warnings, "the adapter's fan_in_fan_out is ignored for %s, which is [out, in]",
                     delta->tensor->name);
            return;
        }
    }
}

/* A save that lost factors, as one under ZeRO-3 or FSDP can, looks like this. peft warns too. */
static ldr_status check_promises(const ldr_binding *binding, const ldr_warnings *warnings,
                                 ldr_error *error) {
    const char *first = NULL;
    size_t lacking = 0;
    for (size_t i = 0; i < binding->hf.count; i++) {
        const ldr_layout_tensor *tensor = &binding->hf.items[i];
        const ldr_weight *weight = ldr_first_weight(tensor);
        const ldr_bound_delta *delta = ldr_origin_of(binding, weight, 0)->delta;
        bool promised = false;
        if (weight->row->ndim == 2 && weight->stack < 0 && !(delta && delta->lora->a))
            LDR_TRY(ldr_adapter_promises(binding->adapter, tensor->name, &promised, error));
        if (promised && lacking++ == 0)
            first = tensor->name;
    }
    if (lacking > 0)
        ldr_warn(warnings,
                 "%s has no factors for %zu of the matrices that its target_modules names, such as "
                 "%s. Those stay as they are; the adapter may be incomplete",
                 binding->adapter->checkpoint.path, lacking, first);
    return LDR_OK;
}

ldr_status ldr_bind_adapter(ldr_binding *binding, const ldr_warnings *warnings, ldr_error *error) {
    const ldr_adapter *adapter = binding->adapter;
    LDR_TRY(orient_stacks(binding, error));
    for (size_t i = 0; i < binding->delta_count; i++) {
        const ldr_bound_delta *delta = &binding->deltas[i];
        if (delta->lora->a)
            LDR_TRY(check_factors(delta, error));
        if (delta->lora->replacement)
            LDR_TRY(ldr_hold(binding, delta->tensor, delta->lora->replacement, LDR_UNSPLIT, error));
    }
    if (binding->stray_delta)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: the adapter changes %s, and this model has no such tensor (%zu of "
                        "its %zu changes match). Was it trained on another model?",
                        adapter->checkpoint.path, binding->stray_delta->name, binding->delta_count,
                        adapter->changes.count);
    check_orientation(binding, warnings);
    LDR_TRY(check_promises(binding, warnings, error));
    return binding->tied ? settle_tie(binding, error) : LDR_OK;
}
