#include "host/load/operands.h"

#include "host/base/arena.h"
#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/device/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

enum { MAX_OPERANDS = 9, OPERAND_ALIGNMENT = 4, HALVING_MULTIPLE = 64 };

/* `height` runs of `width` elements, as named by two fields of a copy. */
typedef struct operand {
    void *pointer;  /* the field that holds its address */
    int64_t *pitch; /* the field that holds the elements from run to run; NULL for one run */
    int64_t width, height, element_bytes;
} operand;

typedef struct operand_list {
    operand items[MAX_OPERANDS];
    ldr_scales scales;
} operand_list;

/* An operand's bytes, and where on a GPU they lie, with no gaps between the runs. */
typedef struct placed_operand {
    char key[96];
    const char *data;
    size_t width, height, pitch;
    int device;
    size_t offset;
} placed_operand;

typedef struct operand_space {
    ldr_block block;
    size_t used;
} operand_space;

typedef struct waves {
    ldr_pipeline *pipeline;
    ldr_run_targets *run;
    size_t capacity;
    operand_space *spaces; /* by device */
    ldr_transfers transfers;

    /* Of this wave */
    ldr_arena arena;
    ldr_map by_key;
    LDR_LIST(placed_operand *) placed;
} waves;

static const char *address_in(const operand *item) {
    const char *address;
    memcpy(&address, item->pointer, sizeof address);
    return address;
}

/* Copies share their scales, so it takes them into `operands`, and names the fields there. */
static size_t operands_of(ldr_copy *copy, operand_list *operands) {
    ldr_update *update = &copy->update;
    ldr_scales *scales = &operands->scales;
    *scales = copy->decoding.scales ? *copy->decoding.scales : (ldr_scales){0};
    int64_t rank = update->rank, gains = rank > 0, size = sizeof(float);
    const operand all[MAX_OPERANDS] = {
        {&update->row_factors, &update->row_pitch, copy->rows, rank, size},
        {&update->column_factors, &update->column_pitch, copy->columns, rank, size},
        {&update->row_gains, NULL, copy->rows, gains, size},
        {&update->column_gains, NULL, copy->columns, gains, size},
        {&scales->scales, NULL, scales->count, 1, ldr_scale_bytes(scales->form)},
        {&scales->zeros, NULL, scales->count, 1, size},
        {&scales->zero_bytes, NULL, scales->count, 1, 1},
        {&scales->groups, NULL, scales->input_count, 1, sizeof *scales->groups},
        {&scales->levels, NULL, 16, 1, size},
    };
    size_t count = 0;
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        if (all[i].height > 0 && address_in(&all[i]))
            operands->items[count++] = all[i];
    return count;
}

static size_t room_for(const operand *item) {
    return ldr_round_up((uint64_t)(item->width * item->height * item->element_bytes),
                        OPERAND_ALIGNMENT);
}

static int device_of(const waves *all, const ldr_transfer *transfer) {
    return all->run->targets[transfer->target].device;
}

static size_t gpu_operands_of(const waves *all, ldr_transfer *transfer, operand_list *found) {
    return device_of(all, transfer) == LDR_HOST ? 0 : operands_of(&transfer->copy, found);
}

static size_t bytes_needed(const waves *all, ldr_transfer *transfer) {
    operand_list found;
    size_t bytes = 0;
    for (size_t i = gpu_operands_of(all, transfer, &found); i-- > 0;)
        bytes += room_for(&found.items[i]);
    return bytes;
}

/* Halves the longer side of a transfer until its operands fit the space. */
static ldr_status halve_to_fit(const waves *all, ldr_transfers *transfers, size_t index,
                               ldr_error *error) {
    while (bytes_needed(all, &transfers->items[index]) > all->capacity) {
        ldr_transfer whole = transfers->items[index];
        if (whole.copy.rows < whole.copy.columns)
            whole = ldr_transfer_swapped(&whole);
        if (whole.copy.rows < 2)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "an adapter of rank %" PRId64 " is too large to merge on a GPU",
                            whole.copy.update.rank);
        LDR_TRY(ldr_transfers_halve(transfers, index, &whole, HALVING_MULTIPLE, error));
    }
    return LDR_OK;
}

