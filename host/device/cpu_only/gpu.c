/* The GPU half of device/ in a build without CUDA: every call says why there is no GPU. */
#include "host/device/backend.h"
#include "host/device/upload.h"

/* NOLINTBEGIN(misc-unused-parameters) */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static ldr_status no_cuda(ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_DEVICE,
                    "this loader was built without CUDA, for host memory only; to use a GPU, "
                    "install the CUDA Toolkit and build with -DLOADER_CUDA=ON");
}

int ldr_gpu_count(ldr_error *why) {
    no_cuda(why);
    if (why)
        why->status = LDR_ERROR_NOT_FOUND;
    return 0;
}

ldr_status ldr_gpu_uuid_of(int device, ldr_gpu_uuid *uuid, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_gpu_allocate(ldr_block *block, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_gpu_attach(ldr_block *block, int descriptor, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_gpu_share(const ldr_block *block, int *descriptor, ldr_error *error) {
    return no_cuda(error);
}

void ldr_gpu_free(ldr_block *block, bool may_be_in_use) {
}

bool ldr_gpu_is_too_old(int device) {
    return false;
}

bool ldr_gpu_is_open_and_unused(int device) {
    return false;
}

void ldr_gpu_close_unused(int device) {
}

ldr_status ldr_gpu_pin(int device, void *memory, size_t bytes, ldr_error *error) {
    return no_cuda(error);
}

void ldr_gpu_unpin(int device, void *memory) {
}

ldr_status ldr_gpu_free_bytes(int device, uint64_t *bytes, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_gpu_read(int device, const void *from, void *to, uint64_t bytes, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_gpu_check_byte(int device, const void *byte, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_new(void *ring, size_t slot_bytes, size_t slot_count,
                            ldr_uploader **uploader, ldr_error *error) {
    *uploader = NULL;
    return no_cuda(error);
}

ldr_status ldr_uploader_begin(ldr_uploader *uploader, const int *devices, size_t device_count,
                              size_t target_count, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_submit(ldr_uploader *uploader, size_t slot, const ldr_upload *uploads,
                               size_t count, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_reclaim(ldr_uploader *uploader, size_t slot, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_zero(ldr_uploader *uploader, int device, void *destination, uint64_t bytes,
                             ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_finish(ldr_uploader *uploader, bool *overflowed, ldr_error *error) {
    return no_cuda(error);
}

ldr_status ldr_uploader_wait(ldr_uploader *uploader, ldr_error *error) {
    return no_cuda(error);
}

void ldr_uploader_free(ldr_uploader *uploader) {
}
/* NOLINTEND(misc-unused-parameters) */
