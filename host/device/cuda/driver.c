#include "host/device/cuda/driver.h"

#include "host/device/backend.h"
#include "kernels/cuda/batch.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The major version of the oldest driver that compiles ldr_cuda_ptx. */
enum { OLDEST_DRIVER = CUDA_VERSION < 12000 ? 11 : 12 };

#define FORK_MESSAGE                                                                           \
    "CUDA was started before this process forked, and cannot be used in the child; start the " \
    "child with exec (\"spawn\" in Python), or fork before the first use of a GPU"

ldr_cuda_calls ldr_cuda;

typedef struct gpu_entry {
    ldr_gpu gpu;
    pthread_mutex_t lock; /* held while the context is opened, measured or closed */
    atomic_bool open;
    atomic_bool used; /* it then stays open, and needs no lock */
} gpu_entry;

/* The driver is one per process, and so is this. The lock guards only the first use. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;
static int driver_version, gpu_count;
static gpu_entry gpus[LDR_MAX_GPUS];

/* How many contexts this thread has entered, and its capture mode from before the first. */
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode callers_mode;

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

static ldr_status check_version(void *library, ldr_error *error) {
    __typeof__(cuDriverGetVersion) *get_version = NULL;
    if (!find_call(library, "cuDriverGetVersion", &get_version) ||
        get_version(&driver_version) != CUDA_SUCCESS)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "libcuda.so.1 is not a working NVIDIA driver: it gives no CUDA version");
    if (driver_version / 1000 < OLDEST_DRIVER)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "the NVIDIA driver is too old: it supports CUDA %d.%d, and this loader "
                        "needs CUDA %d. Update the driver, or build with an older CUDA Toolkit",
                        driver_version / 1000, driver_version % 1000 / 10, OLDEST_DRIVER);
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
        gpu_count = gpu_count < LDR_MAX_GPUS ? gpu_count : LDR_MAX_GPUS;
        return LDR_OK;
    }
    ldr_error_set(error, LDR_ERROR_DEVICE, "the NVIDIA driver cannot start CUDA");
    append_result(result, error);
    /* This is the driver's answer when another library started it before a fork. */
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        ldr_error_append(error, ". The usual cause is that " FORK_MESSAGE);
    return LDR_ERROR_DEVICE;
}

/* A driver that has started is never unloaded: it runs threads of its own. One that could not
 * start is, because it would give the same answer for as long as it stays loaded. */
static ldr_status load_driver(ldr_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "no NVIDIA driver is installed, so there is no CUDA GPU (%s)", dlerror());
    ldr_status status = check_version(library, error);
    if (status == LDR_OK)
        status = find_calls(library, error);
    if (status == LDR_OK)
        status = count_gpus(error);
    if (status != LDR_OK) {
        dlclose(library);
        return status;
    }
    for (int ordinal = 0; ordinal < gpu_count; ordinal++)
        pthread_mutex_init(&gpus[ordinal].lock, NULL);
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

/* As 10 * major + minor; 0 if the driver does not say. It needs no context. */
static int architecture_of(int ordinal) {
    CUdevice device = 0;
    int major = 0, minor = 0;
    if (find_device(ordinal, &device, NULL) != LDR_OK ||
        ldr_cuda.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                      device) != CUDA_SUCCESS ||
        ldr_cuda.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                      device) != CUDA_SUCCESS)
        return 0;
    return 10 * major + minor;
}

static ldr_status check_architecture(int ordinal, ldr_error *error) {
    int architecture = architecture_of(ordinal);
    if (architecture == 0 || architecture >= LDR_CUDA_OLDEST_GPU)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_DEVICE,
                    "cuda:%d is too old: its compute capability is %d.%d, and this loader was "
                    "built for %d.%d and later. Build with a CUDA Toolkit that supports it, and "
                    "list it in LOADER_CUDA_ARCHITECTURES",
                    ordinal, architecture / 10, architecture % 10, LDR_CUDA_OLDEST_GPU / 10,
                    LDR_CUDA_OLDEST_GPU % 10);
}

bool ldr_gpu_is_too_old(int device) {
    return check_ordinal(device, NULL) == LDR_OK && check_architecture(device, NULL) != LDR_OK;
}

/* Assembled code needs a driver of the toolkit's major version, and a GPU that it was built for.
 * Otherwise the driver compiles the PTX, and keeps the result in its cache. Asking for the function
 * also loads its code, so free memory is measured with the code there. */
static ldr_status load_kernel(ldr_gpu *gpu, ldr_error *error) {
    CUresult result = CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (driver_version / 1000 >= CUDA_VERSION / 1000)
        result = ldr_cuda.cuModuleLoadData(&gpu->module, ldr_cuda_image);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU)
        result = ldr_cuda.cuModuleLoadData(&gpu->module, ldr_cuda_ptx);
    if (result == CUDA_SUCCESS) {
        result = ldr_cuda.cuModuleGetFunction(&gpu->copy_kernel, gpu->module, LDR_CUDA_KERNEL_NAME);
        if (result != CUDA_SUCCESS)
            ldr_cuda.cuModuleUnload(gpu->module);
    }
    return ldr_cuda_check(result, gpu->ordinal, "load the copy kernel", error);
}

