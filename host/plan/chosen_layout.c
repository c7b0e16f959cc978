#include "host/plan/chosen_layout.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/plan/exported.h"
#include "host/plan/quantised.h"

#include <stdlib.h>

static bool is_role(const char *role, const char *wanted) {
    size_t length = strcspn(wanted, ":");
    return strncmp(role, wanted, length) == 0 && role[length] == '\0';
}

static ldr_status any_family_has(ldr_registry *registry, const ldr_settings *settings,
                                 const char *role, bool *found, ldr_error *error) {
    LDR_TRY(ldr_registry_scan_all(registry, settings, error));
    ldr_status status = LDR_OK;
    for (size_t i = 0; i < registry->plugins.count; i++) {
        const ldr_known_plugin *plugin = registry->plugins.items[i];
        for (size_t j = 0; j < plugin->family_count && !*found && status != LDR_ERROR_MEMORY; j++) {
            ldr_arena scratch = {0};
            ldr_tables tables;
            status = ldr_tables_of(&plugin->families[j], &scratch, &tables, NULL);
            for (uint32_t k = 0; status == LDR_OK && k < tables.rows.count; k++)
                *found |= is_role(LDR_ROWS(ldr_weight_row, tables.rows)[k].role, role);
            ldr_arena_free(&scratch);
        }
    }
    return status == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : LDR_OK;
}

static ldr_status refuse_role(const ldr_schema *schema, const char *file, const json_t *entry,
                              size_t number, const char *role, ldr_error *error) {
    const char *name = json_string_value(json_object_get(entry, "name"));
    ldr_error_set(error, LDR_ERROR_MODEL,
                  "%s: tensors[%zu] (%s): unknown role %s: no family has it. This model's are",
                  file, number, name ? name : "unnamed", role);
    ldr_map listed = {0};
    for (size_t i = 0; i < schema->weights.count; i++) {
        const char *own = schema->weights.items[i].role;
        if (!ldr_ends_with(own, LDR_BIAS) && !ldr_map_get(&listed, own, 0) &&
            ldr_map_put(&listed, own, 0, own))
            ldr_error_append(error, "%s %s", listed.count > 1 ? "," : "", own);
    }
    ldr_map_free(&listed);
    return LDR_ERROR_MODEL;
}

/* A file may serve several families, so a role need not be this model's. What is malformed here is
 * left for the reader of the rules to explain. */
static ldr_status check_roles(const ldr_schema *schema, const ldr_settings *settings,
                              ldr_registry *registry, const json_t *rules, ldr_error *error) {
    const json_t *entries = json_object_get(rules, "tensors");
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i), *roles = json_object_get(entry, "roles");
        for (size_t j = 0; j < json_array_size(roles); j++) {
            const char *role = json_string_value(json_array_get(roles, j));
            bool found = !role;
            for (size_t k = 0; !found && k < schema->weights.count; k++)
                found = is_role(schema->weights.items[k].role, role);
            for (uint32_t k = 0; !found && k < schema->tables->rows.count; k++)
                found = is_role(LDR_ROWS(ldr_weight_row, schema->tables->rows)[k].role, role);
            if (!found)
                LDR_TRY(any_family_has(registry, settings, role, &found, error));
            if (!found)
                return refuse_role(schema, settings->layout_file, entry, i, role, error);
        }
    }
    return LDR_OK;
}

/* It is kept apart from the model's files: its rules, not its name or age, tell loads apart. */
static ldr_status read_file(const ldr_binding *binding, const char *path, json_t **rules,
                            ldr_error *error) {
    ldr_files files = ldr_files_beside(binding->checkpoint->files);
    ldr_source *source;
    char *text = NULL;
    ldr_status status = ldr_files_open(&files, path, &source, error);
    if (status == LDR_OK)
        status = ldr_source_read_all(source, LDR_MIB, &text, error);
    if (status == LDR_OK)
        status = ldr_hjson_parse(text, source->size, LDR_SYNTAX_HJSON, path, rules, error);
    free(text);
    ldr_files_close(&files);
    return status;
}

static ldr_status follow_file(const ldr_binding *binding, const ldr_settings *settings,
                              ldr_registry *registry, ldr_arena *arena, ldr_layout_tensors *layout,
                              ldr_error *error) {
    json_t *rules = NULL;
    ldr_status status = read_file(binding, settings->layout_file, &rules, error);
    if (status == LDR_OK)
        status = check_roles(&binding->schema, settings, registry, rules, error);
    ldr_layout_choice choice = {.name = settings->layout_file, .rules = rules};
    if (status == LDR_OK)
        status = ldr_layout_build(&binding->schema, &choice, arena, layout, error);
    json_decref(rules);
    if (status != LDR_ERROR_MODEL && status != LDR_ERROR_NOT_FOUND)
        return status;
    ldr_error_prepend(error, "the layout ");
    if (error)
        error->status = LDR_ERROR_USAGE;
    return LDR_ERROR_USAGE;
}

ldr_status ldr_chosen_layout(const ldr_binding *binding, const ldr_settings *settings,
                             ldr_registry *registry, ldr_arena *arena, ldr_layout_tensors *layout,
                             ldr_error *error) {
    *layout = binding->hf;
    if (binding->layout == LDR_LAYOUT_HF && ldr_holds_experts_apart(binding, settings))
        return ldr_layout_build(&binding->schema, &(ldr_layout_choice){.name = "apart"}, arena,
                                layout, error);
    if (binding->layout == LDR_LAYOUT_HF)
        return LDR_OK;
    if (binding->layout == LDR_LAYOUT_CUSTOM)
        return settings->layout_file
                   ? follow_file(binding, settings, registry, arena, layout, error)
                   : ldr_exported_layout(binding, arena, layout, error);
    ldr_layout named = binding->layout == LDR_LAYOUT_PARTS ? LDR_LAYOUT_FUSED : binding->layout;
    ldr_layout_choice choice = {.name = ldr_layout_name(named)};
    return ldr_layout_build(&binding->schema, &choice, arena, layout, error);
}
