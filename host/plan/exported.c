#include "host/plan/exported.h"

#include "host/layout/record.h"

/* Today's rules for the export's layout serve if they are the recorded ones. That also keeps a
 * 1.0 plugin's tensors readable where rules cannot state them. */
static ldr_status follow_rules(const ldr_binding *binding, const char *name, ldr_arena *arena,
                               ldr_layout_tensors *layout, ldr_error *error) {
    const ldr_export_header *exported = &binding->checkpoint->exported;
    ldr_layout_choice choice = {.name = name};
    const json_t *recorded = json_object_get(exported->rules, "layout");
    if (exported->rules)
        LDR_TRY(ldr_check_recorded_roles(exported->rules, &binding->hf, error));
    if (exported->layout != LDR_LAYOUT_CUSTOM) {
        LDR_TRY(ldr_layout_build(&binding->schema, &choice, arena, layout, error));
        if (!recorded)
            return LDR_OK;
        json_t *own = ldr_layout_json(layout);
        bool same = json_equal(own, recorded);
        json_decref(own);
        if (!own || same)
            return own ? LDR_OK : ldr_out_of_memory(error);
    }
    choice = (ldr_layout_choice){.name = "its recorded layout", .rules = recorded};
    return ldr_layout_build(&binding->schema, &choice, arena, layout, error);
}

ldr_status ldr_exported_layout(const ldr_binding *binding, ldr_arena *arena,
                               ldr_layout_tensors *layout, ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    bool parts = checkpoint->exported.layout == LDR_LAYOUT_PARTS;
    const char *name = ldr_layout_name(parts ? LDR_LAYOUT_FUSED : checkpoint->exported.layout);
    ldr_status status = follow_rules(binding, name, arena, layout, error);
    if (status == LDR_ERROR_MODEL && checkpoint->exported.rules) {
        ldr_error_prepend(error,
                          "%s was not exported through this plugin %s (%s): ", checkpoint->path,
                          binding->plugin->name, binding->plugin->path);
        ldr_error_append(error, ". Name the plugin that wrote it, with --plugin");
    }
    if (status != LDR_OK || !parts)
        return status;
    return ldr_layout_separate(&binding->schema, ldr_exported_tied(checkpoint), arena, layout,
                               error);
}
