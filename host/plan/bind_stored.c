/* Matches a checkpoint's tensors to the weights, in whatever layout and split it was stored. */
#include "host/base/text.h"
#include "host/plan/binding.h"

enum { NAMES_SHOWN = 8 };

/* The first few of a list of names, for a message. */
typedef struct name_list {
    size_t count;
    ldr_error text;
} name_list;

typedef struct matcher {
    ldr_binding *binding;
    ldr_layout layout; /* of the checkpoint */
    int tp, pp;
    bool *used; /* one per stored tensor */
    name_list missing;
} matcher;

static void note_name(name_list *list, const char *name) {
    if (list->count++ < NAMES_SHOWN)
        ldr_error_append(&list->text, "%s%s", list->count > 1 ? ", " : "", name);
}

static const char *finish_names(name_list *list) {
    if (list->count > NAMES_SHOWN)
        ldr_error_append(&list->text, " and %zu more", list->count - NAMES_SHOWN);
    return list->text.message;
}

static bool has_shape(const ldr_stored *stored, const ldr_layout_tensor *pack, int tp) {
    int64_t shape[2];
    int ndim = ldr_pack_shape(pack, tp, shape);
    return stored->ndim == ndim && memcmp(stored->shape, shape, ndim * sizeof *shape) == 0;
}

static ldr_status check_stored(const ldr_layout_tensor *pack, const ldr_stored *stored, int tp,
                               ldr_error *error) {
    if (stored->ndim == 1 && stored->shape[0] == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is an empty ZeRO-3 placeholder: the model was saved without "
                        "gathering its weights. Load the DeepSpeed checkpoint folder instead",
                        stored->file, stored->name);
    if (!ldr_dtype_castable(stored->dtype) &&
        (!(pack->members[0]->part->flags & LDR_PART_NEVER_CAST) ||
         ldr_dtype_of(stored->dtype)->block_elements > 1))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is stored as %s, where a float of 16 bits or more is expected. "
                        "Quantised weights load only with --layout raw",
                        stored->file, stored->name, ldr_dtype_of(stored->dtype)->name);
    if (has_shape(stored, pack, tp))
        return LDR_OK;
    int64_t shape[2];
    int ndim = ldr_pack_shape(pack, tp, shape);
    const ldr_part *part = pack->members[0]->part;
    ldr_error_set(error, LDR_ERROR_MODEL, "%s: %s has the shape %s, but the configuration gives %s",
                  stored->file, stored->name, ldr_shape_text(stored->shape, stored->ndim).text,
                  ldr_shape_text(shape, ndim).text);
    if (pack->count == 1 && tp == 1 && !pack->transposed)
        ldr_error_append(error, " (%s%s%s)", part->rows, part->columns ? " by " : "",
                         part->columns ? part->columns : "");
    ldr_error_append(error, ". Do the weights and the configuration belong together?");
    return LDR_ERROR_MODEL;
}

/* `seated` is the pack whose geometry the stored tensor has, which may split another way. */
static ldr_status add_holdings(ldr_binding *binding, const ldr_layout_tensor *pack,
                               const ldr_layout_tensor *seated, const ldr_stored *stored,
                               ldr_position position, bool paired, ldr_error *error) {
    LDR_TRY(check_stored(seated, stored, position.count, error));
    for (size_t i = 0; i < pack->count; i++) {
        const ldr_weight *weight = pack->members[i];
        ldr_origin *origin = ldr_origin_of(binding, weight);
        ldr_stored_slice holding = {stored, ldr_slice_of(seated, i, position), pack->transposed,
                                    paired ? weight->rows / weight->groups : 0};
        if (paired && (holding.paired_rows % 2 != 0 || weight->split == LDR_SPLIT_COLUMNS ||
                       holding.seat.run_rows % holding.paired_rows != 0))
            return ldr_fail(error, LDR_ERROR_MODEL, "%s: the rows of %s do not form pairs by head",
                            stored->file, stored->name);
        if (position.index == 0)
            *origin = (ldr_origin){LDR_NEW(&binding->arena, ldr_stored_slice, position.count), 0,
                                   stored->dtype, origin->edit};
        if (!origin->holdings)
            return ldr_out_of_memory(error);
        /* Of the ranks that hold the same rectangle, the first is read. */
        const ldr_slice *last = origin->count ? &origin->holdings[origin->count - 1].seat : NULL;
        if (!last || last->row != holding.seat.row || last->column != holding.seat.column)
            origin->holdings[origin->count++] = holding;
        if (origin->dtype != stored->dtype)
            origin->dtype = LDR_F32;
    }
    return LDR_OK;
}

ldr_status ldr_hold(ldr_binding *binding, const ldr_layout_tensor *pack, const ldr_stored *stored,
                    ldr_position position, bool paired, ldr_error *error) {
    return add_holdings(binding, pack, pack, stored, position, paired, error);
}