static placed_operand describe(const operand *item, int device) {
    placed_operand described = {.data = address_in(item),
                                .width = (size_t)(item->width * item->element_bytes),
                                .height = (size_t)item->height,
                                .pitch =
                                    item->pitch ? (size_t)(*item->pitch * item->element_bytes) : 0,
                                .device = device};
    snprintf(described.key, sizeof described.key, "%p %zx %zx %zx", (const void *)described.data,
             described.width, described.height, described.pitch);
    return described;
}

typedef struct placing {
    bool fits, shares; /* `shares`: an earlier transfer of the wave has one of the operands */
} placing;

static ldr_status place_operands(waves *all, ldr_transfer *transfer, placing *result,
                                 ldr_error *error) {
    operand_list found;
    int device = device_of(all, transfer);
    *result = (placing){.fits = true};
    for (size_t i = 0, count = gpu_operands_of(all, transfer, &found); i < count; i++) {
        placed_operand wanted = describe(&found.items[i], device);
        if (ldr_map_get(&all->by_key, wanted.key, device)) {
            result->shares = true;
            continue;
        }
        wanted.offset = all->spaces[device].used;
        all->spaces[device].used += room_for(&found.items[i]);
        result->fits &= all->spaces[device].used <= all->capacity;
        placed_operand *placed = ldr_arena_copy(&all->arena, &wanted, 1, sizeof wanted);
        if (!placed || !LDR_PUSH(&all->placed, placed) ||
            !ldr_map_put(&all->by_key, placed->key, device, placed))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

/* Places the operands of as many transfers as fit, from `first` on. If it can, the wave ends at a
 * seam: before a transfer that shares neither source bytes nor operands with those before it.
 * Nothing is then read twice or sent twice. */
static ldr_status choose_wave(waves *all, ldr_transfers *transfers, size_t first, size_t *end,
                              ldr_error *error) {
    size_t seam = first, placed_at_seam = 0;
    uint64_t read_to = 0;
    for (*end = first; *end < transfers->count; ++*end) {
        ldr_transfer *next = &transfers->items[*end];
        size_t placed_before = all->placed.count;
        placing result;
        LDR_TRY(place_operands(all, next, &result, error));
        if (*end > first && next->source != next[-1].source)
            read_to = 0;
        if (!result.shares && next->source_offset >= read_to) {
            seam = *end;
            placed_at_seam = placed_before;
        }
        read_to = LDR_MAX(read_to, next->source_offset + ldr_source_span(&next->copy));
        if (!result.fits) {
            all->placed.count = seam > first ? placed_at_seam : placed_before;
            *end = seam > first ? seam : *end;
            break;
        }
    }
    return LDR_OK;
}

/* Fills one GPU's space from its start, through the pinned slots. */
typedef struct sender {
    ldr_pipeline *pipeline;
    const ldr_block *block;
    size_t slot, sent, filled; /* the slot holds `filled` bytes, which go to offset `sent` */
} sender;

static ldr_status send_slot(sender *out, ldr_error *error) {
    ldr_pipeline *pipeline = out->pipeline;
    ldr_upload upload = {.copy = ldr_copy_of_bytes(out->filled), .device = out->block->device};
    upload.copy.source = ldr_slot_at(pipeline, out->slot);
    upload.copy.destination = (char *)out->block->data + out->sent;
    if (out->filled > 0)
        LDR_TRY(ldr_uploader_submit(pipeline->uploader, out->slot, &upload, 1, error));
    out->sent += out->filled;
    out->filled = 0;
    out->slot = (out->slot + 1) % pipeline->slot_count;
    return ldr_uploader_reclaim(pipeline->uploader, out->slot, error);
}

static ldr_status send_bytes(sender *out, const char *bytes, size_t count, ldr_error *error) {
    while (count > 0) {
        size_t part = LDR_MIN(count, out->pipeline->slot_bytes - out->filled);
        memcpy(ldr_slot_at(out->pipeline, out->slot) + out->filled, bytes, part);
        out->filled += part;
        bytes += part;
        count -= part;
        if (out->filled == out->pipeline->slot_bytes)
            LDR_TRY(send_slot(out, error));
    }
    return LDR_OK;
}

static ldr_status send_to(waves *all, int device, sender *out, ldr_error *error) {
    static const char padding[OPERAND_ALIGNMENT];
    ldr_block *block = &all->spaces[device].block;
    if (!block->data)
        LDR_TRY(ldr_block_allocate(device, all->capacity, false, block, error));
    out->block = block;
    out->sent = 0;
    for (size_t i = 0; i < all->placed.count; i++) {
        const placed_operand *item = all->placed.items[i];
        if (item->device != device)
            continue;
        LDR_TRY(send_bytes(out, padding, item->offset - out->sent - out->filled, error));
        for (size_t run = 0; run < item->height; run++)
            LDR_TRY(send_bytes(out, item->data + run * item->pitch, item->width, error));
    }
    return send_slot(out, error);
}

/* The first wait is for the kernels of the last wave, and the second is for the other streams. */
static ldr_status send_operands(waves *all, ldr_error *error) {
    sender out = {.pipeline = all->pipeline};
    uint64_t start = uv_hrtime();
    LDR_TRY(ldr_uploader_wait(all->pipeline->uploader, error));
    for (int device = 0; device < LDR_MAX_DEVICES; device++)
        if (all->spaces[device].used > 0)
            LDR_TRY(send_to(all, device, &out, error));
    LDR_TRY(ldr_uploader_wait(all->pipeline->uploader, error));
    all->pipeline->profile.seconds[LDR_PHASE_UPLOAD] += (double)(uv_hrtime() - start) / 1e9;
    return LDR_OK;
}

/* False when memory runs out. */
static bool point_at_gpu(waves *all, ldr_transfer *transfer) {
    operand_list found;
    int device = device_of(all, transfer);
    for (size_t i = gpu_operands_of(all, transfer, &found); i-- > 0;) {
        const placed_operand *placed =
            ldr_map_get(&all->by_key, describe(&found.items[i], device).key, device);
        const char *address = (const char *)all->spaces[device].block.data + placed->offset;
        memcpy(found.items[i].pointer, &address, sizeof address);
        if (found.items[i].pitch)
            *found.items[i].pitch = found.items[i].width;
    }
    if (device == LDR_HOST || !transfer->copy.decoding.scales)
        return true;
    transfer->copy.decoding.scales =
        ldr_arena_copy(&all->arena, &found.scales, 1, sizeof found.scales);
    return transfer->copy.decoding.scales;
}

static void forget_wave(waves *all) {
    for (int device = 0; device < LDR_MAX_DEVICES; device++)
        all->spaces[device].used = 0;
    all->placed.count = all->transfers.count = 0;
    ldr_map_free(&all->by_key);
    ldr_arena_free(&all->arena);
}

static ldr_status run_waves(waves *all, ldr_transfers *transfers, ldr_progress *progress,
                            ldr_error *error) {
    for (size_t i = 0; i < transfers->count; i++)
        LDR_TRY(halve_to_fit(all, transfers, i, error));
    ldr_sort_by_position(transfers);
    for (size_t first = 0, end = 0; first < transfers->count; first = end) {
        forget_wave(all);
        LDR_TRY(choose_wave(all, transfers, first, &end, error));
        LDR_TRY(send_operands(all, error));
        for (size_t i = first; i < end; i++) {
            if (!point_at_gpu(all, &transfers->items[i]) ||
                !LDR_PUSH(&all->transfers, transfers->items[i]))
                return ldr_out_of_memory(error);
        }
        LDR_TRY(ldr_dispatch(all->pipeline, &all->transfers, all->run, progress, error));
    }
    return LDR_OK;
}

ldr_status ldr_dispatch_in_waves(ldr_pipeline *pipeline, ldr_transfers *transfers,
                                 ldr_run_targets *run, ldr_progress *progress, ldr_error *error) {
    size_t capacity = pipeline->options.operand_bytes, first_with_operands = 0;
    waves all = {
        .pipeline = pipeline, .run = run, .capacity = capacity ? capacity : LDR_MAX_OPERAND_BYTES};
    while (first_with_operands < transfers->count &&
           bytes_needed(&all, &transfers->items[first_with_operands]) == 0)
        first_with_operands++;
    if (first_with_operands == transfers->count)
        return ldr_dispatch(pipeline, transfers, run, progress, error);

    all.spaces = calloc(LDR_MAX_DEVICES, sizeof *all.spaces);
    if (!all.spaces)
        return ldr_out_of_memory(error);
    ldr_status status = run_waves(&all, transfers, progress, error);
    ldr_status waited = ldr_uploader_wait(run->uploader, status == LDR_OK ? error : NULL);
    forget_wave(&all);
    for (int device = 0; device < LDR_MAX_DEVICES; device++)
        ldr_block_free_idle(&all.spaces[device].block);
    free(all.spaces);
    free(all.placed.items);
    free(all.transfers.items);
    return status == LDR_OK ? waited : status;
}
