/* Checks the tables other than the weights: layouts, hf_config, modules and aliases. */
#include "host/check/plugin.h"

#include "host/base/text.h"
#include "host/model/description.h"

ldr_status ldr_check_layouts(ldr_example *example, ldr_error *error) {
    json_t *config = NULL;
    ldr_status status =
        ldr_hf_config(&example->schema, LDR_F32, example->schema.tied, &config, error);
    json_decref(config);
    LDR_TRY(status);
    ldr_table layouts = example->schema.tables->layouts;
    for (uint32_t i = 0; i <= layouts.count; i++) {
        ldr_layout_choice choice = {.name = i ? LDR_ROWS(ldr_value, layouts)[i - 1].name : "fused"};
        ldr_layout_tensors layout;
        LDR_TRY(
            ldr_layout_build(&example->schema, &choice, &example->schema.arena, &layout, error));
    }
    return LDR_OK;
}

typedef struct ownership {
    ldr_example *example;
    bool *owned; /* one per tensor of the hf layout */
} ownership;

static ldr_status visit_module(void *context, const void *row, const ldr_scope *scope,
                               ldr_error *error) {
    const ownership *owners = context;
    const ldr_module *module = row;
    const char *name, *widths[] = {module->width_in, module->width_out};
    bool present;
    int64_t size;
    ldr_status status = ldr_evaluate_condition(module->when, scope, &present, error);
    for (size_t i = 0; status == LDR_OK && present && i < LDR_COUNT(widths); i++)
        if (widths[i])
            status = ldr_evaluate_size(widths[i], scope, 0, &size, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "module %s: ", module->name);
    if (status != LDR_OK || !present)
        return status;
    LDR_TRY(ldr_name_of(module->stored ? module->stored : module->name, scope,
                        &owners->example->schema.arena, &name, error));
    for (size_t i = 0; i < owners->example->hf.count; i++) {
        const char *source = owners->example->hf.items[i].name;
        owners->owned[i] |= ldr_starts_with(source, name) && source[strlen(name)] == '.';
    }
    return LDR_OK;
}

static ldr_status check_alias(const ldr_variant *variant, const ldr_alias *alias,
                              ldr_error *error) {
    for (uint32_t i = 0; i < variant->parts.count; i++) {
        const char *source = LDR_ROWS(ldr_part, variant->parts)[i].source;
        if (source && ldr_equal(source, alias->source))
            return LDR_OK;
    }
    return ldr_fail(error, LDR_ERROR_MODEL, "the alias %s stands for %s, which is no part's source",
                    alias->stored, alias->source);
}

ldr_status ldr_check_modules(ldr_example *example, ldr_error *error) {
    const ldr_tables *tables = example->schema.tables;
    const ldr_variant *variant = tables->family->variant;
    for (uint32_t i = 0; variant && i < variant->aliases.count; i++)
        LDR_TRY(check_alias(variant, &LDR_ROWS(ldr_alias, variant->aliases)[i], error));
    ownership owners = {example, LDR_NEW(&example->schema.arena, bool, example->hf.count)};
    if (!owners.owned)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_schema_expand(&example->schema, tables->modules, visit_module, &owners, error));
    for (size_t i = 0; tables->modules.count > 0 && i < example->hf.count; i++)
        if (!owners.owned[i])
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s lies in no module, so a device map would miss it. Add a row to "
                            "modules",
                            example->hf.items[i].name);
    return LDR_OK;
}
