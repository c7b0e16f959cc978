#include "host/load/worker.h"

#include "host/base/checked.h"

#include <stdlib.h>
#include <uv.h>

enum {
    /* Below this mean size, one read and many copies beat a read for each piece. */
    MIN_IN_PLACE_BYTES = 16 << 10,
    /* A source with a stride of 0 can fill any amount from one chunk. It stops between bands. */
    BAND_ELEMENTS = 16 << 20,
    /* On AMD's Zen, the kernel copies five times slower to an address that lies 1 to 31 bytes past
     * the source's, counting within a page. */
    ALIASING_PERIOD = 4096,
    ALIASING_BYTES = 32
};

static void end_stage(ldr_worker *worker, ldr_phase stage, uint64_t bytes) {
    uint64_t now = uv_hrtime();
    worker->profile.seconds[stage] += (double)(now - worker->clock) / 1e9;
    worker->profile.bytes[stage] += bytes;
    worker->clock = now;
}

static const ldr_target *target_of(const ldr_worker *worker, const ldr_transfer *piece) {
    return &worker->run->targets[piece->target];
}

static ldr_status read_buffered(ldr_worker *worker, uint64_t offset, void *buffer, uint64_t length,
                                ldr_error *error) {
    const ldr_source *source = worker->chunk->source;
    LDR_TRY(ldr_reader_read(&worker->reader, source, offset, buffer, length, error));
    if (ldr_source_is_remote(source) || (ldr_source_is_file(source) && !source->is_spool))
        worker->profile.bytes[LDR_PHASE_READ] += length;
    return LDR_OK;
}

/* The one place where bytes meet their checksums: those of the chunk from `offset` on. */
static void check_bytes(ldr_worker *worker, uint64_t offset, const char *bytes, uint64_t length) {
    for (size_t i = 0; i < worker->chunk->checks.count; i++) {
        ldr_check part = worker->chunk->checks.items[i];
        uint64_t end = LDR_MIN(part.offset + part.length, offset + length);
        part.offset = LDR_MAX(part.offset, offset);
        if (part.offset >= end)
            continue;
        part.length = end - part.offset;
        ldr_checker_take(worker->run->checker, &part, bytes + (part.offset - offset),
                         &worker->run->stopped);
    }
}

static void prepare_pages(ldr_worker *worker) {
    uint64_t faulted = 0;
    for (size_t i = 0; i < worker->chunk->pieces.count; i++) {
        const ldr_transfer *piece = &worker->chunk->pieces.items[i];
        if (target_of(worker, piece)->device == LDR_HOST && piece->copy.destination)
            faulted += ldr_pages_prepare(&worker->run->pages, target_of(worker, piece),
                                         piece->target_offset, ldr_target_span(&piece->copy));
    }
    end_stage(worker, LDR_PHASE_PAGE_FAULTS, faulted);
}

uint64_t ldr_in_place_window(const ldr_run_targets *run, const ldr_transfer *transfer) {
    const ldr_target *target = &run->targets[transfer->target];
    const ldr_copy *copy = &transfer->copy;
    uintptr_t address = (uintptr_t)target->data + transfer->target_offset;
    uint64_t distance = (address - transfer->source_offset) % ALIASING_PERIOD;
    bool plain = copy->source_type == copy->destination_type && !copy->update.rank &&
                 copy->columns == 1 && copy->source_strides.row == 1 &&
                 copy->destination_strides.row == 1;
    if (!plain || target->device != LDR_HOST || target->inspector ||
        (distance > 0 && distance < ALIASING_BYTES))
        return 0;
    return LDR_HUGE_PAGE - address % LDR_HUGE_PAGE;
}

/* Where a buffered read goes in its slot: on a cache line, and half a period from aliasing. */
static uint64_t staging_offset(uint64_t offset) {
    return (offset + ALIASING_PERIOD / 2) % ALIASING_PERIOD / 64 * 64;
}

