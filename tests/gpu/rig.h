/* An uploader on every GPU, up to three, beside a host copy of what each should come to hold. */
#ifndef TESTS_GPU_RIG_H
#define TESTS_GPU_RIG_H

#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/device/ring.h"
#include "host/device/upload.h"
#include "tests/support/gpus.h"
#include "tests/support/support.h"

enum {
    RIG_GPUS = 3,
    RIG_SLOTS = 3,
    RIG_SLOT_BYTES = 2 << 20,
    RIG_TARGETS = 512,
    RIG_FLOATS = 4 << 20
};

typedef struct rig {
    uint64_t seed;
    float *host_floats;
    size_t floats_used, floats_sent;
    ldr_ring ring;
    ldr_uploader *uploader;
    size_t slot;
    int gpu_count;
    ldr_block blocks[RIG_GPUS];
    ldr_block floats[RIG_GPUS]; /* the same values on each GPU */
    char *expected[RIG_GPUS];
    uint64_t used[RIG_GPUS];
    ldr_upload uploads[RIG_TARGETS]; /* each is a target of its own */
    bool overflows[RIG_TARGETS];
    size_t added, submitted;
} rig;

/* Begins a run, with that many zeroed bytes on each GPU. */
rig *rig_new(uint64_t bytes, uint64_t seed);
/* Floats between -1 and 1 that last as long as the rig. rig_add sends them to the GPUs. */
float *rig_floats(rig *bench, int64_t count);
/* Reclaims the next slot, and fills it with random values. */
char *rig_next_slot(rig *bench);
/* Gives the copy a source at that offset of the slot, and a fresh destination on some GPU. */
void rig_add(rig *bench, ldr_copy copy, size_t offset);
void rig_submit(rig *bench);
/* Finishes the run, and compares every byte and every overflow flag. */
void rig_check_and_free(rig *bench);
void rig_free(rig *bench);

#endif
