/* Moves the tensors to their files, through one buffer. */
#include "host/base/checked.h"
#include "host/export/steps.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <xxhash.h>

enum { MAX_BANDS = 4096, BAND_ALIGNMENT = 64 };

typedef struct stream {
    ldr_writer *writer;
    const ldr_export_job *job;
    XXH3_state_t *hash;
    char *buffer;
    uint64_t used;
    size_t count;
    ldr_band bands[MAX_BANDS];
    ldr_file_entry *slots[MAX_BANDS];
} stream;

static ldr_status write_band(stream *self, const ldr_band *band, ldr_file_entry *slot,
                             ldr_error *error) {
    const ldr_writer *writer = self->writer;
    if (band->offset == 0)
        XXH3_64bits_reset(self->hash);
    XXH3_64bits_update(self->hash, band->data, band->bytes);
    slot->checksum = XXH3_64bits_digest(self->hash);
    for (size_t i = 0; i < writer->replicas; i++)
        LDR_TRY(ldr_staging_write(&writer->staging, slot->file + i * writer->replica_stride,
                                  slot->offset + band->offset, band->data, band->bytes, error));
    return LDR_OK;
}

static ldr_status flush(stream *self, ldr_error *error) {
    const ldr_export_job *job = self->job;
    if (self->count > 0)
        LDR_TRY(job->fill(job->fill_context, self->bands, self->count, job->progress, error));
    for (size_t i = 0; i < self->count; i++)
        LDR_TRY(write_band(self, &self->bands[i], self->slots[i], error));
    self->count = 0;
    self->used = 0;
    return LDR_OK;
}

/* Whole rows where they fit, since a part of a row takes transfers of its own. */
static uint64_t largest_band(const ldr_output *output) {
    ldr_extent extent = ldr_matrix_extent(output->dtype, output->shape, output->ndim);
    uint64_t row = output->bytes / (uint64_t)extent.rows;
    return row <= LDR_MAX_BAND_BYTES ? LDR_MAX_BAND_BYTES / row * row : LDR_MAX_BAND_BYTES;
}

/* A tensor is cut only if it exceeds the buffer: each band of a transposed one rereads its rows. */
static ldr_status add_slot(stream *self, ldr_file_entry *slot, ldr_error *error) {
    const ldr_output *output = slot->output;
    size_t position = (size_t)(output - self->writer->outputs->items);
    slot->checksum = XXH3_64bits(NULL, 0);
    for (uint64_t offset = 0; offset < output->bytes;) {
        uint64_t bytes = LDR_MIN(output->bytes - offset, largest_band(output));
        if (self->count == MAX_BANDS || bytes > LDR_MAX_BAND_BYTES - self->used)
            LDR_TRY(flush(self, error));
        self->slots[self->count] = slot;
        self->bands[self->count++] = (ldr_band){position, offset, bytes, self->buffer + self->used};
        self->used += ldr_round_up(bytes, BAND_ALIGNMENT);
        offset += bytes;
    }
    return LDR_OK;
}

/* The ranks of a stage advance together, so that slices of one stored tensor share its reads. */
static ldr_status add_stage(stream *self, const ldr_group *groups, size_t count, ldr_error *error) {
    size_t longest = 0;
    for (size_t i = 0; i < count; i++)
        longest = LDR_MAX(longest, groups[i].count);
    for (size_t position = 0; position < longest; position++)
        for (size_t i = 0; i < count; i++)
            if (position < groups[i].count)
                LDR_TRY(add_slot(self, &groups[i].slots[position], error));
    return LDR_OK;
}

static ldr_status add_all(stream *self, ldr_error *error) {
    const ldr_writer *writer = self->writer;
    ldr_progress *progress = self->job->progress;
    if (progress) {
        progress->total = progress->done;
        for (size_t i = 0; i < writer->slot_count; i++)
            progress->total += writer->slots[i].output->bytes;
    }
    LDR_TRY(ldr_progress_add(progress, 0, error));
    size_t count = writer->groups.count, tp = (size_t)writer->outputs->tp;
    for (size_t first = 0; first < count; first += tp)
        LDR_TRY(add_stage(self, writer->groups.items + first, LDR_MIN(tp, count - first), error));
    return flush(self, error);
}

static char *new_buffer(const ldr_writer *writer) {
    uint64_t size = BAND_ALIGNMENT;
    for (size_t i = 0; i < writer->slot_count && size < LDR_HUGE_PAGE; i++)
        size += ldr_round_up(writer->slots[i].output->bytes, BAND_ALIGNMENT);
    if (size < LDR_HUGE_PAGE)
        return aligned_alloc(BAND_ALIGNMENT, size);
    char *buffer = aligned_alloc(LDR_HUGE_PAGE, LDR_MAX_BAND_BYTES);
    if (buffer)
        madvise(buffer, LDR_MAX_BAND_BYTES, MADV_HUGEPAGE);
    return buffer;
}

ldr_status ldr_stream_slots(ldr_writer *writer, const ldr_export_job *job, ldr_error *error) {
    stream *self = calloc(1, sizeof *self);
    if (!self)
        return ldr_out_of_memory(error);
    self->writer = writer;
    self->job = job;
    self->hash = XXH3_createState();
    self->buffer = new_buffer(writer);
    ldr_status status =
        self->hash && self->buffer ? add_all(self, error) : ldr_out_of_memory(error);
    XXH3_freeState(self->hash);
    free(self->buffer);
    free(self);
    return status;
}
