/* Gives each output a device and an offset there, from budgets alone. */
#ifndef LDR_PLACEMENT_PLACEMENT_H
#define LDR_PLACEMENT_PLACEMENT_H

#include "host/plan/bound_outputs.h"

/* A device as a placement may use it. */
typedef struct ldr_room {
    int device;
    uint64_t budget;    /* with `reserve` already taken off */
    uint64_t reserve;   /* a placement adds the key/value cache of the layers that it puts here */
    uint64_t bytes;     /* of tensor data */
    uint64_t allocated; /* with alignment */
} ldr_room;

typedef struct ldr_spot {
    size_t room;
    uint64_t offset;
} ldr_spot;

typedef struct ldr_placement {
    ldr_room *rooms; /* GPUs in the order given, then perhaps the host */
    size_t room_count;
    ldr_spot *spots; /* one per output */
} ldr_placement;

/* Fills the spots and completes the rooms, both of which the caller provides. With ranks, the
 * GPUs are one per rank that is held. LDR_ERROR_MEMORY, with figures, if the model does not fit. */
ldr_status ldr_place(const ldr_blueprint *blueprint, const ldr_settings *settings,
                     ldr_placement *placement, ldr_error *error);

/* Adds "devices" and, for a model that is not split, "device_map" to a report. */
ldr_status ldr_report_placement(const ldr_blueprint *blueprint, const ldr_placement *placement,
                                bool peft, json_t *report, ldr_error *error);

static inline bool ldr_is_split(const ldr_manifest *manifest) {
    return manifest->tp * manifest->pp > 1;
}

#endif
