/* Which plugin and family a checkpoint belongs to, and the layout that it then loads in. */
#include "host/base/text.h"
#include "host/formats/gguf/gguf.h"
#include "host/model/gguf.h"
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

/* Sets *family if one of the plugin's claims the model. */
static ldr_status try_plugin(ldr_binding *binding, const ldr_known_plugin *plugin,
                             const ldr_known_family **family, ldr_error *error) {
    const ldr_export_header *exported = &binding->checkpoint->exported;
    ldr_scope scope = ldr_binding_scope(binding);
    for (size_t i = 0; !*family && i < plugin->family_count; i++) {
        const ldr_known_family *candidate = &plugin->families[i];
        /* An export without rules was written by a 1.0 plugin, and only that says what it holds. */
        if (exported->plugin && !exported->rules && !candidate->is_1_0)
            continue;
        json_object_clear(json_object_get(binding->probes, "rows"));
        json_object_del(binding->probes, "columns");
        binding->stored_names.base_prefix = candidate->base_prefix;
        bool claims;
        const json_t *keys = binding->checkpoint->metadata;
        ldr_status status = keys
                                ? ldr_claims_gguf(candidate->family, keys, &scope, &claims, error)
                                : ldr_evaluate_condition(candidate->claims, &scope, &claims, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error,
                              "plugin %s cannot tell whether this is its model: ", plugin->name);
            return status;
        }
        if (claims) {
            binding->plugin = plugin;
            *family = candidate;
        }
    }
    return LDR_OK;
}

/* Tries the plugins from `first` on that are of that major version, or of any with 0. One faulty
 * plugin in a folder must not stop the models of the others. */
static ldr_status try_plugins(ldr_binding *binding, const ldr_registry *registry, size_t first,
                              json_int_t major, const ldr_warnings *warnings,
                              const ldr_known_family **family, ldr_error *error) {
    const char *required = binding->checkpoint->exported.plugin;
    for (size_t i = first; !*family && i < registry->plugins.count; i++) {
        const ldr_known_plugin *plugin = registry->plugins.items[i];
        if ((required && !ldr_equal(required, plugin->name)) || (major && major != plugin->major))
            continue;
        ldr_error why;
        ldr_status status = try_plugin(binding, plugin, family, &why);
        if (status == LDR_ERROR_MEMORY)
            return ldr_out_of_memory(error);
        if (status != LDR_OK)
            ldr_warn(warnings, "%s", why.message);
    }
    return LDR_OK;
}

/* Two plugins may have one name, so an export tries those of its own version first. */
static ldr_status try_registry(ldr_binding *binding, ldr_registry *registry,
                               const ldr_settings *settings, const ldr_warnings *warnings,
                               const ldr_known_family **family, ldr_error *error) {
    json_int_t major =
        json_integer_value(json_object_get(binding->checkpoint->exported.rules, "interface"));
    size_t tried = registry->plugins.count;
    LDR_TRY(try_plugins(binding, registry, 0, major, warnings, family, error));
    if (!*family)
        LDR_TRY(ldr_registry_scan_all(registry, settings, error));
    LDR_TRY(try_plugins(binding, registry, tried, major, warnings, family, error));
    return major ? try_plugins(binding, registry, 0, 0, NULL, family, error) : LDR_OK;
}

static bool needs_a_family(const ldr_settings *settings) {
    return settings->plugin || settings->lora || settings->quantize ||
           settings->format == LDR_FORMAT_GGUF || settings->tp * settings->pp > 1;
}

static ldr_layout stated_layout(const ldr_settings *settings) {
    return settings->layout_file ? LDR_LAYOUT_CUSTOM : settings->layout;
}

/* Release 1.0 let fused and hf be stated, to no effect. */
static bool paddle_takes(ldr_layout layout) {
    return layout == LDR_LAYOUT_UNSET || layout == LDR_LAYOUT_RAW || layout == LDR_LAYOUT_FUSED ||
           layout == LDR_LAYOUT_HF;
}

