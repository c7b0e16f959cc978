#include "host/check/inspect.h"

#include "host/base/checked.h"
#include "host/load/pipeline.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <uv.h>
#include <xxhash.h>
#include <zlib.h>

enum { BATCH_BYTES = 16 << 20, MAX_SPANS = 4096, SPAN_ALIGNMENT = 64, CACHED_BYTES = 128 << 10 };

/* The next bytes of a subject. */
typedef struct span {
    ldr_subject *subject;
    uint64_t offset, bytes; /* in the batch */
    bool first;
} span;

typedef struct batch {
    char *buffer;
    uint64_t used;
    XXH3_state_t *hash; /* shared: batches are measured one after another */
    size_t count;
    span spans[MAX_SPANS];
} batch;

typedef struct inspector {
    ldr_pipeline *pipeline;
    ldr_progress *progress;
    ldr_transfers transfers;
    batch batches[2], *filling;
    uv_thread_t thread;
    bool measuring;
} inspector;

bool ldr_is_contiguous(const ldr_stored *tensor) {
    const ldr_piece *piece = tensor->pieces;
    return tensor->piece_count == 1 && (piece->columns == 1 || piece->strides.column == 1) &&
           (piece->rows == 1 || piece->strides.row == piece->columns);
}

static void measure_span(const batch *self, const span *part) {
    ldr_subject *subject = part->subject;
    if (part->first)
        XXH3_64bits_reset(self->hash);
    for (uint64_t done = 0; done < part->bytes; done += CACHED_BYTES) {
        const char *bytes = self->buffer + part->offset + done;
        size_t size = LDR_MIN(part->bytes - done, CACHED_BYTES);
        if (subject->tensor->has_checksum)
            XXH3_64bits_update(self->hash, bytes, size);
        if (subject->range)
            subject->crc = (uint32_t)crc32_z(subject->crc, (const Bytef *)bytes, size);
        ldr_count_nonfinite(subject->tensor->dtype, bytes, size, &subject->nonfinite);
    }
    subject->checksum = XXH3_64bits_digest(self->hash);
}

static void measure(void *argument) {
    const batch *self = argument;
    for (size_t i = 0; i < self->count; i++)
        measure_span(self, &self->spans[i]);
}

static void await_measuring(inspector *self) {
    if (self->measuring)
        uv_thread_join(&self->thread);
    self->measuring = false;
}

static ldr_status flush(inspector *self, ldr_error *error) {
    batch *full = self->filling;
    if (full->count == 0)
        return LDR_OK;
    ldr_target target = {.data = full->buffer, .bytes = BATCH_BYTES, .device = LDR_HOST};
    LDR_TRY(ldr_pipeline_run(self->pipeline, &self->transfers, &target, 1, self->progress, error));
    await_measuring(self);
    self->measuring = uv_thread_create(&self->thread, measure, full) == 0;
    if (!self->measuring)
        measure(full);
    self->filling = &self->batches[full == &self->batches[0]];
    self->filling->count = self->filling->used = self->transfers.count = 0;
    return LDR_OK;
}

/* Queues the part of `piece` that lies in `window`, which the batch holds in row-major order. */
static bool add_transfer(inspector *self, const ldr_piece *piece, const ldr_piece *window,
                         ldr_element element) {
    int64_t row = LDR_MAX(piece->row, window->row), column = LDR_MAX(piece->column, window->column);
    int64_t rows = LDR_MIN(piece->row + piece->rows, window->row + window->rows) - row;
    int64_t columns =
        LDR_MIN(piece->column + piece->columns, window->column + window->columns) - column;
    if (rows <= 0 || columns <= 0)
        return true;
    ldr_transfer whole = {.source = piece->source,
                          .source_offset = piece->offset,
                          .copy = {.source_strides = piece->strides,
                                   .destination_strides = {window->columns, 1},
                                   .source_type = element,
                                   .destination_type = element}};
    ldr_transfer part =
        ldr_transfer_slice(&whole, row - piece->row, rows, column - piece->column, columns);
    int64_t start = (row - window->row) * window->columns + column - window->column;
    part.target_offset = self->filling->used + (uint64_t)(start * ldr_element_bytes(element));
    return LDR_PUSH(&self->transfers, part);
}

