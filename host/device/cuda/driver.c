#include "host/device/cuda/driver.h"

#include "host/device/backend.h"
#include "kernels/cuda/batch.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_GPUS = 64 };

#define FORK_MESSAGE                                                                           \
    "CUDA was started before this process forked, and cannot be used in the child; start the " \
    "child with exec (\"spawn\" in Python), or fork before the first use of a GPU"

ldr_cuda_calls ldr_cuda;

/* The driver is one per process, and so is this. The lock guards only the first use. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;
static int gpu_count;
static ldr_gpu gpus[MAX_GPUS];
static atomic_bool opened[MAX_GPUS];

static void append_result(CUresult result, ldr_error *error) {
    const char *name = NULL, *text = NULL;
    if (ldr_cuda.cuGetErrorName(result, &name) == CUDA_SUCCESS &&
        ldr_cuda.cuGetErrorString(result, &text) == CUDA_SUCCESS)
        ldr_error_append(error, ": %s (%s)", text, name);
    else
        ldr_error_append(error, ": CUDA error %d", (int)result);
}

ldr_status ldr_cuda_check(CUresult result, int ordinal, const char *action, ldr_error *error) {
    if (result == CUDA_SUCCESS)
        return LDR_OK;
    ldr_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? LDR_ERROR_MEMORY : LDR_ERROR_DEVICE;
    ldr_error_set(error, status, "cuda:%d: cannot %s", ordinal, action);
    append_result(result, error);
    return status;
}

ldr_status ldr_cuda_check_allocation(CUresult result, int ordinal, uint64_t bytes,
                                     ldr_error *error) {
    size_t free_bytes = 0, total = 0;
    if (result == CUDA_ERROR_OUT_OF_MEMORY &&
        ldr_cuda.cuMemGetInfo_v2(&free_bytes, &total) == CUDA_SUCCESS)
        return ldr_device_full(ordinal, bytes, free_bytes, error);
    return ldr_cuda_check(result, ordinal, "allocate memory", error);
}

static bool find_call(void *library, const char *name, void *function_pointer) {
    void *symbol = dlsym(library, name);
    memcpy(function_pointer, &symbol, sizeof symbol);
    return symbol != NULL;
}

/* Compiled kernels run on every driver of their toolkit's major version, and on later ones. */
static ldr_status check_version(void *library, ldr_error *error) {
    __typeof__(cuDriverGetVersion) *get_version = NULL;
    int version = 0;
    if (!find_call(library, "cuDriverGetVersion", &get_version) ||
        get_version(&version) != CUDA_SUCCESS)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "libcuda.so.1 is not a working NVIDIA driver: it gives no CUDA version");
    if (version / 1000 < CUDA_VERSION / 1000)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "the NVIDIA driver is too old: it supports CUDA %d.%d, and this loader was "
                        "built for CUDA %d. Update the driver, or build with an older CUDA Toolkit",
                        version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
    return LDR_OK;
}

static ldr_status find_calls(void *library, ldr_error *error) {
#define CALL(name) {#name, &ldr_cuda.name},
    static const struct {
        const char *name;
        void *pointer;
    } calls[] = {LDR_CUDA_CALLS(CALL)};
#undef CALL
    for (size_t i = 0; i < LDR_COUNT(calls); i++)
        if (!find_call(library, calls[i].name, calls[i].pointer))
            return ldr_fail(error, LDR_ERROR_DEVICE,
                            "the NVIDIA driver is too old: it lacks %s. Update the driver",
                            calls[i].name);
    return LDR_OK;
}

static ldr_status count_gpus(ldr_error *error) {
    CUresult result = ldr_cuda.cuInit(0);
    if (result == CUDA_SUCCESS)
        result = ldr_cuda.cuDeviceGetCount(&gpu_count);
    if (result == CUDA_ERROR_NO_DEVICE || (result == CUDA_SUCCESS && gpu_count == 0))
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "the NVIDIA driver finds no CUDA GPU; check nvidia-smi and "
                        "CUDA_VISIBLE_DEVICES");
    if (result == CUDA_SUCCESS) {
        gpu_count = gpu_count < MAX_GPUS ? gpu_count : MAX_GPUS;
        return LDR_OK;
    }
    ldr_error_set(error, LDR_ERROR_DEVICE, "the NVIDIA driver cannot start CUDA");
    append_result(result, error);
    /* This is the driver's answer when another library started it before a fork. */
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        ldr_error_append(error, ". The usual cause is that " FORK_MESSAGE);
    return LDR_ERROR_DEVICE;
}

/* The library is never closed: the driver runs threads of its own. */
static ldr_status load_driver(ldr_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "no NVIDIA driver is installed, so there is no CUDA GPU (%s)", dlerror());
    LDR_TRY(check_version(library, error));
    LDR_TRY(find_calls(library, error));
    LDR_TRY(count_gpus(error));
    started_in = getpid();
    return LDR_OK;
}