/* Shards that do not say how they were cut: the shape shows it. */
static ldr_status hold_slice(ldr_binding *binding, const ldr_layout_tensor *pack,
                             const ldr_stored *stored, ldr_position position, bool paired,
                             ldr_error *error) {
    ldr_weight weight = *pack->members[0];
    const ldr_weight *member = &weight;
    ldr_layout_tensor seated = {pack->name, &member, 1, pack->transposed, false};
    const ldr_origin *origin = ldr_origin_of(binding, pack->members[0]);
    const ldr_stored *first = position.index ? origin->holdings[0].stored : stored;
    bool splits = true;
    for (size_t i = 0; i < pack->count; i++)
        splits &= ldr_weight_splits(pack->members[i], position.count);
    if (splits && (pack->count > 1 || has_shape(first, pack, position.count)))
        return ldr_hold(binding, pack, stored, position, paired, error);
    const uint32_t candidates[] = {LDR_SPLIT_NONE, LDR_SPLIT_ROWS, LDR_SPLIT_COLUMNS};
    for (size_t i = 0; pack->count == 1 && i < LDR_COUNT(candidates); i++) {
        weight.split = candidates[i];
        weight.groups = weight.split == LDR_SPLIT_COLUMNS ? weight.columns : weight.rows;
        if (ldr_weight_splits(&weight, position.count) && has_shape(first, &seated, position.count))
            return add_holdings(binding, pack, &seated, stored, position, paired, error);
    }
    int64_t shape[2];
    int ndim = ldr_pack_shape(pack, 1, shape);
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: %s has the shape %s, and %d such shards do not make the %s that the "
                    "configuration gives. Is a shard missing?",
                    stored->file, stored->name, ldr_shape_text(stored->shape, stored->ndim).text,
                    position.count, ldr_shape_text(shape, ndim).text);
}

static const ldr_stored *find_pack(const matcher *match, const ldr_layout_tensor *pack,
                                   int position, const ldr_alias **alias) {
    const ldr_binding *binding = match->binding;
    const ldr_weight *weight = pack->members[0];
    int shard = ldr_weight_stage(&binding->schema, weight, match->pp) * match->tp + position;
    *alias = NULL;
    if (match->layout == LDR_LAYOUT_HF)
        return ldr_find_source(&binding->schema, &binding->stored_names, weight, shard, alias);
    return ldr_names_find(&binding->stored_names, pack->name, shard);
}

static bool is_replaced(const ldr_binding *binding, const ldr_weight *weight) {
    const ldr_alias *alias;
    const ldr_lora_delta *change =
        weight && weight->source
            ? ldr_find_source(&binding->schema, &binding->changed_names, weight, 0, &alias)
            : NULL;
    return change && change->replacement;
}

static void note_missing(matcher *match, const ldr_layout_tensor *pack, const ldr_alias *alias) {
    const ldr_schema *schema = &match->binding->schema;
    char name[LDR_MAX_NAME_BYTES];
    ldr_scope scope = schema->scope;
    memcpy(scope.indices, pack->members[0]->indices, sizeof scope.indices);
    bool foreign =
        alias && schema->variant->flags & LDR_VARIANT_FOREIGN_CONFIG &&
        ldr_expand_pattern(alias->stored, strlen(alias->stored), &scope, name, NULL) == LDR_OK;
    note_name(&match->missing, foreign ? name : pack->name);
}

/* With `skipped`, the stored tensors are only accounted for. */
static ldr_status match_pack(matcher *match, const ldr_layout_tensor *pack, bool skipped,
                             ldr_error *error) {
    ldr_binding *binding = match->binding;
    for (int index = 0; index < match->tp; index++) {
        const ldr_alias *alias;
        const ldr_stored *stored = find_pack(match, pack, index, &alias);
        if (!stored) {
            if (!skipped)
                note_missing(match, pack, alias);
            return LDR_OK;
        }
        match->used[stored - binding->checkpoint->tensors.items] = true;
        if (skipped)
            continue;
        ldr_position position = {index, match->tp};
        bool paired = alias && alias->flags & LDR_ALIAS_PAIRED_ROWS;
        LDR_TRY(binding->checkpoint->sharding == LDR_EVEN_SLICES
                    ? hold_slice(binding, pack, stored, position, paired, error)
                    : ldr_hold(binding, pack, stored, position, paired, error));
    }
    return LDR_OK;
}

static bool is_stored(const matcher *match, const ldr_packing *packing, const ldr_weight *weight) {
    const ldr_alias *alias;
    for (size_t i = 0; i < packing->count; i++)
        if (packing->packs[i].members[0] == weight)
            return find_pack(match, &packing->packs[i], 0, &alias) != NULL;
    return false;
}

/* The one of two tied matrices that takes the other's values; NULL if each has its own. */
static const ldr_weight *find_follower(const matcher *match, const ldr_packing *packing,
                                       bool exported_tied) {
    const ldr_schema *schema = &match->binding->schema;
    if (!schema->tied)
        return NULL;
    /* The head that a last stage exports beside a tied embedding is only a copy. */
    if ((exported_tied && match->pp > 1) || !is_stored(match, packing, schema->head))
        return schema->head;
    return is_stored(match, packing, schema->embedding) ? NULL : schema->embedding;
}

