/* A layout worked out for one model: its tensors, and the weights that each holds. A checkpoint's
 * tensors and a load's are described alike, which is why any layout converts to any other. */
#ifndef LDR_LAYOUT_LAYOUT_H
#define LDR_LAYOUT_LAYOUT_H

#include "host/model/schema.h"

typedef struct ldr_member {
    const ldr_weight *weight;
    uint32_t flags;     /* LDR_NAMING_ */
    uint32_t order;     /* see ldr_naming */
    int64_t group_rows; /* the rows within which LDR_NAMING_PAIRED and _UNPAIRED act */
} ldr_member;

/* Weights that follow each other along their rows. If they are stacks, the tensor has either one
 * sheet of them, or all along a first axis. */
typedef struct ldr_layout_tensor {
    const char *name, *pattern;
    ldr_member *members;
    size_t count;
    int64_t sheet;   /* that one sheet; else -1 */
    bool transposed; /* each sheet is [columns, rows] */
    bool interleaved;
    int64_t pad; /* LDR_SPLIT_PADDED first rounds the rows up to a multiple of this; 0 for none */
    const struct ldr_rule *rule; /* that made it; NULL for a name of the tables' own */
} ldr_layout_tensor;

static inline const ldr_weight *ldr_first_weight(const ldr_layout_tensor *tensor) {
    return tensor->members[0].weight;
}

typedef struct ldr_layout_tensors {
    ldr_layout_tensor *items; /* in the order of the weights */
    size_t count;
} ldr_layout_tensors;

/* Which layout: `rules`, else a 1.0 plugin's aliases, else the one of that name. */
typedef struct ldr_layout_choice {
    const char *name; /* "hf", "fused", "vllm", ...; with rules, what messages call them */
    const json_t *rules;
    size_t alias;       /* from 1 */
    const bool *wanted; /* one per weight; NULL for all of them */
} ldr_layout_choice;

/* A fault of the rules' or of the plugin's is LDR_ERROR_MODEL. */
ldr_status ldr_layout_build(const ldr_schema *schema, const ldr_layout_choice *choice,
                            ldr_arena *arena, ldr_layout_tensors *layout, ldr_error *error);
/* Gives each weight of the fused layout a tensor of its own, named "NAME#0", "NAME#1", ... and
 * transposes the head unless it is `tied`: the layout `parts`. */
ldr_status ldr_layout_separate(const ldr_schema *schema, bool tied, ldr_arena *arena,
                               ldr_layout_tensors *layout, ldr_error *error);

/* The layouts other than hf in which a family's files may be written, counted from 0. False past
 * the last. */
bool ldr_stored_form(const ldr_tables *tables, size_t number, ldr_layout_choice *choice);

#endif
