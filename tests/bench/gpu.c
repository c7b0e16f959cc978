/* The GPU's limit. tests/gpu/speed.c times the kernel alone. */
#include "tests/bench/bench.h"

#ifdef BENCH_CUDA
#include "host/device/cuda/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYTES = 128 << 20, REPEATS = 16 };

static void check(CUresult result) {
    ldr_error error;
    if (ldr_cuda_check(result, 0, "run the benchmark", &error) != LDR_OK)
        die("%s", error.message);
}

static double time_uploads(CUdeviceptr to, const void *pinned, CUstream stream, int repeats) {
    double start = now();
    for (int i = 0; i < repeats; i++)
        check(ldr_cuda.cuMemcpyHtoDAsync_v2(to, pinned, BYTES, stream));
    check(ldr_cuda.cuStreamSynchronize(stream));
    return now() - start;
}

measurement run_pinned_upload(const void *unused) {
    (void)unused;
    const ldr_gpu *gpu;
    CUstream stream;
    CUdeviceptr to;
    ldr_error error;
    char name[256], *pinned = aligned_alloc(1 << 16, BYTES);
    if (!pinned)
        die("out of memory");
    if (ldr_gpu_enter(0, &gpu, &error) != LDR_OK)
        die("%s", error.message);
    check(ldr_cuda.cuDeviceGetName(name, sizeof name, gpu->device));
    fprintf(stderr, "cuda:0 is %s\n", name);
    memset(pinned, 1, BYTES);
    check(ldr_cuda.cuMemHostRegister_v2(pinned, BYTES, 0));
    check(ldr_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(ldr_cuda.cuMemAlloc_v2(&to, BYTES));
    time_uploads(to, pinned, stream, 1);
    double seconds = time_uploads(to, pinned, stream, REPEATS);
    check(ldr_cuda.cuMemFree_v2(to));
    check(ldr_cuda.cuStreamDestroy_v2(stream));
    check(ldr_cuda.cuMemHostUnregister(pinned));
    free(pinned);
    ldr_gpu_leave();
    return (measurement){.seconds = seconds, .bytes = (uint64_t)BYTES * REPEATS};
}
#else
measurement run_pinned_upload(const void *unused) {
    (void)unused;
    die("this build has no CUDA");
}
#endif
