#include "host/storage/path.h"

#include "host/base/text.h"

#include <stdlib.h>
#include <strings.h>

bool ldr_is_url(const char *path) {
    static const char *const schemes[] = {"hf://", "s3://", "http://", "https://"};
    for (size_t i = 0; i < LDR_COUNT(schemes); i++)
        if (strncasecmp(path, schemes[i], strlen(schemes[i])) == 0)
            return true;
    return false;
}

const char *ldr_path_join(ldr_arena *arena, const char *folder, const char *name) {
    return ldr_arena_format(arena, "%s%s%s", folder, ldr_ends_with(folder, "/") ? "" : "/", name);
}

const char *ldr_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *ldr_path_parent(ldr_arena *arena, const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && path[start - 1] != '/')
        start--;
    if (end - start <= 2 && strspn(path + start, ".") == end - start)
        return ldr_path_join(arena, path, "..");
    return start == 0 ? "." : ldr_arena_text(arena, path, start > 1 ? start - 1 : 1);
}

bool ldr_path_stays_inside(const char *path) {
    return path[0] && path[0] != '/' && !ldr_equal(path, "..") && !ldr_starts_with(path, "../") &&
           !ldr_ends_with(path, "/..") && !strstr(path, "/../");
}

int ldr_numbered_name(const char *name, const char *prefix, const char *suffix) {
    if (!ldr_starts_with(name, prefix))
        return -1;
    name += strlen(prefix);
    size_t digits = strspn(name, "0123456789");
    if (digits == 0 || digits > 9 || !ldr_equal(name + digits, suffix))
        return -1;
    return (int)strtol(name, NULL, 10);
}
