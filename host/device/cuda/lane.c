#include "host/device/cuda/lane.h"

#include "host/base/checked.h"
#include "kernels/cuda/batch.h"

#include <inttypes.h>

/* Gaps between sources are uploaded too if they are smaller than this: a call costs as much. */
#define GRANULE_BYTES ((size_t)32 << 10)
#define GRANULES (LDR_MAX_SLOT_BYTES / GRANULE_BYTES)
/* Keeps a full batch within the 2^31 blocks of a grid. */
#define MAX_JOB_TILES ((uint64_t)1 << 24)
/* CU_DEVICE_ATTRIBUTE_MAX_PITCH of every GPU that CUDA supports. */
#define MAX_PITCH_BYTES ((size_t)INT32_MAX)

_Static_assert(sizeof(ldr_cuda_batch) <= 4096, "older GPUs take 4 KiB of kernel arguments");

/* The next launch, as it fills. */
typedef struct launch {
    const ldr_lane *lane;
    const char *first_staged; /* the host byte that lies at lane->sources */
    ldr_cuda_batch batch;
    uint32_t job_count, tile_count;
    size_t factor_bytes;
    ldr_error *error;
} launch;

static bool is_row_major(const ldr_copy *copy, ldr_strides strides) {
    return (copy->columns == 1 || strides.column == 1) &&
           (copy->rows == 1 || strides.row == copy->columns);
}

static bool is_contiguous(const ldr_copy *copy) {
    return is_row_major(copy, copy->source_strides) &&
           is_row_major(copy, copy->destination_strides);
}

static bool is_plain(const ldr_copy *copy) {
    ldr_copy other_way = ldr_copy_swapped(copy);
    return copy->source_type == copy->destination_type && copy->update.rank == 0 &&
           (is_contiguous(copy) || is_contiguous(&other_way));
}

static ldr_copy rows_of(const ldr_copy *copy, int64_t first, int64_t count) {
    return ldr_copy_part(copy, first, count, 0, copy->columns);
}

static bool runs_down_rows(const ldr_copy *copy, ldr_strides strides) {
    return copy->rows > 1 && (copy->columns == 1 || strides.row < strides.column);
}

static uint64_t tiles_of(const ldr_copy *copy) {
    return ldr_divide_up((uint64_t)copy->rows, LDR_CUDA_TILE) *
           ldr_divide_up((uint64_t)copy->columns, LDR_CUDA_TILE);
}

/* Gains count as one more rank. */
static uint64_t factor_bytes_of(const ldr_copy *copy) {
    if (copy->update.rank == 0)
        return 0;
    return (uint64_t)((copy->update.rank + 1) * (copy->rows + copy->columns)) * sizeof(float);
}

static ldr_status upload(const ldr_lane *lane, CUdeviceptr to, const void *from, size_t bytes,
                         ldr_error *error) {
    return ldr_cuda_check(ldr_cuda.cuMemcpyHtoDAsync_v2(to, from, bytes, lane->stream),
                          lane->gpu->ordinal, "upload", error);
}

static ldr_status flush(launch *next) {
    if (next->job_count == 0)
        return LDR_OK;
    /* The driver copies the argument during the call, so the batch can be filled again at once. */
    void *arguments[] = {&next->batch};
    const ldr_lane *lane = next->lane;
    CUresult result =
        ldr_cuda.cuLaunchKernel(lane->gpu->copy_kernel, next->tile_count, 1, 1, LDR_CUDA_THREADS, 1,
                                1, 0, lane->stream, arguments, NULL);
    next->job_count = next->tile_count = 0;
    next->factor_bytes = 0;
    return ldr_cuda_check(result, lane->gpu->ordinal, "launch the copy kernel", next->error);
}

