/* ldr_plugin_check: runs the steps, and reports each. */
#include "host/check/plugin.h"

#include "host/json/info.h"
#include "host/plugin/registry.h"

#include <errno.h>
#include <unistd.h>

static const struct step {
    const char *name, *passed;
    ldr_status (*run)(ldr_example *example, ldr_error *error);
} steps[] = {
    {"shapes", "they are those of the fused layout", ldr_check_shapes},
    {"splits", "tp 2 and pp 2 give each rank its share", ldr_check_splits},
    {"coverage", "modules and aliases agree with the parts", ldr_check_modules},
    {"round trip", "hf to fused at tp 2 and back gives the same bytes", ldr_check_round_trip},
};

/* A fault of the plugin's becomes a line of the report. Any other failure ends the call. */
static ldr_status record(json_t *report, const char *name, const char *variant, ldr_status status,
                         const char *message, ldr_error *error) {
    if (status != LDR_OK && status != LDR_ERROR_MODEL && status != LDR_ERROR_USAGE)
        return ldr_fail(error, status, "%s", message);
    json_t *check = json_pack("{sssosbso}", "name", name, "variant", ldr_json_text(variant), "ok",
                              status == LDR_OK, "message", ldr_json_text(message));
    if (json_array_append_new(json_object_get(report, "checks"), check) != 0 ||
        (status != LDR_OK && json_object_set_new(report, "ok", json_false()) != 0))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static ldr_status run_step(const struct step *step, const ldr_known_plugin *plugin,
                           const ldr_tables *tables, const json_t *examples, ldr_error *why) {
    ldr_status status = LDR_OK;
    for (size_t i = 0; status == LDR_OK && i < json_array_size(examples); i++) {
        const json_t *description = json_array_get(examples, i);
        const char *change = json_string_value(json_object_get(description, "change"));
        ldr_example example;
        status = ldr_example_build(plugin, tables, description, &example, why);
        if (status == LDR_OK)
            status = step->run(&example, why);
        if (status != LDR_OK && change)
            ldr_error_prepend(why, "when %s: ", change);
        ldr_example_free(&example);
    }
    if (status == LDR_OK)
        ldr_error_set(why, LDR_OK, "%s, in %zu generated %s", step->passed,
                      json_array_size(examples),
                      json_array_size(examples) == 1 ? "model" : "models");
    return status;
}

/* It stops at the first step that fails, since the later ones would repeat its fault. */
static ldr_status check_family(const ldr_known_plugin *plugin, const ldr_known_family *family,
                               json_t *report, ldr_error *error) {
    ldr_arena arena = {0};
    ldr_tables tables;
    json_t *examples = NULL;
    ldr_error why;
    ldr_status status = LDR_OK, found = ldr_tables_of(family, &arena, &tables, &why);
    if (found == LDR_OK)
        found = ldr_examples_of(&tables, &examples, &why);
    if (found != LDR_OK)
        status = record(report, steps[0].name, family->name, found, why.message, error);
    for (size_t i = 0; status == LDR_OK && found == LDR_OK && i < LDR_COUNT(steps); i++) {
        found = run_step(&steps[i], plugin, &tables, examples, &why);
        status = record(report, steps[i].name, family->name, found, why.message, error);
    }
    json_decref(examples);
    ldr_arena_free(&arena);
    return status;
}

static ldr_status check_model(const ldr_known_plugin *plugin, const char *path,
                              const ldr_options *options, json_t *report, ldr_error *error) {
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_files files = {0};
    ldr_checkpoint checkpoint = {0};
    ldr_warnings warnings = ldr_options_warnings(options);
    ldr_status status = ldr_settings_resolve(options, &warnings, &arena, &settings, error);
    if (status == LDR_OK) {
        files.roots = settings.roots;
        files.root_count = settings.root_count;
        status = ldr_checkpoint_open(&files, path, &warnings, &checkpoint, error);
    }
    if (status == LDR_OK) {
        ldr_error why;
        ldr_status found = ldr_check_fit(plugin, &checkpoint, json_object_get(report, "missing"),
                                         json_object_get(report, "unused"), &why);
        const char *passed = "every source is stored at its size, and every tensor is used";
        status = record(report, "model", NULL, found, found ? why.message : passed, error);
    }
    ldr_checkpoint_close(&checkpoint);
    ldr_files_close(&files);
    ldr_arena_free(&arena);
    return status;
}

static ldr_status check_plugin(ldr_registry *registry, const char *path, const char *model,
                               const ldr_options *options, json_t *report, ldr_error *error) {
    const ldr_known_plugin *plugin;
    ldr_error why;
    ldr_status found = ldr_registry_read(registry, path, &plugin, &why);
    if (found != LDR_OK)
        return record(report, "interface", NULL, found, why.message, error);
    ldr_error_set(&why, LDR_OK, "plugin %s, version %u.%u", plugin->name, plugin->major,
                  plugin->minor);
    LDR_TRY(record(report, "interface", NULL, LDR_OK, why.message, error));
    if (json_object_set_new(report, "plugin", json_string(plugin->name)) != 0)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < plugin->family_count; i++)
        LDR_TRY(check_family(plugin, &plugin->families[i], report, error));
    return model ? check_model(plugin, model, options, report, error) : LDR_OK;
}

ldr_status ldr_plugin_check(const char *path, const char *model, const ldr_options *options,
                            ldr_info **report, ldr_error *error) {
    *report = NULL;
    if (!path)
        return ldr_fail(error, LDR_ERROR_USAGE, "no plugin was named");
    if (access(path, R_OK) != 0)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "plugin %s: %s. Name its file; `loader plugins` lists the installed ones",
                        path, ldr_errno_text(errno));
    json_t *root = json_pack("{sbsosns[]s[]s[]}", "ok", true, "path", ldr_json_text(path), "plugin",
                             "checks", "missing", "unused");
    if (!root)
        return ldr_out_of_memory(error);
    ldr_registry registry = {0};
    ldr_status status = check_plugin(&registry, path, model, options, root, error);
    ldr_registry_free(&registry);
    if (status == LDR_OK)
        return ldr_info_new(root, report, error);
    json_decref(root);
    return status;
}
