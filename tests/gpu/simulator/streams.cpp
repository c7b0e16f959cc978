/* Streams, events, copies and launches. Work runs as late as is legal, so a missing wait shows as
 * wrong bytes. */
#include "kernels/cuda/batch.h"
#include "tests/gpu/simulator/simulator.hpp"

#include <cstring>

CUstream_st &stream_in(CUcontext context, CUstream stream) {
    REQUIRE(driver().streams.count(stream) && !stream->destroyed,
            "a stream is destroyed, unknown, or the default one, which is not simulated");
    REQUIRE(stream->context == context, "a stream of cuda:%d is used in the context of cuda:%d",
            stream->context->ordinal, context->ordinal);
    return *stream;
}

static CUevent_st &event_in(CUcontext context, CUevent event) {
    REQUIRE(driver().events.count(event) && event->context == context,
            "an event is destroyed, unknown, or of another context");
    return *event;
}

static void run_until(CUstream_st &stream, uint64_t position) {
    for (; stream.completed < position && !stream.work.empty(); stream.completed++) {
        stream.work.front()();
        stream.work.pop_front();
    }
}

void run_streams(CUcontext context, bool blocking_only) {
    for (auto &entry : driver().streams)
        if (entry.second->context == context && (entry.second->blocking || !blocking_only))
            run_until(*entry.second, UINT64_MAX);
}

static void enqueue(CUcontext context, CUstream stream, std::function<void()> work) {
    if (!context->lost)
        stream_in(context, stream).work.push_back(std::move(work));
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags) {
    ALLOCATING();
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, "cuStreamCreate with unknown flags");
    auto created = std::make_shared<CUstream_st>();
    created->context = call.context;
    created->blocking = flags == CU_STREAM_DEFAULT;
    *stream = created.get();
    driver().streams[*stream] = created;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ALWAYS_RUNS(true);
    stream_in(call.context, stream).destroyed = true;
    if (stream->work.empty())
        driver().streams.erase(stream);
    return call.result;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ALWAYS_RUNS(true);
    run_until(stream_in(call.context, stream), UINT64_MAX);
    return call.result;
}

CUresult cuCtxSynchronize() {
    ALWAYS_RUNS(true);
    run_streams(call.context, false);
    return call.result;
}

CUresult cuEventCreate(CUevent *event, unsigned int flags) {
    ALLOCATING();
    REQUIRE(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)),
            "cuEventCreate with unknown flags");
    auto created = std::make_unique<CUevent_st>();
    created->context = call.context;
    *event = created.get();
    driver().events[*event] = std::move(created);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    ALWAYS_RUNS(true);
    driver().events.erase(&event_in(call.context, event));
    return call.result;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT();
    CUstream_st &recorded = stream_in(call.context, stream);
    event_in(call.context, event).stream = driver().streams[stream];
    event->position = recorded.completed + recorded.work.size();
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ALWAYS_RUNS(true);
    if (event_in(call.context, event).stream)
        run_until(*event->stream, event->position);
    return call.result;
}

static bool is_pinned(CUcontext context, const void *memory, size_t bytes) {
    auto start = (uintptr_t)memory;
    for (const auto &pin : driver().pins) {
        if (start - pin.first >= pin.second.bytes)
            continue;
        REQUIRE(start + bytes <= pin.first + pin.second.bytes, "a copy runs out of pinned memory");
        return !pin.second.only_for || pin.second.only_for == context;
    }
    return false;
}

/* Pinned memory is read when the copy runs, and pageable memory during the call. */
static void enqueue_upload(CUcontext context, CUstream stream, CUdeviceptr to, const void *from,
                           size_t bytes) {
    mapping_for(context, to, bytes, true);
    driver().counters["bytes uploaded"] += (long)bytes;
    if (is_pinned(context, from, bytes)) {
        enqueue(context, stream, [=] {
            REQUIRE(is_pinned(context, from, bytes), "memory was unpinned under a queued copy");
            memcpy(backing_of(context, to, bytes, true), from, bytes);
        });
        return;
    }
    enqueue(context, stream, [=, staged = std::string((const char *)from, bytes)] {
        staged.copy(backing_of(context, to, bytes, true), bytes);
    });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    enqueue_upload(call.context, stream, to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *copy, CUstream stream) {
    IN_CONTEXT();
    REQUIRE(copy->srcMemoryType == CU_MEMORYTYPE_HOST &&
                copy->dstMemoryType == CU_MEMORYTYPE_DEVICE &&
                !(copy->srcXInBytes | copy->srcY | copy->dstXInBytes | copy->dstY),
            "only 2D uploads from the origin are simulated");
    REQUIRE(std::min(copy->srcPitch, copy->dstPitch) >= copy->WidthInBytes &&
                std::max(copy->srcPitch, copy->dstPitch) <= INT32_MAX,
            "a pitch is below the width or above the limit");
    for (size_t row = 0; row < copy->Height; row++)
        enqueue_upload(call.context, stream, copy->dstDevice + row * copy->dstPitch,
                       (const char *)copy->srcHost + row * copy->srcPitch, copy->WidthInBytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    enqueue(call.context, stream, [=, context = call.context] {
        memcpy(backing_of(context, to, bytes, true), backing_of(context, from, bytes, false),
               bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    enqueue(call.context, stream, [=, context = call.context] {
        memset(backing_of(context, to, bytes, true), value, bytes);
    });
    return CUDA_SUCCESS;
}

/* This runs in the default stream, which does not wait for non-blocking ones. */
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    IN_CONTEXT();
    run_streams(call.context, true);
    memcpy(to, backing_of(call.context, from, bytes, false), bytes);
    return CUDA_SUCCESS;
}

/* A context has one module with one function, and its address stands for both. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ALLOCATING();
    struct {
        uint32_t magic;
        uint16_t version, header_bytes;
        uint64_t bytes;
    } header;
    memcpy(&header, image, sizeof header);
    REQUIRE(header.magic == 0xBA55ED50 && (uintptr_t)image % 8 == 0, "no aligned fatbin is given");
    REQUIRE(memmem(image, header.header_bytes + header.bytes, LDR_CUDA_KERNEL_NAME,
                   sizeof LDR_CUDA_KERNEL_NAME),
            "the fatbin lacks the kernel");
    *module = (CUmodule)call.context;
    return CUDA_SUCCESS;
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
    enqueue(call.context, stream, kernel_launch(call.context, blocks, threads, arguments[0]));
    return CUDA_SUCCESS;
}
