/* Answers what a family's expressions ask about the stored tensors. */
#include "host/plan/binding.h"

static int64_t stored_size(const ldr_binding *binding, const char *name, bool last) {
    int64_t size = -1;
    for (int shard = 0; shard < (last ? 1 : binding->checkpoint->shard_count); shard++) {
        const ldr_stored *stored = ldr_names_find(&binding->stored_names, name, shard);
        if (stored && size < INT32_MAX)
            size = (size < 0 ? 0 : size) +
                   (stored->ndim ? stored->shape[last ? stored->ndim - 1 : 0] : 1);
    }
    return size;
}

/* An export has other names than its source had, so it carries the answers along. */
static ldr_status answer_probe(void *context, const char *name, bool last, int64_t *size,
                               ldr_error *error) {
    const ldr_binding *binding = context;
    const char *kind = last ? "columns" : "rows";
    const json_t *answer = json_object_get(json_object_get(binding->probes, kind), name);
    if (!answer)
        answer = json_object_get(json_object_get(binding->checkpoint->exported.probes, kind), name);
    *size = json_is_integer(answer) ? json_integer_value(answer) : stored_size(binding, name, last);
    /* Once bound, the binding is shared between threads and no longer changes. */
    if (json_object_get(binding->probes, "tied"))
        return LDR_OK;
    if (!json_object_get(binding->probes, kind))
        json_object_set_new(binding->probes, kind, json_object());
    json_t *answers = json_object_get(binding->probes, kind);
    return json_object_set_new_nocheck(answers, name, json_integer(*size)) == 0
               ? LDR_OK
               : ldr_out_of_memory(error);
}

ldr_scope ldr_binding_scope(ldr_binding *binding) {
    const json_t *config =
        binding->translated_config ? binding->translated_config : binding->checkpoint->config;
    return (ldr_scope){
        .file = config, .config = config, .probe = answer_probe, .probe_context = binding};
}
