#include "host/plan/gguf.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/layout/rules.h"
#include "host/model/gguf.h"

/* Each %s is the order of the rows of q and k. */
#define JOINED                                                                   \
    "otherwise: 'gguf', tensors: ["                                              \
    "{name: 'blk.{layer}.attn_qkv', roles: ['attn.q%s', 'attn.k%s', 'attn.v']}," \
    "{name: 'blk.{layer}.ffn_gate_up_exps', roles: ['experts.gate', 'experts.up']}]"
#define APART                                                           \
    "otherwise: 'gguf', tensors: ["                                     \
    "{name: 'blk.{layer}.ffn_gate.{expert}', roles: ['experts.gate']}," \
    "{name: 'blk.{layer}.ffn_up.{expert}', roles: ['experts.up']},"     \
    "{name: 'blk.{layer}.ffn_down.{expert}', roles: ['experts.down']}]"

static const char *query_order(const ldr_layout_tensors *layout) {
    for (size_t i = 0; i < layout->count; i++)
        if (ldr_equal(ldr_first_weight(&layout->items[i])->role, "attn.q"))
            return ldr_role_modifier(layout->items[i].members->flags);
    return "";
}

/* The converter may join tensors on request, and at first it wrote one for each expert. */
ldr_status ldr_gguf_variant(ldr_binding *binding, const ldr_layout_tensors *usual, size_t number,
                            const bool *wanted, ldr_layout_tensors *layout, bool *exists,
                            ldr_error *error) {
    if (!(*exists = number < 2))
        return LDR_OK;
    const char *order = query_order(usual);
    const char *text = number ? APART : ldr_arena_format(&binding->arena, JOINED, order, order);
    if (!text)
        return ldr_out_of_memory(error);
    json_t *rules;
    LDR_TRY(ldr_hjson_parse(text, strlen(text), LDR_SYNTAX_HJSON, "GGUF", &rules, error));
    ldr_layout_choice choice = {.name = "GGUF", .rules = rules, .wanted = wanted};
    ldr_status status = ldr_layout_build(&binding->schema, &choice, &binding->arena, layout, NULL);
    json_decref(rules);
    /* If what is left does not make such tensors, it is simply missing. */
    return status == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : LDR_OK;
}

static ldr_status leave_out_tower(ldr_layout_tensors *layout, const ldr_warnings *warnings,
                                  ldr_error *error) {
    size_t kept = 0;
    for (size_t i = 0; i < layout->count; i++) {
        const char *role = ldr_first_weight(&layout->items[i])->role;
        if (layout->items[i].rule)
            layout->items[kept++] = layout->items[i];
        else if (!ldr_starts_with(role, "vision.") && !ldr_starts_with(role, "projector"))
            return ldr_fail(error, LDR_ERROR_MODEL, "llama.cpp has no name for %s",
                            layout->items[i].name);
    }
    if (kept < layout->count)
        ldr_warn(warnings, "its vision tower is left out: a model's GGUF file holds only the text "
                           "model");
    layout->count = kept;
    return LDR_OK;
}

ldr_status ldr_prepare_gguf(ldr_bound_outputs *bound, ldr_layout_tensors *layout,
                            const ldr_warnings *warnings, ldr_error *error) {
    const ldr_binding *binding = bound->binding;
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    json_t *keys;
    ldr_status status = ldr_keys_for_gguf(&binding->schema, binding->tied, warnings, &keys, error);
    if (status == LDR_OK)
        status = leave_out_tower(layout, warnings, error);
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(error, "%s cannot be written as GGUF: ", checkpoint->path);
    json_t *metadata = bound->outputs.metadata = json_object();
    int failed = json_object_set_new(metadata, "keys", keys);
    LDR_TRY(status);
    failed |= json_object_set_new(metadata, "vocab", json_integer(binding->schema.vocab));
    if (checkpoint->metadata)
        failed |=
            json_object_set_new(metadata, "source", json_string_nocheck(checkpoint->config_path));
    if (binding->adapter) {
        const ldr_checkpoint *adapter = &binding->adapter->checkpoint;
        failed |= json_object_set_new(metadata, "adapter", json_string_nocheck(adapter->path));
        failed |=
            json_object_set_new(metadata, "adapter_folder", json_string_nocheck(adapter->folder));
    }
    return failed ? ldr_out_of_memory(error) : LDR_OK;
}
