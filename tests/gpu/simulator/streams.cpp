/* Streams, events and copies. Work runs as late as is legal, so a missing wait shows as
 * wrong bytes. */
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

void enqueue(CUcontext context, CUstream stream, std::function<void()> work) {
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
    driver().counters["captures broken"] += call.context->capturing;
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

struct Upload {
    CUdeviceptr to;
    const char *from;
    size_t width, height, to_pitch, from_pitch;
};

/* Pinned memory is read when the copy runs. A copy of pageable memory blocks until it has run. */
static void enqueue_upload(CUcontext context, CUstream stream, const Upload &copy) {
    size_t read = (copy.height - 1) * copy.from_pitch + copy.width;
    size_t written = (copy.height - 1) * copy.to_pitch + copy.width;
    bool pinned = is_pinned(context, copy.from, read);
    mapping_for(context, copy.to, written, true);
    count_on(context, "uploads", 1);
    count_on(context, "bytes uploaded", copy.width * copy.height);
    count_on(context, "pageable bytes", pinned ? 0 : copy.width * copy.height);
    enqueue(context, stream, [=] {
        REQUIRE(!pinned || is_pinned(context, copy.from, read),
                "memory was unpinned under a queued copy");
        char *to = backing_of(context, copy.to, written, true);
        for (size_t row = 0; row < copy.height; row++)
            memcpy(to + row * copy.to_pitch, copy.from + row * copy.from_pitch, copy.width);
    });
    if (!pinned)
        run_until(*stream, UINT64_MAX);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    enqueue_upload(call.context, stream, {to, (const char *)from, bytes, 1, 0, 0});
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
    enqueue_upload(call.context, stream,
                   {copy->dstDevice, (const char *)copy->srcHost, copy->WidthInBytes, copy->Height,
                    copy->dstPitch, copy->srcPitch});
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

/* Only pageable destinations are simulated, so it blocks. */
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT();
    run_until(stream_in(call.context, stream), UINT64_MAX);
    memcpy(to, backing_of(call.context, from, bytes, false), bytes);
    return CUDA_SUCCESS;
}

/* This runs in the default stream, which does not wait for non-blocking ones. */
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    IN_CONTEXT();
    run_streams(call.context, true);
    memcpy(to, backing_of(call.context, from, bytes, false), bytes);
    return CUDA_SUCCESS;
}
