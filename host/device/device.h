/* Host and CUDA memory behind one interface. A device is LDR_HOST or a CUDA ordinal. The driver is
 * loaded on the first call that needs it, and no call changes the thread's current context. */
#ifndef LDR_DEVICE_DEVICE_H
#define LDR_DEVICE_DEVICE_H

#include "host/base/error.h"

/* The number of visible GPUs. If it is 0, `why` (which may be NULL) says what is absent, as
 * LDR_ERROR_NOT_FOUND, or what is broken, as LDR_ERROR_DEVICE. A failure is not remembered. */
int ldr_gpu_count(ldr_error *why);

/* What a load can allocate now. For the host, that honours a container's limit. */
ldr_status ldr_device_free_bytes(int device, uint64_t *bytes, ldr_error *error);

typedef struct ldr_measurement {
    int device;
    uint64_t free_bytes;
    bool too_old;      /* it failed, and always will */
    ldr_error failure; /* its status is LDR_OK if there was none */
} ldr_measurement;

/* ldr_device_free_bytes for each. Measuring a GPU opens its context, which takes hundreds of
 * milliseconds, so all are measured at once. */
void ldr_devices_measure(ldr_measurement *devices, size_t count);
/* Opens the contexts of these GPUs together. A failure shows when the GPU is used. */
void ldr_gpus_open(const int *devices, size_t count);
/* Closes the contexts that this process has only measured, but for those of `spared`. A context
 * holds hundreds of MiB, and all of a GPU that is in exclusive mode. */
void ldr_gpus_close_unused(const int *spared, size_t count);

/* What a run of the pipeline takes on that device beside its targets, at most. */
uint64_t ldr_device_staging_bytes(int device);
/* A block on any device takes its size rounded up to this, at most. */
#define LDR_BLOCK_GRANULARITY ((uint64_t)2 << 20)

/* One allocation, aligned to at least 256 bytes. A zeroed block holds nothing. */
typedef struct ldr_block {
    void *data;
    uint64_t bytes;
    int device;
    struct ldr_block_handle *handle; /* private to device/ */
} ldr_block;

/* `bytes` may be 0. A failure for lack of memory gives the figure that is free now. */
ldr_status ldr_block_allocate(int device, uint64_t bytes, bool shareable, ldr_block *block,
                              ldr_error *error);
/* First waits for all of the process's work on the block's GPU, which may be reading it. */
void ldr_block_free(ldr_block *block);
/* For a block that no queued work uses. It leaves the process's other work alone. */
void ldr_block_free_idle(ldr_block *block);

/* Copies from a device to the host, and waits for it. */
ldr_status ldr_device_read(int device, const void *from, void *to, uint64_t bytes,
                           ldr_error *error);

/* Checks that a caller's range starts and ends in that GPU's memory: one stray write would end the
 * context, and with it the caller's own work. Host memory always passes. */
ldr_status ldr_device_check_range(int device, const void *data, uint64_t bytes, ldr_error *error);

/* Ends writing to a filled, shareable block: host memory is sealed. `data` stays the same. */
ldr_status ldr_block_seal(ldr_block *block, ldr_error *error);
/* A new descriptor for a sealed block, which keeps its memory alive. The caller closes it. */
ldr_status ldr_block_share(const ldr_block *block, int *descriptor, ldr_error *error);
/* Maps a shared block: host memory copy-on-write, GPU memory read-only. Borrows the descriptor.
 * `bytes` is the size that the block was allocated with. */
ldr_status ldr_block_attach(int device, uint64_t bytes, int descriptor, ldr_block *block,
                            ldr_error *error);

/* Ordinals differ between processes, so GPUs are named to another process by UUID. */
typedef struct ldr_gpu_uuid {
    char text[48];
} ldr_gpu_uuid;

ldr_status ldr_gpu_uuid_of(int device, ldr_gpu_uuid *uuid, ldr_error *error);

#endif
