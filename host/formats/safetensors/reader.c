#include "host/formats/safetensors/reader.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/cursor.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"
#include "host/formats/stored.h"

#include <inttypes.h>
#include <stdlib.h>

enum { LENGTH_BYTES = 8 };

typedef struct header_entry {
    ldr_stored tensor;
    uint64_t begin, end; /* from the start of the data */
    size_t order;
} header_entry;

/* The header is parsed one member at a time: as a whole tree it would take ten times its size. */
typedef struct header_reader {
    const ldr_source *source;
    int shard;
    uint64_t data_start;
    const char *text, *at, *end;
    ldr_arena scratch;
    LDR_LIST(header_entry) entries;
    json_t *metadata;
} header_reader;

bool ldr_is_safetensors(const ldr_file_head *head) {
    const char *header = head->bytes + 8;
    return ldr_little_endian((const unsigned char *)head->bytes, 8) <= UINT32_MAX &&
           header[strspn(header, " \t\r\n")] == '{';
}

static ldr_status malformed(const header_reader *reader, const char *expected, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is damaged: its header is not valid JSON: expected %s at byte %td. "
                    "Download or copy it again",
                    reader->source->path, expected, reader->at - reader->text + LENGTH_BYTES);
}

static void skip_space(header_reader *reader) {
    reader->at += strspn(reader->at, " \t\r\n");
}

static bool take(header_reader *reader, char mark) {
    skip_space(reader);
    if (*reader->at != mark)
        return false;
    reader->at++;
    return true;
}

static ldr_status take_value(header_reader *reader, json_t **value, ldr_error *error) {
    size_t values;
    skip_space(reader);
    const char *start = reader->at;
    reader->at = ldr_json_value_end(start, reader->end, &values);
    if (values > LDR_MAX_JSON_VALUES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: an entry of its header holds too many values; the limit is %d",
                        reader->source->path, LDR_MAX_JSON_VALUES);
    ldr_status status = ldr_hjson_parse(start, (size_t)(reader->at - start), LDR_SYNTAX_JSON,
                                        "entry", value, error);
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(error, "%s is damaged: its header is not valid JSON from byte %td: ",
                          reader->source->path, start - reader->text + LENGTH_BYTES);
    return status;
}

/* At most `capacity` integers, none negative. */
static bool read_sizes(const json_t *list, int64_t *sizes, size_t capacity) {
    if (!json_is_array(list) || json_array_size(list) > capacity)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!ldr_json_whole(json_array_get(list, i), &sizes[i]) || sizes[i] < 0)
            return false;
    return true;
}

static ldr_status add_entry(header_reader *reader, const char *name, const json_t *fields,
                            ldr_error *error) {
    const char *path = reader->source->path;
    const char *dtype = ldr_json_plain_string(json_object_get(fields, "dtype"));
    const json_t *axes = json_object_get(fields, "shape");
    int64_t shape[LDR_MAX_AXES], range[2] = {0, -1};
    if (!dtype || !read_sizes(axes, shape, LDR_MAX_AXES) ||
        !read_sizes(json_object_get(fields, "data_offsets"), range, 2) || range[1] < range[0])
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: the header's entry for %s needs a dtype, a shape of at "
                        "most %d sizes, and two data_offsets in order",
                        path, name, LDR_MAX_AXES);
    header_entry entry = {.begin = (uint64_t)range[0], .end = (uint64_t)range[1]};
    entry.order = reader->entries.count;
    entry.tensor = (ldr_stored){
        .name = ldr_arena_string(&reader->scratch, name),
        .file = path,
        .dtype = ldr_dtype_named(dtype),
        .ndim = (int)json_array_size(axes),
        .shape = ldr_arena_copy(&reader->scratch, shape, json_array_size(axes), sizeof *shape),
        .shard = reader->shard,
    };
    if (entry.tensor.dtype == LDR_DTYPE_NONE || ldr_dtype_of(entry.tensor.dtype)->codec)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s has the unknown dtype %s", path, name,
                        dtype);
    if (entry.order >= LDR_MAX_TENSORS)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: too many tensors; the limit is %d", path,
                        LDR_MAX_TENSORS);
    if (!entry.tensor.name || !entry.tensor.shape || !LDR_PUSH(&reader->entries, entry))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static ldr_status add_member(header_reader *reader, const char *name, json_t *value,
                             ldr_error *error) {
    if (!ldr_equal(name, "__metadata__"))
        return add_entry(reader, name, value, error);
    if (reader->metadata || !(json_is_object(value) || json_is_null(value)))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: __metadata__ must be one object, or null",
                        reader->source->path);
    reader->metadata = json_incref(value);
    return LDR_OK;
}

static ldr_status take_member(header_reader *reader, ldr_error *error) {
    json_t *key = NULL, *value = NULL;
    ldr_status status = take_value(reader, &key, error);
    const char *name = ldr_json_plain_string(key);
    if (status == LDR_OK && (!name || !take(reader, ':')))
        status = malformed(reader, "a name and a colon", error);
    if (status == LDR_OK)
        status = take_value(reader, &value, error);
    if (status == LDR_OK && name)
        status = add_member(reader, name, value, error);
    json_decref(key);
    json_decref(value);
    return status;
}

