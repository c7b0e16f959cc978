/* The host memory that reads land in. Pinning it costs as much as uploading several rings, so the
 * process keeps one pinned ring from load to load. */
#ifndef LDR_DEVICE_RING_H
#define LDR_DEVICE_RING_H

#include "host/base/error.h"

#define LDR_MAX_RING_BYTES ((size_t)112 << 20)

typedef struct ldr_ring {
    char *data; /* starts on a huge page */
    size_t bytes;
    int pinned_by; /* the GPU whose context pinned it for all GPUs, or LDR_HOST */
} ldr_ring;

/* A ring of at least that size, for the caller alone. */
ldr_status ldr_ring_take(size_t bytes, ldr_ring *ring, ldr_error *error);
/* Pins it unless it is pinned. After a refusal, uploads from it are slower but still right. */
ldr_status ldr_ring_pin(ldr_ring *ring, int device, ldr_error *error);
/* For a ring that nothing reads or writes any more. */
void ldr_ring_give_back(ldr_ring *ring);

#endif
