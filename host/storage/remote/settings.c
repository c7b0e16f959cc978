#include "host/storage/remote/settings.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/source.h"

#include <stdlib.h>
#include <strings.h>

#define SPACE " \t\r\n"

const char *ldr_first_variable(const char *const *names) {
    for (; *names; names++) {
        const char *value = secure_getenv(*names);
        if (value && value[0])
            return value;
    }
    return NULL;
}

bool ldr_variable_is_true(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = LDR_VARIABLE(name);
    for (size_t i = 0; value && i < LDR_COUNT(words); i++)
        if (!strcasecmp(value, words[i]))
            return true;
    return false;
}

ldr_status ldr_read_setting_file(ldr_arena *arena, const char *path, const char **text,
                                 ldr_error *error) {
    *text = NULL;
    if (!path)
        return ldr_out_of_memory(error);
    ldr_files local = {0};
    ldr_source *source;
    char *bytes = NULL;
    /* People name /dev/null to switch a file off. */
    if (ldr_is_url(path) || ldr_equal(path, "/dev/null") || !ldr_files_exists(&local, path))
        return LDR_OK;
    ldr_status status = ldr_files_open(&local, path, &source, error);
    if (status == LDR_OK)
        status = ldr_source_read_all(source, 4 * LDR_MIB, &bytes, error);
    if (status == LDR_OK && memchr(bytes, '\0', source->size))
        status = ldr_fail(error, LDR_ERROR_USAGE, "%s is not UTF-8 text: save it as that", path);
    if (status == LDR_OK) {
        *text = ldr_arena_string(arena, bytes + (ldr_starts_with(bytes, "\xEF\xBB\xBF") ? 3 : 0));
        status = *text ? LDR_OK : ldr_out_of_memory(error);
    }
    free(bytes);
    ldr_files_close(&local);
    return status;
}

typedef struct span {
    const char *start;
    size_t length;
} span;

static span trimmed(const char *start, const char *end) {
    while (start < end && strchr(SPACE, *start))
        start++;
    while (start < end && strchr(SPACE, end[-1]))
        end--;
    return (span){start, (size_t)(end - start)};
}

ldr_status ldr_take_secret(ldr_arena *arena, const char *what, const char **secret,
                           ldr_error *error) {
    span word = trimmed(*secret, *secret + strlen(*secret));
    for (size_t i = 0; i < word.length; i++)
        if ((unsigned char)word.start[i] < ' ' || (unsigned char)word.start[i] > '~')
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "%s holds a line break or a character that is not ASCII. Copy it again",
                            what);
    if (word.length > 1 && strchr("\"'", *word.start) && word.start[word.length - 1] == *word.start)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s is in quotes, which would count as part of it. Remove them", what);
    *secret = ldr_arena_text(arena, word.start, word.length);
    return *secret ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_parse_endpoint(ldr_arena *arena, const char *what, const char *text, ldr_url *url,
                              const char **endpoint, ldr_error *error) {
    if (!ldr_is_web_url(text))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s must start with https:// or http://", what);
    ldr_status status = ldr_url_parse(arena, text, url, error);
    if (status == LDR_ERROR_USAGE)
        ldr_error_prepend(error, "%s: ", what);
    LDR_TRY(status);
    *endpoint = ldr_arena_format(arena, "%s%s%s", url->base, *url->key ? "/" : "", url->key);
    return *endpoint ? LDR_OK : ldr_out_of_memory(error);
}

/* ---- AWS's files, which its clients read with Python's configparser ---- */

static bool is_key(span found, const char *key, size_t length) {
    return found.length == length && !strncasecmp(found.start, key, length);
}

/* [profile  "a b"] is the section "profile a b". */
static bool is_section(span found, const char *section) {
    for (size_t i = 0; i < found.length; i++) {
        char mark = found.start[i];
        bool blank = mark == ' ' || mark == '\t';
        if (mark == '"' || mark == '\'' || (blank && strchr(" \t", found.start[i - 1])))
            continue;
        if (*section++ != (blank ? ' ' : mark))
            return false;
    }
    return !*section;
}

/* Moves to the next line that is neither blank nor a comment. */
static bool next_line(const char **text, span *line, size_t *indent) {
    while (*text && **text) {
        const char *end = *text + strcspn(*text, "\r\n");
        *line = trimmed(*text, end);
        *indent = (size_t)(line->start - *text);
        *text = end + (*end != '\0');
        if (line->length > 0 && !strchr("#;", *line->start))
            return true;
    }
    return false;
}

static bool starts_section(span line, const char *section, bool *matches) {
    const char *bracket = *line.start == '[' ? memchr(line.start, ']', line.length) : NULL;
    if (bracket)
        *matches = is_section(trimmed(line.start + 1, bracket), section);
    return bracket;
}

bool ldr_ini_has(const char *text, const char *section) {
    bool found = false;
    span line;
    for (size_t indent; !found && next_line(&text, &line, &indent);)
        starts_section(line, section, &found);
    return found;
}

bool ldr_ini_value(ldr_arena *arena, const char *text, const char *section, const char *key,
                   const char **value) {
    size_t outer_length = strcspn(key, "."), outer_indent = SIZE_MAX;
    const char *inner = key[outer_length] ? key + outer_length + 1 : NULL;
    bool in_section = false, in_outer = false;
    span line, found = {0};
    for (size_t indent; next_line(&text, &line, &indent);) {
        const char *end = line.start + line.length;
        const char *equals = line.start + strcspn(line.start, "=:\r\n");
        if (starts_section(line, section, &in_section)) {
            outer_indent = SIZE_MAX;
        } else if (in_section && equals < end) {
            span name = trimmed(line.start, equals);
            bool nested = indent > outer_indent;
            if (!nested) {
                outer_indent = indent;
                in_outer = is_key(name, key, outer_length);
            }
            if (in_outer && (inner ? nested && is_key(name, inner, strlen(inner)) : !nested))
                found = trimmed(equals + 1, end);
        }
    }
    *value = found.length ? ldr_arena_text(arena, found.start, found.length) : NULL;
    return *value || !found.length;
}
