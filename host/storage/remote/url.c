#include "host/storage/remote/url.h"

#include "host/base/text.h"
#include "host/storage/path.h"
#include "host/storage/remote/curl.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

char *ldr_url_escape(ldr_arena *arena, const char *text, const char *kept) {
    char *escaped = text ? LDR_NEW(arena, char, 3 * strlen(text) + 1) : NULL;
    for (char *next = escaped; next && *text; text++) {
        if (strchr(ALPHANUMERIC "-._~", *text) || strchr(kept, *text))
            *next++ = *text;
        else
            next += snprintf(next, 4, "%%%02X", (unsigned char)*text);
    }
    return escaped;
}

char *ldr_url_unescape(ldr_arena *arena, const char *text) {
    char *plain = text ? LDR_NEW(arena, char, strlen(text) + 1) : NULL;
    for (char *next = plain; next && *text; text++) {
        *next++ = *text;
        if (*text != '%' || !text[1] || ldr_starts_with(text, "%00"))
            continue;
        char digits[] = {text[1], text[2], '\0'};
        if (strspn(digits, "0123456789abcdefABCDEF") == 2) {
            next[-1] = (char)strtol(digits, NULL, 16);
            text += 2;
        }
    }
    return plain;
}

static ldr_status malformed(const char *text, const char *expected, ldr_error *error) {
    /* A password that broke the URL may lie where no rule would find it. */
    const char *last_at = strrchr(text, '@');
    bool hidden = last_at && ldr_is_web_url(text);
    return ldr_fail(error, LDR_ERROR_USAGE, "%s%.*s is not a usable URL: %s", hidden ? "..." : "",
                    (int)strcspn(hidden ? last_at : text, "?"), hidden ? last_at : text, expected);
}

/* Servers differ: some take a backslash for a slash, and some drop a semicolon's parameters. */
static bool climbs(const char *path) {
    for (const char *name = path;; name++) {
        if (ldr_starts_with(name, "..") && strchr("/\\;", name[2]))
            return true;
        name += strcspn(name, "/\\");
        if (!*name)
            return false;
    }
}

static ldr_status take_key(ldr_arena *arena, const char *text, const char *path, ldr_url *url,
                           ldr_error *error) {
    char *key = LDR_NEW(arena, char, strlen(path) + 1), *end = key;
    const char *plain = ldr_is_web_url(text) ? ldr_url_unescape(arena, path) : path;
    if (!key || !plain || !url->base)
        return ldr_out_of_memory(error);
    if (climbs(plain))
        return malformed(text, "it may not hold \"..\"", error);
    for (size_t length; *path; path += length) {
        length = strcspn(path, "/");
        bool dropped = length == 1 ? *path == '.' : length == 0 && end == key;
        length += path[length] == '/';
        if (!dropped)
            end = mempcpy(end, path, length);
    }
    while (end > key && end[-1] == '/')
        *--end = '\0';
    url->key = key;
    return LDR_OK;
}

static ldr_status parse_service_url(ldr_arena *arena, const char *text, ldr_url *url,
                                    ldr_error *error) {
    bool hub = strncasecmp(text, "hf", 2) == 0;
    const char *name = text + strlen("hf://"), *end = text + ldr_url_base_length(text);
    size_t length = strspn(name, hub ? ALPHANUMERIC "-._/" : ALPHANUMERIC "-._");
    const char *revision = name + length < end ? name + length : end;
    const char *plain = ldr_url_unescape(arena, ldr_arena_text(arena, name, (size_t)(end - name)));
    if (!plain)
        return ldr_out_of_memory(error);
    if (revision == name || !strchr(ALPHANUMERIC "_", *name) || strstr(plain, "..") ||
        strstr(plain, "/.") || (hub && !strpbrk(plain, "/@") && end[strspn(end, "/")]) ||
        (revision < end && (!hub || *revision != '@' || revision + 1 == end)))
        return malformed(
            text, hub ? "expected hf://org/name[@revision][/path]" : "expected s3://bucket/prefix",
            error);
    url->base = ldr_arena_format(arena, "%s://%.*s", hub ? "hf" : "s3", (int)(end - name), name);
    LDR_TRY(take_key(arena, text, end, url, error));
    /* Without its doubled slashes and dots, the key must not read as more of the revision. */
    const char *tidied = ldr_arena_format(arena, "%s/%s", url->base, url->key);
    if (!tidied)
        return ldr_out_of_memory(error);
    return *url->key && ldr_url_base_length(tidied) != strlen(url->base)
               ? malformed(text, "write a revision such as refs/pr/1 with single slashes", error)
               : LDR_OK;
}