static ldr_status match_packs(matcher *match, ldr_error *error) {
    ldr_binding *binding = match->binding;
    const ldr_schema *schema = &binding->schema;
    bool exported_tied =
        json_is_true(json_object_get(binding->checkpoint->exported.probes, "tied"));
    ldr_packing packing = binding->hf;
    if (match->layout != LDR_LAYOUT_HF)
        LDR_TRY(ldr_packing_build(schema, match->layout, exported_tied, &binding->arena, &packing,
                                  error));
    const ldr_weight *follower = find_follower(match, &packing, exported_tied);
    const ldr_weight *leader = follower == schema->head ? schema->embedding : schema->head;
    /* An adapter with a larger vocabulary replaces matrices that no longer have the right size. */
    bool leader_needed = follower && !is_replaced(binding, follower);
    for (size_t i = 0; i < packing.count; i++) {
        const ldr_layout_tensor *pack = &packing.packs[i];
        const ldr_weight *weight = pack->members[0];
        const ldr_alias *alias;
        const ldr_stored *stored = find_pack(match, pack, 0, &alias);
        bool resized = pack->count == 1 && is_replaced(binding, weight) &&
                       !(weight == leader && leader_needed && stored &&
                         (match->binding->checkpoint->sharding == LDR_EVEN_SLICES ||
                          has_shape(stored, pack, match->tp)));
        LDR_TRY(match_pack(match, pack, weight == follower || resized, error));
    }
    if (follower)
        *ldr_origin_of(binding, follower) = *ldr_origin_of(binding, leader);
    binding->tied = follower != NULL;
    return LDR_OK;
}

bool ldr_is_buffer(const ldr_variant *variant, const char *name) {
    char plain[LDR_MAX_NAME_BYTES];
    if (strlen(name) >= sizeof plain)
        return false;
    ldr_strip_wrappers(name, plain);
    for (uint32_t i = 0; i < variant->buffers.count; i++) {
        const char *suffix = LDR_ROWS(ldr_buffer, variant->buffers)[i].suffix;
        size_t before = strlen(plain) - strlen(suffix);
        if (ldr_ends_with(plain, suffix) && (before == 0 || plain[before - 1] == '.'))
            return true;
    }
    return false;
}

static void list_unused(const matcher *match, name_list *unused) {
    const ldr_checkpoint *checkpoint = match->binding->checkpoint;
    const char *prefix = match->binding->weights_prefix;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const char *name = checkpoint->tensors.items[i].name;
        if (!match->used[i] && ldr_starts_with(name, prefix) &&
            !ldr_is_buffer(match->binding->schema.variant, name))
            note_name(unused, name);
    }
}

static ldr_status account(matcher *match, bool allow_unused, const ldr_warnings *warnings,
                          ldr_error *error) {
    const char *path = match->binding->checkpoint->path;
    const char *plugin = match->binding->plugin->tables.name;
    name_list unused = {0};
    list_unused(match, &unused);
    const char *unused_names = finish_names(&unused);
    if (match->missing.count > 0) {
        ldr_error_set(error, LDR_ERROR_MODEL, "%s is incomplete: %zu %s missing: %s", path,
                      match->missing.count, match->missing.count == 1 ? "tensor is" : "tensors are",
                      finish_names(&match->missing));
        if (unused.count > 0)
            ldr_error_append(error, "\n  It has these, which plugin %s does not know: %s", plugin,
                             unused_names);
        return LDR_ERROR_MODEL;
    }
    if (unused.count > 0 && !allow_unused)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has unused tensors, for which plugin %s has no place: %s. The model "
                        "may not run right without them; --allow-unused loads it anyway",
                        path, plugin, unused_names);
    if (unused.count > 0)
        ldr_warn(warnings, "unused tensors are left out: %s", unused_names);
    return LDR_OK;
}

ldr_status ldr_bind_stored(ldr_binding *binding, bool allow_unused, const ldr_warnings *warnings,
                           ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    ldr_layout layout = checkpoint->exported.layout;
    bool packed = layout == LDR_LAYOUT_FUSED || layout == LDR_LAYOUT_PARTS;
    matcher match = {binding, packed ? layout : LDR_LAYOUT_HF, 1, 1, NULL, {0}};
    if (checkpoint->sharding == LDR_EVEN_SLICES)
        match.tp = checkpoint->shard_count;
    if (checkpoint->sharding == LDR_RANKS) {
        match.tp = checkpoint->exported.tp;
        match.pp = checkpoint->exported.pp;
        LDR_TRY(ldr_check_split(&binding->schema, match.tp, match.pp, error));
    }
    match.used = LDR_NEW(&binding->arena, bool, checkpoint->tensors.count);
    if (!match.used)
        return ldr_out_of_memory(error);
    LDR_TRY(match_packs(&match, error));
    return account(&match, allow_unused, warnings, error);
}
