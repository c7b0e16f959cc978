/* What a load holds: its tensors, and what an export must say about them. It refers to no file
 * and no plugin, so it also describes weights that another process loaded. */
#ifndef LDR_FORMATS_OUTPUTS_H
#define LDR_FORMATS_OUTPUTS_H

#include "host/options/settings.h"

#define LDR_TENSOR_ALIGNMENT 256
#define LDR_NO_ALIAS SIZE_MAX

typedef struct ldr_output {
    /* In the parts layout: the fused name, with "#0", "#1", ... where that has several parts. */
    const char *name;
    ldr_dtype dtype;
    int ndim;
    const int64_t *shape;
    uint64_t bytes;
    int rank;
    int64_t layer;   /* -1 outside the layers */
    int split_axis;  /* the axis that tensor-parallel ranks divide; -1 if each has all of it */
    bool linear;     /* a linear layer's weight, held as [in, out] */
    size_t alias_of; /* for a tied head held once, the embedding's position; or LDR_NO_ALIAS */
    bool tied_copy;  /* a last stage's own copy of a tied head */
} ldr_output;

typedef struct ldr_outputs {
    ldr_output *items; /* rank by rank; within one: before the layers, the layers, after them */
    size_t count;
    ldr_layout layout;
    int tp, pp, ep;
    int rank;           /* the only rank that is held, or -1 for all tp * pp of them */
    const char *plugin; /* NULL for raw */
    /* The Hugging Face configuration with dtype, tying and vocabulary brought up to date. For raw,
     * the configuration as found, or NULL. */
    json_t *config;
    /* The answers that the plugin got about stored names, which an export no longer has. */
    json_t *probes;
    json_t *rules;    /* see host/layout/record.h; NULL for raw */
    json_t *metadata; /* for --format gguf, see its writer; else NULL */
    /* In the parts layout, the outputs of every rank; else NULL. */
    const struct ldr_outputs *all_ranks;
} ldr_outputs;

#endif
