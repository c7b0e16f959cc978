#include "host/load/encode.h"

#include "host/base/checked.h"
#include "host/load/bands.h"
#include "host/load/threads.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* The scales of this many requests wait in memory together. */
    MAX_GROUP = 256,
    SHARE_BYTES = 512 << 10,
    /* Codes are at least this many times smaller than their values. */
    CODE_SHRINKAGE = 3
};

/* Rows of one matrix, and the request for their codes; that is NULL if only scales are wanted. */
typedef struct matrix_rows {
    const ldr_encoded *encoded;
    const ldr_request *request;
    int64_t first;
} matrix_rows;

/* What a thread takes at a time. */
typedef struct share {
    ldr_encoding_job job;
    const matrix_rows *of;
    uint64_t offset; /* of its codes in their tensor */
} share;

typedef struct encoder {
    ldr_fill *fill;
    ldr_progress *progress;
    matrix_rows rows[MAX_GROUP];
    ldr_banded banded[MAX_GROUP];
    size_t count;

    /* Of the bands that are being encoded */
    LDR_LIST(ldr_request) values;
    LDR_LIST(share) shares;
    LDR_LIST(uint8_t) codes;
    atomic_size_t next_share;
    const matrix_rows *_Atomic failed;
} encoder;

static const ldr_encoded *encoded_of(const ldr_fill *fill, const ldr_request *request) {
    return fill->bound->made_of[request->output].encoded;
}

static int64_t unit_rows(const ldr_encoded *encoded) {
    return encoded->job.encoder == LDR_ENCODER_FP8_BLOCKS ? LDR_FP8_BLOCK : 1;
}

static uint64_t bytes_per_row(const ldr_fill *fill, const ldr_encoded *encoded) {
    return fill->bound->outputs.items[encoded->codes].bytes / (uint64_t)encoded->job.rows;
}

static bool has_scales(const ldr_encoded *encoded) {
    return encoded->job.encoder <= LDR_ENCODER_FP8_BLOCKS;
}

/* ---- Handing results to their targets ---- */

/* What a request wants of bytes that start at `offset` of its tensor. */
typedef struct overlap {
    uint64_t skipped, target_offset, bytes;
} overlap;

static overlap overlap_of(const ldr_request *request, uint64_t offset, uint64_t bytes) {
    uint64_t begin = LDR_MAX(offset, request->offset);
    uint64_t end = LDR_MIN(offset + bytes, request->offset + request->target.bytes);
    return (overlap){begin - offset, begin - request->offset, end - begin};
}

static void copy_to_host(const ldr_request *request, const void *bytes, overlap part) {
    memcpy((char *)request->target.data + part.target_offset, (const char *)bytes + part.skipped,
           part.bytes);
}

/* The pipeline uploads it, from a source in memory. */
static ldr_status copy_to_gpu(encoder *self, const ldr_request *request, const void *bytes,
                              overlap part, ldr_error *error) {
    ldr_files memory = {0};
    ldr_source *source = NULL;
    ldr_transfers transfers = {0};
    ldr_target target = request->target;
    ldr_status status =
        ldr_files_add_memory(&memory, "quantised weights", (const char *)bytes + part.skipped,
                             part.bytes, &source, error);
    ldr_transfer transfer = {.source = source,
                             .target_offset = part.target_offset,
                             .copy = ldr_copy_of_bytes(part.bytes)};
    if (status == LDR_OK)
        status = LDR_PUSH(&transfers, transfer)
                     ? ldr_pipeline_run(self->fill->pipeline, &transfers, &target, 1, NULL, error)
                     : ldr_out_of_memory(error);
    free(transfers.items);
    ldr_files_close(&memory);
    return status;
}

/* ---- The bands ---- */

static void encode_shares(void *context, ldr_threads *threads) {
    encoder *self = context;
    (void)threads;
    for (size_t i; (i = atomic_fetch_add(&self->next_share, 1)) < self->shares.count;) {
        const share *next = &self->shares.items[i];
        const ldr_request *request = next->of->request;
        uint64_t bytes = (uint64_t)next->job.rows * bytes_per_row(self->fill, next->of->encoded);
        if (!ldr_encode_cpu(&next->job))
            atomic_store(&self->failed, next->of);
        else if (request && request->target.device == LDR_HOST)
            copy_to_host(request, next->job.codes, overlap_of(request, next->offset, bytes));
    }
}

