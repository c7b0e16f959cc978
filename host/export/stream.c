/* Moves the tensors to their files in bands, and works out their checksums. */
#include "host/base/checked.h"
#include "host/export/steps.h"
#include "host/load/crc.h"

#include <xxhash.h>

typedef struct stream {
    ldr_writer *writer;
    const ldr_export_job *job;
    XXH3_state_t *hash;
    ldr_file_entry **slot_of; /* for each output */
    ldr_banded *order;
    size_t count;
} stream;

static ldr_status fill_bands(void *context, const ldr_band *bands, size_t count, ldr_error *error) {
    const ldr_export_job *job = ((stream *)context)->job;
    return job->fill(job->fill_context, bands, count, job->progress, error);
}

/* Block by block, so that the second checksum finds the bytes in cache. */
static void add_to_checksums(const stream *self, const ldr_band *band, ldr_file_entry *slot) {
    if (band->offset == 0)
        XXH3_64bits_reset(self->hash);
    for (uint64_t done = 0, length; done < band->bytes; done += length) {
        uint64_t position = band->offset + done;
        const unsigned char *bytes = (const unsigned char *)band->data + done;
        uint32_t *crc = &slot->block_crcs[position / LDR_CHECKED_BLOCK_BYTES];
        length = LDR_MIN(band->bytes - done,
                         LDR_CHECKED_BLOCK_BYTES - position % LDR_CHECKED_BLOCK_BYTES);
        *crc = ldr_crc32(*crc, bytes, length);
        XXH3_64bits_update(self->hash, bytes, length);
    }
    slot->checksum = XXH3_64bits_digest(self->hash);
}

static ldr_status write_band(void *context, const ldr_band *band, ldr_error *error) {
    const stream *self = context;
    const ldr_writer *writer = self->writer;
    ldr_file_entry *slot = self->slot_of[band->output];
    add_to_checksums(self, band, slot);
    for (size_t i = 0; i < writer->replicas; i++)
        LDR_TRY(ldr_staging_write(&writer->staging, slot->file + i * writer->replica_stride,
                                  slot->offset + band->offset, band->data, band->bytes, error));
    return LDR_OK;
}

/* Whole rows where they fit, since a part of a row takes transfers of its own. */
static uint64_t unit_of(const ldr_output *output) {
    ldr_extent extent = ldr_matrix_extent(output->dtype, output->shape, output->ndim);
    return output->bytes ? LDR_MIN(output->bytes / (uint64_t)extent.rows, LDR_MAX_BAND_BYTES) : 1;
}

static void add_slot(stream *self, ldr_file_entry *slot) {
    size_t output = (size_t)(slot->output - self->writer->outputs->items);
    slot->checksum = XXH3_64bits(NULL, 0);
    self->slot_of[output] = slot;
    self->order[self->count++] = (ldr_banded){output, slot->output->bytes, unit_of(slot->output)};
}

/* The ranks of a stage advance together, so that slices of one stored tensor share its reads. */
static void add_stage(stream *self, const ldr_group *groups, size_t count) {
    size_t longest = 0;
    for (size_t i = 0; i < count; i++)
        longest = LDR_MAX(longest, groups[i].count);
    for (size_t position = 0; position < longest; position++)
        for (size_t i = 0; i < count; i++)
            if (position < groups[i].count)
                add_slot(self, &groups[i].slots[position]);
}

static ldr_status stream_all(stream *self, ldr_error *error) {
    const ldr_writer *writer = self->writer;
    const ldr_export_job *job = self->job;
    if (job->progress) {
        job->progress->total = job->progress->done;
        for (size_t i = 0; i < writer->slot_count; i++)
            job->progress->total += writer->slots[i].output->bytes;
    }
    LDR_TRY(ldr_progress_add(job->progress, 0, error));
    size_t count = writer->groups.count, tp = (size_t)writer->outputs->tp;
    for (size_t first = 0; first < count; first += tp)
        add_stage(self, writer->groups.items + first, LDR_MIN(tp, count - first));
    LDR_TRY(ldr_run_bands(self->order, self->count, &(ldr_band_steps){fill_bands, write_band, self},
                          error));
    return job->confirm ? job->confirm(job->fill_context, job->progress, error) : LDR_OK;
}

ldr_status ldr_stream_slots(ldr_writer *writer, const ldr_export_job *job, ldr_error *error) {
    ldr_arena *arena = &writer->staging.arena;
    stream self = {.writer = writer,
                   .job = job,
                   .hash = XXH3_createState(),
                   .slot_of = LDR_NEW(arena, ldr_file_entry *, writer->outputs->count + 1),
                   .order = LDR_NEW(arena, ldr_banded, writer->slot_count + 1)};
    ldr_status status = self.hash && self.slot_of && self.order ? stream_all(&self, error)
                                                                : ldr_out_of_memory(error);
    XXH3_freeState(self.hash);
    return status;
}
