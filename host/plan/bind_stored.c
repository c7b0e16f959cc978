/* Matches a checkpoint's tensors to the weights, in whatever layout and split it was stored. */
#include "host/base/text.h"
#include "host/plan/exported.h"
#include "host/plan/gguf.h"

#include <stdlib.h>

typedef struct matcher {
    ldr_binding *binding;
    int tp, pp, ep; /* of the checkpoint */
    /* The layouts that it may be in. Each weight is taken from the first that has its name. */
    LDR_LIST(ldr_layout_tensors) forms;
    size_t *form_of; /* one per weight */
    bool *unfound;   /* one per weight */
    bool *used;      /* one per stored tensor */
    ldr_mismatch *mismatch;
} matcher;

static size_t number_of(const matcher *match, const ldr_weight *weight) {
    return (size_t)(weight - match->binding->schema.weights.items);
}

static ldr_position position_at(const matcher *match, int index) {
    return (ldr_position){index, match->tp, match->ep};
}

static const ldr_stored *find_at(const matcher *match, const ldr_layout_tensor *tensor, int index) {
    const ldr_binding *binding = match->binding;
    int stage = ldr_weight_stage(&binding->schema, ldr_first_weight(tensor), match->pp);
    return ldr_names_find(&binding->stored_names, tensor->name, stage * match->tp + index);
}

/* Gives this form the weights of which it finds a name, and returns whether any others are left. */
static bool locate(matcher *match, size_t form) {
    const ldr_layout_tensors *layout = &match->forms.items[form];
    bool left = false;
    for (size_t i = 0; i < layout->count; i++) {
        const ldr_layout_tensor *tensor = &layout->items[i];
        bool found = !match->unfound[number_of(match, ldr_first_weight(tensor))];
        for (int index = 0; !found && index < match->tp; index++)
            found = find_at(match, tensor, index) != NULL;
        /* What a foreign checkpoint lacks is told in its own names. */
        for (size_t j = 0; (found || match->binding->tables.foreign_config) && j < tensor->count;
             j++) {
            match->form_of[number_of(match, tensor->members[j].weight)] = form;
            match->unfound[number_of(match, tensor->members[j].weight)] = !found;
        }
    }
    for (size_t i = 0; i < match->binding->schema.weights.count; i++)
        left |= match->unfound[i] && match->binding->schema.weights.items[i].name;
    return left;
}

static ldr_status locate_in_gguf(matcher *match, ldr_error *error) {
    ldr_binding *binding = match->binding;
    ldr_layout_tensors form;
    ldr_layout_choice choice = {.name = ldr_layout_name(LDR_LAYOUT_GGUF)};
    LDR_TRY(ldr_layout_build(&binding->schema, &choice, &binding->arena, &form, error));
    bool exists = true;
    for (size_t number = 0; exists; number++) {
        if (!LDR_PUSH(&match->forms, form))
            return ldr_out_of_memory(error);
        if (!locate(match, number))
            break;
        LDR_TRY(ldr_gguf_variant(binding, match->forms.items, number, match->unfound, &form,
                                 &exists, error));
    }
    return LDR_OK;
}

static ldr_status locate_all(matcher *match, ldr_error *error) {
    ldr_binding *binding = match->binding;
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    ldr_layout stated = checkpoint->exported.layout;
    /* A whole hf export is a checkpoint like any other, whose names say it all. */
    bool by_name = stated == LDR_LAYOUT_UNSET || stated == LDR_LAYOUT_RAW ||
                   (stated == LDR_LAYOUT_HF && checkpoint->sharding == LDR_WHOLE);
    ldr_layout_tensors form = binding->hf;
    if (!by_name)
        LDR_TRY(ldr_exported_layout(binding, &binding->arena, &form, error));
    for (size_t number = 0;; number++) {
        ldr_layout_choice choice;
        if (!LDR_PUSH(&match->forms, form))
            return ldr_out_of_memory(error);
        if (!locate(match, number) || !by_name ||
            !ldr_stored_form(&binding->tables, number, &choice))
            return LDR_OK;
        choice.wanted = match->unfound;
        LDR_TRY(ldr_layout_build(&binding->schema, &choice, &binding->arena, &form, error));
    }
}

