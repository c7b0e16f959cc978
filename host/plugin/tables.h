/* A family as flat tables, with its bases and blocks worked in. The planner knows only this form,
 * to which a 1.0 plugin's variants are adapted. */
#ifndef LDR_PLUGIN_TABLES_H
#define LDR_PLUGIN_TABLES_H

#include "host/plugin/plugin.h"

enum { LDR_MAX_WEIGHT_AXES = 6, LDR_MAX_BASES = 16 };

#define LDR_BIAS ".bias" /* after a weight's role, the role of its bias */

enum {
    LDR_NAMING_TRANSPOSED = 1 << 0,  /* the tensor is [inputs, outputs] */
    LDR_NAMING_INTERLEAVED = 1 << 1, /* its weights alternate, group by group */
    /* In a group of g rows, the weight's row p * g/2 + m is the tensor's row 2m + p. */
    LDR_NAMING_PAIRED = 1 << 2,
    LDR_NAMING_UNPAIRED = 1 << 3, /* the other way round */
    LDR_NAMING_PLUS_ONE = 1 << 4  /* the tensor holds a vector's values with 1 added */
};

/* Which tensor of a layout holds a weight, and how. Weights of one name are joined. */
typedef struct ldr_naming {
    const char *pattern; /* the whole name; NULL if the layout leaves the weight out */
    uint32_t flags;
    uint32_t order; /* among those that are joined; equal ones keep the table's order */
} ldr_naming;

/* A weight or a bias, for every value of its indices. */
typedef struct ldr_weight_row {
    const char *indexed; /* a pattern with the indices that it runs over */
    const char *role;
    const char *axes[LDR_MAX_WEIGHT_AXES]; /* expressions, outputs first */
    int ndim;
    const char *groups, *when, *stack; /* as in ldr_block_weight; each may be NULL */
    uint32_t split, flags;
    bool last_stage;
    ldr_naming hf, fused;      /* with no hf name, it is zeros */
    const ldr_naming *aliases; /* other stored names, in the order to try them */
    size_t alias_count;
    const char *block_type; /* for summaries; NULL in a 1.0 plugin */
    bool is_whole_block;    /* its module is the block, not one inside it */
} ldr_weight_row;

typedef struct ldr_tables {
    const ldr_known_family *family;
    const char *text_config, *example;
    const char *defaults[LDR_MAX_BASES + 1]; /* the first that has a key counts; NULL ends them */
    bool stores_tied_head, foreign_config;
    ldr_table rows; /* ldr_weight_row */
    /* As in ldr_family. A layout's name may repeat, and then the first comes before the others. */
    ldr_table values, layer_values, indices, skipped, layouts, modules, hf_config, to_gguf;
    size_t most_aliases;
} ldr_tables;

/* The tables borrow from the plugin. A fault of the plugin's is LDR_ERROR_MODEL. */
ldr_status ldr_tables_of(const ldr_known_family *family, ldr_arena *arena, ldr_tables *tables,
                         ldr_error *error);
/* The part of that for a 1.0 plugin. */
ldr_status ldr_adapt_variant(const ldr_variant *variant, ldr_arena *arena, ldr_tables *tables,
                             ldr_error *error);

#endif
