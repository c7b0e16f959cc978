#include "host/check/verify.h"

#include "host/base/text.h"
#include "host/check/inspect.h"
#include "host/json/info.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct verifier {
    const ldr_checkpoint *checkpoint;
    ldr_arena arena;
    ldr_subject *subjects; /* the tensors, then the ranges that are no tensor's exact bytes */
    size_t tensor_count, count;
} verifier;

/* A range's bytes, dressed as a tensor. */
typedef struct range_tensor {
    ldr_stored tensor;
    ldr_piece piece;
} range_tensor;

static int compare_ranges(const void *left, const void *right) {
    const ldr_crc_range *a = left, *b = right;
    if (a->source != b->source)
        return a->source->number < b->source->number ? -1 : 1;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->length > b->length) - (a->length < b->length);
}

static void add_tensors(verifier *self, const ldr_stored *tensors, size_t count) {
    for (size_t i = 0; i < count; i++) {
        ldr_subject *subject = &self->subjects[self->count++];
        subject->tensor = &tensors[i];
        ldr_shape_bytes(tensors[i].dtype, tensors[i].shape, tensors[i].ndim, &subject->bytes);
    }
    self->tensor_count = self->count;
}

static void add_range(verifier *self, const ldr_crc_range *range, range_tensor *dressed) {
    dressed->piece = (ldr_piece){.source = range->source,
                                 .offset = range->offset,
                                 .rows = (int64_t)range->length,
                                 .columns = 1,
                                 .strides = {1, 1}};
    dressed->tensor = (ldr_stored){.name = range->name,
                                   .file = range->source->path,
                                   .dtype = LDR_U8,
                                   .ndim = 1,
                                   .shape = &dressed->piece.rows,
                                   .pieces = &dressed->piece,
                                   .piece_count = 1};
    self->subjects[self->count++] =
        (ldr_subject){.tensor = &dressed->tensor, .range = range, .bytes = range->length};
}

