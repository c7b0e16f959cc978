/* The plugin interface, version 2. A plugin is constant data that describes a lineage of model
 * families: it runs no code and needs no symbol of the host's. blocks.h has the usual blocks.
 *
 *     cc -shared -fPIC -fvisibility=hidden -Wl,-z,defs family.c -o family.so
 *
 * A BLOCK, such as attention, lists weights by their roles. A FAMILY places blocks under the names
 * that its checkpoints use. The host derives every layout and split from the roles.
 *
 * Structs only ever grow at the end, and a zero in a new field keeps the old meaning. The host
 * refuses a flag, a split, a function or a non-zero field that it does not know.
 *
 * PATTERNS are names with indices in braces: "model.layers.{layer}.mlp". A stored name gets
 * ".weight", and ".bias" for its bias, unless it ends in other endings: "gate_up_proj{,_bias}",
 * or "sinks{}" for none.
 *
 * RENAMES are pairs "old=new", with spaces between them. Each replaces whole words.
 *
 * EXPRESSIONS are those of plugin.h, and these:
 *
 *     $.key           the top of the configuration, where $key reads the family's `text_config`
 *     name            any value; one of `layer_values` hides one of `values`
 *     x[i]  x.key     an item of a list or an object; null where absent
 *     length(x)       how many items it has; 0 for null
 *     find(list, x)   the first position of x; null where absent
 *     min(a, b)  max(a, b)  log(x)
 *     refuse('why')   fails with that message: "$moe ? refuse('it has experts') : null"
 *     columns('pattern')  a stored tensor's last dimension; null where absent */
#ifndef LOADER_FAMILY_H
#define LOADER_FAMILY_H

#include "plugin.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LDR_FAMILY_MAJOR 2
#define LDR_FAMILY_MINOR 0

enum {
    LDR_WEIGHT_LINEAR = 1 << 0,      /* a linear layer's matrix */
    LDR_WEIGHT_TRANSPOSED = 1 << 1,  /* if linear, it is stored as [inputs, outputs] */
    LDR_WEIGHT_INTERLEAVED = 1 << 2, /* weights of one stored name alternate, group by group */
    LDR_WEIGHT_BUFFER = 1 << 3,      /* it is loaded, but is not counted as a parameter */
    LDR_WEIGHT_KEEPS_FP32 = 1 << 4,  /* any cast of it gives fp32 */
    LDR_WEIGHT_NEVER_CAST = 1 << 5   /* it keeps its stored dtype, which may be an integer */
};

/* One weight of a block, with its bias. Weights of one stored name follow each other along their
 * outputs, in table order. Ranks divide a bias as they do the outputs. */
typedef struct ldr_block_weight {
    const char *role;   /* after the block's and a dot; "" for the block's own */
    const char *stored; /* pattern, after the use's path and a dot; "" for the path; NULL: zeros */
    const char *shape;  /* expressions with commas between them, outputs first; "" for a scalar */
    uint32_t split;     /* LDR_SPLIT_ */
    uint32_t flags;     /* LDR_WEIGHT_ */
    const char *groups; /* expression: blocks along the split axis that stay whole, such as heads */
    const char *bias;   /* expression: whether it has a bias; NULL for never */
    const char *when;   /* expression: whether the model has it; NULL for always */
    /* An index with one such weight for each value. They are stored apart if `stored` has the
     * index, and else along a first axis. "expert" is dealt to ranks by expert parallelism. For
     * any other index, `split` divides the stack and not each weight. */
    const char *stack;
} ldr_block_weight;

typedef struct ldr_family_block {
    const char *role;  /* what its weights' roles start with */
    const char *type;  /* its module's type, in a summary */
    ldr_table weights; /* ldr_block_weight */
    /* As in a family, which may replace any of them. Of two blocks, the first one used counts. */
    ldr_table values, layer_values, indices, layouts;
} ldr_family_block;

/* A block in a family. One outside the layers goes to the first pipeline stage, or to the last if
 * it follows a use in the layers. */
typedef struct ldr_use {
    const ldr_family_block *block; /* NULL to leave out the base's use of the role `as` */
    const char *path;              /* pattern: the module's stored name */
    const char *as;     /* replaces the block's role; it must have the path's indices but {layer} */
    const char *when;   /* expression; NULL for always */
    const char *rename; /* renames in the block's stored names */
    const char *with;   /* renames in its expressions: "ffn=shared_ffn _ffn_bias=false" */
    uint64_t flags;     /* LDR_WEIGHT_, added to each weight's */
} ldr_use;

