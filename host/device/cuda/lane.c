#include "host/device/cuda/lane.h"

#include "host/base/checked.h"
#include "kernels/cuda/batch.h"

#include <stdlib.h>

/* A gap is uploaded too if it is at most this share of the bytes beside it. */
#define GAP_SHARE 32
/* A copy engine is slower with runs this close together than with the gaps between them. */
#define MIN_PITCH_BYTES 64
/* Keeps a full batch within the 2^31 blocks of a grid. */
#define MAX_JOB_TILES ((uint64_t)1 << 24)

_Static_assert(sizeof(ldr_cuda_batch) <= 4096, "older GPUs take 4 KiB of kernel arguments");

/* The next launch, as it fills. */
typedef struct launch {
    const ldr_lane *lane;
    const char *first_staged; /* the host byte that lies at lane->sources */
    ldr_cuda_batch batch;
    uint32_t job_count, tile_count;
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
    return ldr_cuda_check(result, lane->gpu->ordinal, "launch the copy kernel", next->error);
}

static ldr_strides in_bytes(ldr_strides strides, ldr_element type) {
    return (ldr_strides){strides.row * ldr_element_bytes(type),
                         strides.column * ldr_element_bytes(type)};
}

/* For a copy that fits an empty launch. */
static ldr_status add_job(launch *next, ldr_copy copy, size_t target) {
    if (runs_down_rows(&copy, copy.source_strides))
        copy = ldr_copy_swapped(&copy);
    if (next->job_count == LDR_CUDA_BATCH_JOBS)
        LDR_TRY(flush(next));
    ldr_cuda_job *job = &next->batch.jobs[next->job_count];
    *job = (ldr_cuda_job){
        .source = next->lane->sources + (uint64_t)((const char *)copy.source - next->first_staged),
        .destination = ldr_cuda_address(copy.destination),
        .rows = copy.rows,
        .columns = copy.columns,
        .source_steps = in_bytes(copy.source_strides, copy.source_type),
        .destination_steps = in_bytes(copy.destination_strides, copy.destination_type),
        .row_factors = ldr_cuda_address(copy.update.row_factors),
        .column_factors = ldr_cuda_address(copy.update.column_factors),
        .row_gains = ldr_cuda_address(copy.update.row_gains),
        .column_gains = ldr_cuda_address(copy.update.column_gains),
        .rank = (uint32_t)copy.update.rank,
        .row_pitch = (uint32_t)copy.update.row_pitch,
        .column_pitch = (uint32_t)copy.update.column_pitch,
        .scale = copy.update.scale,
        .target = (uint32_t)target,
        .source_type = (uint8_t)copy.source_type,
        .destination_type = (uint8_t)copy.destination_type,
        .flags = runs_down_rows(&copy, copy.destination_strides) ? LDR_JOB_TRANSPOSES : 0,
    };
    job->decoding = copy.decoding;
    if (copy.decoding.scales)
        job->scales = *copy.decoding.scales;
    next->tile_count += (uint32_t)tiles_of(&copy);
    next->batch.tile_ends[next->job_count++] = next->tile_count;
    return LDR_OK;
}

