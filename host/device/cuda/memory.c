/* Blocks of GPU memory. Shareable ones come from the virtual-memory API, whose descriptors count
 * as references, so the memory outlives the process that made it. */
#include "host/base/checked.h"
#include "host/device/backend.h"
#include "host/device/cuda/driver.h"

#include <fcntl.h>

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

ldr_status ldr_gpu_pin(int device, void *memory, size_t bytes, ldr_error *error) {
    LDR_TRY(ldr_gpu_enter(device, NULL, error));
    CUresult result = ldr_cuda.cuMemHostRegister_v2(memory, bytes, CU_MEMHOSTREGISTER_PORTABLE);
    ldr_gpu_leave();
    return ldr_cuda_check(result, device, "pin host memory", error);
}

void ldr_gpu_unpin(int device, void *memory) {
    if (ldr_gpu_enter(device, NULL, NULL) != LDR_OK)
        return;
    ldr_cuda.cuMemHostUnregister(memory);
    ldr_gpu_leave();
}

ldr_status ldr_gpu_read(int device, const void *from, void *to, uint64_t bytes, ldr_error *error) {
    LDR_TRY(ldr_gpu_enter(device, NULL, error));
    CUresult result = ldr_cuda.cuMemcpyDtoH_v2(to, ldr_cuda_address(from), bytes);
    ldr_gpu_leave();
    return ldr_cuda_check(result, device, "copy to the host", error);
}

ldr_status ldr_gpu_check_byte(int device, const void *byte, ldr_error *error) {
    unsigned int type = 0;
    int holder = -1;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&type, &holder};
    LDR_TRY(ldr_gpu_enter(device, NULL, error));
    CUresult result =
        ldr_cuda.cuPointerGetAttributes(LDR_COUNT(names), names, values, ldr_cuda_address(byte));
    ldr_gpu_leave();
    LDR_TRY(ldr_cuda_check(result, device, "look up an address", error));
    if (type != CU_MEMORYTYPE_DEVICE)
        return ldr_fail(error, LDR_ERROR_USAGE, "%p is not GPU memory, but was given for cuda:%d",
                        byte, device);
    if (holder != device)
        return ldr_fail(error, LDR_ERROR_USAGE, "%p lies on cuda:%d, but was given for cuda:%d",
                        byte, holder, device);
    return LDR_OK;
}

static CUmemAllocationProp shareable_properties(const ldr_gpu *gpu) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = HANDLE_TYPE,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->device},
    };
}

/* Both sides of a share round alike, because a mapping must cover its whole allocation. */
static ldr_status size_mapping(const ldr_gpu *gpu, ldr_block *block, ldr_error *error) {
    int supported = 0;
    CUresult result = ldr_cuda.cuDeviceGetAttribute(
        &supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu->device);
    LDR_TRY(ldr_cuda_check(result, gpu->ordinal, "ask whether it shares memory", error));
    if (!supported)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "cuda:%d cannot share memory between processes; load without a server",
                        gpu->ordinal);
    CUmemAllocationProp properties = shareable_properties(gpu);
    size_t granularity = 0;
    result = ldr_cuda.cuMemGetAllocationGranularity(&granularity, &properties,
                                                    CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    LDR_TRY(ldr_cuda_check(result, gpu->ordinal, "ask for its page size", error));
    block->handle->mapped_bytes = ldr_round_up(block->bytes, granularity);
    return LDR_OK;
}

/* Gives the allocation an address, or releases it. */
static ldr_status map_allocation(const ldr_gpu *gpu, CUmemGenericAllocationHandle allocation,
                                 CUmemAccess_flags flags, ldr_block *block, ldr_error *error) {
    CUmemAccessDesc access = {.location = shareable_properties(gpu).location, .flags = flags};
    size_t bytes = block->handle->mapped_bytes;
    CUdeviceptr address = 0;
    CUresult result = ldr_cuda.cuMemAddressReserve(&address, bytes, 0, 0, 0);
    bool reserved = result == CUDA_SUCCESS;
    if (reserved)
        result = ldr_cuda.cuMemMap(address, bytes, 0, allocation, 0);
    bool mapped = result == CUDA_SUCCESS;
    if (mapped)
        result = ldr_cuda.cuMemSetAccess(address, bytes, &access, 1);
    if (result == CUDA_SUCCESS) {
        block->data = ldr_cuda_pointer(address);
        block->handle->virtual_memory = true;
        block->handle->allocation = allocation;
        return LDR_OK;
    }
    if (mapped)
        ldr_cuda.cuMemUnmap(address, bytes);
    if (reserved)
        ldr_cuda.cuMemAddressFree(address, bytes);
    ldr_cuda.cuMemRelease(allocation);
    return ldr_cuda_check(result, gpu->ordinal, "map shared memory", error);
}

