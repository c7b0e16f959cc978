/* Gives each output a device and an offset there, from budgets alone. */
#ifndef LDR_PLACEMENT_PLACEMENT_H
#define LDR_PLACEMENT_PLACEMENT_H

#include "host/plan/bound_outputs.h"

/* A device as a placement may use it. */
typedef struct ldr_budget {
    int device;
    uint64_t available; /* with `reserve` already taken off */
    uint64_t reserve;   /* a placement adds the key/value cache of the layers that it puts here */
    uint64_t bytes;     /* of tensor data */
    uint64_t allocated; /* with alignment */
} ldr_budget;

typedef struct ldr_location {
    size_t budget;
    uint64_t offset;
} ldr_location;

typedef struct ldr_placement {
    ldr_budget *budgets; /* GPUs in the order given, then perhaps the host */
    size_t budget_count;
    ldr_location *locations; /* one per output */
} ldr_placement;

/* Fills the locations and completes the budgets, both of which the caller provides. With ranks, the
 * GPUs are one per rank that is held. LDR_ERROR_MEMORY, with figures, if the model does not fit. */
ldr_status ldr_place(const ldr_bound_outputs *bound, const ldr_settings *settings,
                     ldr_placement *placement, ldr_error *error);

/* Adds "devices" and, for a model that is not split, "device_map" to a report. */
ldr_status ldr_report_placement(const ldr_bound_outputs *bound, const ldr_placement *placement,
                                bool peft, json_t *report, ldr_error *error);

static inline bool ldr_is_split(const ldr_outputs *outputs) {
    return outputs->tp * outputs->pp > 1;
}

#endif
