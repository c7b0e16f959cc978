/* A Lightning module or TRL's value head keeps the model in an attribute, whose name then precedes
 * all of the model's own: "pretrained_model.model.embed_tokens.weight". */
#include "host/base/text.h"
#include "host/plan/binding.h"

/* Sets *attribute to what precedes `ending` in the one stored name that ends so. */
static ldr_status find_before(ldr_binding *binding, const char *ending, const char **attribute,
                              ldr_error *error) {
    const ldr_checkpoint *checkpoint = binding->checkpoint;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *stored = &checkpoint->tensors.items[i];
        char plain[LDR_MAX_NAME_BYTES];
        if (stored->shard > 0 || !ldr_starts_with(stored->name, binding->weights_prefix) ||
            strlen(stored->name) >= sizeof plain)
            continue;
        ldr_strip_wrappers(stored->name + strlen(binding->weights_prefix), plain);
        size_t length = strlen(plain) - strlen(ending);
        if (!ldr_ends_with(plain, ending) || length == 0 || plain[length - 1] != '.')
            continue;
        plain[length] = '\0';
        if (*attribute)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s holds more than one model: under \"%s\" and under \"%s\". Save the "
                            "state dict of the one to load, or use --layout raw",
                            checkpoint->path, *attribute, plain);
        *attribute = ldr_arena_string(&binding->arena, plain);
        if (!*attribute)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

ldr_status ldr_find_attribute(ldr_binding *binding, ldr_error *error) {
    const ldr_weight *embedding = binding->schema.embedding;
    ldr_names *names = &binding->stored_names;
    if (!embedding || !embedding->name || binding->checkpoint->exported.plugin ||
        ldr_origin_of(binding, embedding, 0)->count > 0 ||
        ldr_names_find(names, embedding->name, 0))
        return LDR_OK;
    const char *name = embedding->name, *base = names->base_prefix, *attribute = NULL;
    LDR_TRY(find_before(binding, name, &attribute, error));
    if (!attribute && base && ldr_starts_with(name, base))
        LDR_TRY(find_before(binding, name + strlen(base), &attribute, error));
    names->attribute = attribute;
    return LDR_OK;
}
