/* One file of paddle.save: NumPy arrays with their bytes inline, in nested containers. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"
#include "host/formats/paddle/paddle.h"
#include "host/formats/stored.h"
#include "host/formats/torch/pickle.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define CUT_ARRAYS "UnpackBigParamInfor@@"

/* NumPy has no bfloat16, so Paddle, which has no uint16, stores it as that. */
static const char *const dtype_codes[LDR_DTYPE_COUNT] = {
    [LDR_F16] = "f2", [LDR_BF16] = "u2", [LDR_F32] = "f4", [LDR_F64] = "f8", [LDR_BOOL] = "b1",
    [LDR_U8] = "u1",  [LDR_I8] = "i1",   [LDR_I16] = "i2", [LDR_U32] = "u4", [LDR_I32] = "i4",
    [LDR_U64] = "u8", [LDR_I64] = "i8",  [LDR_C64] = "c8"};

const char *ldr_paddle_dtype_code(ldr_dtype dtype) {
    return dtype_codes[dtype];
}

typedef struct walker {
    ldr_checkpoint *checkpoint;
    const ldr_source *source;
    int shard;
    const json_t *names;
    const ldr_warnings *warnings;
    ldr_error *error;
    ldr_map entries;                      /* of the outermost dictionary, if it has cut arrays */
    ldr_map slices;                       /* the names among them that are parts of those */
    LDR_LIST(const ldr_source *) decoded; /* a text's `note` is its position here, from 1 */
    size_t steps;
    char name[LDR_MAX_STORED_NAME_BYTES + 1];
} walker;

typedef struct array {
    ldr_dtype dtype;
    int ndim;
    int64_t shape[LDR_MAX_AXES];
    bool column_major;
    ldr_run run;
} array;

/* A macro, so that static analysis sees which status comes back. */
#define refuse(self, why)                                                       \
    ldr_fail((self)->error, LDR_ERROR_MODEL, "%s: %s %s", (self)->source->path, \
             (self)->name[0] ? (self)->name : "its content", (why))

static bool calls(const ldr_pickled *value, const char *ending) {
    const char *name = ldr_pickled_is(value, LDR_PICKLED_OBJECT) ? ldr_pickled_name(value) : NULL;
    return name && ldr_ends_with(name, ending);
}

static bool is_array(const ldr_pickled *value) {
    return calls(value, "core.multiarray._reconstruct") || calls(value, "core.numeric._frombuffer");
}

static ldr_status read_dtype(const walker *self, const ldr_pickled *value, ldr_dtype *dtype) {
    if (!calls(value, "numpy.dtype"))
        return refuse(self, "is a damaged array: it has no dtype");
    const char *code = ldr_pickled_text(ldr_pickled_argument(value, 0));
    const char *order = ldr_pickled_text(ldr_pickled_at(value->call.state, 1));
    if (!code || !order || ldr_equal(order, ">"))
        return refuse(self, "is big-endian or damaged, and only little-endian arrays are read");
    for (*dtype = LDR_F16; *dtype < LDR_DTYPE_COUNT; ++*dtype)
        if (dtype_codes[*dtype] && ldr_equal(dtype_codes[*dtype], code))
            return LDR_OK;
    return ldr_fail(self->error, LDR_ERROR_MODEL,
                    "%s: %s has NumPy's dtype %.20s, which is not supported", self->source->path,
                    self->name, code);
}

/* From UTF-8 to Latin-1, in place. False if a character has no such form. */
static bool narrow(unsigned char *bytes, size_t *size) {
    size_t kept = 0;
    for (size_t i = 0; i < *size; i++) {
        unsigned first = bytes[i];
        if (first >= 0x80 && ((first & 0xFE) != 0xC2 || ++i == *size || (bytes[i] & 0xC0) != 0x80))
            return false;
        bytes[kept++] = (unsigned char)(first < 0x80 ? first : first << 6 | (bytes[i] & 0x3FU));
    }
    *size = kept;
    return true;
}

