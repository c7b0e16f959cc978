#include "host/device/upload.h"

#include "host/base/checked.h"
#include "host/base/list.h"
#include "host/device/backend.h"
#include "host/device/cuda/lane.h"

#include <pthread.h>
#include <stdlib.h>

/* One lane's kernel runs while the other uploads. A slot always takes the same lane, so its latest
 * event also covers what was queued from it earlier. */
enum { LANES = 2, FLAGS_PER_WORD = 32, STAGING_ALIGNMENT = 256 };

#define FLAG_BYTES (2 * LDR_MIB)
#define MAX_TARGETS (FLAG_BYTES * 8)

_Static_assert(FLAG_BYTES + LANES * LDR_MAX_SLOT_BYTES + LDR_MAX_OPERAND_BYTES + 16 * LDR_MIB <=
                   LDR_GPU_STAGING_BYTES,
               "plans must leave room for the buffers and for the driver");

typedef struct slot_use {
    CUevent done;
    bool pending;
} slot_use;

/* What the uploader keeps on one GPU. */
typedef struct gpu_state {
    int device;
    bool in_run;
    ldr_block staging;
    ldr_lane lanes[LANES];
    pthread_mutex_t lane_locks[LANES];
    slot_use slots[];
} gpu_state;

struct ldr_uploader {
    char *ring;
    size_t slot_bytes, slot_count;
    LDR_LIST(gpu_state *) gpu_states;
    size_t target_count;
};

ldr_status ldr_uploader_new(void *ring, size_t slot_bytes, size_t slot_count,
                            ldr_uploader **uploader, ldr_error *error) {
    *uploader = NULL;
    if (slot_bytes == 0 || slot_bytes > LDR_MAX_SLOT_BYTES || slot_count == 0)
        return ldr_fail(error, LDR_ERROR_USAGE, "cannot upload from %zu slots of %zu bytes",
                        slot_count, slot_bytes);
    *uploader = malloc(sizeof **uploader);
    if (!*uploader)
        return ldr_out_of_memory(error);
    **uploader = (ldr_uploader){.ring = ring, .slot_bytes = slot_bytes, .slot_count = slot_count};
    return LDR_OK;
}

static void free_gpu_state(const ldr_uploader *uploader, gpu_state *place) {
    if (ldr_gpu_enter(place->device, NULL, NULL) == LDR_OK) {
        for (size_t i = 0; i < uploader->slot_count; i++)
            if (place->slots[i].done)
                ldr_cuda.cuEventDestroy_v2(place->slots[i].done);
        for (size_t i = 0; i < LANES; i++)
            if (place->lanes[i].stream)
                ldr_cuda.cuStreamDestroy_v2(place->lanes[i].stream);
        ldr_gpu_leave();
    }
    for (size_t i = 0; i < LANES; i++) {
        pthread_mutex_destroy(&place->lane_locks[i]);
        free(place->lanes[i].regions.items);
    }
    ldr_block_free_idle(&place->staging);
    free(place);
}

/* The streams do not wait for the default stream, where the embedding program may be busy. The
 * events sleep, because spinning would take a core from the readers. */
static CUresult create_streams_and_events(const ldr_uploader *uploader, gpu_state *place) {
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < LANES && result == CUDA_SUCCESS; i++) {
        CUstream stream = NULL;
        result = ldr_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
        place->lanes[i].stream = result == CUDA_SUCCESS ? stream : NULL;
    }
    for (size_t i = 0; i < uploader->slot_count && result == CUDA_SUCCESS; i++) {
        CUevent event = NULL;
        result = ldr_cuda.cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
        place->slots[i].done = result == CUDA_SUCCESS ? event : NULL;
    }
    return result;
}

static ldr_status equip_gpu(const ldr_uploader *uploader, gpu_state *place, ldr_error *error) {
    uint64_t lane_bytes = ldr_round_up(uploader->slot_bytes, STAGING_ALIGNMENT);
    LDR_TRY(ldr_block_allocate(place->device, FLAG_BYTES + LANES * lane_bytes, false,
                               &place->staging, error));
    const ldr_gpu *gpu = NULL;
    LDR_TRY(ldr_gpu_enter(place->device, &gpu, error));
    CUdeviceptr flags = ldr_cuda_address(place->staging.data);
    for (size_t i = 0; i < LANES; i++)
        place->lanes[i] = (ldr_lane){
            .gpu = gpu, .sources = flags + FLAG_BYTES + i * lane_bytes, .overflow_flags = flags};
    CUresult result = create_streams_and_events(uploader, place);
    ldr_gpu_leave();
    return ldr_cuda_check(result, place->device, "create streams and events", error);
}

