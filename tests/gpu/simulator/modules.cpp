/* Loading and launching the kernel. A context has one module with one function, and its address
 * stands for both. */
#include "kernels/cuda/batch.h"
#include "tests/gpu/simulator/simulator.hpp"

#include <cstdlib>
#include <cstring>

constexpr uint32_t FATBIN_MAGIC = 0xBA55ED50;

struct FatbinHeader {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
};

struct FatbinEntry {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t bytes;
    uint32_t unused[3], architecture;
};

/* Assembled code runs on GPUs of its major architecture, from its minor one on. */
static CUresult check_fatbin(const char *image, int architecture) {
    FatbinHeader header;
    memcpy(&header, image, sizeof header);
    REQUIRE((uintptr_t)image % 8 == 0, "the fatbin is not aligned");
    const char *end = image + header.header_bytes + header.bytes;
    REQUIRE(memmem(image, end - image, LDR_CUDA_KERNEL_NAME, sizeof LDR_CUDA_KERNEL_NAME),
            "the fatbin lacks the kernel");
    if (driver_version() / 1000 < CUDA_VERSION / 1000)
        return CUDA_ERROR_INVALID_IMAGE;
    if (getenv("CUDA_FORCE_PTX_JIT"))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    FatbinEntry entry;
    for (const char *at = image + header.header_bytes; at < end;
         at += entry.header_bytes + entry.bytes) {
        memcpy(&entry, at, sizeof entry);
        int built_for = (int)entry.architecture;
        if (built_for / 10 == architecture / 10 && built_for <= architecture)
            return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
}

/* The driver of CUDA 12.0 compiles PTX up to 8.0, that of 13.1 up to 9.1, and so on. */
static CUresult check_ptx(const char *text, int architecture) {
    const char *version = strstr(text, "\n.version "), *target = strstr(text, "\n.target sm_");
    REQUIRE(version && target && strstr(text, ".entry " LDR_CUDA_KERNEL_NAME),
            "the image is neither a fatbin nor the kernel's PTX");
    char *dot = nullptr;
    long major = strtol(version + strlen("\n.version "), &dot, 10);
    if ((major + 4) * 1000 + strtol(dot + 1, nullptr, 10) * 10 > driver_version())
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    if (strtol(target + strlen("\n.target sm_"), nullptr, 10) > architecture)
        return CUDA_ERROR_INVALID_PTX;
    driver().counters["compilations"]++;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ALLOCATING();
    int architecture = driver().cards[call.context->physical].architecture;
    *module = (CUmodule)call.context;
    return memcmp(image, &FATBIN_MAGIC, sizeof FATBIN_MAGIC) == 0
               ? check_fatbin((const char *)image, architecture)
               : check_ptx((const char *)image, architecture);
}

CUresult cuModuleUnload(CUmodule module) {
    ALWAYS_RUNS(true);
    REQUIRE(module == (CUmodule)call.context, "a module is of another context");
    return call.result;
}

/* As with lazy loading, the code takes its memory only now. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ALLOCATING();
    REQUIRE(module == (CUmodule)call.context && strcmp(name, LDR_CUDA_KERNEL_NAME) == 0,
            "this context has no kernel %s", name);
    auto code = allocate_on(call.context->physical, GRANULARITY, false);
    if (!code)
        return CUDA_ERROR_OUT_OF_MEMORY;
    call.context->overhead.push_back(code);
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    IN_CONTEXT();
    REQUIRE(function == (CUfunction)call.context, "a kernel is launched in another context");
    REQUIRE(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && !shared_bytes && !extra,
            "only one-dimensional launches are simulated");
    REQUIRE(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= LDR_CUDA_THREADS,
            "a launch of %u blocks of %u threads is out of bounds", blocks, threads);
    count_on(call.context, "launches", 1);
    enqueue(call.context, stream, kernel_launch(call.context, blocks, threads, arguments[0]));
    return CUDA_SUCCESS;
}