/* Halves the longer side until the tiles fit a grid. */
static ldr_status add_in_pieces(launch *next, ldr_copy copy, size_t target) {
    if (tiles_of(&copy) <= MAX_JOB_TILES)
        return add_job(next, copy, target);
    if (copy.rows < copy.columns)
        return add_in_pieces(next, ldr_copy_swapped(&copy), target);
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
    if (ldr_copy_needs_shape(&copy))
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

static ldr_region region_of(const char *slot, ldr_copy copy) {
    if (copy.columns > 1 && (copy.rows == 1 || runs_down_rows(&copy, copy.source_strides)))
        copy = ldr_copy_swapped(&copy);
    ldr_region region = {(size_t)((const char *)copy.source - slot), ldr_row_span(&copy),
                         (size_t)ldr_source_rows(&copy),
                         (size_t)in_bytes(copy.source_strides, copy.source_type).row};
    if (region.height == 1 || region.pitch <= MIN_PITCH_BYTES ||
        region.pitch <= region.width + region.width / GAP_SHARE)
        return (ldr_region){region.start, ldr_source_span(&copy), 1, 0};
    return region;
}

static size_t end_of(const ldr_region *region) {
    return region->start + (region->height - 1) * region->pitch + region->width;
}

/* Of two that start together, the wider comes first. */
static int by_start(const void *left, const void *right) {
    const ldr_region *a = left, *b = right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return (a->width < b->width) - (a->width > b->width);
}

/* Whether `region` holds a later one, or has been grown to. */
static bool absorb(ldr_region *region, const ldr_region *later) {
    size_t end = end_of(region);
    if (region->height > 1) {
        size_t offset = later->start - region->start, width = offset + later->width;
        if (later->pitch != region->pitch || later->height > region->height)
            return false;
        /* Weights whose columns alternate lie in nearly the same rectangle. */
        if (later->height == region->height && offset < region->width && width <= region->pitch)
            region->width = LDR_MAX(region->width, width);
        return width <= region->width;
    }
    if (later->height == 1 && later->start <= end + later->width / GAP_SHARE)
        region->width = LDR_MAX(end, end_of(later)) - region->start;
    return end_of(later) <= end_of(region);
}

static ldr_status upload_region(const launch *next, const char *slot, const ldr_region *region) {
    const ldr_lane *lane = next->lane;
    const char *from = slot + region->start;
    CUdeviceptr to = lane->sources + (uint64_t)(from - next->first_staged);
    if (region->height == 1)
        return upload(lane, to, from, region->width, next->error);
    CUDA_MEMCPY2D rectangle = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                               .srcHost = from,
                               .srcPitch = region->pitch,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = to,
                               .dstPitch = region->pitch,
                               .WidthInBytes = region->width,
                               .Height = region->height};
    return ldr_cuda_check(ldr_cuda.cuMemcpy2DAsync_v2(&rectangle, lane->stream), lane->gpu->ordinal,
                          "upload", next->error);
}

/* Uploads what this GPU's kernels read, and leaves out what only other ranks keep:
 *
 *     slot      | 0 | 1 | 2 | 3 |      staging of rank 1      | 1 |   |   |   |
 *               | 0 | 1 | 2 | 3 |                             | 1 |   |   |   |
 *
 * Bytes keep their distances, so copies keep their strides. The first lands on an aligned address,
 * which aligns the tensors of a file whose header has an odd length. */
static ldr_status stage_sources(ldr_lane *lane, launch *next, const char *slot,
                                const ldr_upload *uploads, size_t count) {
    lane->regions.count = 0;
    for (size_t i = 0; i < count; i++)
        if (needs_kernel(lane, &uploads[i]) &&
            !LDR_PUSH(&lane->regions, region_of(slot, uploads[i].copy)))
            return ldr_out_of_memory(next->error);
    if (lane->regions.count == 0)
        return LDR_OK;
    qsort(lane->regions.items, lane->regions.count, sizeof(ldr_region), by_start);
    ldr_region pending = lane->regions.items[0];
    next->first_staged = slot + pending.start;
    for (size_t i = 1; i < lane->regions.count; i++) {
        if (absorb(&pending, &lane->regions.items[i]))
            continue;
        LDR_TRY(upload_region(next, slot, &pending));
        pending = lane->regions.items[i];
    }
    return upload_region(next, slot, &pending);
}

ldr_status ldr_lane_queue(ldr_lane *lane, const char *slot, const ldr_upload *uploads, size_t count,
                          ldr_error *error) {
    launch next = {.lane = lane,
                   .first_staged = slot,
                   .batch.overflow_flags = lane->overflow_flags,
                   .error = error};
    LDR_TRY(stage_sources(lane, &next, slot, uploads, count));
    for (const ldr_upload *item = uploads; item < uploads + count; item++) {
        if (needs_kernel(lane, item))
            LDR_TRY(add_upload(&next, item));
        else if (item->device == lane->gpu->ordinal)
            LDR_TRY(upload(lane, ldr_cuda_address(item->copy.destination), item->copy.source,
                           ldr_source_span(&item->copy), error));
    }
    return flush(&next);
}
