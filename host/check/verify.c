/* A load with no destination: each stored tensor goes to an inspector, and every digest counts. */
#include "host/check/verify.h"

#include "host/base/checked.h"
#include "host/check/nonfinite.h"
#include "host/checkpoint/repeats.h"
#include "host/formats/export_record.h"
#include "host/json/info.h"
#include "host/load/pipeline.h"
#include "host/plan/compile.h"

#include <inttypes.h>
#include <stdlib.h>

enum { TENSORS_PER_RUN = 4096, TILE_ELEMENTS = 1024 };

typedef struct subject {
    ldr_inspector inspector; /* first, so that it leads to the rest */
    const ldr_stored *tensor;
    uint64_t bytes;
    atomic_uint_fast64_t nan, infinite;
    const char *mismatch; /* the first among the digests of its bytes; or NULL */
} subject;

typedef struct verifier {
    const ldr_checkpoint *checkpoint;
    ldr_arena arena;
    ldr_pipeline *pipeline;
    subject *subjects;
    size_t count;
    ldr_map by_name;  /* with the source's number: the subject of an export's tensor */
    json_t *findings; /* at first, those that are about no tensor */
} verifier;

/* The elements of a view with gaps are gathered first. */
static void count_in_row(ldr_dtype dtype, const ldr_copy *row, ldr_nonfinite *counts) {
    if (row->source_strides.column == 1) {
        ldr_count_nonfinite(dtype, row->source, ldr_bytes_written(row), counts);
        return;
    }
    uint64_t tile[TILE_ELEMENTS];
    for (int64_t column = 0; column < row->columns; column += TILE_ELEMENTS) {
        ldr_copy part =
            ldr_copy_part(row, 0, 1, column, LDR_MIN(row->columns - column, TILE_ELEMENTS));
        part.destination = tile;
        part.destination_strides = (ldr_strides){part.columns, 1};
        ldr_copy_cpu(&part);
        ldr_count_nonfinite(dtype, tile, ldr_bytes_written(&part), counts);
    }
}

static void inspect(ldr_inspector *inspector, const ldr_copy *part) {
    subject *self = (subject *)inspector;
    ldr_copy rows = part->columns == 1 ? ldr_copy_swapped(part) : *part;
    ldr_nonfinite counts = {0};
    for (int64_t i = 0; i < rows.rows; i++) {
        ldr_copy row = ldr_copy_part(&rows, i, 1, 0, rows.columns);
        count_in_row(self->tensor->dtype, &row, &counts);
    }
    atomic_fetch_add(&self->nan, counts.nan);
    atomic_fetch_add(&self->infinite, counts.infinite);
}

static bool add_subjects(verifier *self, const ldr_stored *tensors, size_t count) {
    for (const ldr_stored *tensor = tensors; count > 0; tensor++, count--) {
        subject *added = &self->subjects[self->count++];
        added->inspector.inspect = inspect;
        added->tensor = tensor;
        ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, &added->bytes);
        if (tensor->has_checksum && tensor->piece_count > 0 &&
            !ldr_map_put(&self->by_name, tensor->name, (int32_t)tensor->pieces->source->number,
                         added))
            return false;
    }
    return true;
}

/* The tensor that a digest is of, or the first that starts in a zip's member; else NULL. */
static subject *subject_of(const verifier *self, const ldr_digest *digest) {
    if (digest->kind != LDR_DIGEST_ZIP_CRC)
        return ldr_map_get(&self->by_name, digest->name, (int32_t)digest->source->number);
    for (size_t i = 0; i < self->count; i++) {
        const ldr_stored *tensor = self->subjects[i].tensor;
        for (size_t k = 0; k < tensor->piece_count; k++)
            if (tensor->pieces[k].source == digest->source &&
                tensor->pieces[k].offset - digest->offset < digest->length)
                return &self->subjects[i];
    }
    return NULL;
}

