/* A PEFT adapter, as changes to tensors of the hf layout. */
#ifndef LDR_FORMATS_PEFT_ADAPTER_H
#define LDR_FORMATS_PEFT_ADAPTER_H

#include "host/formats/checkpoint.h"
#include "host/formats/peft/config.h"
#include "host/formats/peft/targets.h"

/* All that an adapter does to one tensor. The reader has checked that a and b come as a pair of
 * float matrices of the configured rank; the planner checks them against the model. */
typedef struct ldr_lora_delta {
    const char *name;              /* the base tensor: "model.layers.0.mlp.up_proj.weight" */
    const ldr_stored *replacement; /* takes the base tensor's place before any update; or NULL */
    const ldr_stored *a, *b;       /* [r, in] and [out, r]; or NULL */
    const ldr_stored *magnitude;   /* DoRA: [out], the length of each row of [out, in]; or NULL */
    float scale;
    bool embedding;              /* the base tensor's rows are the update's inputs */
    bool transposed;             /* it is said to be [in, out]: an embedding, or fan_in_fan_out */
    bool replacement_is_trained; /* a saved module or bias, not a copy of the frozen base layer */
    /* It is one of target_parameters, and only the model shows which: see ldr_adapter_settle. */
    bool of_parameter;
    /* Above 1 for a stack of experts. Row k of sheet e's A is row e * r + k of `a`, and column k of
     * its B is column k * sheets + e of `b`. */
    int64_t sheets;
} ldr_lora_delta;

typedef struct ldr_adapter {
    ldr_checkpoint checkpoint; /* its tensors, and adapter_config.json as the configuration */
    LDR_LIST(ldr_lora_delta) changes;
    ldr_targets targets;
    ldr_lora_config config;
} ldr_adapter;

/* Every stored tensor that peft would use ends up in a change, or this fails. Close it after a
 * failure too. */
ldr_status ldr_adapter_open(ldr_files *files, const char *path, const ldr_warnings *warnings,
                            ldr_adapter *adapter, ldr_error *error);
void ldr_adapter_close(ldr_adapter *adapter);

/* Whether the configuration promises factors for a matrix of the model, by its hf name. */
ldr_status ldr_adapter_promises(const ldr_adapter *adapter, const char *name, bool *promised,
                                ldr_error *error);

/* Makes a copy of a delta that is `of_parameter` the delta of that parameter, a stack of `sheets`.
 * Its rank and scale may depend on the name. */
ldr_status ldr_adapter_settle(const ldr_adapter *adapter, const char *parameter, int64_t sheets,
                              ldr_lora_delta *delta, ldr_error *error);

/* ---- For host/checkpoint, which finds the files and knows their formats ---- */

typedef ldr_status ldr_add_file_fn(ldr_checkpoint *checkpoint, const char *path, int shard,
                                   const ldr_warnings *warnings, ldr_error *error);

/* Reads the adapter at adapter->checkpoint.path. */
ldr_status ldr_adapter_read(ldr_adapter *adapter, ldr_add_file_fn *add_file,
                            const ldr_warnings *warnings, ldr_error *error);
/* Fails if a folder that was named as the model holds an adapter. */
ldr_status ldr_refuse_adapter(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                              const ldr_warnings *warnings, ldr_error *error);

#endif
