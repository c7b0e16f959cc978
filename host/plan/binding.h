/* A checkpoint matched to a family: for every weight, the stored tensors that hold it. Binding
 * succeeds only if every weight is found at its size and every stored tensor is accounted for. */
#ifndef LDR_PLAN_BINDING_H
#define LDR_PLAN_BINDING_H

#include "host/formats/peft/adapter.h"
#include "host/layout/slice.h"
#include "host/plan/names.h"
#include "host/plugin/registry.h"
#include "host/quant/unpack.h"

/* A rectangle of a weight's sheet in one stored tensor. */
typedef struct ldr_stored_slice {
    const ldr_stored *stored;
    ldr_slice slice;
    int64_t sheet_row; /* the row of the stored matrix at which the sheet starts */
    bool turned;       /* see ldr_geometry */
} ldr_stored_slice;

/* What an adapter does to one tensor, in whose rows its factors are defined. */
typedef struct ldr_bound_delta {
    const ldr_lora_delta *lora;
    const ldr_layout_tensor *tensor;
    bool outputs_are_columns; /* as in an embedding; in a linear layer they are the rows */
} ldr_bound_delta;

/* Where one sheet of a weight comes from. It has no slices if it is zeros, or has no weights. */
typedef struct ldr_origin {
    ldr_stored_slice *slices;
    size_t count;
    ldr_dtype dtype;
    const ldr_bound_delta *delta; /* NULL if no adapter touches it */
    const ldr_slice *in_delta;    /* the weight's place in that delta's tensor */
} ldr_origin;

typedef struct ldr_binding {
    ldr_arena arena;
    /* Weights are bound in `checkpoint`. That is `stored`, or the view of it in `unpacked`. */
    const ldr_checkpoint *stored, *checkpoint;
    bool quantised;
    ldr_unpacked unpacked;
    const ldr_adapter *adapter;     /* may be NULL */
    const ldr_known_plugin *plugin; /* NULL if no family is known, and then the rest is empty */
    /* The one that was stated, or else the default. In raw, a family only describes the model. */
    ldr_layout layout;
    bool complete; /* every weight has its origin. Only in raw can that be false */
    const char *weights_prefix;
    ldr_names stored_names;
    json_t *probes;
    json_t *translated_config; /* what a GGUF file's keys stand for; else NULL */
    ldr_tables tables;
    ldr_schema schema;
    ldr_layout_tensors hf;
    ldr_origin *origins; /* one per sheet */
    /* In raw with an adapter, one per stored tensor: the weights that it holds, or NULL. */
    const ldr_layout_tensor **held_as;
    ldr_bound_delta *deltas;
    size_t delta_count;
    const ldr_lora_delta *stray_delta; /* the first that has no tensor; else NULL */
    bool tied;                         /* one matrix serves as both embedding and head */
} ldr_binding;

/* Binds with `named`, or else with the first plugin of the registry that claims the model. All
 * the arguments must outlive the binding, which may not move. Free it after a failure too. */
ldr_status ldr_bind(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                    ldr_registry *registry, const ldr_known_plugin *named,
                    const ldr_settings *settings, const ldr_warnings *warnings,
                    ldr_binding *binding, ldr_error *error);
void ldr_binding_free(ldr_binding *binding);

static inline ldr_origin *ldr_origin_of(const ldr_binding *binding, const ldr_weight *weight,
                                        int64_t sheet) {
    return &binding->origins[weight->first_sheet + (size_t)sheet];
}

/* Has one of two tied matrices read from the other's place. It keeps its own delta. */
static inline void ldr_follow_origin(ldr_origin *follower, const ldr_origin *leader) {
    follower->slices = leader->slices;
    follower->count = leader->count;
    follower->dtype = leader->dtype;
}

/* ---- The steps of ldr_bind ---- */

/* Indexes the stored names, finds the plugin and the family, and settles the layout. *family is
 * NULL if there is none, and the model is to load raw. */
ldr_status ldr_claim(ldr_binding *binding, ldr_registry *registry, const ldr_known_plugin *named,
                     const ldr_settings *settings, const ldr_warnings *warnings,
                     const ldr_known_family **family, ldr_error *error);
/* Builds the family's tables, its schema and its hf layout. `overrides` is as for the schema. */
ldr_status ldr_bind_family(ldr_binding *binding, const ldr_known_family *family,
                           const json_t *overrides, ldr_error *error);
/* The configuration and the stored names, as expressions see them. */
ldr_scope ldr_binding_scope(ldr_binding *binding);
/* After the family's names were not found: sets stored_names.attribute if they lie under one. */
ldr_status ldr_find_attribute(ldr_binding *binding, ldr_error *error);
/* Gives each delta of the adapter its tensor, where there is one. */
ldr_status ldr_find_deltas(ldr_binding *binding, ldr_error *error);

/* The names that only the family has, and those that only the checkpoint has. */
typedef struct ldr_mismatch {
    LDR_LIST(const char *) missing, unused;
} ldr_mismatch;

/* Finds the stored tensors of every weight, and lists what is left on either side. The caller frees
 * the lists, after a failure too. */
ldr_status ldr_bind_stored(ldr_binding *binding, const ldr_warnings *warnings,
                           ldr_mismatch *mismatch, ldr_error *error);
/* Fails, with the names, if a tensor is missing or unused. */
ldr_status ldr_account(const ldr_binding *binding, const ldr_mismatch *mismatch, bool allow_unused,
                       const ldr_warnings *warnings, ldr_error *error);
/* Checks that `stored` is the tensor as one position holds it, and adds it to its weights. */
ldr_status ldr_hold(ldr_binding *binding, const ldr_layout_tensor *tensor, const ldr_stored *stored,
                    ldr_position position, ldr_error *error);
/* The same for one of several shards that do not say how they were cut. */
ldr_status ldr_hold_shard(ldr_binding *binding, const ldr_layout_tensor *tensor,
                          const ldr_stored *stored, ldr_position position, ldr_error *error);
bool ldr_has_shape(const ldr_stored *stored, const ldr_layout_tensor *tensor,
                   ldr_position position);
/* Checks the deltas against their tensors, and takes in the adapter's replacements. */
ldr_status ldr_bind_adapter(ldr_binding *binding, const ldr_warnings *warnings, ldr_error *error);
/* The last step in raw, with or without a family. */
ldr_status ldr_bind_raw_adapter(ldr_binding *binding, const ldr_warnings *warnings,
                                ldr_error *error);

#endif
