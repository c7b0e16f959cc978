#include "host/formats/peft/patterns.h"

#include "host/formats/limits.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TRIES = 10000, MAX_MATCH_STEPS = 100000 };

ldr_status ldr_regex_compile(const char *before, const char *text, const char *after,
                             ldr_regex *regex, ldr_error *error) {
    char *whole;
    int failure;
    PCRE2_SIZE position;
    if (asprintf(&whole, "(*LIMIT_MATCH=%d)%s%s%s", MAX_MATCH_STEPS, before, text, after) < 0)
        return ldr_out_of_memory(error);
    *regex =
        (ldr_regex){text, pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED,
                                        PCRE2_ANCHORED | PCRE2_UTF, &failure, &position, NULL)};
    free(whole);
    if (regex->code)
        return LDR_OK;
    if (failure == PCRE2_ERROR_HEAP_FAILED)
        return ldr_out_of_memory(error);
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(failure, reason, sizeof reason);
    return ldr_fail(error, LDR_ERROR_MODEL, "\"%.500s\" is not a regular expression: %s", text,
                    (const char *)reason);
}

ldr_status ldr_regex_match(const ldr_regex *regex, const char *module, const char **found,
                           ldr_error *error) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match)
        return ldr_out_of_memory(error);
    int result = pcre2_match(regex->code, (PCRE2_SPTR)module, strlen(module), 0, 0, match, NULL);
    *found = result >= 0 ? module + pcre2_get_ovector_pointer(match)[0] : NULL;
    pcre2_match_data_free(match);
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH)
        return LDR_OK;
    if (result == PCRE2_ERROR_NOMEMORY)
        return ldr_out_of_memory(error);
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "matching \"%.500s\" against %s passes the limit of %d steps. Simplify the "
                    "pattern",
                    regex->text, module, MAX_MATCH_STEPS);
}

void ldr_regex_free(ldr_regex *regex) {
    pcre2_code_free(regex->code);
    *regex = (ldr_regex){0};
}

/* ---- Tables ----
 *
 * Tools write one pattern for each module, so trying each pattern on each module would be
 * quadratic. Those patterns are names, whose unescaped dots match any character, and thousands of
 * them share a few outlines. A path's end is blanked by each outline, and looked up:
 *
 *     pattern     layers.12.mlp          path       model.layers.31.mlp
 *     name        layers?12?mlp          blanked          layers?31?mlp
 *     outline     ------?--?---
 */

enum { ANY = '?', FIXED = '-' };

struct ldr_pattern {
    size_t position;
    double value;
    ldr_regex regex; /* unless it is a name */
};

/* False if the pattern, after any ^, holds more than letters, digits, underscores and dots. */
static bool spell_as_name(const char *text, char *name, char *outline) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    for (text += *text == '^'; *text; text++) {
        bool escaped_dot = text[0] == '\\' && text[1] == '.', any = text[0] == '.';
        if (!escaped_dot && !any && !strchr(plain, *text))
            return false;
        text += escaped_dot;
        *name++ = (char)(any ? ANY : *text);
        *outline++ = any ? ANY : FIXED;
    }
    return true;
}

/* A name that must be the whole path has the number 1 in the map. */
static bool add_name(ldr_pattern_table *table, const char *name, bool whole, const char *outline,
                     const struct ldr_pattern *pattern) {
    if (!ldr_map_get(&table->names, name, whole) &&
        !ldr_map_put(&table->names, name, whole, pattern))
        return false;
    return ldr_map_get(&table->known_outlines, outline, 0) ||
           (ldr_map_put(&table->known_outlines, outline, 0, outline) &&
            LDR_PUSH(&table->outlines, outline));
}

ldr_status ldr_pattern_table_add(ldr_pattern_table *table, const char *text, double value,
                                 ldr_error *error) {
    if (table->expressions.count + table->outlines.count >= MAX_TRIES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "it has too many regular expressions; the limit is %d", MAX_TRIES);
    struct ldr_pattern *pattern = LDR_NEW(&table->arena, struct ldr_pattern, 1);
    char *name = LDR_NEW(&table->arena, char, strlen(text) + 1);
    char *outline = LDR_NEW(&table->arena, char, strlen(text) + 1);
    if (!pattern || !name || !outline)
        return ldr_out_of_memory(error);
    *pattern = (struct ldr_pattern){.position = table->count++, .value = value};
    if (spell_as_name(text, name, outline))
        return add_name(table, name, text[0] == '^', outline, pattern) ? LDR_OK
                                                                       : ldr_out_of_memory(error);
    if (!LDR_PUSH(&table->expressions, pattern))
        return ldr_out_of_memory(error);
    return ldr_regex_compile("(.*\\.)?(", text, ")$", &pattern->regex, error);
}

static const struct ldr_pattern *first_name(const ldr_pattern_table *table, const char *module) {
    const struct ldr_pattern *first = NULL;
    char blanked[LDR_MAX_STORED_NAME_BYTES + 1];
    size_t length = strlen(module);
    for (size_t i = 0; i < table->outlines.count; i++) {
        const char *outline = table->outlines.items[i];
        size_t used = strlen(outline);
        if (used > length || used >= sizeof blanked ||
            (used < length && module[length - used - 1] != '.'))
            continue;
        for (size_t at = 0; at <= used; at++)
            blanked[at] = (char)(outline[at] == ANY ? ANY : module[length - used + at]);
        for (int whole = 0; whole <= (used == length); whole++) {
            const struct ldr_pattern *found = ldr_map_get(&table->names, blanked, whole);
            if (found && (!first || found->position < first->position))
                first = found;
        }
    }
    return first;
}

ldr_status ldr_pattern_table_find(const ldr_pattern_table *table, const char *module, double *value,
                                  ldr_error *error) {
    const struct ldr_pattern *first = first_name(table, module);
    for (size_t i = 0; i < table->expressions.count; i++) {
        const struct ldr_pattern *pattern = table->expressions.items[i];
        const char *found;
        if (first && first->position < pattern->position)
            break;
        LDR_TRY(ldr_regex_match(&pattern->regex, module, &found, error));
        if (found)
            first = pattern;
    }
    if (first)
        *value = first->value;
    return LDR_OK;
}

void ldr_pattern_table_free(ldr_pattern_table *table) {
    for (size_t i = 0; i < table->expressions.count; i++)
        ldr_regex_free(&table->expressions.items[i]->regex);
    free(table->expressions.items);
    free(table->outlines.items);
    ldr_map_free(&table->names);
    ldr_map_free(&table->known_outlines);
    ldr_arena_free(&table->arena);
}
