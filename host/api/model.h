/* Models and plans. Neither changes once it is made, so threads share them by counting. */
#ifndef LDR_API_MODEL_H
#define LDR_API_MODEL_H

#include "host/api/handles.h"
#include "host/load/fill.h"
#include "host/placement/placement.h"
#include "host/storage/stamp.h"

#include <stdatomic.h>

struct ldr_model {
    atomic_int references;
    ldr_arena arena;
    ldr_settings settings;
    ldr_files files;
    ldr_stamp stamp; /* of a shareable model */
    ldr_registry registry;
    ldr_checkpoint checkpoint;
    ldr_adapter adapter;
    ldr_binding binding;
    ldr_bound_outputs bound;
    ldr_tensors tensors;
    ldr_info *info;
    double open_seconds;
};

struct ldr_plan {
    atomic_int references;
    ldr_model *model;
    ldr_arena arena;
    ldr_placement placement;
    ldr_tensors tensors;
    ldr_info *info;
    int gpus[LDR_MAX_DEVICES]; /* those that get any tensor */
    size_t gpu_count;
    double plan_seconds;
};

/* The files that a model was opened from. NULL when memory runs out. */
const ldr_file_identity *ldr_model_sources(const ldr_model *model, ldr_arena *arena);
/* The dtype of all its floats, as stored and as loaded, if stating that and stating none give the
 * same tensors. Else NONE. */
ldr_dtype ldr_model_sole_dtype(const ldr_model *model);
ldr_status ldr_model_fingerprint(const ldr_model *model, ldr_fingerprint *fingerprint,
                                 ldr_error *error);

/* The devices that the settings choose, with their budgets: GPUs in order, then perhaps the host.
 * It leaves out, with a warning, GPUs that cannot be opened. Follow it with
 * ldr_gpus_close_unused, since measuring opens contexts. */
ldr_status ldr_choose_budgets(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error);

/* For a report: a GPU that is only busy stays in the list, with no budget. It leaves no context
 * open. */
ldr_status ldr_list_budgets(const ldr_settings *settings, const ldr_warnings *warnings,
                            ldr_arena *arena, ldr_budget **budgets, size_t *count,
                            ldr_error *error);

/* The devices that the settings choose, without measuring any. */
ldr_status ldr_choose_devices(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error);

#endif
