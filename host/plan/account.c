/* Says what a checkpoint lacks, and what it has that its family has no place for. */
#include "host/base/text.h"
#include "host/plan/binding.h"

enum { NAMES_SHOWN = 8 };

/* The first few, in the message of `text`. */
static const char *some_of(const char *const *names, size_t count, ldr_error *text) {
    text->message[0] = '\0';
    for (size_t i = 0; i < count && i < NAMES_SHOWN; i++)
        ldr_error_append(text, "%s%s", i ? ", " : "", names[i]);
    if (count > NAMES_SHOWN)
        ldr_error_append(text, " and %zu more", count - NAMES_SHOWN);
    return text->message;
}

/* The whole state_dict() of a PEFT model has the factors among the weights. */
static ldr_status refuse_unmerged(const char *path, const ldr_mismatch *mismatch,
                                  ldr_error *error) {
    for (size_t i = 0; i < mismatch->unused.count; i++) {
        const char *name = mismatch->unused.items[i];
        if (strstr(name, ".lora_A.") || strstr(name, ".lora_embedding_A"))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is a PEFT model whose adapter is not merged: it holds %s. Save "
                            "the result of merge_and_unload(), or save the adapter alone and give "
                            "it to --lora",
                            path, name);
    }
    return LDR_OK;
}

static void explain_missing_head(const ldr_binding *binding, const ldr_mismatch *mismatch,
                                 ldr_error *error) {
    const ldr_weight *head = binding->schema.head;
    const char *type = json_string_value(
        json_array_get(json_object_get(binding->checkpoint->config, "architectures"), 0));
    if (!head || !head->name || mismatch->missing.count != 1 ||
        !ldr_equal(mismatch->missing.items[0], head->name) ||
        (type && ldr_ends_with(type, "ForCausalLM")))
        return;
    ldr_error_append(error,
                     ". A classifier, a reward model or a base model has no language-model head, "
                     "and loads only with --layout raw%s%s",
                     type ? "; this is a " : "", type ? type : "");
}

ldr_status ldr_account(const ldr_binding *binding, const ldr_mismatch *mismatch, bool allow_unused,
                       const ldr_warnings *warnings, ldr_error *error) {
    const char *path = binding->checkpoint->path, *plugin = binding->plugin->name;
    size_t missing = mismatch->missing.count, unused = mismatch->unused.count;
    ldr_error lists[2];
    const char *unused_names = some_of(mismatch->unused.items, unused, &lists[0]);
    if (missing > 0 || !allow_unused)
        LDR_TRY(refuse_unmerged(path, mismatch, error));
    if (missing > 0) {
        ldr_error_set(error, LDR_ERROR_MODEL, "%s is incomplete: %zu %s missing: %s", path, missing,
                      missing == 1 ? "tensor is" : "tensors are",
                      some_of(mismatch->missing.items, missing, &lists[1]));
        if (unused > 0)
            ldr_error_append(error, ". It has these, which plugin %s does not know: %s", plugin,
                             unused_names);
        explain_missing_head(binding, mismatch, error);
        return LDR_ERROR_MODEL;
    }
    if (unused > 0 && !allow_unused)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has unused tensors, for which plugin %s has no place: %s%s", path,
                        plugin, unused_names,
                        binding->layout == LDR_LAYOUT_RAW
                            ? ""
                            : ". The model may not run right without them; --allow-unused loads "
                              "it anyway");
    if (unused > 0)
        ldr_warn(warnings, "unused tensors are left out: %s", unused_names);
    return LDR_OK;
}
