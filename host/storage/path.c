#include "host/storage/path.h"

#include "host/base/list.h"
#include "host/base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static bool has_scheme(const char *path, const char *scheme) {
    return strncasecmp(path, scheme, strlen(scheme)) == 0;
}

bool ldr_url_is_secure(const char *path) {
    return has_scheme(path, "https://");
}

bool ldr_is_web_url(const char *path) {
    return has_scheme(path, "http://") || ldr_url_is_secure(path);
}

bool ldr_is_url(const char *path) {
    return has_scheme(path, "hf://") || has_scheme(path, "s3://") || ldr_is_web_url(path);
}

size_t ldr_url_base_length(const char *url) {
    const char *end = strstr(url, "//") + 2;
    if (!has_scheme(url, "hf://"))
        return (size_t)(end - url) + strcspn(end, ldr_is_web_url(url) ? "/?#" : "/");
    end += strcspn(end, "/@");
    if (end[0] == '/' && end[1] && end[1] != '/')
        end += 1 + strcspn(end + 1, "/@");
    /* The only revisions whose slashes need no escape. */
    if (ldr_starts_with(end, "@refs/pr/") || ldr_starts_with(end, "@refs/convert/"))
        end = strchr(end + strlen("@refs/"), '/') + 1;
    return (size_t)(end - url) + strcspn(end, "/");
}

/* In a web URL, these three would not be part of the name. */
static const char *escape_name(ldr_arena *arena, const char *name) {
    char *escaped = LDR_NEW(arena, char, 3 * strlen(name) + 1);
    for (char *next = escaped; next && *name; name++)
        next += snprintf(next, 4, strchr("%?#", *name) ? "%%%02X" : "%c", *name);
    return escaped;
}

const char *ldr_path_join(ldr_arena *arena, const char *folder, const char *name) {
    if (ldr_is_web_url(folder) && strpbrk(name, "%?#") && !(name = escape_name(arena, name)))
        return NULL;
    return ldr_arena_format(arena, "%s%s%s", folder, ldr_ends_with(folder, "/") ? "" : "/", name);
}

/* The value of the variable that `text` starts with, and that reference's length; else NULL. */
static const char *variable_at(const char *text, size_t *length) {
    static const char word[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    if (text[0] != '$')
        return NULL;
    size_t braced = text[1] == '{';
    const char *start = text + 1 + braced;
    size_t letters = strspn(start, word);
    char name[256];
    if (letters >= sizeof name || (braced && start[letters] != '}'))
        return NULL;
    *(char *)mempcpy(name, start, letters) = '\0';
    *length = 1 + letters + 2 * braced;
    return getenv(name);
}

const char *ldr_path_expand(ldr_arena *arena, const char *path) {
    ldr_characters text = {0};
    bool done = ldr_characters_add(&text, "", 0);
    for (const char *at = path; done && *at;) {
        size_t length = 1;
        bool home = at == path && at[0] == '~' && (at[1] == '/' || !at[1]);
        const char *value = home ? getenv("HOME") : variable_at(at, &length);
        done = ldr_characters_add(&text, value ? value : at, value ? strlen(value) : length);
        at += length;
    }
    const char *expanded = done ? ldr_arena_string(arena, text.items) : NULL;
    free(text.items);
    return expanded;
}

const char *ldr_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *ldr_path_parent(ldr_arena *arena, const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    if (ldr_is_url(path) && end <= ldr_url_base_length(path))
        return path;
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