/* Most members of a zip are one tensor each, and are then read once for both checks. */
static ldr_status add_ranges(verifier *self, ldr_error *error) {
    size_t count = self->checkpoint->crcs.count;
    if (count == 0)
        return LDR_OK;
    ldr_crc_range *ranges =
        ldr_arena_copy(&self->arena, self->checkpoint->crcs.items, count, sizeof *ranges);
    bool *taken = LDR_NEW(&self->arena, bool, count);
    range_tensor *dressed = LDR_NEW(&self->arena, range_tensor, count);
    if (!ranges || !taken || !dressed)
        return ldr_out_of_memory(error);
    qsort(ranges, count, sizeof *ranges, compare_ranges);
    for (size_t i = 0; i < self->tensor_count; i++) {
        ldr_subject *subject = &self->subjects[i];
        if (!ldr_is_contiguous(subject->tensor))
            continue;
        const ldr_piece *piece = subject->tensor->pieces;
        ldr_crc_range key = {
            .source = piece->source, .offset = piece->offset, .length = subject->bytes};
        const ldr_crc_range *range = bsearch(&key, ranges, count, sizeof key, compare_ranges);
        if (range && !taken[range - ranges]) {
            taken[range - ranges] = true;
            subject->range = range;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (!taken[i])
            add_range(self, &ranges[i], &dressed[i]);
    return LDR_OK;
}

/* A damaged range goes by the name of a tensor that starts in it, if there is one. */
static const char *subject_name(const verifier *self, const ldr_subject *subject) {
    const ldr_crc_range *range = subject->range;
    if (!range || subject < self->subjects + self->tensor_count)
        return subject->tensor->name;
    for (size_t i = 0; i < self->tensor_count; i++) {
        const ldr_stored *tensor = self->subjects[i].tensor;
        for (size_t k = 0; k < tensor->piece_count; k++)
            if (tensor->pieces[k].source == range->source &&
                tensor->pieces[k].offset - range->offset < range->length)
                return tensor->name;
    }
    return subject->tensor->name;
}

/* Leaves the message empty if there is no problem. */
static void describe_problem(const ldr_subject *subject, ldr_error *problem) {
    const ldr_stored *tensor = subject->tensor;
    problem->message[0] = '\0';
    if (tensor->has_checksum && tensor->checksum != subject->checksum)
        ldr_error_append(problem,
                         "its checksum is %016" PRIx64 " and should be %016" PRIx64
                         ": the file is damaged, or was changed after the export",
                         subject->checksum, tensor->checksum);
    else if (subject->range && subject->range->crc != subject->crc)
        ldr_error_append(problem,
                         "the CRC checksum of %s is %08" PRIx32 " and should be %08" PRIx32
                         ": the file is damaged; copy or download it again",
                         subject->range->name, subject->crc, subject->range->crc);
    const ldr_nonfinite *found = &subject->nonfinite;
    if (found->nan || found->infinite)
        ldr_error_append(problem, "%sit holds ", problem->message[0] ? "; " : "");
    if (found->nan)
        ldr_error_append(problem, "%" PRIu64 " NaN%s", found->nan, found->infinite ? " and " : "");
    if (found->infinite)
        ldr_error_append(problem, "%" PRIu64 " %s", found->infinite,
                         found->infinite == 1 ? "infinity" : "infinite values");
}

static json_t *make_report(const verifier *self) {
    json_t *findings = json_array(), *report = NULL;
    json_int_t bytes = 0, checksums = 0;
    bool done = findings != NULL;
    for (size_t i = 0; done && i < self->count; i++) {
        const ldr_subject *subject = &self->subjects[i];
        bytes += i < self->tensor_count ? (json_int_t)subject->bytes : 0;
        checksums += subject->tensor->has_checksum + (subject->range != NULL);
        ldr_error problem;
        describe_problem(subject, &problem);
        if (!problem.message[0])
            continue;
        json_t *finding =
            json_pack("{so so ss sI sI}", "name", ldr_json_text(subject_name(self, subject)),
                      "file", ldr_json_text(subject->tensor->file), "problem", problem.message,
                      "nan", (json_int_t)subject->nonfinite.nan, "infinite",
                      (json_int_t)subject->nonfinite.infinite);
        done = json_array_append_new(findings, finding) == 0;
    }
    if (done)
        report = json_pack("{sb sI sI sI sO}", "ok", json_array_size(findings) == 0, "tensors",
                           (json_int_t)self->tensor_count, "bytes", bytes, "checksums", checksums,
                           "findings", findings);
    json_decref(findings);
    return report;
}

static ldr_status run(verifier *self, const ldr_settings *settings, ldr_progress *progress,
                      ldr_error *error) {
    const ldr_checkpoint *checkpoint = self->checkpoint;
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "%s has a configuration, but its weights are missing", checkpoint->path);
    size_t most =
        checkpoint->tensors.count + checkpoint->exported.replica_count + checkpoint->crcs.count;
    self->subjects = LDR_NEW(&self->arena, ldr_subject, most + 1);
    if (!self->subjects)
        return ldr_out_of_memory(error);
    add_tensors(self, checkpoint->tensors.items, checkpoint->tensors.count);
    add_tensors(self, checkpoint->exported.replicas, checkpoint->exported.replica_count);
    LDR_TRY(add_ranges(self, error));
    for (size_t i = 0; progress && i < self->count; i++)
        progress->total += self->subjects[i].bytes;
    LDR_TRY(ldr_progress_add(progress, 0, error));
    LDR_TRY(ldr_inspect(self->subjects, self->count, settings, progress, error));
    return ldr_progress_add(progress, 0, error);
}

ldr_status ldr_verify_checkpoint(const ldr_checkpoint *checkpoint, const ldr_settings *settings,
                                 ldr_progress *progress, json_t **report, ldr_error *error) {
    verifier self = {.checkpoint = checkpoint};
    ldr_status status = run(&self, settings, progress, error);
    *report = status == LDR_OK ? make_report(&self) : NULL;
    if (status == LDR_OK && !*report)
        status = ldr_out_of_memory(error);
    ldr_arena_free(&self.arena);
    return status;
}