static ldr_status add_gpu_state(ldr_uploader *uploader, int device, ldr_error *error) {
    gpu_state *place = calloc(1, sizeof *place + uploader->slot_count * sizeof(slot_use));
    if (!place)
        return ldr_out_of_memory(error);
    place->device = device;
    for (size_t i = 0; i < LANES; i++)
        pthread_mutex_init(&place->lane_locks[i], NULL);
    ldr_status status = equip_gpu(uploader, place, error);
    if (status == LDR_OK && !LDR_PUSH(&uploader->gpu_states, place))
        status = ldr_out_of_memory(error);
    if (status != LDR_OK)
        free_gpu_state(uploader, place);
    return status;
}

static gpu_state *find_gpu_state(const ldr_uploader *uploader, int device) {
    for (size_t i = 0; i < uploader->gpu_states.count; i++)
        if (uploader->gpu_states.items[i]->device == device)
            return uploader->gpu_states.items[i];
    return NULL;
}

static size_t flag_words(const ldr_uploader *uploader) {
    return ldr_divide_up(uploader->target_count, FLAGS_PER_WORD);
}

static ldr_status queue_zeros(const gpu_state *place, CUdeviceptr address, uint64_t bytes,
                              ldr_error *error) {
    if (bytes == 0)
        return LDR_OK;
    LDR_TRY(ldr_gpu_enter(place->device, NULL, error));
    CUresult result = ldr_cuda.cuMemsetD8Async(address, 0, bytes, place->lanes[0].stream);
    ldr_gpu_leave();
    return ldr_cuda_check(result, place->device, "write zeros", error);
}

/* Waits for every lane even if one has failed. */
static ldr_status drain(const ldr_uploader *uploader, gpu_state *place, ldr_error *error) {
    for (size_t i = 0; i < uploader->slot_count; i++)
        place->slots[i].pending = false;
    LDR_TRY(ldr_gpu_enter(place->device, NULL, error));
    CUresult first = CUDA_SUCCESS;
    for (size_t i = 0; i < LANES; i++) {
        CUresult result = ldr_cuda.cuStreamSynchronize(place->lanes[i].stream);
        first = first == CUDA_SUCCESS ? result : first;
    }
    ldr_gpu_leave();
    return ldr_cuda_check(first, place->device, "finish uploading", error);
}

ldr_status ldr_uploader_begin(ldr_uploader *uploader, const int *devices, size_t device_count,
                              size_t target_count, ldr_error *error) {
    if (target_count > MAX_TARGETS)
        return ldr_fail(error, LDR_ERROR_MODEL, "cannot load %zu tensors to GPUs; the most is %zu",
                        target_count, (size_t)MAX_TARGETS);
    uploader->target_count = target_count;
    for (size_t i = 0; i < uploader->gpu_states.count; i++)
        uploader->gpu_states.items[i]->in_run = false;
    for (size_t i = 0; i < device_count; i++) {
        if (!find_gpu_state(uploader, devices[i]))
            LDR_TRY(add_gpu_state(uploader, devices[i], error));
        gpu_state *place = find_gpu_state(uploader, devices[i]);
        LDR_TRY(queue_zeros(place, place->lanes[0].overflow_flags,
                            flag_words(uploader) * sizeof(uint32_t), error));
        /* The other lanes do not wait for the first, and must not set a flag before it is clear. */
        LDR_TRY(drain(uploader, place, error));
        place->in_run = true;
    }
    return LDR_OK;
}

static ldr_status check_in_run(const ldr_uploader *uploader, int device, ldr_error *error) {
    const gpu_state *place = find_gpu_state(uploader, device);
    if (!place || !place->in_run)
        return ldr_fail(error, LDR_ERROR_USAGE, "cuda:%d is not part of this run", device);
    return LDR_OK;
}

static ldr_status check_upload(const ldr_uploader *uploader, const char *slot,
                               const ldr_upload *item, ldr_error *error) {
    const ldr_copy *copy = &item->copy;
    uintptr_t offset = (uintptr_t)copy->source - (uintptr_t)slot;
    if (copy->rows < 1 || copy->columns < 1 || item->target >= uploader->target_count ||
        offset > uploader->slot_bytes || ldr_source_span(copy) > uploader->slot_bytes - offset)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "an upload is empty, reads outside its slot or has no target");
    return check_in_run(uploader, item->device, error);
}

static bool any_for(int device, const ldr_upload *uploads, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (uploads[i].device == device)
            return true;
    return false;
}

static ldr_status submit_to(gpu_state *place, size_t slot, const char *bytes,
                            const ldr_upload *uploads, size_t count, ldr_error *error) {
    ldr_lane *lane = &place->lanes[slot % LANES];
    LDR_TRY(ldr_gpu_enter(place->device, NULL, error));
    pthread_mutex_lock(&place->lane_locks[slot % LANES]);
    ldr_status status = ldr_lane_queue(lane, bytes, uploads, count, error);
    CUresult recorded = ldr_cuda.cuEventRecord(place->slots[slot].done, lane->stream);
    pthread_mutex_unlock(&place->lane_locks[slot % LANES]);
    ldr_gpu_leave();
    place->slots[slot].pending = true;
    LDR_TRY(status);
    return ldr_cuda_check(recorded, place->device, "record an event", error);
}

