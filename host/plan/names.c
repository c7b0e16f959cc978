#include "host/plan/names.h"

#include "host/base/text.h"
#include "host/model/expression.h"

static size_t wrapper_length(const char *segment) {
    static const char *const wrappers[] = {"module.", "_orig_mod.", "_fsdp_wrapped_module.",
                                           "_checkpoint_wrapped_module."};
    for (size_t i = 0; i < LDR_COUNT(wrappers); i++)
        if (segment[0] == wrappers[i][0] && ldr_starts_with(segment, wrappers[i]))
            return strlen(wrappers[i]);
    return 0;
}

void ldr_strip_wrappers(const char *name, char *plain) {
    while (*name) {
        size_t length = wrapper_length(name);
        if (length == 0) {
            length = strcspn(name, ".");
            length += name[length] == '.';
            plain = mempcpy(plain, name, length);
        }
        name += length;
    }
    *plain = '\0';
}

ldr_status ldr_names_add(ldr_names *names, const char *name, int shard, const void *entry,
                         ldr_error *error) {
    char *plain = LDR_NEW(&names->arena, char, strlen(name) + 1);
    if (!plain)
        return ldr_out_of_memory(error);
    ldr_strip_wrappers(name, plain);
    if (ldr_map_get(&names->entries, plain, shard))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is stored twice, under different wrapper prefixes (once as %s)", plain,
                        name);
    return ldr_map_put(&names->entries, plain, shard, entry) ? LDR_OK : ldr_out_of_memory(error);
}

const void *ldr_names_find(const ldr_names *names, const char *name, int shard) {
    const char *attribute = names->attribute ? names->attribute : "", *base = names->base_prefix;
    char whole[LDR_MAX_NAME_BYTES];
    if (strlen(attribute) + strlen(name) >= sizeof whole)
        return NULL;
    char *plain = stpcpy(whole, attribute);
    ldr_strip_wrappers(name, plain);
    const void *entry = ldr_map_get(&names->entries, whole, shard);
    if (!entry && base && ldr_starts_with(plain, base)) {
        memmove(plain, plain + strlen(base), strlen(plain) - strlen(base) + 1);
        entry = ldr_map_get(&names->entries, whole, shard);
    }
    return entry;
}

void ldr_names_free(ldr_names *names) {
    ldr_map_free(&names->entries);
    ldr_arena_free(&names->arena);
}
