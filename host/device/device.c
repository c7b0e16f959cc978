#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/device/backend.h"
#include "host/device/host_limits.h"
#include "host/device/upload.h"

#include <stdlib.h>

/* Thread stacks and lists of copies. */
#define HOST_WORKING_BYTES (16 * LDR_MIB)

ldr_status ldr_device_free_bytes(int device, uint64_t *bytes, ldr_error *error) {
    if (device != LDR_HOST)
        return ldr_gpu_free_bytes(device, bytes, error);
    *bytes = ldr_host_limits_under("").free_bytes;
    return LDR_OK;
}

uint64_t ldr_device_staging_bytes(int device) {
    return device == LDR_HOST ? LDR_MAX_RING_BYTES + HOST_WORKING_BYTES : LDR_GPU_STAGING_BYTES;
}

ldr_status ldr_device_full(int device, uint64_t wanted, uint64_t free_bytes, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_MEMORY,
                    "out of %s memory on %s: cannot allocate %s, and %s is free now. Free some "
                    "memory, or load again to plan with the new figures",
                    device == LDR_HOST ? "host" : "GPU", ldr_device_text(device).text,
                    ldr_size_text(wanted).text, ldr_size_text(free_bytes).text);
}

/* An empty block still gets a byte, so that it has an address and can be shared like any other. */
static ldr_status start_block(int device, uint64_t bytes, ldr_block *block, ldr_error *error) {
    *block = (ldr_block){0};
    if (bytes > LDR_MAX_BYTES)
        return ldr_fail(error, LDR_ERROR_MEMORY, "no device holds a block of %s",
                        ldr_size_text(bytes).text);
    struct ldr_block_handle *handle = calloc(1, sizeof *handle);
    if (!handle)
        return ldr_out_of_memory(error);
    handle->descriptor = -1;
    *block = (ldr_block){.bytes = LDR_MAX(bytes, 1), .device = device, .handle = handle};
    return LDR_OK;
}

static ldr_status end_block(ldr_status status, uint64_t bytes, ldr_block *block) {
    block->bytes = bytes;
    if (status != LDR_OK) {
        free(block->handle);
        *block = (ldr_block){0};
    }
    return status;
}

ldr_status ldr_block_allocate(int device, uint64_t bytes, bool shareable, ldr_block *block,
                              ldr_error *error) {
    LDR_TRY(start_block(device, bytes, block, error));
    block->handle->shareable = shareable;
    ldr_status status =
        device == LDR_HOST ? ldr_host_allocate(block, error) : ldr_gpu_allocate(block, error);
    return end_block(status, bytes, block);
}

ldr_status ldr_block_attach(int device, uint64_t bytes, int descriptor, ldr_block *block,
                            ldr_error *error) {
    LDR_TRY(start_block(device, bytes, block, error));
    ldr_status status = device == LDR_HOST ? ldr_host_attach(block, descriptor, error)
                                           : ldr_gpu_attach(block, descriptor, error);
    return end_block(status, bytes, block);
}

void ldr_block_free(ldr_block *block) {
    if (!block || !block->handle)
        return;
    if (block->device == LDR_HOST)
        ldr_host_free(block);
    else
        ldr_gpu_free(block);
    free(block->handle);
    *block = (ldr_block){0};
}

ldr_status ldr_block_seal(ldr_block *block, ldr_error *error) {
    if (!block->handle || !block->handle->shareable)
        return ldr_fail(error, LDR_ERROR_USAGE, "this memory was not allocated to be shared");
    if (block->device == LDR_HOST && !block->handle->sealed)
        LDR_TRY(ldr_host_seal(block, error));
    block->handle->sealed = true;
    return LDR_OK;
}

ldr_status ldr_block_share(const ldr_block *block, int *descriptor, ldr_error *error) {
    *descriptor = -1;
    if (!block->handle || !block->handle->sealed)
        return ldr_fail(error, LDR_ERROR_USAGE, "memory must be sealed before it is shared");
    return block->device == LDR_HOST ? ldr_host_share(block, descriptor, error)
                                     : ldr_gpu_share(block, descriptor, error);
}

ldr_status ldr_device_read(int device, const void *from, void *to, uint64_t bytes,
                           ldr_error *error) {
    if (bytes == 0)
        return LDR_OK;
    if (device != LDR_HOST)
        return ldr_gpu_read(device, from, to, bytes, error);
    memcpy(to, from, bytes);
    return LDR_OK;
}

ldr_status ldr_device_check_range(int device, const void *data, uint64_t bytes, ldr_error *error) {
    if (device == LDR_HOST || bytes == 0)
        return LDR_OK;
    LDR_TRY(ldr_gpu_check_byte(device, data, error));
    return ldr_gpu_check_byte(device, (const char *)data + bytes - 1, error);
}