/* Protocol 2 holds bytes as text, which cannot be read in place. */
static ldr_status decode(walker *self, ldr_pickled *text) {
    if (!ldr_pickled_is(text, LDR_PICKLED_TEXT) || text->string.offset == 0)
        return refuse(self, "is a damaged array: it has no data");
    if (text->note)
        return LDR_OK;
    size_t size = text->string.length;
    unsigned char *bytes = malloc(size + 1);
    if (!bytes)
        return ldr_out_of_memory(self->error);
    ldr_source *source = NULL;
    ldr_status status =
        ldr_source_read(self->source, text->string.offset, bytes, size, self->error);
    if (status == LDR_OK && !narrow(bytes, &size))
        status = refuse(self, "is a damaged array: its data is not Latin-1 text");
    if (status == LDR_OK)
        status = ldr_files_add_memory(self->checkpoint->files, self->source->path, bytes, size,
                                      &source, self->error);
    free(bytes);
    LDR_TRY(status);
    if (!LDR_PUSH(&self->decoded, source))
        return ldr_out_of_memory(self->error);
    text->note = (uint32_t)self->decoded.count;
    return LDR_OK;
}

static ldr_status locate_data(walker *self, const ldr_pickled *data, ldr_run *run, uint64_t *size) {
    *run = (ldr_run){.source = self->source};
    *size = 0;
    if (calls(data, "_codecs.encode")) {
        ldr_pickled *text = ldr_pickled_argument(data, 0);
        LDR_TRY(decode(self, text));
        run->source = self->decoded.items[text->note - 1];
        *size = run->source->size;
    } else if (ldr_pickled_is(data, LDR_PICKLED_BYTES) ||
               (ldr_pickled_is(data, LDR_PICKLED_TEXT) && data->string.offset > 0)) {
        run->offset = data->string.offset;
        *size = data->string.length;
    }
    return LDR_OK;
}

static ldr_status read_array(walker *self, const ldr_pickled *value, array *result) {
    if (!is_array(value))
        return refuse(self, "is damaged: one of its slices is missing");
    bool buffer = calls(value, "_frombuffer");
    const ldr_pickled *fields = buffer ? value->call.arguments : value->call.state;
    const ldr_pickled *order = ldr_pickled_at(fields, 3);
    const char *letter = ldr_pickled_text(order);
    if (buffer ? !letter || !strchr("CF", letter[0]) : !ldr_pickled_is(order, LDR_PICKLED_BOOL))
        return refuse(self, "is a damaged array: it has no order of axes");
    result->column_major = buffer ? letter[0] == 'F' : order->integer != 0;
    LDR_TRY(read_dtype(self, ldr_pickled_at(fields, buffer ? 1 : 2), &result->dtype));
    uint64_t expected, found;
    if (!ldr_pickled_integers(ldr_pickled_at(fields, buffer ? 2 : 1), result->shape, LDR_MAX_AXES,
                              &result->ndim) ||
        !ldr_shape_bytes(result->dtype, result->shape, result->ndim, &expected))
        return refuse(self, "is a damaged array: it has no possible shape");
    LDR_TRY(locate_data(self, ldr_pickled_at(fields, buffer ? 0 : 4), &result->run, &found));
    if (found != expected)
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is damaged: %s, of shape %s, needs %" PRIu64 " bytes and has %" PRIu64,
                        self->source->path, self->name,
                        ldr_shape_text(result->shape, result->ndim).text, expected, found);
    result->run.elements = (int64_t)(found / ldr_dtype_of(result->dtype)->block_bytes);
    return LDR_OK;
}

static ldr_stored describe(const walker *self, const array *value) {
    const char *renamed = ldr_json_plain_string(json_object_get(self->names, self->name));
    return (ldr_stored){.name = renamed         ? renamed
                                : self->name[0] ? self->name
                                                : "tensor",
                        .file = self->source->path,
                        .dtype = value->dtype,
                        .ndim = value->ndim,
                        .shape = value->shape,
                        .shard = self->shard};
}