static bool get_part(ldr_arena *arena, CURLU *parsed, CURLUPart part, unsigned flags, char **text) {
    char *found = NULL;
    CURLUcode result = ldr_curl.url_get(parsed, part, &found, flags);
    *text = found ? ldr_arena_string(arena, found) : NULL;
    ldr_curl.free(found);
    return result == CURLUE_OK ? *text != NULL : result != CURLUE_OUT_OF_MEMORY;
}

static ldr_status take_parts(ldr_arena *arena, const char *text, CURLU *parsed, ldr_url *url,
                             ldr_error *error) {
    CURLUcode result =
        ldr_curl.url_set(parsed, CURLUPART_URL, text, CURLU_ALLOW_SPACE | CURLU_PATH_AS_IS);
    char *scheme, *host, *port, *path, *user, *password, *query;
    if (result != CURLUE_OK && result != CURLUE_OUT_OF_MEMORY)
        return malformed(text, "expected https://host[:port]/path", error);
    if (result != CURLUE_OK || !get_part(arena, parsed, CURLUPART_SCHEME, 0, &scheme) ||
        !get_part(arena, parsed, CURLUPART_HOST, 0, &host) ||
        !get_part(arena, parsed, CURLUPART_PORT, CURLU_NO_DEFAULT_PORT, &port) ||
        !get_part(arena, parsed, CURLUPART_PATH, 0, &path) ||
        !get_part(arena, parsed, CURLUPART_USER, CURLU_URLDECODE, &user) ||
        !get_part(arena, parsed, CURLUPART_PASSWORD, CURLU_URLDECODE, &password) ||
        !get_part(arena, parsed, CURLUPART_QUERY, 0, &query) || !scheme || !host || !path)
        return ldr_out_of_memory(error);
    for (char *letter = host; *letter; letter++)
        if (*letter >= 'A' && *letter <= 'Z')
            *letter += 'a' - 'A';
    url->base =
        ldr_arena_format(arena, "%s://%s%s%s", scheme, host, port ? ":" : "", port ? port : "");
    url->user = user;
    url->password = password;
    url->query = query;
    return take_key(arena, text, path, url, error);
}

ldr_status ldr_url_parse(ldr_arena *arena, const char *text, ldr_url *url, ldr_error *error) {
    *url = (ldr_url){0};
    if (!ldr_is_web_url(text))
        return parse_service_url(arena, text, url, error);
    LDR_TRY(ldr_curl_load(error));
    CURLU *parsed = ldr_curl.url();
    if (!parsed)
        return ldr_out_of_memory(error);
    ldr_status status = take_parts(arena, text, parsed, url, error);
    ldr_curl.url_cleanup(parsed);
    return status;
}

/* Whether `text` is `prefix`, or goes on from it with one of the separators. */
static bool continues(const char *text, const char *prefix, const char *separators) {
    return text && prefix && ldr_starts_with(text, prefix) &&
           strchr(separators, text[strlen(prefix)]);
}

bool ldr_url_within(ldr_arena *arena, const ldr_url *url, const ldr_url *root) {
    bool any_revision = ldr_starts_with(root->base, "hf://") && !strchr(root->base, '@');
    if (!continues(url->base, root->base, any_revision ? "/@" : ""))
        return false;
    if (!root->key[0] || !ldr_is_web_url(root->base))
        return !root->key[0] || continues(url->key, root->key, "/");
    /* An escaped slash separates names on some servers only. */
    return (!strcasestr(url->key, "%2f") || continues(url->key, root->key, "/")) &&
           continues(ldr_url_unescape(arena, url->key), ldr_url_unescape(arena, root->key), "/");
}
