/* What engines take each role to be. docs/description.md has the same in words. */
#ifndef LDR_CHECK_MEANINGS_H
#define LDR_CHECK_MEANINGS_H

#include "host/model/schema.h"

enum {
    LDR_MEANS_1_0 = 1 << 0,      /* a 1.0 plugin is bound by it too */
    LDR_MEANS_LINEAR = 1 << 1,   /* the fused layout holds it as [inputs, outputs] */
    LDR_MEANS_LAST = 1 << 2,     /* it comes after the layers */
    LDR_MEANS_EXPERTS = 1 << 3,  /* each expert has one */
    LDR_MEANS_OR_WHOLE = 1 << 4, /* every rank may instead hold all of it */
    LDR_MEANS_STACKED = 1 << 5,  /* each of its units has one */
    LDR_MEANS_JOINED = 1 << 6,   /* it is several roles, which no one split can divide */
    LDR_MEANS_MISNAMED = 1 << 7  /* some models, as Yuan 2, do store it under another's name */
};

/* The expressions are over the description, in which a key that is absent is null. */
typedef struct ldr_meaning {
    const char *role;    /* one that ends in a dot stands for all that start with it */
    const char *axes[3]; /* none if its shape is free */
    uint32_t split, flags;
    const char *units;  /* what the split deals out whole; NULL for rows or columns */
    const char *stored; /* the words under which checkpoints usually have it, between dots */
    const char *when;
} ldr_meaning;

/* Ends with a NULL role. */
extern const ldr_meaning ldr_meanings[];

/* Whether the meaning holds for that family's roles. */
static inline bool ldr_meaning_binds(const ldr_meaning *meaning, const ldr_schema *schema) {
    return !schema->tables->family->variant || meaning->flags & LDR_MEANS_1_0;
}

/* A bias has its weight's. *meaning is NULL for a role of the plugin's own. */
ldr_status ldr_meaning_of(const ldr_schema *schema, const ldr_weight *weight,
                          const ldr_meaning **meaning, ldr_error *error);
/* Works out one of a meaning's sizes, for that weight's layer. */
ldr_status ldr_meant_size(const ldr_schema *schema, const ldr_weight *weight,
                          const char *expression, int64_t *size, ldr_error *error);
/* For messages: the weight's tensor in the fused layout. */
const char *ldr_fused_name(ldr_schema *schema, const ldr_weight *weight);

#endif
