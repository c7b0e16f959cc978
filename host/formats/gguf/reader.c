#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/folder.h"
#include "host/formats/gguf/container.h"
#include "host/formats/gguf/gguf.h"
#include "host/formats/limits.h"
#include "host/formats/stored.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define PART_PATTERN "*-" DIGITS "-of-" DIGITS LDR_GGUF_ENDING
#define PART_FORMAT "%.*s-%05d-of-%05d" LDR_GGUF_ENDING

enum { PART_ENDING_BYTES = sizeof "-00001-of-00002.gguf" - 1, MAX_ROPE_VALUES = 4096 };

typedef struct record {
    const char *name;
    ldr_dtype dtype;
    int ndim;
    int64_t shape[LDR_GGUF_MAX_AXES];
    uint64_t offset, bytes;
} record;

typedef struct part {
    ldr_gguf_parser parser;
    json_t *keys;
    ldr_arena names;
    LDR_LIST(record) records;
} part;

bool ldr_is_gguf(const ldr_file_head *head) {
    return ldr_starts_with(head->bytes, LDR_GGUF_MAGIC);
}

/* A vision tower is published beside its model, with mmproj in its name. */
bool ldr_gguf_names_a_model(const char *name) {
    return ldr_ends_with(name, LDR_GGUF_ENDING) && !strstr(name, "mmproj") &&
           (fnmatch(PART_PATTERN, name, 0) != 0 || strstr(name, "-00001-of-"));
}

/* ---- One file ---- */

static ldr_status read_keys(part *self, const ldr_source *source, ldr_error *error) {
    *self = (part){.keys = json_object()};
    if (!self->keys)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_gguf_start(&self->parser, source, error));
    for (uint64_t i = 0; i < self->parser.key_count; i++) {
        json_t *value;
        LDR_TRY(ldr_gguf_read_key(&self->parser, &value, error));
        if (json_object_set_new(self->keys, self->parser.name.items, value) != 0)
            return ldr_out_of_memory(error);
        if (json_object_size(self->keys) == i)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s is damaged: it has the key %s twice",
                            source->path, self->parser.name.items);
    }
    return LDR_OK;
}

static void free_part(part *self) {
    json_decref(self->keys);
    free(self->parser.name.items);
    free(self->records.items);
    ldr_arena_free(&self->names);
    *self = (part){0};
}

/* -1 if it is no integer. */
static json_int_t integer_key(const part *self, const char *key, json_int_t absent) {
    const json_t *value = json_object_get(self->keys, key);
    return !value ? absent : json_is_integer(value) ? json_integer_value(value) : -1;
}

static ldr_status read_record(part *self, record *found, ldr_error *error) {
    ldr_cursor *cursor = &self->parser.cursor;
    const char *path = cursor->source->path;
    uint64_t number;
    LDR_TRY(ldr_gguf_read_name(&self->parser, error));
    *found = (record){.name = ldr_arena_string(&self->names, self->parser.name.items)};
    if (!found->name)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_cursor_number(cursor, 4, &number, error));
    if (number > LDR_GGUF_MAX_AXES || cursor->position > LDR_MAX_HEADER_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s has %" PRIu64 " axes, at byte %" PRIu64
                        " of the header; the limits are %d and %d",
                        path, found->name, number, cursor->position, LDR_GGUF_MAX_AXES,
                        LDR_MAX_HEADER_BYTES);
    found->ndim = (int)number;
    for (int axis = found->ndim - 1; axis >= 0; axis--) {
        LDR_TRY(ldr_cursor_number(cursor, 8, &number, error));
        found->shape[axis] = (int64_t)number;
    }
    LDR_TRY(ldr_cursor_number(cursor, 4, &number, error));
    const ldr_ggml_type *type = ldr_ggml_type_numbered(number);
    if (!type || !type->dtype)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is of ggml's type %" PRIu64 " (%s), which is not supported. Use "
                        "another quantisation of the model, such as Q4_K_M or Q8_0",
                        path, found->name, number, type ? type->name : "unknown");
    found->dtype = type->dtype;
    if (!ldr_shape_bytes(found->dtype, found->shape, found->ndim, &found->bytes))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s has the shape %s, which is too large, or whose rows "
                        "are not whole blocks of %s",
                        path, found->name, ldr_shape_text(found->shape, found->ndim).text,
                        ldr_dtype_of(found->dtype)->name);
    return ldr_cursor_number(cursor, 8, &found->offset, error);
}

