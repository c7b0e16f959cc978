/* Runs copies on GPUs from a pinned ring of host slots. Calls for different slots may come from
 * different threads at once. */
#ifndef LDR_DEVICE_UPLOAD_H
#define LDR_DEVICE_UPLOAD_H

#include "host/base/error.h"
#include "kernels/copy.h"

#define LDR_MAX_SLOT_BYTES ((size_t)8 << 20)
#define LDR_MAX_RING_BYTES ((size_t)112 << 20)

typedef struct ldr_uploader ldr_uploader;

typedef struct ldr_upload {
    ldr_copy copy; /* its source lies in the slot, and its update's factors in host memory */
    int device;    /* the GPU that holds the destination */
    size_t target; /* whose overflow flag it sets */
} ldr_upload;

/* `ring` is page-aligned, has slot_count slots of slot_bytes, and is alive until the uploader is
 * freed. The first run pins it; if the driver refuses, uploads are slower but still right. */
ldr_status ldr_uploader_new(void *ring, size_t slot_bytes, size_t slot_count,
                            ldr_uploader **uploader, ldr_error *error);
/* Starts a run with that many targets, on those GPUs. */
ldr_status ldr_uploader_begin(ldr_uploader *uploader, const int *devices, size_t device_count,
                              size_t target_count, ldr_error *error);
/* Queues the copies out of one filled slot, and may return before they have read it. Their
 * factors must last until the run finishes. */
ldr_status ldr_uploader_submit(ldr_uploader *uploader, size_t slot, const ldr_upload *uploads,
                               size_t count, ldr_error *error);
/* Waits until the slot may be written again. */
ldr_status ldr_uploader_reclaim(ldr_uploader *uploader, size_t slot, ldr_error *error);
ldr_status ldr_uploader_zero(ldr_uploader *uploader, int device, void *destination, uint64_t bytes,
                             ldr_error *error);
/* Waits for all queued work, and sets overflowed[target] where a cast overflowed. Call it after a
 * failure too, before any target is freed. */
ldr_status ldr_uploader_finish(ldr_uploader *uploader, bool *overflowed, ldr_error *error);
bool ldr_uploader_pinned(const ldr_uploader *uploader);
void ldr_uploader_free(ldr_uploader *uploader);

#endif
