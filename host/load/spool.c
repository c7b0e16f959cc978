#include "host/load/spool.h"

#include "host/base/checked.h"
#include "host/load/bands.h"
#include "host/storage/network.h"
#include "host/storage/staging.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* Less than this is cheaper to fetch again. Each range holds a descriptor. */
enum { MIN_RANGE_BYTES = 1 << 20, MAX_RANGES = 64 };

typedef struct ldr_spooled {
    const ldr_source *origin;
    uint64_t begin, end;
    bool wanted; /* by the present transfers */
    ldr_files files;
    ldr_source *copy;
} spooled;

/* Transfers whose bytes overlap. */
typedef struct cluster {
    ldr_transfer *transfers;
    size_t count;
    uint64_t begin, end, wanted;
    uint64_t row_step; /* how far to each side other bands of the same rows may lie */
} cluster;

typedef struct fetch {
    ldr_pipeline *pipeline;
    ldr_progress progress;
    const spooled *range;
    const char *path;
    int descriptor;
} fetch;

static ldr_status fetch_bands(void *context, const ldr_band *bands, size_t count,
                              ldr_error *error) {
    fetch *self = context;
    ldr_status status = LDR_OK;
    for (const ldr_band *band = bands; status == LDR_OK && band < bands + count; band++) {
        ldr_target target = {.data = band->data, .bytes = band->bytes, .device = LDR_HOST};
        ldr_transfer bytes = {.source = self->range->origin,
                              .source_offset = self->range->begin + band->offset,
                              .copy = ldr_copy_of_bytes(band->bytes)};
        ldr_transfers transfers = {0};
        status = LDR_PUSH(&transfers, bytes) ? ldr_pipeline_run(self->pipeline, &transfers, &target,
                                                                1, &self->progress, error)
                                             : ldr_out_of_memory(error);
        free(transfers.items);
    }
    return status;
}

static ldr_status write_band(void *context, const ldr_band *band, ldr_error *error) {
    const fetch *self = context;
    return ldr_write_all(self->descriptor, band->offset, band->data, band->bytes)
               ? LDR_OK
               : ldr_write_failure(self->path, error);
}

static ldr_status fill_range(ldr_spool *spool, spooled *range, fetch *job, ldr_error *error) {
    ldr_arena *arena = &range->files.arena;
    const char *folder = ldr_files_is_folder(&range->files, spool->place)
                             ? spool->place
                             : ldr_path_parent(arena, spool->place);
    char *path = folder ? ldr_arena_format(arena, "%s/.loader-spool-XXXXXX", folder) : NULL;
    if (!path)
        return ldr_out_of_memory(error);
    job->path = path;
    job->descriptor = mkostemp(path, O_CLOEXEC);
    if (job->descriptor < 0)
        return ldr_write_failure(folder, error);
    /* It has its size before it is opened, so that its name can go at once. */
    ldr_banded bytes = {0, range->end - range->begin, 1};
    ldr_status status = ftruncate(job->descriptor, (off_t)bytes.bytes) == 0
                            ? ldr_files_open(&range->files, path, &range->copy, error)
                            : ldr_write_failure(path, error);
    unlink(path);
    spool->fetching = true;
    if (status == LDR_OK) {
        range->copy->is_spool = true;
        status = ldr_run_bands(&bytes, 1, &(ldr_band_steps){fetch_bands, write_band, job}, error);
    }
    spool->fetching = false;
    if (close(job->descriptor) != 0 && status == LDR_OK)
        status = ldr_write_failure(path, error);
    return status;
}

static void drop_unwanted(ldr_spool *spool) {
    for (size_t i = spool->ranges.count; i-- > 0;) {
        spooled *range = spool->ranges.items[i];
        if (range->wanted)
            continue;
        ldr_files_close(&range->files);
        free(range);
        spool->ranges.items[i] = spool->ranges.items[--spool->ranges.count];
    }
}