static ldr_status add_finding(verifier *self, const char *name, const char *file,
                              const char *problem, ldr_nonfinite counts, ldr_error *error) {
    json_t *finding = json_pack("{so so ss sI sI}", "name", ldr_json_text(name), "file",
                                ldr_json_text(file), "problem", problem, "nan",
                                (json_int_t)counts.nan, "infinite", (json_int_t)counts.infinite);
    return json_array_append_new(self->findings, finding) == 0 ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status note_mismatch(void *context, const ldr_digest *digest, const char *problem,
                                ldr_error *error) {
    verifier *self = context;
    subject *damaged = subject_of(self, digest);
    if (!damaged)
        return add_finding(self, digest->name, digest->source->path, problem, (ldr_nonfinite){0},
                           error);
    if (!damaged->mismatch)
        damaged->mismatch = ldr_arena_string(&self->arena, problem);
    return damaged->mismatch ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status report_subject(verifier *self, const subject *read, ldr_error *error) {
    ldr_nonfinite found = {atomic_load(&read->nan), atomic_load(&read->infinite)};
    if (!read->mismatch && !found.nan && !found.infinite)
        return LDR_OK;
    ldr_error problem;
    ldr_error_set(&problem, LDR_ERROR_MODEL, "%s", read->mismatch ? read->mismatch : "");
    if (found.nan || found.infinite)
        ldr_error_append(&problem, "%sit holds ", read->mismatch ? "; " : "");
    if (found.nan)
        ldr_error_append(&problem, "%" PRIu64 " NaN%s", found.nan, found.infinite ? " and " : "");
    if (found.infinite)
        ldr_error_append(&problem, "%" PRIu64 " %s", found.infinite,
                         found.infinite == 1 ? "infinity" : "infinite values");
    return add_finding(self, read->tensor->name, read->tensor->file, problem.message, found, error);
}

static ldr_status read_subjects(verifier *self, subject *subjects, size_t count,
                                ldr_progress *progress, ldr_error *error) {
    ldr_target *targets = calloc(count, sizeof *targets);
    ldr_transfers transfers = {0};
    ldr_status status = targets ? LDR_OK : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < count; i++) {
        const ldr_stored *tensor = subjects[i].tensor;
        targets[i] = (ldr_target){
            .bytes = subjects[i].bytes, .device = LDR_HOST, .inspector = &subjects[i].inspector};
        if (subjects[i].bytes > 0)
            status = ldr_compile_stored(tensor, tensor->dtype, false, i, &transfers, error);
    }
    if (status == LDR_OK)
        status = ldr_pipeline_run(self->pipeline, &transfers, targets, count, progress, error);
    free(transfers.items);
    free(targets);
    return status;
}

static ldr_status read_all(verifier *self, ldr_progress *progress, ldr_error *error) {
    const ldr_files *files = self->checkpoint->files;
    for (size_t i = 0; progress && i < self->count; i++)
        progress->total += self->subjects[i].bytes;
    LDR_TRY(ldr_progress_add(progress, 0, error));
    for (size_t i = 0; i < files->sources.count; i++)
        if (files->sources.items[i]->digest_count > 0)
            LDR_TRY(ldr_pipeline_check_whole(self->pipeline, files->sources.items[i], error));
    ldr_pipeline_begin_bands(self->pipeline);
    for (size_t i = 0; i < self->count; i += TENSORS_PER_RUN)
        LDR_TRY(read_subjects(self, self->subjects + i, LDR_MIN(self->count - i, TENSORS_PER_RUN),
                              progress, error));
    return ldr_pipeline_end_bands(self->pipeline, progress, error);
}

static ldr_status run(verifier *self, const ldr_settings *settings, const ldr_warnings *warnings,
                      ldr_progress *progress, ldr_error *error) {
    const ldr_checkpoint *checkpoint = self->checkpoint;
    const ldr_export_header *exported = &checkpoint->exported;
    LDR_TRY(ldr_checkpoint_need_weights(checkpoint, error));
    self->subjects =
        LDR_NEW(&self->arena, subject, checkpoint->tensors.count + exported->replica_count + 1);
    if (!self->findings || !self->subjects ||
        !add_subjects(self, checkpoint->tensors.items, checkpoint->tensors.count) ||
        !add_subjects(self, exported->replicas, exported->replica_count))
        return ldr_out_of_memory(error);
    ldr_error problem;
    if (ldr_records_check_headers(checkpoint, &problem) != LDR_OK)
        LDR_TRY(add_finding(self, ldr_path_name(exported->damaged_header), exported->damaged_header,
                            problem.message, (ldr_nonfinite){0}, error));
    const ldr_stored *culprit = NULL;
    ldr_status repeated = ldr_check_repeats(checkpoint, &culprit, &problem);
    if (repeated != LDR_OK && !culprit)
        return ldr_fail(error, repeated, "%s", problem.message);
    if (culprit)
        LDR_TRY(add_finding(self, culprit->name, culprit->file, problem.message, (ldr_nonfinite){0},
                            error));
    ldr_pipeline_options options = {.io = settings->io,
                                    .threads = settings->threads,
                                    .warnings = warnings,
                                    .checksums = LDR_CHECKSUMS_ALL,
                                    .on_mismatch = {note_mismatch, self}};
    LDR_TRY(ldr_pipeline_new(&options, &self->pipeline, error));
    LDR_TRY(read_all(self, progress, error));
    for (size_t i = 0; i < self->count; i++)
        LDR_TRY(report_subject(self, &self->subjects[i], error));
    return LDR_OK;
}

/* The blocks of a tensor count as one checksum. */
static json_t *make_report(const verifier *self) {
    ldr_check_totals checked = ldr_pipeline_checked(self->pipeline);
    json_int_t bytes = 0, checksums = (json_int_t)checked.members_and_files;
    for (size_t i = 0; i < self->count; i++) {
        bytes += (json_int_t)self->subjects[i].bytes;
        checksums += self->subjects[i].tensor->has_checksum;
    }
    return json_pack("{sb sI sI sI sI sO}", "ok", json_array_size(self->findings) == 0, "tensors",
                     (json_int_t)self->count, "bytes", bytes, "bytes_checked",
                     (json_int_t)checked.bytes, "checksums", checksums, "findings", self->findings);
}

ldr_status ldr_verify_checkpoint(const ldr_checkpoint *checkpoint, const ldr_settings *settings,
                                 const ldr_warnings *warnings, ldr_progress *progress,
                                 json_t **report, ldr_error *error) {
    verifier self = {.checkpoint = checkpoint, .findings = json_array()};
    ldr_status status = run(&self, settings, warnings, progress, error);
    *report = status == LDR_OK ? make_report(&self) : NULL;
    if (status == LDR_OK && !*report)
        status = ldr_out_of_memory(error);
    ldr_pipeline_free(self.pipeline);
    json_decref(self.findings);
    ldr_map_free(&self.by_name);
    ldr_arena_free(&self.arena);
    return status;
}