/* Whether the chunk is large runs of bytes that each go, unchanged, to one place on the host. */
static bool fits_in_place(const ldr_worker *worker) {
    const ldr_chunk *chunk = worker->chunk;
    uint64_t end = chunk->offset;
    for (size_t i = 0; i < chunk->pieces.count; i++) {
        const ldr_transfer *piece = &chunk->pieces.items[i];
        if (piece->source_offset < end || !ldr_in_place_window(worker->run, piece))
            return false;
        end = piece->source_offset + ldr_source_span(&piece->copy);
    }
    return chunk->pieces.count > 0 && chunk->wanted >= chunk->pieces.count * MIN_IN_PLACE_BYTES;
}

/* Reads bytes that no piece wants, if a checksum does. */
static ldr_status check_gap(ldr_worker *worker, uint64_t begin, uint64_t end, ldr_error *error) {
    bool wanted = false;
    for (size_t i = 0; begin < end && i < worker->chunk->checks.count; i++) {
        const ldr_check *check = &worker->chunk->checks.items[i];
        wanted |= check->offset < end && check->offset + check->length > begin;
    }
    if (!wanted)
        return LDR_OK;
    if (worker->run->uploader)
        LDR_TRY(ldr_uploader_reclaim(worker->run->uploader, worker->slot, error));
    LDR_TRY(read_buffered(worker, begin, worker->buffer, end - begin, error));
    check_bytes(worker, begin, worker->buffer, end - begin);
    return LDR_OK;
}

static ldr_status read_in_place(ldr_worker *worker, ldr_error *error) {
    const ldr_chunk *chunk = worker->chunk;
    uint64_t end = chunk->offset;
    prepare_pages(worker);
    for (size_t i = 0; i < chunk->pieces.count; i++) {
        const ldr_transfer *piece = &chunk->pieces.items[i];
        uint64_t span = ldr_source_span(&piece->copy);
        LDR_TRY(check_gap(worker, end, piece->source_offset, error));
        LDR_TRY(read_buffered(worker, piece->source_offset, piece->copy.destination, span, error));
        check_bytes(worker, piece->source_offset, piece->copy.destination, span);
        end = piece->source_offset + span;
    }
    end_stage(worker, LDR_PHASE_READ, 0);
    atomic_fetch_add(&worker->run->written, chunk->wanted);
    return LDR_OK;
}

/* Packs the wanted rows into the slot, and points the pieces at them. */
static ldr_status read_rows(ldr_worker *worker, ldr_error *error) {
    char *next = worker->buffer;
    if (worker->chunk->prefetch)
        ldr_source_prefetch(worker->chunk->source, worker->chunk->offset, worker->chunk->length);
    for (size_t i = 0; i < worker->chunk->pieces.count; i++) {
        ldr_transfer *piece = &worker->chunk->pieces.items[i];
        ldr_copy *copy = &piece->copy;
        int64_t element = ldr_element_bytes(copy->source_type);
        uint64_t span = ldr_row_span(copy), offset = piece->source_offset;
        copy->source = next;
        for (int64_t row = 0; row < ldr_source_rows(copy); row++, next += span) {
            LDR_TRY(read_buffered(worker, offset, next, span, error));
            offset += (uint64_t)(copy->source_strides.row * element);
        }
        copy->source_strides.row = (int64_t)span / element;
    }
    return LDR_OK;
}

/* Reads the chunk's whole range into the slot, and points the pieces at it. */
static ldr_status read_range(ldr_worker *worker, bool direct, ldr_error *error) {
    const ldr_chunk *chunk = worker->chunk;
    uint64_t direct_bytes = 0;
    if (direct)
        LDR_TRY(ldr_direct_read(&worker->direct, chunk->source, chunk->offset, chunk->length,
                                worker->buffer, &direct_bytes, error));
    worker->profile.direct_bytes += direct_bytes;
    worker->profile.bytes[LDR_PHASE_READ] += direct_bytes;
    char *start = worker->buffer + (direct_bytes ? chunk->offset % LDR_DIRECT_ALIGNMENT
                                                 : staging_offset(chunk->offset));
    if (!direct_bytes)
        LDR_TRY(read_buffered(worker, chunk->offset, start, chunk->length, error));
    check_bytes(worker, chunk->offset, start, chunk->length);
    for (size_t i = 0; i < chunk->pieces.count; i++) {
        ldr_transfer *piece = &chunk->pieces.items[i];
        piece->copy.source = start + (piece->source_offset - chunk->offset);
    }
    return LDR_OK;
}