static size_t threads_wanted(void *context) {
    const encoder *self = context;
    size_t most =
        self->fill->settings->threads ? (size_t)self->fill->settings->threads : self->fill->cores;
    return LDR_MIN(LDR_MIN(most, self->shares.count), (size_t)LDR_MAX_THREADS);
}

/* At most `most` rows of a band. Codes lie in their buffer as the bands do in theirs, shrunk. */
static share share_of(const encoder *self, const ldr_band *band, int64_t skipped, int64_t most) {
    const matrix_rows *of = &self->rows[band->output];
    const ldr_encoded *encoded = of->encoded;
    const int64_t value_bytes = encoded->job.width * (int64_t)sizeof(float);
    const int64_t row = of->first + (int64_t)band->offset / value_bytes + skipped;
    const uint64_t code_bytes = bytes_per_row(self->fill, encoded);
    share made = {encoded->job, of, (uint64_t)row * code_bytes};
    made.job.values = (const float *)band->data + skipped * encoded->job.width;
    made.job.rows = LDR_MIN(most, (int64_t)band->bytes / value_bytes - skipped);
    made.job.codes =
        self->codes.items +
        ((char *)band->data - (char *)self->values.items[0].target.data) / CODE_SHRINKAGE +
        (uint64_t)skipped * code_bytes;
    if (has_scales(encoded))
        made.job.scales = self->fill->scales[encoded->codes].values +
                          (unit_rows(encoded) == 1
                               ? row
                               : row / LDR_FP8_BLOCK * (encoded->job.columns / LDR_FP8_BLOCK));
    return made;
}

static bool cut_into_shares(encoder *self, const ldr_band *bands, size_t count) {
    size_t span =
        (size_t)((char *)bands[count - 1].data - (char *)bands[0].data) + bands[count - 1].bytes;
    if (!ldr_list_reserve(&self->codes.items, &self->codes.capacity, span / CODE_SHRINKAGE + 1, 1))
        return false;
    self->shares.count = 0;
    for (const ldr_band *band = bands; band < bands + count; band++) {
        const ldr_encoded *encoded = self->rows[band->output].encoded;
        int64_t value_bytes = encoded->job.width * (int64_t)sizeof(float);
        int64_t each =
            LDR_MAX(SHARE_BYTES / value_bytes / unit_rows(encoded), 1) * unit_rows(encoded);
        for (int64_t row = 0; row < (int64_t)band->bytes / value_bytes; row += each)
            if (!LDR_PUSH(&self->shares, share_of(self, band, row, each)))
                return false;
    }
    return true;
}

static ldr_status encode_bands(void *context, const ldr_band *bands, size_t count,
                               ldr_error *error) {
    encoder *self = context;
    ldr_progress still = ldr_progress_still(self->progress);
    self->values.count = 0;
    for (const ldr_band *band = bands; band < bands + count; band++) {
        const matrix_rows *of = &self->rows[band->output];
        ldr_request request = {
            .output = of->encoded->codes,
            .offset = (uint64_t)(of->first * of->encoded->job.width) * sizeof(float) + band->offset,
            .target = {.data = band->data, .bytes = band->bytes, .device = LDR_HOST}};
        if (!LDR_PUSH(&self->values, request))
            return ldr_out_of_memory(error);
    }
    LDR_TRY(ldr_fill_values(self->fill, self->values.items, count, &still, error));
    if (!cut_into_shares(self, bands, count))
        return ldr_out_of_memory(error);
    atomic_store(&self->next_share, 0);
    LDR_TRY(ldr_threads_run(&(ldr_threads_job){encode_shares, threads_wanted, self}, error));
    const matrix_rows *failed = atomic_load(&self->failed);
    if (!failed)
        return LDR_OK;
    const ldr_output *output = &self->fill->bound->outputs.items[failed->encoded->codes];
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s cannot be quantised to %s: it holds NaN, infinity or a value that is too "
                    "large for a scale",
                    output->name, ldr_dtype_of(output->dtype)->name);
}

