/* The regular expressions of adapter_config.json, matched against module paths as peft does. */
#ifndef LDR_FORMATS_PEFT_PATTERNS_H
#define LDR_FORMATS_PEFT_PATTERNS_H

#include "host/base/arena.h"
#include "host/base/error.h"
#include "host/base/list.h"
#include "host/base/map.h"

typedef struct ldr_regex {
    const char *text;
    void *code;
} ldr_regex;

/* Compiles before + text + after, to be matched from a path's start. It borrows `text`. A failure
 * of either function is LDR_ERROR_MODEL, or for lack of memory. */
ldr_status ldr_regex_compile(const char *before, const char *text, const char *after,
                             ldr_regex *regex, ldr_error *error);
/* *found is where the match starts, which \K may have moved; NULL if there is none. */
ldr_status ldr_regex_match(const ldr_regex *regex, const char *module, const char **found,
                           ldr_error *error);
void ldr_regex_free(ldr_regex *regex);

/* rank_pattern or alpha_pattern: the first pattern that matches the end of a path, from its start
 * or a dot, gives the value. A zeroed table is empty. */
typedef struct ldr_pattern_table {
    ldr_arena arena;
    size_t count;
    LDR_LIST(struct ldr_pattern *) expressions;
    ldr_map names, known_outlines; /* see patterns.c */
    LDR_LIST(const char *) outlines;
} ldr_pattern_table;

/* It borrows `text`. */
ldr_status ldr_pattern_table_add(ldr_pattern_table *table, const char *text, double value,
                                 ldr_error *error);
/* Leaves *value alone if no pattern matches. */
ldr_status ldr_pattern_table_find(const ldr_pattern_table *table, const char *module, double *value,
                                  ldr_error *error);
void ldr_pattern_table_free(ldr_pattern_table *table);

#endif