static ldr_status add_array(walker *self, const ldr_pickled *value) {
    array found = {.run.source = self->source};
    int64_t strides[LDR_MAX_AXES];
    LDR_TRY(read_array(self, value, &found));
    for (int i = 0; i < found.ndim; i++)
        strides[i] = i ? strides[i - 1] * found.shape[i - 1] : 1;
    ldr_stored tensor = describe(self, &found);
    return ldr_stored_add_view(self->checkpoint, &tensor, found.run.source, found.run.offset,
                               found.run.source->size, found.column_major ? strides : NULL,
                               self->error);
}

/* Appends a key or a list position to the name. */
static ldr_status extend_name(walker *self, const ldr_pickled *key, size_t position) {
    size_t length = strlen(self->name), room = sizeof self->name - length;
    const char *dot = length ? "." : "", *text = ldr_pickled_text(key);
    int64_t number = (int64_t)position;
    if (key && !text)
        ldr_pickled_integer(key, &number);
    int added = text ? snprintf(self->name + length, room, "%s%s", dot, text)
                     : snprintf(self->name + length, room, "%s%" PRId64, dot, number);
    if ((size_t)added >= room)
        return ldr_fail(self->error, LDR_ERROR_MODEL, "%s: a name passes the limit of %d bytes",
                        self->source->path, LDR_MAX_STORED_NAME_BYTES);
    return LDR_OK;
}

/* ---- Arrays that protocols 2 and 3 cut into flat slices ---- */

static ldr_status read_slices(walker *self, const ldr_pickled *names, array *whole, ldr_run *runs) {
    for (size_t i = 0; i < ldr_pickled_length(names); i++) {
        const char *name = ldr_pickled_text(ldr_pickled_at(names, i));
        if (!name || ldr_map_get(&self->slices, name, 0))
            return refuse(self, "is damaged: one of its slices has no name, or is used twice");
        array slice = {0};
        LDR_TRY(read_array(self, ldr_map_get(&self->entries, name, 0), &slice));
        if (slice.ndim != 1 || (i > 0 && slice.dtype != whole->dtype))
            return refuse(self, "is damaged: its slices are not flat, or differ in dtype");
        if (!ldr_map_put(&self->slices, name, 0, self))
            return ldr_out_of_memory(self->error);
        whole->dtype = slice.dtype;
        runs[i] = slice.run;
    }
    return LDR_OK;
}

static ldr_status add_cut_array(walker *self, const ldr_pickled *cut) {
    const ldr_pickled *names = ldr_pickled_get(cut, "slices");
    size_t count = ldr_pickled_length(names);
    array whole = {0};
    if (count == 0 || !ldr_pickled_integers(ldr_pickled_get(cut, "OriginShape"), whole.shape,
                                            LDR_MAX_AXES, &whole.ndim))
        return refuse(self, "is damaged: " CUT_ARRAYS " lacks its shape or its slices");
    ldr_run *runs = LDR_NEW(&self->checkpoint->arena, ldr_run, count);
    if (!runs)
        return ldr_out_of_memory(self->error);
    LDR_TRY(read_slices(self, names, &whole, runs));
    ldr_stored tensor = describe(self, &whole);
    return ldr_stored_add_runs(self->checkpoint, &tensor, runs, count, self->error);
}

