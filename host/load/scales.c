#include "host/load/scales.h"

#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/quant/window.h"

#include <stdlib.h>

enum {
    WAVE_BYTES = 32 << 20,
    /* A window is at most this part of a wave, so that it also fits a GPU's operands. */
    WINDOWS_PER_WAVE = 4,
    MAX_WINDOWS = 2048,
    HALVING_MULTIPLE = 128
};

typedef struct waves {
    ldr_run_fn run;
    ldr_pipeline *pipeline;
    const ldr_target *targets;
    ldr_block block; /* on huge pages: small ones would cost a tenth of the load */
    ldr_target memory;
    ldr_window *windows;
    size_t capacity, count;
    ldr_transfers reads, transfers;
} waves;

static bool needs_scales(const ldr_transfer *transfer) {
    return transfer->packed && !ldr_codec_has_blocks(transfer->copy.decoding.codec);
}

/* Halves a transfer's outputs until its window is no larger than `most`. */
static ldr_status halve_to_fit(ldr_transfers *transfers, size_t index, uint64_t most,
                               uint64_t *bytes, ldr_error *error) {
    for (;;) {
        ldr_transfer whole = transfers->items[index];
        ldr_window window;
        ldr_window_plan(whole.packed, &whole.copy, false, &window);
        *bytes = window.bytes;
        if (window.bytes <= most)
            return LDR_OK;
        if (whole.copy.decoding.transposed)
            whole = ldr_transfer_swapped(&whole);
        if (whole.copy.rows < 2)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "the rows of %s have too many %s scales to decode", whole.packed->name,
                            whole.packed->encoding);
        LDR_TRY(ldr_transfers_halve(transfers, index, &whole, HALVING_MULTIPLE, error));
    }
}

static bool add_window(waves *all, const ldr_window *window, uint64_t at) {
    all->windows[all->count++] = *window;
    for (size_t i = 0; i < LDR_COUNT(window->reads); i++) {
        const ldr_window_read *read = &window->reads[i];
        if (read->source &&
            !LDR_PUSH(&all->reads, (ldr_transfer){.source = read->source,
                                                  .source_offset = read->source_offset,
                                                  .target_offset = at + read->offset,
                                                  .copy = read->copy}))
            return false;
    }
    return true;
}

/* Takes transfers from *next on, for as long as their windows fit. False when memory runs out. */
static bool choose_wave(waves *all, const ldr_transfers *transfers, size_t *next) {
    uint64_t used = 0;
    all->count = all->reads.count = all->transfers.count = 0;
    for (; *next < transfers->count; ++*next) {
        ldr_transfer transfer = transfers->items[*next];
        if (needs_scales(&transfer)) {
            ldr_window window;
            ldr_window_plan(transfer.packed, &transfer.copy,
                            all->targets[transfer.target].device != LDR_HOST, &window);
            if (all->count == 0 || !ldr_window_equal(&window, &all->windows[all->count - 1])) {
                if (all->count == all->capacity || window.bytes > all->memory.bytes - used)
                    break;
                if (!add_window(all, &window, used))
                    return false;
                used += window.bytes;
            }
            transfer.copy.decoding.scales = &all->windows[all->count - 1].scales;
        }
        if (!LDR_PUSH(&all->transfers, transfer))
            return false;
    }
    return true;
}

static ldr_status read_scales(waves *all, ldr_progress *progress, ldr_error *error) {
    ldr_progress still = ldr_progress_still(progress);
    LDR_TRY(all->run(all->pipeline, &all->reads, &all->memory, 1, &still, error));
    char *memory = all->memory.data;
    for (size_t i = 0; i < all->count; memory += all->windows[i++].bytes)
        LDR_TRY(ldr_window_finish(&all->windows[i], memory, error));
    return LDR_OK;
}

/* Transfers of zeros have no position, and go last. */
static void sort_reads(ldr_transfers *transfers) {
    ldr_transfers reads = *transfers;
    for (size_t i = reads.count; i-- > 0;) {
        ldr_transfer transfer = reads.items[i];
        if (transfer.source)
            continue;
        reads.items[i] = reads.items[--reads.count];
        reads.items[reads.count] = transfer;
    }
    ldr_sort_by_position(&reads);
}

/* Cuts what is too large, and allocates for the largest wave. */
static ldr_status prepare(waves *all, ldr_transfers *transfers, size_t wave_bytes,
                          ldr_error *error) {
    uint64_t total = 0, bytes;
    for (size_t i = 0; i < transfers->count; i++) {
        if (!needs_scales(&transfers->items[i]))
            continue;
        LDR_TRY(halve_to_fit(transfers, i, wave_bytes / WINDOWS_PER_WAVE, &bytes, error));
        total += bytes;
        all->capacity += all->capacity < MAX_WINDOWS;
    }
    if (all->capacity == 0)
        return LDR_OK;
    sort_reads(transfers);
    LDR_TRY(ldr_block_allocate(LDR_HOST, LDR_MIN(total, wave_bytes), false, &all->block, error));
    all->memory =
        (ldr_target){.data = all->block.data, .bytes = all->block.bytes, .device = LDR_HOST};
    all->windows = malloc(all->capacity * sizeof *all->windows);
    return all->windows ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_run_with_scales(ldr_run_fn run, size_t wave_bytes, ldr_pipeline *pipeline,
                               ldr_transfers *transfers, ldr_target *targets, size_t target_count,
                               ldr_progress *progress, ldr_error *error) {
    waves all = {.run = run, .pipeline = pipeline, .targets = targets};
    ldr_status status = prepare(&all, transfers, wave_bytes ? wave_bytes : WAVE_BYTES, error);
    if (status == LDR_OK && all.capacity == 0)
        return run(pipeline, transfers, targets, target_count, progress, error);
    for (size_t next = 0; status == LDR_OK && next < transfers->count;) {
        status = choose_wave(&all, transfers, &next) ? read_scales(&all, progress, error)
                                                     : ldr_out_of_memory(error);
        if (status == LDR_OK)
            status = run(pipeline, &all.transfers, targets, target_count, progress, error);
    }
    free(all.transfers.items);
    free(all.reads.items);
    free(all.windows);
    ldr_block_free(&all.block);
    return status;
}
