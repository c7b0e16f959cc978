/* The reports that loader.h gives out: immutable JSON trees. */
#ifndef LDR_JSON_INFO_H
#define LDR_JSON_INFO_H

#include "host/base/error.h"

#include <jansson.h>

struct ldr_info {
    json_t *root;
    char *json;
};

/* Takes over `root`, even on failure. A NULL root, as from a failed json_pack, is out of memory. */
ldr_status ldr_info_new(json_t *root, ldr_info **info, ldr_error *error);

/* The value at a path of dotted keys and list positions, borrowed; NULL if it is absent. */
json_t *ldr_json_at(const json_t *root, const char *path);
/* A JSON string of text that need not be UTF-8, such as a path. NULL text gives null. */
json_t *ldr_json_text(const char *text);

#endif
