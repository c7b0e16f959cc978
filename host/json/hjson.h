/* Hjson and Python's JSON, read into jansson's tree. */
#ifndef LDR_JSON_HJSON_H
#define LDR_JSON_HJSON_H

#include "host/base/arena.h"
#include "host/base/list.h"

#include <jansson.h>

typedef enum ldr_syntax {
    LDR_SYNTAX_HJSON,
    LDR_SYNTAX_JSON /* strict, but with a byte-order mark, NaN, Infinity and integers of any size */
} ldr_syntax;

/* A duplicate key is an error. A failure is LDR_ERROR_MODEL, with `name`, line and column.
 *
 * A number that jansson cannot hold (NaN, an infinity, an integer past 64 bits) is kept verbatim,
 * as a string of a NUL followed by its text. Strings in the input may not start with a NUL. */
ldr_status ldr_hjson_parse(const char *text, size_t length, ldr_syntax syntax, const char *name,
                           json_t **value, ldr_error *error);

/* True for any number, verbatim ones included. */
bool ldr_json_number(const json_t *value, double *number);
/* True for a number that is whole and fits, however it is spelled: 32, 32.0, 3.2e1. */
bool ldr_json_whole(const json_t *value, int64_t *number);
/* JSON as Python writes it, with verbatim numbers restored and reals at their shortest; on one
 * line if `indent` is 0. The caller frees it. NULL when memory runs out. */
char *ldr_json_write(const json_t *value, int indent);

#endif