/* With `skipped`, the stored tensors are only accounted for. */
static ldr_status match_tensor(matcher *match, const ldr_layout_tensor *tensor, bool skipped,
                               ldr_error *error) {
    ldr_binding *binding = match->binding;
    for (int index = 0; index < match->tp; index++) {
        ldr_position position = position_at(match, index);
        if (tensor->sheet >= 0 && ldr_geometry_of(tensor, position).sheets == 0)
            continue;
        const ldr_stored *stored = find_at(match, tensor, index);
        if (!stored)
            return skipped || LDR_PUSH(&match->mismatch->missing, tensor->name)
                       ? LDR_OK
                       : ldr_out_of_memory(error);
        match->used[stored - binding->checkpoint->tensors.items] = true;
        if (binding->held_as)
            binding->held_as[stored - binding->checkpoint->tensors.items] = tensor;
        if (!skipped)
            LDR_TRY(binding->checkpoint->sharding == LDR_EVEN_SLICES
                        ? ldr_hold_shard(binding, tensor, stored, position, error)
                        : ldr_hold(binding, tensor, stored, position, error));
    }
    return LDR_OK;
}

/* The one of two tied matrices that takes the other's values; NULL if each has its own. */
static const ldr_weight *find_follower(const matcher *match) {
    const ldr_schema *schema = &match->binding->schema;
    if (!schema->tied)
        return NULL;
    /* A head that was exported beside a tied embedding, as a last stage's is, is only a copy. */
    if (ldr_exported_tied(match->binding->checkpoint) ||
        match->unfound[number_of(match, schema->head)])
        return schema->head;
    return match->unfound[number_of(match, schema->embedding)] ? schema->embedding : NULL;
}

static bool is_replaced(const ldr_binding *binding, const ldr_weight *weight) {
    const ldr_bound_delta *delta = ldr_origin_of(binding, weight, 0)->delta;
    return weight->stack < 0 && delta && delta->lora->replacement;
}

/* An adapter with a larger vocabulary replaces matrices that no longer have the right size. A tied
 * one is still read for its follower, if it fits. */
static bool is_superseded(const matcher *match, const ldr_layout_tensor *tensor,
                          const ldr_weight *follower) {
    const ldr_binding *binding = match->binding;
    const ldr_weight *weight = ldr_first_weight(tensor);
    if (tensor->count > 1 || !is_replaced(binding, weight))
        return false;
    bool leads =
        follower && (weight == binding->schema.head || weight == binding->schema.embedding);
    const ldr_stored *stored = find_at(match, tensor, 0);
    return !leads || is_replaced(binding, follower) || !stored ||
           (binding->checkpoint->sharding != LDR_EVEN_SLICES &&
            !ldr_has_shape(stored, tensor, position_at(match, 0)));
}

static ldr_status match_forms(matcher *match, ldr_error *error) {
    ldr_binding *binding = match->binding;
    const ldr_schema *schema = &binding->schema;
    const ldr_weight *follower = find_follower(match);
    for (size_t form = 0; form < match->forms.count; form++) {
        for (size_t i = 0; i < match->forms.items[form].count; i++) {
            const ldr_layout_tensor *tensor = &match->forms.items[form].items[i];
            bool taken = false;
            for (size_t j = 0; j < tensor->count; j++)
                taken |= match->form_of[number_of(match, tensor->members[j].weight)] == form;
            bool skipped =
                ldr_first_weight(tensor) == follower || is_superseded(match, tensor, follower);
            if (taken)
                LDR_TRY(match_tensor(match, tensor, skipped, error));
        }
    }
    binding->tied = follower != NULL;
    if (follower)
        ldr_follow_origin(
            ldr_origin_of(binding, follower, 0),
            ldr_origin_of(binding, follower == schema->head ? schema->embedding : schema->head, 0));
    return LDR_OK;
}

