/* Which plugin and variant a checkpoint belongs to. */
#include "host/base/text.h"
#include "host/plan/binding.h"

static ldr_status index_stored(ldr_binding *binding, ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    /* A raw export keeps a trainer's nested names, and says where the weights are among them. */
    const char *prefix = json_string_value(json_object_get(checkpoint->exported.probes, "nested"));
    binding->weights_prefix = prefix = prefix ? prefix : checkpoint->weights_prefix;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *stored = &checkpoint->tensors.items[i];
        if (ldr_starts_with(stored->name, prefix))
            LDR_TRY(ldr_names_add(&binding->stored_names, stored->name + strlen(prefix),
                                  stored->shard, stored, error));
    }
    return LDR_OK;
}

static int64_t stored_rows(const ldr_binding *binding, const char *name) {
    int64_t rows = -1;
    for (int shard = 0; shard < binding->checkpoint->shard_count; shard++) {
        const ldr_stored *stored = ldr_names_find(&binding->stored_names, name, shard);
        if (stored && rows < INT32_MAX)
            rows = (rows < 0 ? 0 : rows) + (stored->ndim ? stored->shape[0] : 1);
    }
    return rows;
}

/* An export has other names than its source had, so it carries the answers along. */
static ldr_status answer_probe(void *context, const char *name, int64_t *rows, ldr_error *error) {
    const ldr_binding *binding = context;
    json_t *answers = json_object_get(binding->probes, "rows");
    const json_t *answer = json_object_get(answers, name);
    if (!answer)
        answer =
            json_object_get(json_object_get(binding->checkpoint->exported.probes, "rows"), name);
    *rows = json_is_integer(answer) ? json_integer_value(answer) : stored_rows(binding, name);
    /* Once bound, the binding is shared between threads and no longer changes. */
    bool bound = json_object_get(binding->probes, "tied") != NULL;
    if (!bound && json_object_set_new_nocheck(answers, name, json_integer(*rows)) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}

ldr_scope ldr_binding_scope(ldr_binding *binding) {
    return (ldr_scope){
        .config = binding->checkpoint->config, .probe = answer_probe, .probe_context = binding};
}

static ldr_status try_plugin(ldr_binding *binding, const ldr_known_plugin *plugin,
                             const ldr_variant **variant, ldr_error *error) {
    ldr_scope scope = ldr_binding_scope(binding);
    ldr_table variants = plugin->tables.variants;
    for (uint32_t i = 0; !*variant && i < variants.count; i++) {
        const ldr_variant *candidate = &LDR_ROWS(ldr_variant, variants)[i];
        json_object_clear(json_object_get(binding->probes, "rows"));
        binding->stored_names.base_prefix = candidate->base_prefix;
        bool claims;
        ldr_status status = ldr_evaluate_condition(candidate->claims, &scope, &claims, error);
        if (status != LDR_OK) {
            ldr_error_prepend(
                error, "plugin %s cannot tell whether this is its model: ", plugin->tables.name);
            return status;
        }
        if (claims) {
            binding->plugin = plugin;
            *variant = candidate;
        }
    }
    return LDR_OK;
}

/* One faulty plugin in a folder must not stop the models of the others. */
static ldr_status try_registry(ldr_binding *binding, const ldr_registry *registry,
                               const ldr_warnings *warnings, const ldr_variant **variant,
                               ldr_error *error) {
    const char *required = binding->checkpoint->exported.plugin;
    for (size_t i = 0; !*variant && i < registry->plugins.count; i++) {
        const ldr_known_plugin *plugin = registry->plugins.items[i];
        if (required && !ldr_equal(required, plugin->tables.name))
            continue;
        ldr_error why;
        ldr_status status = try_plugin(binding, plugin, variant, &why);
        if (status == LDR_ERROR_MEMORY)
            return ldr_out_of_memory(error);
        if (status != LDR_OK)
            ldr_warn(warnings, "%s", why.message);
    }
    return LDR_OK;
}

static void describe_model(const ldr_checkpoint *checkpoint, ldr_error *text) {
    const char *type = json_string_value(json_object_get(checkpoint->config, "model_type"));
    if (checkpoint->exported.plugin)
        ldr_error_append(text, "%s, which was exported with plugin %s", checkpoint->path,
                         checkpoint->exported.plugin);
    else if (type)
        ldr_error_append(text, "%s, whose model_type is \"%s\"", checkpoint->path, type);
    else if (checkpoint->config)
        ldr_error_append(text, "%s, whose configuration has no model_type", checkpoint->path);
    else
        ldr_error_append(text, "%s, whose config.json is missing", checkpoint->path);
}

static ldr_status unclaimed(const ldr_checkpoint *checkpoint, const ldr_registry *registry,
                            const ldr_known_plugin *named, const ldr_settings *settings,
                            const ldr_warnings *warnings, ldr_error *error) {
    ldr_error why;
    if (named)
        ldr_error_set(&why, LDR_ERROR_MODEL, "plugin %s does not fit ", named->tables.name);
    else
        ldr_error_set(&why, LDR_ERROR_MODEL, "no plugin claims ");
    describe_model(checkpoint, &why);
    bool falls_back = !named && settings->layout == LDR_LAYOUT_UNSET && checkpoint->format &&
                      !settings->lora && settings->tp * settings->pp == 1;
    if (falls_back)
        ldr_error_append(&why, "; it loads in the raw layout, as stored");
    else if (named)
        ldr_error_append(&why, ". Leave the plugin out to have it detected");
    else if (checkpoint->format)
        ldr_error_append(&why, ". Without one it loads only whole and as stored: --layout raw");
    ldr_registry_explain(registry, &why);
    if (!falls_back)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s", why.message);
    ldr_warn(warnings, "%s", why.message);
    return LDR_OK;
}

static ldr_status check_raw(const ldr_checkpoint *checkpoint, const ldr_settings *settings,
                            ldr_error *error) {
    if (settings->tp * settings->pp > 1)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the raw layout cannot be split by tp or pp. Use the fused or hf layout");
    if (settings->lora)
        return ldr_fail(
            error, LDR_ERROR_MODEL,
            "an adapter cannot be merged in the raw layout. Use the fused or hf layout");
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "the weights are missing from %s, and the raw layout needs them",
                        checkpoint->path);
    return LDR_OK;
}

