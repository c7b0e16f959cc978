/* The NVIDIA driver, loaded at run time, and each GPU's primary context. */
#ifndef LDR_DEVICE_CUDA_DRIVER_H
#define LDR_DEVICE_CUDA_DRIVER_H

#include "host/base/error.h"

#include <cuda.h>

/* The symbols as libcuda exports them. Several also exist without their suffix, with 32-bit sizes,
 * so the version is spelled out here and each gets the type that cuda.h gives that very name. */
#define LDR_CUDA_CALLS(X)             \
    X(cuCtxPopCurrent_v2)             \
    X(cuCtxPushCurrent_v2)            \
    X(cuCtxSynchronize)               \
    X(cuDeviceGet)                    \
    X(cuDeviceGetAttribute)           \
    X(cuDeviceGetCount)               \
    X(cuDeviceGetName)                \
    X(cuDeviceGetUuid_v2)             \
    X(cuDevicePrimaryCtxRelease_v2)   \
    X(cuDevicePrimaryCtxRetain)       \
    X(cuEventCreate)                  \
    X(cuEventDestroy_v2)              \
    X(cuEventRecord)                  \
    X(cuEventSynchronize)             \
    X(cuGetErrorName)                 \
    X(cuGetErrorString)               \
    X(cuInit)                         \
    X(cuLaunchKernel)                 \
    X(cuMemAddressFree)               \
    X(cuMemAddressReserve)            \
    X(cuMemAlloc_v2)                  \
    X(cuMemCreate)                    \
    X(cuMemExportToShareableHandle)   \
    X(cuMemFree_v2)                   \
    X(cuMemGetAllocationGranularity)  \
    X(cuMemGetInfo_v2)                \
    X(cuMemHostRegister_v2)           \
    X(cuMemHostUnregister)            \
    X(cuMemImportFromShareableHandle) \
    X(cuMemMap)                       \
    X(cuMemRelease)                   \
    X(cuMemSetAccess)                 \
    X(cuMemUnmap)                     \
    X(cuMemcpy2DAsync_v2)             \
    X(cuMemcpyDtoDAsync_v2)           \
    X(cuMemcpyDtoHAsync_v2)           \
    X(cuMemcpyDtoH_v2)                \
    X(cuMemcpyHtoDAsync_v2)           \
    X(cuMemsetD8Async)                \
    X(cuModuleGetFunction)            \
    X(cuModuleLoadData)               \
    X(cuModuleUnload)                 \
    X(cuPointerGetAttributes)         \
    X(cuStreamCreate)                 \
    X(cuStreamDestroy_v2)             \
    X(cuStreamSynchronize)            \
    X(cuThreadExchangeStreamCaptureMode)

typedef struct ldr_cuda_calls {
#define LDR_CUDA_FIELD(name) __typeof__(name) *(name);
    LDR_CUDA_CALLS(LDR_CUDA_FIELD)
#undef LDR_CUDA_FIELD
} ldr_cuda_calls;

/* Filled once a GPU has been counted or entered. */
extern ldr_cuda_calls ldr_cuda;

typedef struct ldr_gpu {
    int ordinal;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction copy_kernel;
} ldr_gpu;

/* Makes the GPU's primary context current until ldr_gpu_leave. The first call retains it and loads
 * the kernel, and both stay for the life of the process. `gpu` may be NULL. */
ldr_status ldr_gpu_enter(int ordinal, const ldr_gpu **gpu, ldr_error *error);
void ldr_gpu_leave(void);

/* Turns a result into a status. `action` completes "cannot ...". */
ldr_status ldr_cuda_check(CUresult result, int ordinal, const char *action, ldr_error *error);
/* The same for an allocation in the current context, with what is free now if it did not fit. */
ldr_status ldr_cuda_check_allocation(CUresult result, int ordinal, uint64_t bytes,
                                     ldr_error *error);

static inline CUdeviceptr ldr_cuda_address(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *ldr_cuda_pointer(CUdeviceptr address) {
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#endif