/* *skip is the row that leaves the tensor out, or NULL. */
static ldr_status find_skip(const ldr_schema *schema, const char *name, const ldr_skip **skip,
                            ldr_error *error) {
    char plain[LDR_MAX_NAME_BYTES] = "";
    ldr_table table = schema->tables->skipped;
    *skip = NULL;
    if (strlen(name) < sizeof plain)
        ldr_strip_wrappers(name, plain);
    for (const char *end = plain; end && !*skip; end = (end = strchr(end, '.')) ? end + 1 : NULL) {
        for (uint32_t i = 0; i < table.count && !*skip; i++) {
            const ldr_skip *row = &LDR_ROWS(ldr_skip, table)[i];
            ldr_scope scope = schema->scope;
            bool holds = ldr_pattern_matches(row->pattern, end, &scope.indices[0]);
            if (holds)
                LDR_TRY(ldr_evaluate_condition(row->when, &scope, &holds, error));
            *skip = holds ? row : NULL;
        }
    }
    return LDR_OK;
}

static ldr_status list_unused(const matcher *match, const ldr_warnings *warnings,
                              ldr_error *error) {
    ldr_binding *binding = match->binding;
    const ldr_table skipped = binding->tables.skipped;
    bool *warned = LDR_NEW(&binding->arena, bool, skipped.count);
    for (size_t i = 0; warned && i < binding->checkpoint->tensors.count; i++) {
        const char *name = binding->checkpoint->tensors.items[i].name;
        if (match->used[i] || json_is_array(json_object_get(binding->checkpoint->metadata, name)) ||
            !ldr_starts_with(name, binding->weights_prefix))
            continue;
        const ldr_skip *skip;
        LDR_TRY(find_skip(&binding->schema, name, &skip, error));
        if (!skip &&
            ldr_is_filler_bias(binding->checkpoint, &binding->checkpoint->tensors.items[i]))
            continue;
        if (!skip && !LDR_PUSH(&match->mismatch->unused, name))
            return ldr_out_of_memory(error);
        if (skip && skip->what && !warned[skip - LDR_ROWS(ldr_skip, skipped)]) {
            ldr_warn(warnings, "its %s are left out, such as %s", skip->what, name);
            warned[skip - LDR_ROWS(ldr_skip, skipped)] = true;
        }
    }
    return warned ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_bind_stored(ldr_binding *binding, const ldr_warnings *warnings,
                           ldr_mismatch *mismatch, ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    matcher match = {.binding = binding, .tp = 1, .pp = 1, .ep = 1, .mismatch = mismatch};
    if (checkpoint->sharding == LDR_EVEN_SLICES)
        match.tp = checkpoint->shard_count;
    if (checkpoint->sharding == LDR_RANKS) {
        match.tp = checkpoint->exported.tp;
        match.pp = checkpoint->exported.pp;
        match.ep = checkpoint->exported.ep;
        LDR_TRY(ldr_check_split(&binding->schema, match.tp, match.pp, match.ep, error));
    }
    match.used = LDR_NEW(&binding->arena, bool, checkpoint->tensors.count);
    match.unfound = LDR_NEW(&binding->arena, bool, binding->schema.weights.count);
    match.form_of = LDR_NEW(&binding->arena, size_t, binding->schema.weights.count);
    if (!match.used || !match.unfound || !match.form_of)
        return ldr_out_of_memory(error);
    if (binding->adapter && binding->layout == LDR_LAYOUT_RAW &&
        !(binding->held_as =
              LDR_NEW(&binding->arena, const ldr_layout_tensor *, checkpoint->tensors.count)))
        return ldr_out_of_memory(error);
    memset(match.unfound, true, binding->schema.weights.count);
    ldr_status status =
        checkpoint->metadata ? locate_in_gguf(&match, error) : locate_all(&match, error);
    if (status == LDR_OK)
        status = match_forms(&match, error);
    free(match.forms.items);
    return status == LDR_OK ? list_unused(&match, warnings, error) : status;
}
