#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/device/backend.h"
#include "host/device/host_limits.h"
#include "host/device/ring.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

/* Thread stacks and lists of copies. */
#define HOST_WORKING_BYTES (16 * LDR_MIB)

ldr_status ldr_device_free_bytes(int device, uint64_t *bytes, ldr_error *error) {
    if (device != LDR_HOST)
        return ldr_gpu_free_bytes(device, bytes, error);
    *bytes = ldr_host_limits_under("").free_bytes;
    return LDR_OK;
}

/* The calling thread takes the first item, and any for which no thread can be started. */
static void run_together(void *(*work)(void *), void *items, size_t item_bytes, size_t count) {
    char *first = items;
    pthread_t threads[LDR_MAX_GPUS];
    size_t started = 0;
    sigset_t all, before;
    if (count == 0)
        return;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (started < LDR_MIN(count - 1, LDR_MAX_GPUS) &&
           pthread_create(&threads[started], NULL, work,
                          first + (count - 1 - started) * item_bytes) == 0)
        started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    for (size_t i = 0; i < count - started; i++)
        work(first + i * item_bytes);
    while (started > 0)
        pthread_join(threads[--started], NULL);
}

static void *measure(void *argument) {
    ldr_measurement *item = argument;
    item->failure.status = ldr_device_free_bytes(item->device, &item->free_bytes, &item->failure);
    item->too_old = item->failure.status != LDR_OK && ldr_gpu_is_too_old(item->device);
    return NULL;
}

void ldr_devices_measure(ldr_measurement *devices, size_t count) {
    run_together(measure, devices, sizeof *devices, count);
}

static void *open_gpu(void *device) {
    ldr_gpu_free_bytes(*(const int *)device, &(uint64_t){0}, NULL);
    return NULL;
}

void ldr_gpus_open(const int *devices, size_t count) {
    run_together(open_gpu, (void *)devices, sizeof *devices, count);
}

static void *close_gpu(void *device) {
    ldr_gpu_close_unused(*(const int *)device);
    return NULL;
}

void ldr_gpus_close_unused(const int *spared, size_t count) {
    int unused[LDR_MAX_GPUS];
    size_t unused_count = 0;
    for (int device = 0; device < LDR_MAX_GPUS; device++) {
        bool closes = ldr_gpu_is_open_and_unused(device);
        for (size_t i = 0; closes && i < count; i++)
            closes = spared[i] != device;
        if (closes)
            unused[unused_count++] = device;
    }
    run_together(close_gpu, unused, sizeof *unused, unused_count);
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

static void free_block(ldr_block *block, bool may_be_in_use) {
    if (!block || !block->handle)
        return;
    if (block->device == LDR_HOST)
        ldr_host_free(block);
    else
        ldr_gpu_free(block, may_be_in_use);
    free(block->handle);
    *block = (ldr_block){0};
}

void ldr_block_free(ldr_block *block) {
    free_block(block, true);
}

void ldr_block_free_idle(ldr_block *block) {
    free_block(block, false);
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
