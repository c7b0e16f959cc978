/* Compares a plugin's names with those of a real checkpoint. */
#include "host/check/plugin.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/info.h"
#include "host/options/option.h"
#include "host/plan/binding.h"

#include <stdlib.h>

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

/* An author who has not yet written `claims` still learns which names match. */
static ldr_status list_unmatched(ldr_binding *binding, const ldr_known_plugin *plugin,
                                 json_t *missing, json_t *unused) {
    const ldr_known_family *family =
        binding->tables.family ? binding->tables.family : plugin->families;
    ldr_mismatch mismatch = {0};
    binding->plugin = plugin;
    binding->stored_names.base_prefix = family->base_prefix;
    ldr_status status = ldr_bind_family(binding, family, NULL, NULL);
    if (status == LDR_OK)
        status = ldr_bind_stored(binding, NULL, &mismatch, NULL);
    for (size_t i = 0; status == LDR_OK && i < mismatch.missing.count; i++)
        status = add_name(missing, mismatch.missing.items[i], NULL);
    for (size_t i = 0; status == LDR_OK && i < mismatch.unused.count; i++)
        status = add_name(unused, mismatch.unused.items[i], NULL);
    free(mismatch.missing.items);
    free(mismatch.unused.items);
    LDR_TRY(status);
    LDR_TRY(add_nearest(missing, unused, NULL));
    return add_nearest(unused, missing, NULL);
}

ldr_status ldr_check_fit(const ldr_known_plugin *plugin, const ldr_checkpoint *checkpoint,
                         json_t *missing, json_t *unused, ldr_error *error) {
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_MODEL, "the weights are missing from %s",
                        checkpoint->path);
    ldr_binding binding;
    ldr_registry none = {0};
    ldr_settings settings = ldr_default_settings;
    settings.layout = LDR_LAYOUT_HF;
    ldr_status status = ldr_bind(checkpoint, NULL, &none, plugin, &settings, NULL, &binding, error);
    /* An export is cut into ranks, or fused: its names are not the tables' sources. */
    bool comparable = status == LDR_ERROR_MODEL && checkpoint->exported.layout == LDR_LAYOUT_UNSET;
    comparable &= binding.probes != NULL;
    if (comparable && !binding.tables.family)
        ldr_error_set(error, status, "no family claims %s; the first has .claims = \"%s\"",
                      checkpoint->path, plugin->families->claims);
    ldr_status listed = comparable ? list_unmatched(&binding, plugin, missing, unused) : LDR_OK;
    ldr_binding_free(&binding);
    return listed == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : status;
}
