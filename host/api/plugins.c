/* Listing the plugins. */
#include "host/api/report.h"
#include "host/base/text.h"

static json_t *plugin_json(const ldr_known_plugin *plugin) {
    json_t *variants = json_array();
    for (size_t i = 0; i < plugin->family_count; i++) {
        const char *name = plugin->families[i].name;
        bool repeats = i > 0 && ldr_equal(name, plugin->families[i - 1].name);
        if (!repeats && json_array_append_new(variants, ldr_json_text(name)) != 0) {
            json_decref(variants);
            return NULL;
        }
    }
    const char *description = plugin->description;
    return json_pack("{s:s,s:o,s:o,s:o}", "name", plugin->name, "description",
                     ldr_json_text(description ? description : ""), "path",
                     ldr_json_text(plugin->path), "variants", variants);
}

static void add_registry(ldr_report *report, const ldr_registry *registry) {
    json_t *plugins = json_array(), *skipped = json_array(), *searched = json_array();
    int failed = 0;
    for (size_t i = 0; i < registry->plugins.count; i++)
        failed |= json_array_append_new(plugins, plugin_json(registry->plugins.items[i]));
    for (size_t i = 0; i < registry->skipped.count; i++) {
        const ldr_skipped_plugin *file = &registry->skipped.items[i];
        failed |=
            json_array_append_new(skipped, json_pack("{s:o,s:o}", "path", ldr_json_text(file->path),
                                                     "reason", ldr_json_text(file->reason)));
    }
    for (size_t i = 0; i < registry->searched.count; i++)
        failed |= json_array_append_new(searched, ldr_json_text(registry->searched.items[i]));
    report->out_of_memory |= failed != 0;
    ldr_report_set(report, "plugins", plugins);
    ldr_report_set(report, "skipped", skipped);
    ldr_report_set(report, "searched", searched);
}

ldr_status ldr_plugins(const ldr_options *options, ldr_info **report, ldr_error *error) {
    ldr_arena arena = {0};
    ldr_registry registry = {0};
    ldr_settings settings;
    ldr_report result;
    ldr_report_start(&result, NULL, ldr_options_warnings(options));
    ldr_status status = ldr_settings_resolve(options, &result.warnings, &arena, &settings, error);
    if (status == LDR_OK)
        status = ldr_registry_scan_all(&registry, &settings, error);
    if (status == LDR_OK)
        add_registry(&result, &registry);
    ldr_registry_free(&registry);
    ldr_arena_free(&arena);
    return ldr_report_finish(&result, status, report, error);
}
