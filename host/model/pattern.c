/* Name patterns: text with indices in braces. */
#include "host/model/expression.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_index_at(const char *text, const char *index) {
    size_t length = strlen(index);
    return text[0] == '{' && strncmp(text + 1, index, length) == 0 && text[length + 1] == '}';
}

bool ldr_pattern_uses(const char *pattern, const char *index) {
    for (; pattern && (pattern = strchr(pattern, '{')); pattern++)
        if (is_index_at(pattern, index))
            return true;
    return false;
}

ldr_status ldr_expand_pattern(const char *pattern, size_t length, const ldr_scope *scope,
                              char name[LDR_MAX_NAME_BYTES], ldr_error *error) {
    enum { NUMBER_BYTES = 24 };
    size_t used = 0;
    for (size_t at = 0; at < length; at++) {
        if (used + NUMBER_BYTES >= LDR_MAX_NAME_BYTES)
            return ldr_fail(error, LDR_ERROR_MODEL, "the name %.*s is too long", (int)length,
                            pattern);
        if (pattern[at] != '{') {
            name[used++] = pattern[at];
            continue;
        }
        size_t index = 0;
        while (index < scope->index_count && !is_index_at(pattern + at, scope->index_names[index]))
            index++;
        if (index == scope->index_count || scope->indices[index] < 0)
            return ldr_fail(error, LDR_ERROR_MODEL, "the name %.*s has an unknown index",
                            (int)length, pattern);
        used += (size_t)snprintf(name + used, NUMBER_BYTES, "%" PRId64, scope->indices[index]);
        at += strlen(scope->index_names[index]) + 1;
    }
    name[used] = '\0';
    return LDR_OK;
}

bool ldr_pattern_matches(const char *pattern, const char *name, int64_t *layer) {
    for (; *pattern; pattern++) {
        if (*pattern == '*') {
            while (!ldr_pattern_matches(pattern + 1, name, layer))
                if (!*name++)
                    return false;
            return true;
        }
        if (*pattern != '{' || !strchr(pattern, '}')) {
            if (*pattern != *name++)
                return false;
            continue;
        }
        size_t digits = strspn(name, "0123456789");
        if (digits == 0 || digits > 9)
            return false;
        if (is_index_at(pattern, "layer"))
            *layer = strtol(name, NULL, 10);
        name += digits;
        pattern = strchr(pattern, '}');
    }
    return !*name;
}