/* Packs `count` runs of `length` floats, `pitch` apart, into the lane's factors. */
static ldr_status stage_floats(launch *next, const float *floats, int64_t length, int64_t count,
                               int64_t pitch, uint64_t *address) {
    if (!floats)
        return LDR_OK;
    const ldr_lane *lane = next->lane;
    size_t width = (size_t)length * sizeof(float), pitch_bytes = (size_t)pitch * sizeof(float);
    *address = lane->factors + next->factor_bytes;
    next->factor_bytes += width * (size_t)count;
    if (count == 1 || pitch == length)
        return upload(lane, *address, floats, width * (size_t)count, next->error);
    if (pitch < length || pitch_bytes > MAX_PITCH_BYTES) {
        for (int64_t k = 0; k < count; k++)
            LDR_TRY(
                upload(lane, *address + (size_t)k * width, floats + k * pitch, width, next->error));
        return LDR_OK;
    }
    CUDA_MEMCPY2D rectangle = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                               .srcHost = floats,
                               .srcPitch = pitch_bytes,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = *address,
                               .dstPitch = width,
                               .WidthInBytes = width,
                               .Height = (size_t)count};
    return ldr_cuda_check(ldr_cuda.cuMemcpy2DAsync_v2(&rectangle, lane->stream), lane->gpu->ordinal,
                          "upload an adapter", next->error);
}

static ldr_status stage_update(launch *next, const ldr_copy *copy, ldr_cuda_job *job) {
    const ldr_update *update = &copy->update;
    job->rank = (uint32_t)update->rank;
    job->scale = update->scale;
    LDR_TRY(stage_floats(next, update->row_factors, copy->rows, update->rank, update->row_pitch,
                         &job->row_factors));
    LDR_TRY(stage_floats(next, update->column_factors, copy->columns, update->rank,
                         update->column_pitch, &job->column_factors));
    LDR_TRY(stage_floats(next, update->row_gains, copy->rows, 1, 0, &job->row_gains));
    return stage_floats(next, update->column_gains, copy->columns, 1, 0, &job->column_gains);
}

static ldr_strides in_bytes(ldr_strides strides, ldr_element type) {
    return (ldr_strides){strides.row * ldr_element_bytes(type),
                         strides.column * ldr_element_bytes(type)};
}

/* For a copy that fits an empty launch. */
static ldr_status add_job(launch *next, ldr_copy copy, size_t target) {
    if (runs_down_rows(&copy, copy.source_strides))
        copy = ldr_copy_swapped(&copy);
    if (next->job_count == LDR_CUDA_BATCH_JOBS ||
        next->factor_bytes + factor_bytes_of(&copy) > LDR_LANE_FACTOR_BYTES)
        LDR_TRY(flush(next));
    ldr_cuda_job *job = &next->batch.jobs[next->job_count];
    *job = (ldr_cuda_job){
        .source = next->lane->sources + (uint64_t)((const char *)copy.source - next->first_staged),
        .destination = ldr_cuda_address(copy.destination),
        .rows = copy.rows,
        .columns = copy.columns,
        .source_steps = in_bytes(copy.source_strides, copy.source_type),
        .destination_steps = in_bytes(copy.destination_strides, copy.destination_type),
        .target = (uint32_t)target,
        .source_type = (uint8_t)copy.source_type,
        .destination_type = (uint8_t)copy.destination_type,
        .flags = runs_down_rows(&copy, copy.destination_strides) ? LDR_JOB_TRANSPOSES : 0,
    };
    next->tile_count += (uint32_t)tiles_of(&copy);
    next->batch.tile_ends[next->job_count++] = next->tile_count;
    return copy.update.rank > 0 ? stage_update(next, &copy, job) : LDR_OK;
}

/* Halves the longer side until the factors fit the staging and the tiles fit a grid. */
static ldr_status add_in_pieces(launch *next, ldr_copy copy, size_t target) {
    if (factor_bytes_of(&copy) <= LDR_LANE_FACTOR_BYTES && tiles_of(&copy) <= MAX_JOB_TILES)
        return add_job(next, copy, target);
    if (copy.rows < copy.columns)
        return add_in_pieces(next, ldr_copy_swapped(&copy), target);
    if (copy.rows == 1)
        return ldr_fail(next->error, LDR_ERROR_MODEL,
                        "an adapter of rank %" PRId64 " is too large to merge on a GPU",
                        copy.update.rank);
    int64_t half = copy.rows / 2;
    if (half > LDR_CUDA_TILE)
        half -= half % LDR_CUDA_TILE;
    LDR_TRY(add_in_pieces(next, rows_of(&copy, 0, half), target));
    return add_in_pieces(next, rows_of(&copy, half, copy.rows - half), target);
}

