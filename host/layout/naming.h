/* Finds each weight's name in a layout. Rules are tried from the most particular on:
 *
 *     a layout file -> the family's rules -> its bases' -> its blocks' -> the host's -> a default
 *
 * The first with an entry for the role decides. Its renames then apply, and those before it, but
 * for a layout file's: layout.c applies those to whole tensors, so that they cannot join any. */
#ifndef LDR_LAYOUT_NAMING_H
#define LDR_LAYOUT_NAMING_H

#include "host/layout/layout.h"
#include "host/layout/rules.h"

typedef struct ldr_namer {
    const ldr_schema *schema;
    ldr_arena *arena;
    size_t alias;
    const struct ldr_builtin_layout *builtin; /* NULL if only the rules count */
    LDR_LIST(struct ldr_namer_level) levels;
    const ldr_rules *own; /* the choice's rules; NULL if it has none */
} ldr_namer;

/* Free it after a failure too. */
ldr_status ldr_namer_start(ldr_namer *namer, const ldr_schema *schema,
                           const ldr_layout_choice *choice, ldr_arena *arena, ldr_error *error);
/* Ask in the order of the weights. *rule is the entry that decided, or NULL. */
ldr_status ldr_namer_name(ldr_namer *namer, const ldr_weight *weight, ldr_naming *naming,
                          const ldr_rule **rule, ldr_error *error);
void ldr_namer_free(ldr_namer *namer);

#endif
