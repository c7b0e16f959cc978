/* Finds stored names as plugins spell them: without a trainer's nesting, without the segments that
 * PyTorch's wrappers insert, and with or without a base model's prefix. */
#ifndef LDR_PLAN_NAMES_H
#define LDR_PLAN_NAMES_H

#include "host/base/arena.h"
#include "host/base/map.h"

/* A zeroed index is empty. */
typedef struct ldr_names {
    ldr_arena arena;
    ldr_map entries;
    const char *base_prefix; /* may be NULL */
    const char *attribute;   /* what precedes every name that is looked for; may be NULL */
} ldr_names;

/* Two names that differ only in wrappers are an error. */
ldr_status ldr_names_add(ldr_names *names, const char *name, int shard, const void *entry,
                         ldr_error *error);
/* NULL if it is absent. */
const void *ldr_names_find(const ldr_names *names, const char *name, int shard);
void ldr_names_free(ldr_names *names);

/* Copies `name` without its wrappers to `plain`, which has as much room. */
void ldr_strip_wrappers(const char *name, char *plain);

#endif
