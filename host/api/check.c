/* ldr_plugin_check: runs the steps, and reports each. */
#include "host/check/plugin.h"

#include "host/base/text.h"
#include "host/check/meanings.h"
#include "host/json/info.h"
#include "host/plugin/registry.h"

#include <errno.h>
#include <unistd.h>

static const struct step {
    const char *name, *passed;
    ldr_status (*run)(ldr_example *example, ldr_error *error);
} steps[] = {
    {"shapes", "each known role has the shape that engines expect", ldr_check_shapes},
    {"names", "no known role is plainly misspelt, or swapped with another", ldr_check_slips},
    {"splits", "each known role goes to the right ranks and stage", ldr_check_splits},
    {"layouts", "fused, the family's own and its config.json work out", ldr_check_layouts},
    {"coverage", "the modules and aliases that it lists agree with the weights", ldr_check_modules},
    {"round trip", "hf to fused at tp 2 and pp 2, and back, gives the same bytes",
     ldr_check_round_trip},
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

/* How far the steps can judge a row of the tables. */
typedef enum reach { IN_NO_EXAMPLE, UNKNOWN, KNOWN } reach;

typedef struct family_check {
    const ldr_known_plugin *plugin;
    ldr_tables tables;
    json_t *examples;
    reach *rows;
    ldr_error doubt;
} family_check;

static ldr_status mark_rows(const ldr_schema *schema, reach *rows, ldr_error *error) {
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        reach *row = &rows[weight->row - LDR_ROWS(ldr_weight_row, schema->tables->rows)];
        const ldr_meaning *meaning;
        LDR_TRY(ldr_meaning_of(schema, weight, &meaning, error));
        *row = meaning && *row != UNKNOWN ? KNOWN : UNKNOWN;
    }
    return LDR_OK;
}

static ldr_status run_step(const struct step *step, family_check *check, ldr_error *why) {
    ldr_status status = LDR_OK;
    size_t count = json_array_size(check->examples);
    for (size_t i = 0; status == LDR_OK && i < count; i++) {
        const json_t *description = json_array_get(check->examples, i);
        const char *change = json_string_value(json_object_get(description, "change"));
        ldr_example example;
        status = ldr_example_build(check->plugin, &check->tables, description, &example, why);
        if (status == LDR_OK && step == steps)
            status = mark_rows(&example.schema, check->rows, why);
        if (status == LDR_OK)
            status = step->run(&example, why);
        if (example.doubt.status != LDR_OK)
            check->doubt = example.doubt;
        if (status != LDR_OK && change)
            ldr_error_prepend(why, "when %s: ", change);
        if (status == LDR_ERROR_MODEL && change && !check->tables.example &&
            !check->tables.family->variant)
            ldr_error_append(why, ". The check invented that setting. If no model has it, give the "
                                  "family an .example");
        ldr_example_free(&example);
    }
    if (status == LDR_OK)
        ldr_error_set(why, LDR_OK, "%s, in %zu generated %s", step->passed, count,
                      count == 1 ? "model" : "models");
    return status;
}

static bool has_nothing_to_check(const struct step *step, const ldr_tables *tables) {
    const ldr_variant *variant = tables->family->variant;
    return step->run == ldr_check_modules && tables->modules.count == 0 &&
           (!variant || variant->aliases.count == 0);
}

static ldr_status list_unjudged(const family_check *check, json_t *unjudged, ldr_error *error) {
    const ldr_tables *tables = &check->tables;
    for (uint32_t i = 0; i < tables->rows.count; i++) {
        const ldr_weight_row *row = &LDR_ROWS(ldr_weight_row, tables->rows)[i];
        /* In a newer family the host derives a bias from its weight. */
        bool derived =
            !tables->family->variant && row->hf.pattern && ldr_ends_with(row->role, LDR_BIAS);
        if (check->rows[i] == KNOWN || derived)
            continue;
        json_t *entry = json_pack("{sososs}", "variant", ldr_json_text(tables->family->name),
                                  "role", ldr_json_text(row->role), "reason",
                                  check->rows[i] == UNKNOWN ? "unknown" : "absent");
        bool listed = false;
        for (size_t j = 0; !listed && j < json_array_size(unjudged); j++)
            listed = json_equal(entry, json_array_get(unjudged, j));
        bool failed = !listed && json_array_append(unjudged, entry) != 0;
        json_decref(entry);
        if (failed)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

/* It stops at the first step that fails, since the later ones would repeat its fault. */
static ldr_status check_family(const ldr_known_plugin *plugin, const ldr_known_family *family,
                               json_t *report, ldr_error *error) {
    ldr_arena arena = {0};
    family_check check = {.plugin = plugin};
    ldr_error why;
    ldr_status status = LDR_OK, found = ldr_tables_of(family, &arena, &check.tables, &why);
    if (found == LDR_OK && !(check.rows = LDR_NEW(&arena, reach, check.tables.rows.count)))
        found = ldr_out_of_memory(&why);
    if (found == LDR_OK)
        found = ldr_examples_of(&check.tables, &check.examples, &why);
    if (found != LDR_OK)
        status = record(report, steps[0].name, family->name, found, why.message, error);
    for (size_t i = 0; status == LDR_OK && found == LDR_OK && i < LDR_COUNT(steps); i++) {
        if (has_nothing_to_check(&steps[i], &check.tables))
            continue;
        found = run_step(&steps[i], &check, &why);
        status = record(report, steps[i].name, family->name, found, why.message, error);
    }
    if (status == LDR_OK && found == LDR_OK)
        status = list_unjudged(&check, json_object_get(report, "unjudged"), error);
    if (status == LDR_OK && check.doubt.status != LDR_OK &&
        json_array_append_new(json_object_get(report, "warnings"),
                              ldr_json_text(check.doubt.message)) != 0)
        status = ldr_out_of_memory(error);
    json_decref(check.examples);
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
        const char *passed = "every weight is stored at its size, and every tensor is used";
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
    json_t *root = json_pack("{sbsosns[]s[]s[]s[]s[]}", "ok", true, "path", ldr_json_text(path),
                             "plugin", "checks", "warnings", "unjudged", "missing", "unused");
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
