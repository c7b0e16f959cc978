#include "host/storage/hub_folders.h"

#include "host/storage/path.h"

#include <stdlib.h>
#include <string.h>

static const char *stated(ldr_arena *arena, const char *variable, bool *found) {
    const char *value = secure_getenv(variable);
    *found = value && value[0];
    return *found ? ldr_path_expand(arena, value) : NULL;
}

static const char *below_home(ldr_arena *arena, const char *name) {
    bool found;
    const char *home = stated(arena, "HF_HOME", &found);
    if (!found) {
        const char *caches = stated(arena, "XDG_CACHE_HOME", &found);
        caches = found ? caches : ldr_path_expand(arena, "~/.cache");
        home = caches ? ldr_path_join(arena, caches, "huggingface") : NULL;
    }
    return home ? ldr_path_join(arena, home, name) : NULL;
}

const char *ldr_hub_repository_folder(ldr_arena *arena, const char *repository) {
    bool found;
    const char *cache = stated(arena, "HF_HUB_CACHE", &found), *name = ldr_path_name(repository);
    if (!found)
        cache = stated(arena, "HUGGINGFACE_HUB_CACHE", &found);
    if (!found)
        cache = below_home(arena, "hub");
    int owner = name > repository ? (int)(name - repository) - 1 : 0;
    return !cache ? NULL
                  : ldr_arena_format(arena, "%s/models--%.*s%s%s", cache, owner, repository,
                                     owner ? "--" : "", name);
}

const char *ldr_hub_token_path(ldr_arena *arena) {
    bool found;
    const char *path = stated(arena, "HF_TOKEN_PATH", &found);
    return found ? path : below_home(arena, "token");
}
