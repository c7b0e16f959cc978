/* Compares a plugin's names with those of a real checkpoint. */
#include "host/check/plugin.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/info.h"
#include "host/options/option.h"
#include "host/plan/binding.h"

/* Past this many comparisons, the rest of the names go without their nearest. */
enum { MAX_COMPARISONS = 200000 };

static size_t edit_distance(const char *a, const char *b) {
    size_t costs[LDR_MAX_NAME_BYTES + 1], length = strnlen(b, LDR_MAX_NAME_BYTES);
    for (size_t j = 0; j <= length; j++)
        costs[j] = j;
    for (size_t i = 0; a[i] && i < LDR_MAX_NAME_BYTES; i++) {
        size_t diagonal = costs[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t changed = diagonal + (a[i] != b[j - 1]);
            size_t shifted = LDR_MIN(costs[j], costs[j - 1]) + 1;
            diagonal = costs[j];
            costs[j] = LDR_MIN(changed, shifted);
        }
    }
    return costs[length];
}

static const char *name_at(const json_t *names, size_t position) {
    return json_string_value(json_object_get(json_array_get(names, position), "name"));
}

static ldr_status add_nearest(json_t *names, const json_t *others, ldr_error *error) {
    size_t count = json_array_size(others);
    for (size_t i = 0; i < json_array_size(names) && i * count < MAX_COMPARISONS; i++) {
        const char *nearest = NULL;
        for (size_t j = 0, least = SIZE_MAX; j < count; j++) {
            size_t distance = edit_distance(name_at(names, i), name_at(others, j));
            if (distance < least) {
                least = distance;
                nearest = name_at(others, j);
            }
        }
        if (json_object_set_new(json_array_get(names, i), "nearest", ldr_json_text(nearest)) != 0)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status add_name(json_t *names, const char *name, ldr_error *error) {
    json_t *entry = json_pack("{sosn}", "name", ldr_json_text(name), "nearest");
    return json_array_append_new(names, entry) == 0 ? LDR_OK : ldr_out_of_memory(error);
}

static const ldr_stored *find_stored(const ldr_binding *binding, const ldr_weight *weight,
                                     int shard) {
    const ldr_alias *alias;
    return ldr_find_source(&binding->schema, &binding->stored_names, weight, shard, &alias);
}

/* Of two tied matrices, one is enough. */
static bool has_twin(const ldr_binding *binding, const ldr_weight *weight) {
    const ldr_schema *schema = &binding->schema;
    return schema->tied && (weight == schema->head || weight == schema->embedding) &&
           find_stored(binding, weight == schema->head ? schema->embedding : schema->head, 0);
}

static ldr_status list_unmatched(ldr_binding *binding, json_t *missing, json_t *unused,
                                 ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    bool *used = LDR_NEW(&binding->arena, bool, checkpoint->tensors.count);
    if (!used)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < binding->hf.count; i++) {
        const ldr_weight *weight = binding->hf.packs[i].members[0];
        const ldr_stored *stored = find_stored(binding, weight, 0);
        if (stored)
            used[stored - checkpoint->tensors.items] = true;
        else if (!has_twin(binding, weight))
            LDR_TRY(add_name(missing, weight->source, error));
    }
    const char *prefix = checkpoint->weights_prefix ? checkpoint->weights_prefix : "";
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *stored = &checkpoint->tensors.items[i];
        if (!used[i] && stored->shard == 0 && ldr_starts_with(stored->name, prefix) &&
            !ldr_is_buffer(binding->schema.variant, stored->name))
            LDR_TRY(add_name(unused, stored->name, error));
    }
    LDR_TRY(add_nearest(missing, unused, error));
    return add_nearest(unused, missing, error);
}

/* An author who has not yet written `claims` still learns which names match. */
static ldr_status assume_first_variant(ldr_binding *binding, const ldr_known_plugin *plugin) {
    const ldr_variant *variant = LDR_ROWS(ldr_variant, plugin->tables.variants);
    ldr_scope scope = ldr_binding_scope(binding);
    binding->stored_names.base_prefix = variant->base_prefix;
    LDR_TRY(ldr_schema_build(variant, &scope, NULL, &binding->schema, NULL));
    return ldr_packing_build(&binding->schema, LDR_LAYOUT_HF, false, &binding->arena, &binding->hf,
                             NULL);
}

ldr_status ldr_check_fit(const ldr_known_plugin *plugin, const ldr_checkpoint *checkpoint,
                         json_t *missing, json_t *unused, ldr_error *error) {
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_MODEL, "the weights are missing from %s",
                        checkpoint->path);
    ldr_binding binding;
    const ldr_registry none = {0};
    ldr_status status =
        ldr_bind(checkpoint, NULL, &none, plugin, &ldr_default_settings, NULL, &binding, error);
    /* An export is cut into ranks, or fused: its names are not the tables' sources. */
    bool comparable = status == LDR_ERROR_MODEL && checkpoint->exported.layout == LDR_LAYOUT_UNSET;
    ldr_status listed = LDR_OK;
    if (comparable && !binding.plugin && binding.probes) {
        const char *claims = LDR_ROWS(ldr_variant, plugin->tables.variants)->claims;
        ldr_error_set(error, status, "no variant claims %s; the first has .claims = \"%s\"",
                      checkpoint->path, claims);
        listed = assume_first_variant(&binding, plugin);
    }
    if (comparable && listed == LDR_OK && binding.hf.count > 0)
        listed = list_unmatched(&binding, missing, unused, NULL);
    ldr_binding_free(&binding);
    return listed == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : status;
}
