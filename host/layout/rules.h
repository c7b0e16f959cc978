/* A layout's JSON form, read: that of a layout file, of a family's or the host's own rules, and of
 * an export's record. docs/layouts.md is the specification. */
#ifndef LDR_LAYOUT_RULES_H
#define LDR_LAYOUT_RULES_H

#include "host/base/map.h"
#include "host/model/schema.h"

/* One entry of `tensors`. */
typedef struct ldr_rule {
    const char *label; /* for messages: the file, the entry and its name */
    const char *name;  /* a pattern; NULL to keep the hf names */
    uint32_t flags;    /* LDR_NAMING_ */
    int64_t pad;       /* 0 for none */
} ldr_rule;

/* A role's place in an entry. */
typedef struct ldr_rule_role {
    const ldr_rule *rule;
    uint32_t order, flags;
} ldr_rule_role;

typedef struct ldr_rules {
    const char *source;    /* for messages */
    const char *otherwise; /* may be NULL */
    const char *rename;    /* pairs; may be NULL */
    ldr_rule *items;
    size_t count;
    ldr_map by_role;
} ldr_rules;

/* A fault is LDR_ERROR_MODEL. Free the rules after a failure too. */
ldr_status ldr_rules_read(const json_t *layout, const char *source, ldr_arena *arena,
                          ldr_rules *rules, ldr_error *error);
void ldr_rules_free(ldr_rules *rules);
/* NULL if no entry takes the weight. A bias with no entry of its own goes with its weight. */
const ldr_rule_role *ldr_rules_find(const ldr_rules *rules, const ldr_weight *weight);

/* How a role in an entry says that its rows are changed, as ":paired"; "" if they are not. */
const char *ldr_role_modifier(uint32_t flags);

#endif