static ldr_status refuse_quantised(const ldr_checkpoint *checkpoint, ldr_error *error) {
    const json_t *quantisation = json_object_get(checkpoint->config, "quantization_config");
    if (!quantisation || json_is_null(quantisation))
        return LDR_OK;
    const char *method = json_string_value(json_object_get(quantisation, "quant_method"));
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is quantised (%s), and quantised weights load only as stored. Use --layout "
                    "raw, or the unquantised model",
                    checkpoint->path, method ? method : "it has a quantization_config");
}

ldr_status ldr_claim(ldr_binding *binding, const ldr_registry *registry,
                     const ldr_known_plugin *named, const ldr_settings *settings,
                     const ldr_warnings *warnings, const ldr_variant **variant, ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    *variant = NULL;
    if (settings->layout == LDR_LAYOUT_RAW)
        return check_raw(checkpoint, settings, error);
    if (checkpoint->config_error)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s", checkpoint->config_error);
    binding->probes = json_pack("{s:{}}", "rows");
    if (!binding->probes)
        return ldr_out_of_memory(error);
    /* Names that collide matter only to a plugin: a raw load keeps them apart. */
    ldr_error collision;
    ldr_status indexed = index_stored(binding, &collision);
    if (indexed == LDR_ERROR_MEMORY)
        return ldr_out_of_memory(error);
    LDR_TRY(named ? try_plugin(binding, named, variant, error)
                  : try_registry(binding, registry, warnings, variant, error));
    if (!*variant)
        return unclaimed(checkpoint, registry, named, settings, warnings, error);
    if (indexed != LDR_OK)
        return ldr_fail(error, indexed, "%s: %s", checkpoint->path, collision.message);
    return refuse_quantised(checkpoint, error);
}