/* Where none is stated, a model loads as it did before its family was known. */
static ldr_layout choose_layout(const ldr_binding *binding, const ldr_known_family *family,
                                const ldr_settings *settings) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    ldr_layout layout = stated_layout(settings), exported = checkpoint->exported.layout;
    ldr_layout usual = binding->quantised ? LDR_LAYOUT_HF : LDR_LAYOUT_FUSED;
    if (layout == LDR_LAYOUT_UNSET)
        layout = settings->format == LDR_FORMAT_GGUF             ? LDR_LAYOUT_GGUF
                 : ldr_decodes(settings) || checkpoint->metadata ? LDR_LAYOUT_HF
                 : family->is_1_0                                ? usual
                 : checkpoint->exported.plugin                   ? exported
                 : needs_a_family(settings)                      ? usual
                 : checkpoint->format                            ? LDR_LAYOUT_RAW
                                                                 : LDR_LAYOUT_HF;
    return layout != LDR_LAYOUT_RAW && settings->format == LDR_FORMAT_PADDLE ? LDR_LAYOUT_PARTS
                                                                             : layout;
}

static void describe_model(const ldr_checkpoint *checkpoint, ldr_error *text) {
    const char *type = json_string_value(json_object_get(checkpoint->config, "model_type"));
    const char *architecture =
        json_string_value(json_object_get(checkpoint->metadata, LDR_GGUF_ARCHITECTURE));
    if (checkpoint->metadata)
        ldr_error_append(text, "%s, whose " LDR_GGUF_ARCHITECTURE " is %s", checkpoint->path,
                         architecture ? architecture : "missing");
    else if (checkpoint->exported.plugin)
        ldr_error_append(text, "%s, which was exported with %splugin %s", checkpoint->path,
                         checkpoint->exported.rules ? "" : "the 1.0 ", checkpoint->exported.plugin);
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
        ldr_error_set(&why, LDR_ERROR_MODEL, "plugin %s does not fit ", named->name);
    else
        ldr_error_set(&why, LDR_ERROR_MODEL, "no plugin claims ");
    describe_model(checkpoint, &why);
    bool falls_back = !named && stated_layout(settings) == LDR_LAYOUT_UNSET && checkpoint->format &&
                      !needs_a_family(settings);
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
    if (settings->lora && checkpoint->shard_count > 1)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the raw layout keeps the shards of %s apart, so it cannot merge an "
                        "adapter. Use the fused or hf layout",
                        checkpoint->path);
    if (settings->quantize)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the raw layout does not know which weights are linear, so it cannot "
                        "quantise them. Use the hf layout");
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "the weights are missing from %s, and the raw layout needs them",
                        checkpoint->path);
    return LDR_OK;
}

ldr_status ldr_claim(ldr_binding *binding, ldr_registry *registry, const ldr_known_plugin *named,
                     const ldr_settings *settings, const ldr_warnings *warnings,
                     const ldr_known_family **family, ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    *family = NULL;
    binding->layout = LDR_LAYOUT_RAW;
    if (settings->format == LDR_FORMAT_GGUF &&
        (settings->tp * settings->pp > 1 || (stated_layout(settings) != LDR_LAYOUT_UNSET &&
                                             stated_layout(settings) != LDR_LAYOUT_GGUF)))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "a GGUF file holds a whole model, in the gguf layout. Leave out --layout, "
                        "--tp and --pp");
    if (settings->format == LDR_FORMAT_PADDLE && !paddle_takes(stated_layout(settings)))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "Paddle's files have a layout of their own. Leave out --layout");
    if (settings->layout == LDR_LAYOUT_RAW)
        LDR_TRY(check_raw(checkpoint, settings, error));
    if (settings->layout == LDR_LAYOUT_RAW && !settings->lora)
        return LDR_OK;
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
    LDR_TRY(named ? try_plugin(binding, named, family, error)
                  : try_registry(binding, registry, settings, warnings, family, error));
    if (!*family && (named || settings->layout != LDR_LAYOUT_RAW))
        return unclaimed(checkpoint, registry, named, settings, warnings, error);
    if (*family)
        binding->layout = choose_layout(binding, *family, settings);
    if (indexed != LDR_OK && (binding->layout != LDR_LAYOUT_RAW || settings->lora))
        return ldr_fail(error, indexed, "%s: %s", checkpoint->path, collision.message);
    return LDR_OK;
}