static int compare_records(const void *left, const void *right) {
    const record *a = left, *b = right;
    return a->offset != b->offset ? (a->offset < b->offset ? -1 : 1)
           : a->bytes != b->bytes ? (a->bytes < b->bytes ? -1 : 1)
                                  : strcmp(a->name, b->name);
}

static ldr_status add_tensors(ldr_checkpoint *checkpoint, part *self, ldr_error *error) {
    const ldr_source *source = self->parser.cursor.source;
    json_int_t alignment = integer_key(self, "general.alignment", LDR_GGUF_ALIGNMENT);
    if (alignment < 1 || alignment > UINT32_MAX || (alignment & (alignment - 1)) != 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: general.alignment is not a power of two", source->path);
    for (uint64_t i = 0; i < self->parser.tensor_count; i++) {
        record found;
        LDR_TRY(read_record(self, &found, error));
        if (!LDR_PUSH(&self->records, found))
            return ldr_out_of_memory(error);
    }
    if (self->records.count > 0)
        qsort(self->records.items, self->records.count, sizeof(record), compare_records);
    uint64_t start = ldr_round_up(self->parser.cursor.position, (uint64_t)alignment), end = 0;
    for (size_t i = 0; i < self->records.count; i++) {
        const record *next = &self->records.items[i];
        if (next->offset < end || next->offset > LDR_MAX_BYTES ||
            next->offset % (uint64_t)alignment != 0)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is damaged: the offset %" PRIu64 " of %s overlaps another tensor, "
                            "is too large, or is no multiple of the alignment %lld",
                            source->path, next->offset, next->name, (long long)alignment);
        end = next->offset + next->bytes;
    }
    if (self->records.count > 0)
        LDR_TRY(ldr_source_check_range(source, start, end, error));
    for (size_t i = 0; i < self->records.count; i++) {
        const record *next = &self->records.items[i];
        ldr_stored tensor = {.name = next->name,
                             .file = source->path,
                             .dtype = next->dtype,
                             .ndim = next->ndim,
                             .shape = next->shape};
        LDR_TRY(ldr_stored_add_view(checkpoint, &tensor, source, start + next->offset,
                                    start + next->offset + next->bytes, NULL, error));
    }
    return LDR_OK;
}

/* ---- A file in several parts ---- */

static ldr_status add_part(ldr_checkpoint *checkpoint, part *self, const char *path,
                           const ldr_warnings *warnings, ldr_error *error) {
    ldr_source *source;
    ldr_file_head head;
    LDR_TRY(ldr_files_open(checkpoint->files, path, &source, error));
    LDR_TRY(ldr_read_head(source, &head, error));
    if (!ldr_is_gguf(&head))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is damaged: it does not start with GGUF", path);
    ldr_source_warn_if_unfinished(source, warnings);
    LDR_TRY(read_keys(self, source, error));
    return add_tensors(checkpoint, self, error);
}

static ldr_status list_parts(ldr_checkpoint *checkpoint, const char *path, json_int_t count,
                             ldr_paths *paths, ldr_error *error) {
    if (count < 1 || count >= LDR_MAX_SHARDS || fnmatch(PART_PATTERN, path, 0) != 0 ||
        ldr_numbered_name(strrchr(path, '-'), "-", LDR_GGUF_ENDING) != count)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is one of %lld parts, and its name does not lead to the others. Name "
                        "them NAME-00001-of-%05lld.gguf and so on",
                        path, (long long)count, (long long)count);
    for (int i = 1; i <= count; i++) {
        const char *other =
            ldr_arena_format(&checkpoint->arena, PART_FORMAT, (int)strlen(path) - PART_ENDING_BYTES,
                             path, i, (int)count);
        if (!other || !LDR_PUSH(paths, other))
            return ldr_out_of_memory(error);
    }
    return ldr_check_file_set(checkpoint, paths, error);
}