static ldr_status parse_header(header_reader *reader, ldr_error *error) {
    if (!take(reader, '{'))
        return malformed(reader, "{", error);
    if (!take(reader, '}')) {
        do
            LDR_TRY(take_member(reader, error));
        while (take(reader, ','));
        if (!take(reader, '}'))
            return malformed(reader, "a comma or }", error);
    }
    skip_space(reader);
    return reader->at == reader->end ? LDR_OK : malformed(reader, "its end", error);
}

static ldr_status read_header(header_reader *reader, ldr_error *error) {
    const ldr_source *source = reader->source;
    ldr_cursor cursor;
    uint64_t length;
    ldr_cursor_start(&cursor, source, 0, source->size);
    LDR_TRY(ldr_cursor_number(&cursor, LENGTH_BYTES, &length, error));
    if (length > LDR_MAX_HEADER_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: its header is too large: it claims %" PRIu64
                        " bytes, and the limit is %d",
                        source->path, length, LDR_MAX_HEADER_BYTES);
    reader->data_start = LENGTH_BYTES + length;
    if (reader->data_start > source->size)
        return ldr_truncated(source, reader->data_start, error);
    char *text = LDR_NEW(&reader->scratch, char, length + 1);
    if (!text)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_cursor_read(&cursor, text, length, error));
    reader->text = reader->at = text;
    reader->end = text + length;
    return parse_header(reader, error);
}

static int compare_entries(const void *left, const void *right) {
    const header_entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    if (a->end != b->end)
        return a->end < b->end ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

static ldr_status check_entry(const header_entry *entry, uint64_t expected_begin,
                              ldr_error *error) {
    const ldr_stored *tensor = &entry->tensor;
    uint64_t bytes;
    if (!ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, &bytes) ||
        bytes != entry->end - entry->begin)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s has %" PRIu64 " bytes, which is not the size of %s %s",
                        tensor->file, tensor->name, entry->end - entry->begin,
                        ldr_dtype_of(tensor->dtype)->name,
                        ldr_shape_text(tensor->shape, tensor->ndim).text);
    if (entry->begin != expected_begin)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s %s: expected it at offset %" PRIu64
                        ", found it at %" PRIu64,
                        tensor->file, tensor->name,
                        entry->begin < expected_begin ? "overlaps another tensor"
                                                      : "follows a hole in the data",
                        expected_begin, entry->begin);
    return LDR_OK;
}

static ldr_status check_tiling(header_reader *reader, ldr_error *error) {
    const ldr_source *source = reader->source;
    uint64_t covered = 0;
    if (reader->entries.count > 0)
        qsort(reader->entries.items, reader->entries.count, sizeof(header_entry), compare_entries);
    for (size_t i = 0; i < reader->entries.count; i++) {
        LDR_TRY(check_entry(&reader->entries.items[i], covered, error));
        covered = reader->entries.items[i].end;
    }
    uint64_t expected = reader->data_start + covered;
    if (expected > source->size)
        return ldr_truncated(source, expected, error);
    if (expected < source->size)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: it has trailing bytes after its last tensor: expected "
                        "%" PRIu64 " bytes, found %" PRIu64 ". Download or copy it again",
                        source->path, expected, source->size);
    return LDR_OK;
}

/* Gives the bytes of ggml's blocks their dtype and shape back. */
static ldr_status restore_blocks(header_reader *reader, ldr_stored *tensor, ldr_error *error) {
    if (tensor->dtype != LDR_U8 || tensor->ndim == 0)
        return LDR_OK;
    const char *key = ldr_arena_format(&reader->scratch, LDR_KEY_DTYPE "%s", tensor->name);
    int64_t *shape =
        ldr_arena_copy(&reader->scratch, tensor->shape, (size_t)tensor->ndim, sizeof *shape);
    if (!key || !shape)
        return ldr_out_of_memory(error);
    const char *name = ldr_json_plain_string(json_object_get(reader->metadata, key));
    if (!name)
        return LDR_OK;
    const ldr_dtype_info *type = ldr_dtype_of(ldr_dtype_named(name));
    int64_t *width = &shape[tensor->ndim - 1];
    if (!type->codec || *width % type->block_bytes != 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: the metadata gives %s the dtype %s, which %s",
                        tensor->file, tensor->name, name,
                        type->codec ? "its rows of bytes do not fit" : "is unknown");
    *width = *width / type->block_bytes * type->block_elements;
    tensor->dtype = ldr_dtype_named(name);
    tensor->shape = shape;
    return LDR_OK;
}

ldr_status ldr_safetensors_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               json_t **metadata, ldr_error *error) {
    header_reader reader = {.source = source, .shard = shard};
    ldr_status status = read_header(&reader, error);
    if (status == LDR_OK)
        status = check_tiling(&reader, error);
    for (size_t i = 0; status == LDR_OK && i < reader.entries.count; i++) {
        header_entry *entry = &reader.entries.items[i];
        status = restore_blocks(&reader, &entry->tensor, error);
        if (status == LDR_OK)
            status =
                ldr_stored_add_view(checkpoint, &entry->tensor, source,
                                    reader.data_start + entry->begin, source->size, NULL, error);
    }
    if (metadata)
        *metadata = status == LDR_OK && json_is_object(reader.metadata)
                        ? json_incref(reader.metadata)
                        : NULL;
    json_decref(reader.metadata);
    free(reader.entries.items);
    ldr_arena_free(&reader.scratch);
    return status;
}