static ldr_status upload_pieces(ldr_worker *worker, ldr_error *error) {
    uint64_t bytes = 0;
    worker->uploads.count = 0;
    for (size_t i = 0; i < worker->chunk->pieces.count; i++) {
        const ldr_transfer *piece = &worker->chunk->pieces.items[i];
        ldr_upload upload = {piece->copy, target_of(worker, piece)->device, piece->target};
        if (upload.device == LDR_HOST)
            continue;
        if (!LDR_PUSH(&worker->uploads, upload))
            return ldr_out_of_memory(error);
        bytes += ldr_bytes_written(&piece->copy);
    }
    if (!worker->uploads.count)
        return LDR_OK;
    LDR_TRY(ldr_uploader_submit(worker->run->uploader, worker->slot, worker->uploads.items,
                                worker->uploads.count, error));
    end_stage(worker, LDR_PHASE_UPLOAD, bytes);
    atomic_fetch_add(&worker->run->written, bytes);
    return LDR_OK;
}

static uint64_t transform_piece(ldr_worker *worker, const ldr_transfer *piece) {
    ldr_run_targets *run = worker->run;
    ldr_inspector *inspector = target_of(worker, piece)->inspector;
    int64_t rows = piece->copy.rows, columns = piece->copy.columns;
    int64_t band_rows = LDR_MAX(BAND_ELEMENTS / columns, 1);
    for (int64_t row = 0; row < rows && !atomic_load(&run->stopped); row += band_rows) {
        ldr_copy band =
            ldr_copy_part(&piece->copy, row, LDR_MIN(band_rows, rows - row), 0, columns);
        if (inspector)
            inspector->inspect(inspector, &band);
        else if (ldr_copy_cpu(&band))
            atomic_store(&run->overflowed[piece->target], true);
    }
    return ldr_bytes_written(&piece->copy);
}

/* Reads from storage end in bursts. If all those workers shared the cores, all would finish late,
 * with the storage idle meanwhile. Taking turns, the first soon has its next read in flight. */
static void transform_pieces(ldr_worker *worker) {
    uint64_t bytes = 0;
    if (worker->uploads.count == worker->chunk->pieces.count)
        return;
    uv_sem_wait(&worker->run->free_cores);
    end_stage(worker, LDR_PHASE_TRANSFORM, 0);
    prepare_pages(worker);
    for (size_t i = 0; i < worker->chunk->pieces.count; i++) {
        const ldr_transfer *piece = &worker->chunk->pieces.items[i];
        if (target_of(worker, piece)->device == LDR_HOST)
            bytes += transform_piece(worker, piece);
    }
    uv_sem_post(&worker->run->free_cores);
    end_stage(worker, LDR_PHASE_TRANSFORM, bytes);
    atomic_fetch_add(&worker->run->written, bytes);
}

ldr_status ldr_worker_do_chunk(ldr_worker *worker, ldr_chunk *chunk, bool direct,
                               ldr_error *error) {
    worker->chunk = chunk;
    worker->clock = uv_hrtime();
    for (size_t i = 0; i < worker->chunk->pieces.count; i++) {
        ldr_transfer *piece = &worker->chunk->pieces.items[i];
        const ldr_target *target = target_of(worker, piece);
        piece->copy.destination =
            target->inspector ? NULL : (char *)target->data + piece->target_offset;
    }
    if (!direct && fits_in_place(worker))
        return read_in_place(worker, error);
    if (worker->run->uploader) {
        LDR_TRY(ldr_uploader_reclaim(worker->run->uploader, worker->slot, error));
        end_stage(worker, LDR_PHASE_UPLOAD, 0);
    }
    LDR_TRY(worker->chunk->gather ? read_rows(worker, error) : read_range(worker, direct, error));
    end_stage(worker, LDR_PHASE_READ, 0);
    LDR_TRY(upload_pieces(worker, error));
    transform_pieces(worker);
    return LDR_OK;
}

void ldr_worker_release(ldr_worker *worker) {
    ldr_direct_close(&worker->direct);
    ldr_reader_close(&worker->reader);
    free(worker->uploads.items);
}