static ldr_status add_cut_arrays(walker *self, const ldr_pickled *root) {
    const ldr_pickled *cuts = ldr_pickled_get(root, CUT_ARRAYS);
    if (!ldr_pickled_is(cuts, LDR_PICKLED_DICT))
        return LDR_OK;
    for (size_t i = 0; i + 1 < root->count; i += 2) {
        const char *key = ldr_pickled_text(root->items[i]);
        if (key && !ldr_map_put(&self->entries, key, 0, root->items[i + 1]))
            return ldr_out_of_memory(self->error);
    }
    for (size_t i = 0; i + 1 < cuts->count; i += 2) {
        LDR_TRY(extend_name(self, cuts->items[i], i / 2));
        LDR_TRY(add_cut_array(self, cuts->items[i + 1]));
        self->name[0] = '\0';
    }
    return LDR_OK;
}

/* ---- The walk ---- */

/* Outside a plain state dictionary, a tensor is tuple((name, array)) or eval("data", {...}). */
static ldr_pickled *unwrap(ldr_pickled *value) {
    ldr_pickled *inner = calls(value, ".tuple") ? ldr_pickled_at(ldr_pickled_argument(value, 0), 1)
                         : calls(value, ".eval")
                             ? ldr_pickled_get(ldr_pickled_argument(value, 1), "data")
                             : NULL;
    return is_array(inner) ? inner : value;
}

static bool is_passed_over(const walker *self, const char *key) {
    bool optimizer = ldr_equal(key, "master_weights") || ldr_equal(key, "LR_Scheduler");
    if (optimizer && self->shard == 0)
        ldr_warn(self->warnings, "%s: %s is optimizer state, and is not read", self->source->path,
                 key);
    return optimizer || ldr_equal(key, LDR_PADDLE_NAME_TABLE) || ldr_equal(key, CUT_ARRAYS) ||
           ldr_map_get(&self->slices, key, 0);
}

static ldr_status walk(walker *self, ldr_pickled *value, int depth) {
    if (++self->steps > LDR_MAX_PICKLE_STEPS / 8 || depth > LDR_MAX_PICKLE_NESTING)
        return refuse(self, "passes the limit on how many values a file holds, or how deeply");
    value = unwrap(value);
    if (is_array(value))
        return add_array(self, value);
    bool keyed = ldr_pickled_is(value, LDR_PICKLED_DICT);
    size_t count = keyed ? value->count / 2 : ldr_pickled_length(value);
    if (value->visiting)
        return LDR_OK;
    value->visiting = true;
    size_t length = strlen(self->name);
    for (size_t i = 0; i < count; i++) {
        const ldr_pickled *key = keyed ? value->items[2 * i] : NULL;
        if (depth == 0 && ldr_pickled_text(key) && is_passed_over(self, ldr_pickled_text(key)))
            continue;
        LDR_TRY(extend_name(self, key, i));
        LDR_TRY(walk(self, value->items[keyed ? 2 * i + 1 : i], depth + 1));
        self->name[length] = '\0';
    }
    value->visiting = false;
    return LDR_OK;
}

ldr_status ldr_paddle_add_file(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               const json_t *names, const ldr_warnings *warnings,
                               ldr_error *error) {
    walker self = {.checkpoint = checkpoint,
                   .source = source,
                   .shard = shard,
                   .names = names,
                   .warnings = warnings,
                   .error = error};
    ldr_pickle pickle = {0};
    ldr_pickled *root = NULL;
    ldr_cursor cursor;
    size_t before = checkpoint->tensors.count;
    checkpoint->format = LDR_PADDLE_FORMAT;
    ldr_cursor_start(&cursor, source, 0, source->size);
    ldr_status status = ldr_pickle_read(&pickle, &cursor, &root, error);
    if (status == LDR_OK)
        status = add_cut_arrays(&self, root);
    if (status == LDR_OK)
        status = walk(&self, root, 0);
    if (status == LDR_OK && checkpoint->tensors.count == before &&
        !ldr_pickled_get(root, LDR_PADDLE_NAME_TABLE))
        status = refuse(&self, "has no arrays, so it is not what paddle.save writes for weights");
    ldr_map_free(&self.entries);
    ldr_map_free(&self.slices);
    free(self.decoded.items);
    ldr_pickle_free(&pickle);
    return status;
}