ldr_status ldr_uploader_submit(ldr_uploader *uploader, size_t slot, const ldr_upload *uploads,
                               size_t count, ldr_error *error) {
    const char *bytes = uploader->ring + slot * uploader->slot_bytes;
    for (size_t i = 0; i < count; i++)
        LDR_TRY(check_upload(uploader, bytes, &uploads[i], error));
    for (size_t i = 0; i < uploader->gpu_states.count; i++) {
        gpu_state *place = uploader->gpu_states.items[i];
        if (any_for(place->device, uploads, count))
            LDR_TRY(submit_to(place, slot, bytes, uploads, count, error));
    }
    return LDR_OK;
}

ldr_status ldr_uploader_reclaim(ldr_uploader *uploader, size_t slot, ldr_error *error) {
    for (size_t i = 0; i < uploader->gpu_states.count; i++) {
        gpu_state *place = uploader->gpu_states.items[i];
        if (!place->slots[slot].pending)
            continue;
        LDR_TRY(ldr_gpu_enter(place->device, NULL, error));
        CUresult result = ldr_cuda.cuEventSynchronize(place->slots[slot].done);
        ldr_gpu_leave();
        LDR_TRY(ldr_cuda_check(result, place->device, "finish an upload", error));
        place->slots[slot].pending = false;
    }
    return LDR_OK;
}

ldr_status ldr_uploader_zero(ldr_uploader *uploader, int device, void *destination, uint64_t bytes,
                             ldr_error *error) {
    LDR_TRY(check_in_run(uploader, device, error));
    return queue_zeros(find_gpu_state(uploader, device), ldr_cuda_address(destination), bytes,
                       error);
}

/* Not in the default stream, which would wait for the embedding program's work. */
static ldr_status read_words(const gpu_state *place, size_t first, size_t count, uint32_t *words,
                             ldr_error *error) {
    const ldr_lane *lane = &place->lanes[0];
    LDR_TRY(ldr_gpu_enter(place->device, NULL, error));
    CUresult result = ldr_cuda.cuMemcpyDtoHAsync_v2(
        words, lane->overflow_flags + first * sizeof *words, count * sizeof *words, lane->stream);
    if (result == CUDA_SUCCESS)
        result = ldr_cuda.cuStreamSynchronize(lane->stream);
    ldr_gpu_leave();
    return ldr_cuda_check(result, place->device, "copy to the host", error);
}

static ldr_status read_flags(const ldr_uploader *uploader, const gpu_state *place, bool *overflowed,
                             ldr_error *error) {
    uint32_t words[4096];
    for (size_t first = 0; first < flag_words(uploader); first += LDR_COUNT(words)) {
        size_t count = LDR_MIN(flag_words(uploader) - first, LDR_COUNT(words));
        LDR_TRY(read_words(place, first, count, words, error));
        for (size_t i = 0; i < count; i++)
            for (uint32_t word = words[i]; word; word &= word - 1)
                overflowed[(first + i) * FLAGS_PER_WORD + (size_t)__builtin_ctz(word)] = true;
    }
    return LDR_OK;
}

ldr_status ldr_uploader_wait(ldr_uploader *uploader, ldr_error *error) {
    ldr_status first = LDR_OK;
    for (size_t i = 0; i < uploader->gpu_states.count; i++) {
        gpu_state *place = uploader->gpu_states.items[i];
        ldr_status status =
            place->in_run ? drain(uploader, place, first == LDR_OK ? error : NULL) : LDR_OK;
        first = first == LDR_OK ? status : first;
    }
    return first;
}

ldr_status ldr_uploader_finish(ldr_uploader *uploader, bool *overflowed, ldr_error *error) {
    ldr_status status = ldr_uploader_wait(uploader, error);
    for (size_t i = 0; i < uploader->gpu_states.count; i++) {
        gpu_state *place = uploader->gpu_states.items[i];
        if (status == LDR_OK && place->in_run && overflowed)
            status = read_flags(uploader, place, overflowed, error);
        place->in_run = false;
    }
    return status;
}

void ldr_uploader_free(ldr_uploader *uploader) {
    if (!uploader)
        return;
    ldr_uploader_wait(uploader, NULL);
    for (size_t i = 0; i < uploader->gpu_states.count; i++)
        free_gpu_state(uploader, uploader->gpu_states.items[i]);
    free(uploader->gpu_states.items);
    free(uploader);
}