static ldr_status hand_on(void *context, const ldr_band *band, ldr_error *error) {
    encoder *self = context;
    const share all = share_of(self, band, 0, INT64_MAX);
    const ldr_request *request = all.of->request;
    if (!request)
        return LDR_OK;
    overlap part = overlap_of(request, all.offset,
                              (uint64_t)all.job.rows * bytes_per_row(self->fill, all.of->encoded));
    if (request->target.device != LDR_HOST)
        LDR_TRY(copy_to_gpu(self, request, all.job.codes, part, error));
    return ldr_progress_add(self->progress, part.bytes, error);
}

/* ---- The requests ---- */

/* Scales are kept from the rows that codes were wanted for, so they take no pass of their own
 * unless some rows are missing. False when memory runs out. */
static bool add_request(encoder *self, const ldr_request *request) {
    const ldr_encoded *encoded = encoded_of(self->fill, request);
    ldr_kept_scales *scales = &self->fill->scales[encoded->codes];
    const uint64_t unit = (uint64_t)unit_rows(encoded),
                   unit_bytes = unit * bytes_per_row(self->fill, encoded);
    const bool of_codes = request->output == encoded->codes;
    int64_t first = scales->rows, end = encoded->job.rows;
    if (of_codes) {
        first = (int64_t)(request->offset / unit_bytes * unit);
        end = (int64_t)(ldr_divide_up(request->offset + request->target.bytes, unit_bytes) * unit);
    }
    if (has_scales(encoded) && !scales->values &&
        !(scales->values = malloc(self->fill->bound->outputs.items[encoded->codes + 1].bytes)))
        return false;
    if (first <= scales->rows)
        scales->rows = LDR_MAX(scales->rows, end);
    const uint64_t value_bytes = (uint64_t)encoded->job.width * sizeof(float);
    self->rows[self->count] = (matrix_rows){encoded, of_codes ? request : NULL, first};
    self->banded[self->count] =
        (ldr_banded){self->count, (uint64_t)(end - first) * value_bytes, unit * value_bytes};
    self->count++;
    return true;
}

static ldr_status hand_on_scales(encoder *self, const ldr_request *request, ldr_error *error) {
    const float *scales = self->fill->scales[request->output - 1].values;
    overlap part = {request->offset, 0, request->target.bytes};
    if (request->target.device == LDR_HOST)
        copy_to_host(request, scales, part);
    else
        LDR_TRY(copy_to_gpu(self, request, scales, part, error));
    return ldr_progress_add(self->progress, part.bytes, error);
}

static ldr_status fill_group(encoder *self, const ldr_request *requests, size_t count,
                             ldr_error *error) {
    self->count = 0;
    for (size_t i = 0; i < count; i++)
        if (!add_request(self, &requests[i]))
            return ldr_out_of_memory(error);
    LDR_TRY(
        ldr_run_bands(self->banded, count, &(ldr_band_steps){encode_bands, hand_on, self}, error));
    for (size_t i = 0; i < count; i++)
        if (!self->rows[i].request)
            LDR_TRY(hand_on_scales(self, &requests[i], error));
    for (size_t i = 0; i < count; i++) {
        ldr_kept_scales *scales = &self->fill->scales[self->rows[i].encoded->codes];
        if (!self->rows[i].request) {
            free(scales->values);
            *scales = (ldr_kept_scales){0};
        }
    }
    return LDR_OK;
}

ldr_status ldr_fill_encoded(ldr_fill *fill, const ldr_request *requests, size_t count,
                            ldr_progress *progress, ldr_error *error) {
    if (!fill->scales) {
        fill->scales = calloc(fill->bound->outputs.count, sizeof *fill->scales);
        fill->cores = ldr_usable_cores();
    }
    encoder *self = fill->scales ? calloc(1, sizeof *self) : NULL;
    if (!self)
        return ldr_out_of_memory(error);
    self->fill = fill;
    self->progress = progress;
    ldr_status status = LDR_OK;
    ldr_pipeline_begin_bands(fill->pipeline);
    for (size_t done = 0; status == LDR_OK && done < count; done += MAX_GROUP)
        status = fill_group(self, requests + done, LDR_MIN(count - done, (size_t)MAX_GROUP), error);
    if (status == LDR_OK)
        status = ldr_pipeline_end_bands(fill->pipeline, progress, error);
    free(self->codes.items);
    free(self->shares.items);
    free(self->values.items);
    free(self);
    return status;
}
