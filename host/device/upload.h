/* Runs copies on GPUs from a ring of host slots. Calls for different slots may come from
 * different threads at once. */
#ifndef LDR_DEVICE_UPLOAD_H
#define LDR_DEVICE_UPLOAD_H

#include "host/base/error.h"
#include "kernels/copy.h"

#define LDR_MAX_SLOT_BYTES ((size_t)4 << 20)
/* What a GPU's staging leaves for the arrays that copies read beside their sources. */
#define LDR_MAX_OPERAND_BYTES ((size_t)20 << 20)

typedef struct ldr_uploader ldr_uploader;

typedef struct ldr_upload {
    ldr_copy copy; /* its source lies in the slot, and all else that it names on the GPU */
    int device;    /* the GPU that holds the destination */
    size_t target; /* whose overflow flag it sets */
} ldr_upload;

/* `ring` has slot_count slots of slot_bytes, and is alive until the uploader is freed. */
ldr_status ldr_uploader_new(void *ring, size_t slot_bytes, size_t slot_count,
                            ldr_uploader **uploader, ldr_error *error);
/* Starts a run with that many targets, on those GPUs. */
ldr_status ldr_uploader_begin(ldr_uploader *uploader, const int *devices, size_t device_count,
                              size_t target_count, ldr_error *error);
/* Queues the copies out of one filled slot, and may return before they have read it. */
ldr_status ldr_uploader_submit(ldr_uploader *uploader, size_t slot, const ldr_upload *uploads,
                               size_t count, ldr_error *error);
/* Waits until the slot may be written again. */
ldr_status ldr_uploader_reclaim(ldr_uploader *uploader, size_t slot, ldr_error *error);
ldr_status ldr_uploader_zero(ldr_uploader *uploader, int device, void *destination, uint64_t bytes,
                             ldr_error *error);
/* Waits for all queued work. The run goes on. */
ldr_status ldr_uploader_wait(ldr_uploader *uploader, ldr_error *error);
/* Waits for all queued work, and sets overflowed[target] where a cast overflowed. Call it after a
 * failure too, before any target is freed. */
ldr_status ldr_uploader_finish(ldr_uploader *uploader, bool *overflowed, ldr_error *error);
void ldr_uploader_free(ldr_uploader *uploader);

#endif