/* Stored tensors that are left out. Any other that is no weight is an error. */
typedef struct ldr_skip {
    const char *pattern; /* the end of a name, from the start or a dot; * is any text */
    const char *when;    /* expression, over the number that {layer} matched; NULL for always */
    const char *what;    /* for a warning, as "draft layers"; NULL for none */
} ldr_skip;

enum {
    LDR_FAMILY_STORES_TIED_HEAD = 1 << 0, /* checkpoints hold the head even when it is tied */
    LDR_FAMILY_FOREIGN_CONFIG = 1 << 1,   /* hf_config is the whole config.json, not changes */
    /* It takes over from a 1.0 plugin of the same name: it opens that one's exports, and its
     * default layout is `fused`. */
    LDR_FAMILY_REPLACES_1_0 = 1 << 2
};

typedef struct ldr_family {
    const char *name;
    /* Expression over the configuration as it is written. The first family for which it is true is
     * taken. NULL for one that is only a base. */
    const char *claims;
    /* It has all of this one's but the name, claims and flags, and states only how it differs. Its
     * values replace those of the same name, and its uses those of the same role. */
    const struct ldr_family *base;
    const char *rename;      /* renames in the base's stored names */
    const char *base_prefix; /* what a base model's checkpoint lacks, as "model."; or NULL */
    const char *text_config; /* the key of the text model's configuration, if the file has one */
    const char *defaults;    /* Hjson: the keys that count where the configuration has none */
    /* Hjson: a tiny configuration, for `loader plugins check`; or a list of one and of changes to
     * it. With none, the check invents some. */
    const char *example;
    uint64_t flags; /* LDR_FAMILY_ */

    ldr_table uses; /* ldr_use */
    /* ldr_value: the model's description. With the blocks', it must give layers, hidden, heads,
     * kv_heads, head_dim, ffn and vocab. Names that start with _ stay private. Text in one that
     * starts with _warning is shown as a warning. */
    ldr_table values;
    /* ldr_value: those that depend on `layer`. The host counts the key/value cache of a layer as
     * _cache_heads (else kv_heads) by _cache_width (else twice head_dim) for each token, up to
     * `window` or `chunk`, and _cache_state elements of fp32 for each sequence. */
    ldr_table layer_values;
    ldr_table indices; /* ldr_value: an index other than {layer}, and its count */
    ldr_table skipped; /* ldr_skip */
    /* ldr_value: a layout's name, and in the form of a layout file how it differs for this family.
     * Checkpoints may also be in "transformers", or in any layout whose name the host lacks. */
    ldr_table layouts;
    ldr_table modules; /* ldr_module; if empty, they are derived from the blocks */
    /* ldr_value: keys that an export sets; if empty, vocab_size. "key.{layer}" makes a list with an
     * item for each layer, from its `layer_values`. */
    ldr_table hf_config;
    /* ldr_value: how its keys in GGUF differ from the usual ones. Neither is inherited. In both, a
     * null sets nothing, and a whole number is an integer unless its name ends in ":f32".
     *
     * to_gguf starts with general.architecture, which the later names leave out. A name that starts
     * with _ is a check of each layer: it may refuse(), and text is a warning. from_gguf sets keys
     * of config.json, and reads GGUF's as $attention.head_count. It starts with model_type, which
     * is null for another family's file. */
    ldr_table to_gguf, from_gguf;
} ldr_family;

typedef struct ldr_lineage {
    uint32_t size;  /* sizeof(ldr_lineage) */
    uint32_t minor; /* LDR_FAMILY_MINOR */
    const char *name;
    const char *description;
    ldr_table families;  /* ldr_family */
    uint64_t block_size; /* sizeof(ldr_family_block) */
} ldr_lineage;

/* The one symbol that a plugin exports; its name carries the major version. */
__attribute__((visibility("default"))) extern const ldr_lineage ldr_plugin_v2;

/* Defines it: LDR_LINEAGE("name", "What it loads", families); */
#define LDR_LINEAGE(name, description, families)          \
    const ldr_lineage ldr_plugin_v2 = {                   \
        sizeof(ldr_lineage), LDR_FAMILY_MINOR,    (name), \
        (description),       LDR_TABLE(families), sizeof(ldr_family_block)}

#ifdef __cplusplus
}
#endif
#endif