/* `named` is the part that the user gave, with its keys read. */
static ldr_status add_parts(ldr_checkpoint *checkpoint, part *named, const ldr_paths *paths,
                            const ldr_warnings *warnings, ldr_error *error) {
    json_int_t total = integer_key(named, "split.tensors.count", -1);
    for (size_t i = 0; i < paths->count; i++) {
        part other = {0};
        part *self = ldr_equal(paths->items[i], named->parser.cursor.source->path) ? named : &other;
        ldr_status status = self == named
                                ? add_tensors(checkpoint, self, error)
                                : add_part(checkpoint, self, paths->items[i], warnings, error);
        bool belongs = integer_key(self, "split.no", -1) == (json_int_t)i &&
                       integer_key(self, "split.count", -1) == (json_int_t)paths->count &&
                       integer_key(self, "split.tensors.count", -1) == total &&
                       (i + 1 < paths->count || (json_int_t)checkpoint->tensors.count == total);
        if (i == 0) {
            checkpoint->metadata = json_incref(self->keys);
            checkpoint->config_path = paths->items[0];
        }
        free_part(&other);
        LDR_TRY(status);
        if (!belongs)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is not part %zu of %zu of a model with %lld tensors. The parts may "
                            "come from different files: download them again",
                            paths->items[i], i + 1, paths->count, (long long)total);
    }
    return LDR_OK;
}

/* ---- The whole ---- */

static ldr_status take_vector(ldr_checkpoint *checkpoint, const char *name, ldr_error *error) {
    const ldr_stored *vector = ldr_checkpoint_find(checkpoint, name, 0);
    float values[MAX_ROPE_VALUES];
    json_object_del(checkpoint->metadata, name);
    if (!vector || vector->dtype != LDR_F32 || vector->ndim != 1 || vector->shape[0] < 1 ||
        vector->shape[0] > MAX_ROPE_VALUES)
        return LDR_OK;
    LDR_TRY(ldr_source_read(vector->pieces->source, vector->pieces->offset, values,
                            (size_t)vector->shape[0] * sizeof *values, error));
    for (int64_t i = 0; i < vector->shape[0]; i++)
        if (!isfinite(values[i]))
            return LDR_OK;
    json_t *list = json_array();
    int failed = json_object_set_new(checkpoint->metadata, name, list);
    for (int64_t i = 0; !failed && i < vector->shape[0]; i++)
        failed = json_array_append_new(list, json_real(ldr_gguf_real(values[i])));
    return failed ? ldr_out_of_memory(error) : LDR_OK;
}

ldr_status ldr_gguf_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                        const ldr_warnings *warnings, ldr_error *error) {
    if (shard > 0 || checkpoint->tensors.count > 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a GGUF file, which cannot be a shard of another format",
                        source->path);
    part named;
    ldr_paths paths = {0};
    ldr_source_warn_if_unfinished(source, warnings);
    ldr_status status = read_keys(&named, source, error);
    /* llama.cpp leaves a count of 0 in a file that it has merged. */
    json_int_t count = integer_key(&named, "split.count", 0);
    if (status == LDR_OK && (count == 0 || count == 1)) {
        checkpoint->metadata = json_incref(named.keys);
        checkpoint->config_path = source->path;
        status = add_tensors(checkpoint, &named, error);
    } else if (status == LDR_OK) {
        status = list_parts(checkpoint, source->path, count, &paths, error);
        if (status == LDR_OK)
            status = add_parts(checkpoint, &named, &paths, warnings, error);
    }
    free(paths.items);
    free_part(&named);
    LDR_TRY(status);
    LDR_TRY(take_vector(checkpoint, LDR_GGUF_ROPE_DIVISORS, error));
    LDR_TRY(take_vector(checkpoint, LDR_GGUF_ROPE_LONG, error));
    return take_vector(checkpoint, LDR_GGUF_ROPE_SHORT, error);
}