/* A failure is not remembered, so a long-lived server sees a driver that comes up later. */
static ldr_status start_driver(ldr_error *error) {
    if (started_in == 0) {
        pthread_mutex_lock(&lock);
        ldr_status status = started_in == 0 ? load_driver(error) : LDR_OK;
        pthread_mutex_unlock(&lock);
        LDR_TRY(status);
    }
    return started_in == getpid() ? LDR_OK : ldr_fail(error, LDR_ERROR_DEVICE, FORK_MESSAGE);
}

int ldr_gpu_count(ldr_error *why) {
    return start_driver(why) == LDR_OK ? gpu_count : 0;
}

static ldr_status check_ordinal(int ordinal, ldr_error *error) {
    ldr_error why;
    if (ldr_gpu_count(&why) == 0)
        return ldr_fail(error, LDR_ERROR_DEVICE, "%s", why.message);
    if (ordinal < 0 || ordinal >= gpu_count)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "there is no GPU cuda:%d: this process sees %d, numbered from 0", ordinal,
                        gpu_count);
    return LDR_OK;
}

static ldr_status find_device(int ordinal, CUdevice *device, ldr_error *error) {
    return ldr_cuda_check(ldr_cuda.cuDeviceGet(device, ordinal), ordinal, "find the GPU", error);
}

/* Asking for the function also loads its code, so free memory is measured with the code there. */
static ldr_status load_kernel(ldr_gpu *gpu, ldr_error *error) {
    CUmodule module = NULL;
    CUresult result = ldr_cuda.cuModuleLoadData(&module, ldr_cuda_image);
    if (result == CUDA_SUCCESS) {
        result = ldr_cuda.cuModuleGetFunction(&gpu->copy_kernel, module, LDR_CUDA_KERNEL_NAME);
        if (result != CUDA_SUCCESS)
            ldr_cuda.cuModuleUnload(module);
    }
    ldr_status status = ldr_cuda_check(result, gpu->ordinal, "load the copy kernel", error);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        ldr_error_append(error, ". Build with a CUDA Toolkit that supports this GPU, and list the "
                                "GPU in LOADER_CUDA_ARCHITECTURES");
    return status;
}

static ldr_status push_context(const ldr_gpu *gpu, ldr_error *error) {
    return ldr_cuda_check(ldr_cuda.cuCtxPushCurrent_v2(gpu->context), gpu->ordinal,
                          "enter its context", error);
}

static ldr_status open_gpu(int ordinal, ldr_error *error) {
    ldr_gpu *gpu = &gpus[ordinal];
    gpu->ordinal = ordinal;
    LDR_TRY(find_device(ordinal, &gpu->device, error));
    LDR_TRY(ldr_cuda_check(ldr_cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device), ordinal,
                           "open a context", error));
    ldr_status status = push_context(gpu, error);
    if (status == LDR_OK) {
        status = load_kernel(gpu, error);
        ldr_gpu_leave();
    }
    if (status == LDR_OK)
        opened[ordinal] = true;
    else
        ldr_cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    return status;
}

ldr_status ldr_gpu_enter(int ordinal, const ldr_gpu **gpu, ldr_error *error) {
    LDR_TRY(check_ordinal(ordinal, error));
    if (!opened[ordinal]) {
        pthread_mutex_lock(&lock);
        ldr_status status = opened[ordinal] ? LDR_OK : open_gpu(ordinal, error);
        pthread_mutex_unlock(&lock);
        LDR_TRY(status);
    }
    if (gpu)
        *gpu = &gpus[ordinal];
    return push_context(&gpus[ordinal], error);
}

void ldr_gpu_leave(void) {
    CUcontext popped = NULL;
    ldr_cuda.cuCtxPopCurrent_v2(&popped);
}

/* Spelled as nvidia-smi does. Needs no context, so looking for a GPU takes none of its memory. */
ldr_status ldr_gpu_uuid_of(int device, ldr_gpu_uuid *uuid, ldr_error *error) {
    CUdevice handle = 0;
    CUuuid raw;
    LDR_TRY(check_ordinal(device, error));
    LDR_TRY(find_device(device, &handle, error));
    LDR_TRY(
        ldr_cuda_check(ldr_cuda.cuDeviceGetUuid_v2(&raw, handle), device, "read its UUID", error));
    *uuid = (ldr_gpu_uuid){"GPU"};
    for (size_t i = 0; i < sizeof raw.bytes; i++) {
        size_t used = strlen(uuid->text);
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        snprintf(uuid->text + used, sizeof uuid->text - used, "%s%02x", starts_group ? "-" : "",
                 (unsigned char)raw.bytes[i]);
    }
    return LDR_OK;
}