/* A single column would fill a sliver of each tile, so it is folded into full rows and a rest. */
static ldr_status add_column(launch *next, const ldr_copy *copy, size_t target) {
    int64_t rest = copy->rows % LDR_CUDA_TILE;
    ldr_copy folded = *copy;
    folded.rows = copy->rows / LDR_CUDA_TILE;
    folded.columns = LDR_CUDA_TILE;
    folded.source_strides.column = copy->source_strides.row;
    folded.source_strides.row *= LDR_CUDA_TILE;
    folded.destination_strides.column = copy->destination_strides.row;
    folded.destination_strides.row *= LDR_CUDA_TILE;
    if (folded.rows > 0)
        LDR_TRY(add_in_pieces(next, folded, target));
    return rest ? add_job(next, rows_of(copy, copy->rows - rest, rest), target) : LDR_OK;
}

static ldr_status add_copy(launch *next, ldr_copy copy, size_t target) {
    if (copy.update.rank > 0)
        return add_in_pieces(next, copy, target);
    if (is_contiguous(&copy)) {
        copy.rows *= copy.columns;
        copy.columns = 1;
        copy.source_strides.row = copy.destination_strides.row = 1;
    } else if (copy.rows == 1) {
        copy = ldr_copy_swapped(&copy);
    }
    return copy.columns == 1 ? add_column(next, &copy, target) : add_in_pieces(next, copy, target);
}

/* The kernel's tiles hold 32 bits an element, so wider bits move as two interleaved halves. */
static ldr_status add_upload(launch *next, const ldr_upload *item) {
    ldr_copy copy = item->copy;
    if (copy.source_type != copy.destination_type || copy.update.rank > 0 ||
        ldr_element_bytes(copy.source_type) <= (int64_t)sizeof(uint32_t))
        return add_copy(next, copy, item->target);
    copy.source_type = copy.destination_type = LDR_ELEMENT_BITS32;
    copy.source_strides.row *= 2;
    copy.source_strides.column *= 2;
    copy.destination_strides.row *= 2;
    copy.destination_strides.column *= 2;
    LDR_TRY(add_copy(next, copy, item->target));
    copy.source = (const char *)copy.source + sizeof(uint32_t);
    copy.destination = (char *)copy.destination + sizeof(uint32_t);
    return add_copy(next, copy, item->target);
}

static bool needs_kernel(const ldr_lane *lane, const ldr_upload *item) {
    return item->device == lane->gpu->ordinal && !is_plain(&item->copy);
}

/* Uploads what the kernels read, each byte once. The first byte lands on an aligned address, which
 * aligns the tensors of a file whose header has an odd length. */
static ldr_status stage_sources(launch *next, const char *slot, const ldr_upload *uploads,
                                size_t count) {
    bool needed[GRANULES + 1] = {false};
    size_t low = SIZE_MAX, high = 0;
    for (size_t i = 0; i < count; i++) {
        if (!needs_kernel(next->lane, &uploads[i]))
            continue;
        size_t start = (size_t)((const char *)uploads[i].copy.source - slot);
        size_t end = start + ldr_source_span(&uploads[i].copy);
        low = LDR_MIN(low, start);
        high = LDR_MAX(high, end);
        for (size_t granule = start / GRANULE_BYTES; granule * GRANULE_BYTES < end; granule++)
            needed[granule] = true;
    }
    next->first_staged = high > 0 ? slot + low : slot;
    for (size_t granule = 0; granule < GRANULES; granule++) {
        if (!needed[granule])
            continue;
        size_t start = LDR_MAX(granule * GRANULE_BYTES, low);
        while (needed[granule])
            granule++;
        size_t end = LDR_MIN(granule * GRANULE_BYTES, high);
        LDR_TRY(upload(next->lane, next->lane->sources + (start - low), slot + start, end - start,
                       next->error));
    }
    return LDR_OK;
}

ldr_status ldr_lane_queue(const ldr_lane *lane, const char *slot, const ldr_upload *uploads,
                          size_t count, ldr_error *error) {
    launch next = {.lane = lane, .batch.overflow_flags = lane->overflow_flags, .error = error};
    LDR_TRY(stage_sources(&next, slot, uploads, count));
    for (const ldr_upload *item = uploads; item < uploads + count; item++) {
        if (needs_kernel(lane, item))
            LDR_TRY(add_upload(&next, item));
        else if (item->device == lane->gpu->ordinal)
            LDR_TRY(upload(lane, ldr_cuda_address(item->copy.destination), item->copy.source,
                           ldr_source_span(&item->copy), error));
    }
    return flush(&next);
}