/* While any thread captures a graph, as PyTorch does, an allocation or a wait in another thread
 * ends that capture, unless the other thread is in the relaxed mode. */
static ldr_status push_context(const ldr_gpu *gpu, ldr_error *error) {
    LDR_TRY(ldr_cuda_check(ldr_cuda.cuCtxPushCurrent_v2(gpu->context), gpu->ordinal,
                           "enter its context", error));
    if (depth++ == 0) {
        callers_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        ldr_cuda.cuThreadExchangeStreamCaptureMode(&callers_mode);
    }
    return LDR_OK;
}

void ldr_gpu_leave(void) {
    CUcontext popped = NULL;
    if (--depth == 0)
        ldr_cuda.cuThreadExchangeStreamCaptureMode(&callers_mode);
    ldr_cuda.cuCtxPopCurrent_v2(&popped);
}

static ldr_status retain_context(ldr_gpu *gpu, ldr_error *error) {
    int mode = CU_COMPUTEMODE_DEFAULT;
    CUresult result = ldr_cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);
    if (result == CUDA_SUCCESS)
        return LDR_OK;
    ldr_status status = ldr_cuda_check(result, gpu->ordinal, "open a context", error);
    ldr_cuda.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, gpu->device);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        ldr_error_append(error, ". The GPU is full");
    else if (mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS)
        ldr_error_append(error, ". The GPU is in exclusive mode, and another process has it");
    else if (mode == CU_COMPUTEMODE_PROHIBITED)
        ldr_error_append(error, ". The GPU's compute mode is prohibited");
    return status;
}

/* With the entry's lock held. */
static ldr_status open_gpu(int ordinal, ldr_error *error) {
    ldr_gpu *gpu = &gpus[ordinal].gpu;
    if (gpus[ordinal].open)
        return LDR_OK;
    gpu->ordinal = ordinal;
    LDR_TRY(find_device(ordinal, &gpu->device, error));
    LDR_TRY(check_architecture(ordinal, error));
    LDR_TRY(retain_context(gpu, error));
    ldr_status status = push_context(gpu, error);
    if (status == LDR_OK) {
        status = load_kernel(gpu, error);
        ldr_gpu_leave();
    }
    gpus[ordinal].open = status == LDR_OK;
    if (status != LDR_OK)
        ldr_cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    return status;
}

ldr_status ldr_gpu_enter(int ordinal, const ldr_gpu **gpu, ldr_error *error) {
    LDR_TRY(check_ordinal(ordinal, error));
    gpu_entry *entry = &gpus[ordinal];
    if (!entry->used) {
        pthread_mutex_lock(&entry->lock);
        ldr_status status = open_gpu(ordinal, error);
        entry->used = status == LDR_OK;
        pthread_mutex_unlock(&entry->lock);
        LDR_TRY(status);
    }
    if (gpu)
        *gpu = &entry->gpu;
    return push_context(&entry->gpu, error);
}

static ldr_status measure_gpu(int ordinal, uint64_t *bytes, ldr_error *error) {
    size_t free_bytes = 0, total = 0;
    LDR_TRY(open_gpu(ordinal, error));
    LDR_TRY(push_context(&gpus[ordinal].gpu, error));
    CUresult result = ldr_cuda.cuMemGetInfo_v2(&free_bytes, &total);
    ldr_gpu_leave();
    *bytes = free_bytes;
    return ldr_cuda_check(result, ordinal, "measure free memory", error);
}

ldr_status ldr_gpu_free_bytes(int device, uint64_t *bytes, ldr_error *error) {
    LDR_TRY(check_ordinal(device, error));
    pthread_mutex_lock(&gpus[device].lock);
    ldr_status status = measure_gpu(device, bytes, error);
    pthread_mutex_unlock(&gpus[device].lock);
    return status;
}

bool ldr_gpu_is_open_and_unused(int device) {
    return gpus[device].open && !gpus[device].used && started_in == getpid();
}

void ldr_gpu_close_unused(int device) {
    gpu_entry *entry = &gpus[device];
    pthread_mutex_lock(&entry->lock);
    if (ldr_gpu_is_open_and_unused(device)) {
        /* The context outlives this release if the embedding program has retained it too. */
        if (push_context(&entry->gpu, NULL) == LDR_OK) {
            ldr_cuda.cuModuleUnload(entry->gpu.module);
            ldr_gpu_leave();
        }
        ldr_cuda.cuDevicePrimaryCtxRelease_v2(entry->gpu.device);
        entry->open = false;
    }
    pthread_mutex_unlock(&entry->lock);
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
