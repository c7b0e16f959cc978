#include "host/base/checked.h"
#include "host/load/operands.h"
#include "host/load/scales.h"
#include "host/load/threads.h"

#include <stdlib.h>
#include <string.h>
#include <uv.h>

enum { DEFAULT_WORKERS = 24, MIN_SLOT_BYTES = 64 << 10 };

static void size_ring(ldr_pipeline *pipeline) {
    const ldr_pipeline_options *options = &pipeline->options;
    size_t ring_bytes = LDR_MAX_RING_BYTES;
    if (options->ring_bytes)
        ring_bytes = LDR_MIN(ring_bytes, options->ring_bytes);
    size_t workers = options->threads ? (size_t)options->threads : DEFAULT_WORKERS;
    size_t slots = LDR_MIN(workers, LDR_MAX_THREADS) + LDR_SPARE_SLOTS;
    slots = LDR_MAX(LDR_MIN(slots, ring_bytes / MIN_SLOT_BYTES), 1 + LDR_SPARE_SLOTS);
    size_t share = ring_bytes / slots / MIN_SLOT_BYTES * MIN_SLOT_BYTES;
    pipeline->slot_bytes = LDR_MAX(LDR_MIN(share, LDR_MAX_SLOT_BYTES), MIN_SLOT_BYTES);
    pipeline->slot_count = slots;
}

ldr_status ldr_pipeline_new(const ldr_pipeline_options *options, ldr_pipeline **pipeline,
                            ldr_error *error) {
    *pipeline = calloc(1, sizeof **pipeline);
    if (!*pipeline)
        return ldr_out_of_memory(error);
    ldr_pipeline *made = *pipeline;
    *made = (ldr_pipeline){.options = *options, .cores = ldr_usable_cores()};
    size_ring(made);
    made->checker = ldr_checker_new(options->checksums, options->on_mismatch, options->warnings);
    ldr_status status = made->checker
                            ? ldr_ring_take(made->slot_bytes * made->slot_count, &made->ring, error)
                            : ldr_out_of_memory(error);
    if (status != LDR_OK) {
        ldr_checker_free(made->checker);
        free(made);
        *pipeline = NULL;
    }
    return status;
}

/* Plans never do this. It is checked because the price would be memory overwritten in silence. */
static ldr_status check_ranges(const ldr_transfers *transfers, const ldr_target *targets,
                               size_t target_count, ldr_error *error) {
    for (size_t i = 0; i < transfers->count; i++) {
        const ldr_transfer *transfer = &transfers->items[i];
        const ldr_copy *copy = &transfer->copy;
        uint64_t span = transfer->source ? ldr_target_span(copy) : ldr_bytes_written(copy), end;
        if (transfer->target >= target_count || !ldr_add(transfer->target_offset, span, &end) ||
            end > targets[transfer->target].bytes)
            return ldr_fail(error, LDR_ERROR_MODEL, "internal error: a copy leaves its tensor");
        if (transfer->source)
            LDR_TRY(ldr_source_check_range(transfer->source, transfer->source_offset,
                                           ldr_source_span(copy), error));
    }
    return LDR_OK;
}

static ldr_status make_uploader(ldr_pipeline *pipeline, int device, ldr_error *error) {
    ldr_error refusal;
    LDR_TRY(ldr_uploader_new(pipeline->ring.data, pipeline->slot_bytes, pipeline->slot_count,
                             &pipeline->uploader, error));
    if (ldr_ring_pin(&pipeline->ring, device, &refusal) != LDR_OK)
        ldr_warn(pipeline->options.warnings,
                 "uploads will be slower: %s. Check the limit on locked memory (ulimit -l)",
                 refusal.message);
    return LDR_OK;
}

/* Sets run->uploader if any target is on a GPU. */
static ldr_status begin_uploads(ldr_pipeline *pipeline, ldr_run_targets *run, size_t target_count,
                                ldr_error *error) {
    int devices[LDR_MAX_DEVICES];
    size_t count = 0;
    for (size_t i = 0; i < target_count; i++) {
        int device = run->targets[i].device;
        size_t known = 0;
        while (known < count && devices[known] != device)
            known++;
        if (device != LDR_HOST && known == count && count < LDR_MAX_DEVICES)
            devices[count++] = device;
    }
    if (!count)
        return LDR_OK;
    if (!pipeline->uploader)
        LDR_TRY(make_uploader(pipeline, devices[0], error));
    LDR_TRY(ldr_uploader_begin(pipeline->uploader, devices, count, target_count, error));
    run->uploader = pipeline->uploader;
    return LDR_OK;
}

/* Does the transfers that have no source, and takes them off the list. */
static ldr_status fill_zeros(ldr_transfers *transfers, ldr_run_targets *run, ldr_error *error) {
    for (size_t i = transfers->count; i-- > 0;) {
        ldr_transfer *transfer = &transfers->items[i];
        if (transfer->source)
            continue;
        const ldr_target *target = &run->targets[transfer->target];
        char *destination = (char *)target->data + transfer->target_offset;
        uint64_t bytes = ldr_bytes_written(&transfer->copy);
        if (target->device == LDR_HOST)
            memset(destination, 0, bytes);
        else
            LDR_TRY(ldr_uploader_zero(run->uploader, target->device, destination, bytes, error));
        atomic_fetch_add(&run->written, bytes);
        *transfer = transfers->items[--transfers->count];
    }
    return LDR_OK;
}