static ldr_status add_window(inspector *self, ldr_subject *subject, const ldr_piece *window,
                             ldr_error *error) {
    const ldr_stored *tensor = subject->tensor;
    ldr_element element = ldr_dtype_of(tensor->dtype)->element;
    uint64_t bytes = (uint64_t)(window->rows * window->columns * ldr_element_bytes(element));
    if (self->filling->count == MAX_SPANS || bytes > BATCH_BYTES - self->filling->used)
        LDR_TRY(flush(self, error));
    for (size_t i = 0; i < tensor->piece_count; i++)
        if (!add_transfer(self, &tensor->pieces[i], window, element))
            return ldr_out_of_memory(error);
    batch *filling = self->filling;
    filling->spans[filling->count++] =
        (span){subject, filling->used, bytes, window->row == 0 && window->column == 0};
    filling->used += ldr_round_up(bytes, SPAN_ALIGNMENT);
    return LDR_OK;
}

/* Cuts a tensor into runs of whole rows, or into parts of a row that exceeds a batch. */
static ldr_status add_subject(inspector *self, ldr_subject *subject, ldr_error *error) {
    const ldr_stored *tensor = subject->tensor;
    subject->checksum = XXH3_64bits(NULL, 0);
    if (subject->bytes == 0)
        return LDR_OK;
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    int64_t capacity = BATCH_BYTES / ldr_element_bytes(ldr_dtype_of(tensor->dtype)->element);
    int64_t columns = LDR_MIN(extent.columns, capacity), rows = capacity / columns;
    for (int64_t row = 0; row < extent.rows; row += rows)
        for (int64_t column = 0; column < extent.columns; column += columns) {
            ldr_piece window = {.row = row,
                                .column = column,
                                .rows = LDR_MIN(rows, extent.rows - row),
                                .columns = LDR_MIN(columns, extent.columns - column)};
            LDR_TRY(add_window(self, subject, &window, error));
        }
    return LDR_OK;
}

static ldr_status add_all(inspector *self, ldr_subject *subjects, size_t count,
                          const ldr_settings *settings, ldr_error *error) {
    ldr_pipeline_options options = {
        .io = settings->io, .threads = settings->threads, .ring_bytes = 32 * LDR_MIB};
    LDR_TRY(ldr_pipeline_new(&options, &self->pipeline, error));
    for (size_t i = 0; i < count; i++)
        LDR_TRY(add_subject(self, &subjects[i], error));
    return flush(self, error);
}

ldr_status ldr_inspect(ldr_subject *subjects, size_t count, const ldr_settings *settings,
                       ldr_progress *progress, ldr_error *error) {
    inspector *self = calloc(1, sizeof *self);
    XXH3_state_t *hash = XXH3_createState();
    char *buffer = aligned_alloc(2 * LDR_MIB, 2 * BATCH_BYTES);
    ldr_status status = self && hash && buffer ? LDR_OK : ldr_out_of_memory(error);
    if (status == LDR_OK) {
        madvise(buffer, 2 * BATCH_BYTES, MADV_HUGEPAGE);
        self->progress = progress;
        self->filling = self->batches;
        for (size_t i = 0; i < LDR_COUNT(self->batches); i++) {
            self->batches[i].buffer = buffer + i * BATCH_BYTES;
            self->batches[i].hash = hash;
        }
        status = add_all(self, subjects, count, settings, error);
        await_measuring(self);
        ldr_pipeline_free(self->pipeline);
        free(self->transfers.items);
    }
    free(buffer);
    XXH3_freeState(hash);
    free(self);
    return status;
}
