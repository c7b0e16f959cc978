/* What device.c dispatches to: host memory, and either cuda/ or cpu_only/. */
#ifndef LDR_DEVICE_BACKEND_H
#define LDR_DEVICE_BACKEND_H

#include "host/device/device.h"

struct ldr_block_handle {
    uint64_t mapped_bytes;
    bool shareable, sealed;
    int descriptor;      /* the memfd of a shareable host block; otherwise -1 */
    bool virtual_memory; /* a GPU block that is a mapping of `allocation` */
    uint64_t allocation;
};

/* These get a block with its size, its device and a new handle, and set its data. After a failure
 * they hold nothing. The size is never 0. */
ldr_status ldr_host_allocate(ldr_block *block, ldr_error *error);
ldr_status ldr_host_attach(ldr_block *block, int descriptor, ldr_error *error);
ldr_status ldr_gpu_allocate(ldr_block *block, ldr_error *error);
ldr_status ldr_gpu_attach(ldr_block *block, int descriptor, ldr_error *error);

/* Anonymous memory that starts on a huge page, if it is as large as one. NULL on failure. */
void *ldr_host_map(uint64_t bytes, int protection);
ldr_status ldr_host_seal(ldr_block *block, ldr_error *error);
ldr_status ldr_host_share(const ldr_block *block, int *descriptor, ldr_error *error);
void ldr_host_free(ldr_block *block);

ldr_status ldr_gpu_share(const ldr_block *block, int *descriptor, ldr_error *error);
void ldr_gpu_free(ldr_block *block, bool may_be_in_use);
/* Opens the GPU's context, which does not yet count as used. */
ldr_status ldr_gpu_free_bytes(int device, uint64_t *bytes, ldr_error *error);
bool ldr_gpu_is_too_old(int device);
/* Starts no driver. */
bool ldr_gpu_is_open_and_unused(int device);
void ldr_gpu_close_unused(int device);
ldr_status ldr_gpu_pin(int device, void *memory, size_t bytes, ldr_error *error);
void ldr_gpu_unpin(int device, void *memory);
ldr_status ldr_gpu_read(int device, const void *from, void *to, uint64_t bytes, ldr_error *error);
ldr_status ldr_gpu_check_byte(int device, const void *byte, ldr_error *error);

enum { LDR_MAX_GPUS = 64 };

/* Fails with LDR_ERROR_MEMORY and the figures. */
ldr_status ldr_device_full(int device, uint64_t wanted, uint64_t free_bytes, ldr_error *error);

/* The uploader's buffers, the operands, and room for what the driver takes for streams and page
 * tables. */
#define LDR_GPU_STAGING_BYTES ((uint64_t)48 << 20)

#endif
