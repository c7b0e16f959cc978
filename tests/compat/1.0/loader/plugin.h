/* The plugin interface. A plugin is constant data that describes a model family: it runs no code
 * and needs no symbol of the host's. Build one with
 *
 *     cc -shared -fPIC -fvisibility=hidden -Wl,-z,defs family.c -o family.so
 *
 * The host copies the tables and unloads the file. Structs only ever grow at the end, and a zero
 * in a new field keeps the old meaning, so use designated initialisers. The host refuses a flag, a
 * split, a function or a non-zero field that it does not know.
 *
 * PATTERNS are names with indices in braces: "model.layers.{layer}.mlp.up_proj.weight". {layer}
 * runs over the value `layers`; ldr_variant.indices declares others.
 *
 * EXPRESSIONS are strings in C's syntax and precedence, over
 *
 *     4  1e-5  'text'  true  false  null
 *     $key.inner      the model's configuration; null where absent
 *     name            an earlier entry of ldr_variant.values, or an index such as `layer`
 *     a ?? b          b if a is null; binds just tighter than ?:
 *     ?:  ||  &&  == != < <= > >=  + -  * / %  !  ( )
 *     floor(x)  ceil(x)  sqrt(x)
 *     has('pattern')  whether the checkpoint stores that tensor
 *     rows('pattern') its first dimension, summed over shards; null where absent
 *
 * Division is exact, and a size that is not whole is an error. Arithmetic on null gives null.
 * null, false and 0 count as false, and text is no condition. */
#ifndef LOADER_PLUGIN_H
#define LOADER_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LDR_PLUGIN_MAJOR 1
#define LDR_PLUGIN_MINOR 0

/* An array that states its row size, so that hosts read rows of an older or newer size. */
typedef struct ldr_table {
    const void *rows;
    uint32_t count;
    uint32_t stride;
} ldr_table;

#define LDR_TABLE(array) \
    { (array), sizeof(array) / sizeof((array)[0]), sizeof((array)[0]) }

/* A named expression. A dotted name sets a key of a nested object, or with a number appends to a
 * list, unless the result is null. */
typedef struct ldr_value {
    const char *name;
    const char *expression;
} ldr_value;

/* How tensor-parallel ranks divide a part. */
enum {
    LDR_SPLIT_NONE = 0,    /* every rank holds all of it */
    LDR_SPLIT_ROWS = 1,    /* equal blocks of rows */
    LDR_SPLIT_COLUMNS = 2, /* equal blocks of columns */
    LDR_SPLIT_SHARED = 3,  /* as ROWS, but ranks share a group if there are fewer groups */
    LDR_SPLIT_PADDED = 4   /* blocks of ceil(rows / ranks); rows past the end are zero */
};

enum {
    LDR_PART_TARGET_TRANSPOSED = 1 << 0, /* the target holds it as [columns, rows] */
    LDR_PART_SOURCE_TRANSPOSED = 1 << 1, /* the source holds it as [columns, rows] */
    LDR_PART_INTERLEAVED = 1 << 2,       /* the source's parts alternate, group by group */
    LDR_PART_LAST_STAGE = 1 << 3,        /* outside the layers, and after them */
    LDR_PART_NEVER_CAST = 1 << 4         /* keeps its stored dtype, which may be an integer */
};

/* A part is one matrix [rows, columns] or vector [rows] of the model, such as a layer's query
 * projection. It lies in one tensor of the `hf` layout (its source) and in one of the `fused`
 * layout (its target). Parts that name the same tensor follow each other along their rows, in
 * table order. That states fusing and unfusing alike, and the host runs it in both directions.
 *
 * The targets "embedding" and "lm_head" are the two that the value `tied` ties. */
typedef struct ldr_part {
    const char *target;  /* pattern */
    const char *source;  /* pattern; NULL for zeros in the dtype of the part before it */
    const char *rows;    /* expression; a linear layer's outputs */
    const char *columns; /* expression; a linear layer's inputs; NULL for a vector */
    const char *groups;  /* expression: blocks along the split axis that stay whole, such as
                            heads; NULL if it may be cut anywhere */
    const char *when;    /* expression: whether the model has this part; NULL for always */
    uint32_t split;      /* LDR_SPLIT_ */
    uint32_t flags;      /* LDR_PART_ */
} ldr_part;

enum {
    /* Within a group of g rows, the source's row p * g/2 + m is stored as row 2m + p. */
    LDR_ALIAS_PAIRED_ROWS = 1 << 0
};

/* Another name under which checkpoints store a source. */
typedef struct ldr_alias {
    const char *source; /* pattern, exactly as a part spells it */
    const char *stored; /* pattern with the same indices */
    uint64_t flags;     /* LDR_ALIAS_ */
} ldr_alias;

/* A module of the live Hugging Face model, for summaries and device maps. List a module before
 * its children. It owns the sources whose names start with its name and a dot. */
typedef struct ldr_module {
    const char *name;      /* pattern */
    const char *type;      /* class name */
    const char *width_in;  /* expression: last axis of the input; "0" for token ids */
    const char *width_out; /* expression; NULL, in both, where there is no single tensor */
    const char *when;      /* expression; NULL for always */
    const char *stored;    /* its name in checkpoints, where that differs; else NULL */
} ldr_module;

/* A stored tensor that is no weight, by the end of its name, from the start or a dot. */
typedef struct ldr_buffer {
    const char *suffix;
} ldr_buffer;

enum {
    LDR_VARIANT_STORES_TIED_HEAD = 1 << 0, /* checkpoints hold the head even when it is tied */
    LDR_VARIANT_FOREIGN_CONFIG = 1 << 1    /* hf_config is the whole config.json, not changes */
};

/* One way in which a family's checkpoints are written. */
typedef struct ldr_variant {
    const char *name;
    const char *claims;      /* expression over $keys and has(); the first true variant is taken */
    const char *base_prefix; /* what a base model's checkpoint lacks, as "model."; or NULL */
    uint64_t flags;          /* LDR_VARIANT_ */
    /* ldr_value: the model's description. It must give layers, hidden, heads, kv_heads, head_dim,
     * ffn and vocab, and should give tied, norm, norm_eps, residual, activation, rope_theta,
     * rotary_dim, rotary_pairing and rope_scaling. Names that start with _ stay private. */
    ldr_table values;
    ldr_table parts;     /* ldr_part */
    ldr_table modules;   /* ldr_module; may be empty, as may the rest */
    ldr_table buffers;   /* ldr_buffer */
    ldr_table aliases;   /* ldr_alias */
    ldr_table indices;   /* ldr_value: an index other than {layer}, and its count */
    ldr_table hf_config; /* ldr_value: configuration keys that an export sets, unless null */
} ldr_variant;

typedef struct ldr_plugin {
    uint32_t size;  /* sizeof(ldr_plugin) */
    uint32_t minor; /* LDR_PLUGIN_MINOR */
    const char *name;
    const char *description;
    ldr_table variants; /* ldr_variant */
} ldr_plugin;

/* The one symbol that a plugin exports; its name carries the major version. */
__attribute__((visibility("default"))) extern const ldr_plugin ldr_plugin_v1;

/* Defines it: LDR_PLUGIN("family", "What it loads", variants); */
#define LDR_PLUGIN(name, description, variants)                                                    \
    const ldr_plugin ldr_plugin_v1 = {sizeof(ldr_plugin), LDR_PLUGIN_MINOR, (name), (description), \
                                      LDR_TABLE(variants)}

#ifdef __cplusplus
}
#endif
#endif