static ldr_status allocate_shareable(const ldr_gpu *gpu, ldr_block *block, ldr_error *error) {
    CUmemAllocationProp properties = shareable_properties(gpu);
    CUmemGenericAllocationHandle allocation = 0;
    LDR_TRY(size_mapping(gpu, block, error));
    CUresult result =
        ldr_cuda.cuMemCreate(&allocation, block->handle->mapped_bytes, &properties, 0);
    LDR_TRY(ldr_cuda_check_allocation(result, gpu->ordinal, block->bytes, error));
    return map_allocation(gpu, allocation, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, block, error);
}

static ldr_status allocate_private(ldr_block *block, ldr_error *error) {
    CUdeviceptr address = 0;
    CUresult result = ldr_cuda.cuMemAlloc_v2(&address, block->bytes);
    block->data = ldr_cuda_pointer(address);
    return ldr_cuda_check_allocation(result, block->device, block->bytes, error);
}

ldr_status ldr_gpu_allocate(ldr_block *block, ldr_error *error) {
    const ldr_gpu *gpu = NULL;
    LDR_TRY(ldr_gpu_enter(block->device, &gpu, error));
    ldr_status status = block->handle->shareable ? allocate_shareable(gpu, block, error)
                                                 : allocate_private(block, error);
    ldr_gpu_leave();
    return status;
}

static ldr_status import_allocation(const ldr_gpu *gpu, int descriptor, ldr_block *block,
                                    ldr_error *error) {
    CUmemGenericAllocationHandle allocation = 0;
    LDR_TRY(size_mapping(gpu, block, error));
    /* The descriptor is passed as the pointer's value, unlike in the export. */
    CUresult result = ldr_cuda.cuMemImportFromShareableHandle(
        &allocation, ldr_cuda_pointer((CUdeviceptr)descriptor), HANDLE_TYPE);
    LDR_TRY(ldr_cuda_check(result, gpu->ordinal, "import shared memory", error));
    return map_allocation(gpu, allocation, CU_MEM_ACCESS_FLAGS_PROT_READ, block, error);
}

ldr_status ldr_gpu_attach(ldr_block *block, int descriptor, ldr_error *error) {
    const ldr_gpu *gpu = NULL;
    LDR_TRY(ldr_gpu_enter(block->device, &gpu, error));
    ldr_status status = import_allocation(gpu, descriptor, block, error);
    ldr_gpu_leave();
    return status;
}

ldr_status ldr_gpu_share(const ldr_block *block, int *descriptor, ldr_error *error) {
    int exported = -1;
    LDR_TRY(ldr_gpu_enter(block->device, NULL, error));
    CUresult result =
        ldr_cuda.cuMemExportToShareableHandle(&exported, block->handle->allocation, HANDLE_TYPE, 0);
    ldr_gpu_leave();
    LDR_TRY(ldr_cuda_check(result, block->device, "share memory", error));
    fcntl(exported, F_SETFD, FD_CLOEXEC);
    *descriptor = exported;
    return LDR_OK;
}

void ldr_gpu_free(ldr_block *block, bool may_be_in_use) {
    /* After a fork, or once the context is gone, the memory is not this process's to free. */
    if (ldr_gpu_enter(block->device, NULL, NULL) != LDR_OK)
        return;
    CUdeviceptr address = ldr_cuda_address(block->data);
    /* Neither cuMemFree nor unmapping promises to wait for kernels that still read the memory. */
    if (may_be_in_use)
        ldr_cuda.cuCtxSynchronize();
    if (block->handle->virtual_memory) {
        ldr_cuda.cuMemUnmap(address, block->handle->mapped_bytes);
        ldr_cuda.cuMemAddressFree(address, block->handle->mapped_bytes);
        ldr_cuda.cuMemRelease(block->handle->allocation);
    } else {
        ldr_cuda.cuMemFree_v2(address);
    }
    ldr_gpu_leave();
}