static spooled *find_range(const ldr_spool *spool, const cluster *bytes) {
    for (size_t i = 0; i < spool->ranges.count; i++) {
        spooled *range = spool->ranges.items[i];
        if (range->origin == bytes->transfers->source && range->begin <= bytes->begin &&
            bytes->end <= range->end)
            return range;
    }
    return NULL;
}

static cluster next_cluster(ldr_transfer *transfers, size_t count) {
    cluster found = {transfers, 0, transfers->source_offset, transfers->source_offset + 1, 0, 0};
    for (const ldr_transfer *next = transfers;
         found.count < count && next->source == transfers->source &&
         next->source_offset < found.end;
         next++, found.count++) {
        ldr_copy copy = next->copy;
        if (copy.columns > 1 &&
            (copy.rows == 1 || copy.source_strides.column > copy.source_strides.row))
            copy = ldr_copy_swapped(&copy);
        uint64_t span = ldr_source_span(&copy), rows = (uint64_t)ldr_source_rows(&copy);
        found.end = LDR_MAX(found.end, next->source_offset + span);
        found.wanted += rows * ldr_row_span(&copy);
        if (rows > 1)
            found.row_step = LDR_MAX(found.row_step, (span - ldr_row_span(&copy)) / (rows - 1));
    }
    return found;
}

static ldr_status spool_cluster(ldr_spool *spool, const cluster *bytes, fetch *job,
                                ldr_error *error) {
    const ldr_source *origin = bytes->transfers->source;
    uint64_t length = bytes->end - bytes->begin;
    spooled *range = find_range(spool, bytes);
    if (!range) {
        if (length < MIN_RANGE_BYTES || ldr_is_dense(bytes->wanted, length) ||
            spool->ranges.count == MAX_RANGES)
            return LDR_OK;
        range = calloc(1, sizeof *range);
        if (!range || !LDR_PUSH(&spool->ranges, range)) {
            free(range);
            return ldr_out_of_memory(error);
        }
        range->origin = origin;
        range->begin = bytes->begin - LDR_MIN(bytes->begin, bytes->row_step);
        range->end = LDR_MIN(bytes->end + bytes->row_step, origin->size);
        job->range = range;
        LDR_TRY(fill_range(spool, range, job, error));
    }
    range->wanted = true;
    for (size_t i = 0; i < bytes->count; i++) {
        bytes->transfers[i].source = range->copy;
        bytes->transfers[i].source_offset -= range->begin;
    }
    return LDR_OK;
}

static void want_none(ldr_spool *spool) {
    for (size_t i = 0; i < spool->ranges.count; i++)
        spool->ranges.items[i]->wanted = false;
}

ldr_status ldr_spool_transfers(ldr_spool *spool, ldr_pipeline *pipeline, ldr_transfers *transfers,
                               ldr_progress *progress, ldr_error *error) {
    if (!spool->place || spool->fetching)
        return LDR_OK;
    /* The remote ones go first, by position. */
    ldr_transfers remote = {transfers->items, 0, 0};
    for (size_t i = 0; i < transfers->count; i++) {
        ldr_transfer transfer = transfers->items[i];
        if (!transfer.source || !ldr_source_is_remote(transfer.source))
            continue;
        transfers->items[i] = remote.items[remote.count];
        remote.items[remote.count++] = transfer;
    }
    ldr_sort_by_position(&remote);
    want_none(spool);
    fetch job = {.pipeline = pipeline, .progress = ldr_progress_still(progress)};
    for (size_t first = 0; first < remote.count;) {
        cluster bytes = next_cluster(remote.items + first, remote.count - first);
        LDR_TRY(spool_cluster(spool, &bytes, &job, error));
        first += bytes.count;
    }
    drop_unwanted(spool);
    return LDR_OK;
}

void ldr_spool_free(ldr_spool *spool) {
    want_none(spool);
    drop_unwanted(spool);
    free(spool->ranges.items);
}
