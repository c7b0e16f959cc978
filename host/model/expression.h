/* The expressions and name patterns of plugin.h and family.h. */
#ifndef LDR_MODEL_EXPRESSION_H
#define LDR_MODEL_EXPRESSION_H

#include "host/base/error.h"

#include <jansson.h>

enum { LDR_MAX_INDICES = 8, LDR_MAX_NAME_BYTES = 512 };

/* A value of an expression. Its text and JSON are borrowed from the expression or the scope. */
typedef struct ldr_result {
    enum { LDR_NULL, LDR_BOOLEAN, LDR_NUMBER, LDR_TEXT, LDR_TREE } kind;
    double number; /* also a boolean's 0 or 1 */
    const char *text;
    size_t length;
    const json_t *tree;
    const char *key; /* the configuration key that it came from, for messages; not terminated */
    int key_length;
} ldr_result;

/* Answers rows('name'), or with `last` columns('name'): that dimension of the stored tensor, or -1
 * if there is no such tensor. */
typedef ldr_status (*ldr_probe_fn)(void *context, const char *name, bool last, int64_t *size,
                                   ldr_error *error);

/* While a table of values is being worked out: says whether it has that name, and with `wanted`
 * works it out now, unless that is done or under way. */
typedef ldr_status (*ldr_demand_fn)(void *context, const char *name, size_t length, bool wanted,
                                    bool *declared, ldr_error *error);

typedef struct ldr_scope {
    /* Each may be NULL. $.key reads `file`, and $key its text model's part, with the defaults. */
    const json_t *file, *config, *values, *layer_values;
    const char *index_names[LDR_MAX_INDICES];
    int64_t indices[LDR_MAX_INDICES]; /* -1 where one is not in force */
    size_t index_count;
    ldr_probe_fn probe; /* NULL if nothing is stored */
    void *probe_context;
    ldr_demand_fn demand; /* NULL once the values are known */
    void *demand_context;
} ldr_scope;

/* Failures are LDR_ERROR_MODEL. */
ldr_status ldr_evaluate(const char *expression, const ldr_scope *scope, ldr_result *result,
                        ldr_error *error);
/* A NULL expression holds. */
ldr_status ldr_evaluate_condition(const char *expression, const ldr_scope *scope, bool *holds,
                                  ldr_error *error);
/* A whole number from `least` to 2^31 - 1. */
ldr_status ldr_evaluate_size(const char *expression, const ldr_scope *scope, int64_t least,
                             int64_t *size, ldr_error *error);
ldr_status ldr_result_condition(const ldr_result *result, bool *holds, ldr_error *error);
ldr_status ldr_result_size(const ldr_result *result, int64_t least, int64_t *size,
                           ldr_error *error);

ldr_result ldr_result_of(const json_t *value);
bool ldr_results_equal(const ldr_result *a, const ldr_result *b);
/* tree[item], where a number is also the key of an object. `tree` may be NULL. */
ldr_result ldr_result_item(const json_t *tree, const ldr_result *item);
/* A new value; NULL when memory runs out. */
json_t *ldr_result_json(const ldr_result *result);

/* Fills in a pattern's indices. */
ldr_status ldr_expand_pattern(const char *pattern, size_t length, const ldr_scope *scope,
                              char name[LDR_MAX_NAME_BYTES], ldr_error *error);
bool ldr_pattern_uses(const char *pattern, const char *index);
/* Whether all of `name` fits, where * is any text and an index any number. *layer receives the
 * number at {layer}, if the pattern has that. */
bool ldr_pattern_matches(const char *pattern, const char *name, int64_t *layer);

#endif