void ldr_pipeline_add_time(ldr_pipeline *pipeline, ldr_phase phase, double seconds) {
    pipeline->profile.seconds[phase] += seconds;
}

static void add_upload_time(ldr_pipeline *pipeline, const ldr_run_targets *run, uint64_t start) {
    if (run->uploader)
        ldr_pipeline_add_time(pipeline, LDR_PHASE_UPLOAD, ldr_seconds_since(start));
}

static ldr_status fill_targets(ldr_pipeline *pipeline, ldr_transfers *transfers,
                               ldr_run_targets *run, size_t target_count, bool *overflowed_on_gpu,
                               ldr_progress *progress, ldr_error *error) {
    uint64_t start = uv_hrtime();
    LDR_TRY(begin_uploads(pipeline, run, target_count, error));
    add_upload_time(pipeline, run, start);
    ldr_status status = fill_zeros(transfers, run, error);
    if (status == LDR_OK)
        status = ldr_dispatch_in_waves(pipeline, transfers, run, progress, error);
    if (!run->uploader)
        return status;
    start = uv_hrtime();
    ldr_status finished =
        ldr_uploader_finish(run->uploader, overflowed_on_gpu, status == LDR_OK ? error : NULL);
    add_upload_time(pipeline, run, start);
    return status == LDR_OK ? finished : status;
}

static ldr_status run_wave(ldr_pipeline *pipeline, ldr_transfers *transfers, ldr_target *targets,
                           size_t target_count, ldr_progress *progress, ldr_error *error) {
    LDR_TRY(check_ranges(transfers, targets, target_count, error));
    ldr_run_targets *run = calloc(1, sizeof *run);
    atomic_bool *overflowed = calloc(target_count + 1, sizeof *overflowed);
    bool *overflowed_on_gpu = calloc(target_count + 1, sizeof *overflowed_on_gpu);
    ldr_status status = LDR_OK;
    if (run && overflowed && overflowed_on_gpu) {
        run->targets = targets;
        run->overflowed = overflowed;
        status = fill_targets(pipeline, transfers, run, target_count, overflowed_on_gpu, progress,
                              error);
    } else {
        status = ldr_out_of_memory(error);
    }
    for (size_t i = 0; status == LDR_OK && i < target_count; i++)
        targets[i].overflowed |= atomic_load(&overflowed[i]) || overflowed_on_gpu[i];
    if (status == LDR_OK)
        status = ldr_progress_add(progress, atomic_load(&run->written), error);
    free(overflowed_on_gpu);
    free(overflowed);
    free(run);
    return status;
}

ldr_status ldr_pipeline_run(ldr_pipeline *pipeline, ldr_transfers *transfers, ldr_target *targets,
                            size_t target_count, ldr_progress *progress, ldr_error *error) {
    LDR_TRY(ldr_spool_transfers(&pipeline->spool, pipeline, transfers, progress, error));
    LDR_TRY(ldr_run_with_scales(run_wave, pipeline->options.scale_bytes, pipeline, transfers,
                                targets, target_count, progress, error));
    return pipeline->band_depth > 0 ? LDR_OK : ldr_dispatch_last_checks(pipeline, progress, error);
}

void ldr_pipeline_begin_bands(ldr_pipeline *pipeline) {
    pipeline->band_depth++;
}

void ldr_pipeline_spool_in(ldr_pipeline *pipeline, const char *place) {
    pipeline->spool.place = place;
}

ldr_status ldr_pipeline_end_bands(ldr_pipeline *pipeline, ldr_progress *progress,
                                  ldr_error *error) {
    return --pipeline->band_depth > 0 ? LDR_OK
                                      : ldr_dispatch_last_checks(pipeline, progress, error);
}

ldr_status ldr_pipeline_check_whole(ldr_pipeline *pipeline, const ldr_source *source,
                                    ldr_error *error) {
    return ldr_checker_require(pipeline->checker, source) ? LDR_OK : ldr_out_of_memory(error);
}

ldr_check_totals ldr_pipeline_checked(const ldr_pipeline *pipeline) {
    return ldr_checker_totals(pipeline->checker);
}

uint64_t ldr_pipeline_bytes_read(const ldr_pipeline *pipeline) {
    return pipeline->profile.bytes[LDR_PHASE_READ];
}

json_t *ldr_pipeline_profile(const ldr_pipeline *pipeline) {
    return ldr_profile_json(&pipeline->profile);
}

void ldr_pipeline_free(ldr_pipeline *pipeline) {
    if (!pipeline)
        return;
    if (pipeline->uploader)
        ldr_uploader_free(pipeline->uploader);
    ldr_spool_free(&pipeline->spool);
    ldr_checker_free(pipeline->checker);
    ldr_ring_give_back(&pipeline->ring);
    free(pipeline);
}
