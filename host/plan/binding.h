/* A checkpoint matched to a plugin: for every weight, the stored tensors that hold it. Binding
 * succeeds only if every weight is found at its size and every stored tensor is accounted for. */
#ifndef LDR_PLAN_BINDING_H
#define LDR_PLAN_BINDING_H

#include "host/formats/peft/adapter.h"
#include "host/layout/layout.h"
#include "host/plan/names.h"

/* A rectangle of a weight in one stored tensor. */
typedef struct ldr_stored_slice {
    const ldr_stored *stored;
    ldr_slice seat;
    bool transposed;
    int64_t paired_rows; /* the group's rows under LDR_ALIAS_PAIRED_ROWS; else 0 */
} ldr_stored_slice;

/* What an adapter does to one tensor of the hf layout. */
typedef struct ldr_bound_delta {
    const ldr_lora_delta *change;
    const ldr_layout_tensor *pack;
    bool outputs_are_columns; /* as in an embedding; in a linear layer they are the rows */
} ldr_bound_delta;

/* Where one weight's values come from. It has no holdings if it is zeros, or has no weights. */
typedef struct ldr_origin {
    ldr_stored_slice *holdings;
    size_t count;
    ldr_dtype dtype;
    const ldr_bound_delta *edit; /* NULL if no adapter touches it */
} ldr_origin;

typedef struct ldr_binding {
    ldr_arena arena;
    const ldr_checkpoint *checkpoint;
    const ldr_adapter *adapter;     /* may be NULL */
    const ldr_known_plugin *plugin; /* NULL for the raw layout, and then the rest is empty */
    const char *weights_prefix;
    ldr_names stored_names, changed_names;
    json_t *probes;
    ldr_schema schema;
    ldr_packing hf;
    ldr_origin *origins; /* one per weight */
    ldr_bound_delta *edits;
    size_t edit_count;
    bool tied; /* one matrix serves as both embedding and head */
} ldr_binding;

/* Binds with `named`, or else with the first plugin of the registry that claims the model. All
 * the arguments must outlive the binding, which may not move. Free it after a failure too. */
ldr_status ldr_bind(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                    const ldr_registry *registry, const ldr_known_plugin *named,
                    const ldr_settings *settings, const ldr_warnings *warnings,
                    ldr_binding *binding, ldr_error *error);
void ldr_binding_free(ldr_binding *binding);

static inline ldr_origin *ldr_origin_of(const ldr_binding *binding, const ldr_weight *weight) {
    return &binding->origins[weight - binding->schema.weights.items];
}

/* ---- The steps of ldr_bind ---- */

/* Indexes the stored names and finds the variant; NULL if the model is to load raw. */
ldr_status ldr_claim(ldr_binding *binding, const ldr_registry *registry,
                     const ldr_known_plugin *named, const ldr_settings *settings,
                     const ldr_warnings *warnings, const ldr_variant **variant, ldr_error *error);
/* The configuration and the stored names, as expressions see them. */
ldr_scope ldr_binding_scope(ldr_binding *binding);
/* The entry of `names` for a weight's source, under its own name or an alias; NULL if it is absent.
 * *alias is the row that matched, or NULL. */
const void *ldr_find_source(const ldr_schema *schema, const ldr_names *names,
                            const ldr_weight *weight, int shard, const ldr_alias **alias);
/* Whether a stored name is one that the variant lists as no weight. */
bool ldr_is_buffer(const ldr_variant *variant, const char *name);
/* Finds the stored tensors of every weight, and accounts for the others. */
ldr_status ldr_bind_stored(ldr_binding *binding, bool allow_unused, const ldr_warnings *warnings,
                           ldr_error *error);
/* Checks that `stored` is the pack as one position holds it, and adds it to its members. */
ldr_status ldr_hold(ldr_binding *binding, const ldr_layout_tensor *pack, const ldr_stored *stored,
                    ldr_position position, bool paired, ldr_error *error);
/* Matches every change of the adapter to a tensor, and takes in its replacements. */
ldr_status ldr_bind_adapter(ldr_binding *binding, const ldr_warnings *warnings, ldr_error *error);

#endif
