#include "host/formats/gguf/container.h"

#include "host/base/text.h"
#include "host/formats/limits.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* clang-format off */
static const ldr_ggml_type ggml_types[] = {
    {0, LDR_F32, 0, NULL},     {1, LDR_F16, 1, NULL},      {30, LDR_BF16, 32, NULL},
    {2, LDR_Q4_0, 2, NULL},    {3, LDR_Q4_1, 3, NULL},     {6, LDR_Q5_0, 8, NULL},
    {7, LDR_Q5_1, 9, NULL},    {8, LDR_Q8_0, 7, NULL},     {10, LDR_Q2_K, 10, NULL},
    {11, LDR_Q3_K, 12, NULL},  {12, LDR_Q4_K, 15, NULL},   {13, LDR_Q5_K, 17, NULL},
    {14, LDR_Q6_K, 18, NULL},  {20, LDR_IQ4_NL, 25, NULL}, {23, LDR_IQ4_XS, 30, NULL},
    {39, LDR_MXFP4, 38, NULL}, {24, LDR_I8, -1, NULL},     {25, LDR_I16, -1, NULL},
    {26, LDR_I32, -1, NULL},   {27, LDR_I64, -1, NULL},    {28, LDR_F64, -1, NULL},
    {9, 0, -1, "Q8_1"},        {15, 0, -1, "Q8_K"},        {16, 0, -1, "IQ2_XXS"},
    {17, 0, -1, "IQ2_XS"},     {18, 0, -1, "IQ3_XXS"},     {19, 0, -1, "IQ1_S"},
    {21, 0, -1, "IQ3_S"},      {22, 0, -1, "IQ2_S"},       {29, 0, -1, "IQ1_M"},
    {34, 0, -1, "TQ1_0"},      {35, 0, -1, "TQ2_0"},       {40, 0, -1, "NVFP4"},
};
/* clang-format on */

const ldr_ggml_type *ldr_ggml_type_numbered(uint64_t number) {
    for (size_t i = 0; i < LDR_COUNT(ggml_types); i++)
        if (ggml_types[i].number == number)
            return &ggml_types[i];
    return NULL;
}

const ldr_ggml_type *ldr_ggml_type_of(ldr_dtype dtype) {
    for (size_t i = 0; i < LDR_COUNT(ggml_types); i++)
        if (ggml_types[i].dtype == dtype)
            return &ggml_types[i];
    return NULL;
}

/* ---- Reading ---- */

/* Of a string and an array, the least that they take. */
static const unsigned char widths[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};
_Static_assert(sizeof widths == LDR_GGUF_TYPE_COUNT, "one width for each type");

#define damaged(parser, error, format, ...)                                            \
    ldr_fail((error), LDR_ERROR_MODEL, "%s is damaged: " format ". Download it again", \
             (parser)->cursor.source->path, __VA_ARGS__)

/* Reads a count of items that take at least `width` bytes each. */
static ldr_status read_count(ldr_gguf_parser *parser, size_t width, uint64_t *count,
                             ldr_error *error) {
    ldr_cursor *cursor = &parser->cursor;
    LDR_TRY(ldr_cursor_number(cursor, 8, count, error));
    if (*count > LDR_MAX_HEADER_BYTES / width ||
        cursor->position + *count * width > LDR_MAX_HEADER_BYTES)
        return damaged(parser, error,
                       "the count %" PRIu64 " at byte %" PRIu64
                       " would take its header past the limit of %d bytes",
                       *count, cursor->position - 8, LDR_MAX_HEADER_BYTES);
    return ldr_source_check_range(cursor->source, cursor->position, *count * width, error);
}

ldr_status ldr_gguf_start(ldr_gguf_parser *parser, const ldr_source *source, ldr_error *error) {
    uint64_t version;
    *parser = (ldr_gguf_parser){0};
    ldr_cursor_start(&parser->cursor, source, 0, source->size);
    LDR_TRY(ldr_cursor_skip(&parser->cursor, strlen(LDR_GGUF_MAGIC), error));
    LDR_TRY(ldr_cursor_number(&parser->cursor, 4, &version, error));
    if (version != 0 && (version & 0xFFFF) == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a big-endian GGUF file, which is not supported. Use the "
                        "little-endian one",
                        source->path);
    if (version != 2 && version != 3)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is in version %" PRIu64 " of GGUF; expected 2 or 3", source->path,
                        version);
    LDR_TRY(read_count(parser, 24, &parser->tensor_count, error));
    LDR_TRY(read_count(parser, 13, &parser->key_count, error));
    if (parser->tensor_count > LDR_MAX_TENSORS || parser->key_count > LDR_MAX_GGUF_KEYS)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has %" PRIu64 " tensors and %" PRIu64 " keys; the limits are %d and %d",
                        source->path, parser->tensor_count, parser->key_count, LDR_MAX_TENSORS,
                        LDR_MAX_GGUF_KEYS);
    return LDR_OK;
}

size_t ldr_gguf_sound_text(const char *text, size_t length) {
    size_t at = 0, step;
    while (at < length && text[at] && (step = ldr_utf8_length(text + at, length - at)) > 0)
        at += step;
    return at;
}

/* *plain says whether it is short UTF-8 without a NUL. Only then does `text` hold it. */
static ldr_status read_text(ldr_gguf_parser *parser, char text[LDR_MAX_STORED_NAME_BYTES + 1],
                            bool *plain, ldr_error *error) {
    uint64_t length;
    LDR_TRY(read_count(parser, 1, &length, error));
    *plain = length <= LDR_MAX_STORED_NAME_BYTES;
    if (!*plain)
        return ldr_cursor_skip(&parser->cursor, length, error);
    LDR_TRY(ldr_cursor_read(&parser->cursor, text, length, error));
    text[length] = '\0';
    *plain = ldr_gguf_sound_text(text, length) == length;
    return LDR_OK;
}

ldr_status ldr_gguf_read_name(ldr_gguf_parser *parser, ldr_error *error) {
    char text[LDR_MAX_STORED_NAME_BYTES + 1];
    uint64_t start = parser->cursor.position;
    bool plain;
    LDR_TRY(read_text(parser, text, &plain, error));
    if (!plain)
        return damaged(parser, error,
                       "the name at byte %" PRIu64 " is not UTF-8 within the limit of %d bytes",
                       start, LDR_MAX_STORED_NAME_BYTES);
    parser->name.count = 0;
    return ldr_characters_add(&parser->name, text, strlen(text)) ? LDR_OK
                                                                 : ldr_out_of_memory(error);
}

static ldr_status read_type(ldr_gguf_parser *parser, uint64_t *type, ldr_error *error) {
    LDR_TRY(ldr_cursor_number(&parser->cursor, 4, type, error));
    if (*type >= LDR_GGUF_TYPE_COUNT)
        return damaged(parser, error, "the key %s has the unknown type %" PRIu64,
                       parser->name.items, *type);
    return LDR_OK;
}

static ldr_status skip_array(ldr_gguf_parser *parser, int depth, ldr_error *error) {
    uint64_t type, count, length;
    if (depth > LDR_MAX_GGUF_NESTING)
        return damaged(parser, error, "the key %s nests its arrays past the limit of %d",
                       parser->name.items, LDR_MAX_GGUF_NESTING);
    LDR_TRY(read_type(parser, &type, error));
    LDR_TRY(read_count(parser, widths[type], &count, error));
    if (type != LDR_GGUF_STRING && type != LDR_GGUF_ARRAY)
        return ldr_cursor_skip(&parser->cursor, count * widths[type], error);
    for (uint64_t i = 0; type == LDR_GGUF_ARRAY && i < count; i++)
        LDR_TRY(skip_array(parser, depth + 1, error));
    for (uint64_t i = 0; type == LDR_GGUF_STRING && i < count; i++) {
        LDR_TRY(read_count(parser, 1, &length, error));
        LDR_TRY(ldr_cursor_skip(&parser->cursor, length, error));
    }
    return LDR_OK;
}

double ldr_gguf_real(float value) {
    char text[32];
    for (int decimals = 0; decimals < 8; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, (double)value);
        double shorter = strtod(text, NULL);
        if ((float)shorter == value)
            return shorter;
    }
    return value;
}

static json_t *scalar_of(uint64_t type, uint64_t bits) {
    union {
        uint64_t bits;
        float single;
        double real;
    } as = {bits};
    if (type == LDR_GGUF_BOOL)
        return json_boolean(bits);
    if (type == LDR_GGUF_F32 || type == LDR_GGUF_F64) {
        double real = type == LDR_GGUF_F32 ? ldr_gguf_real(as.single) : as.real;
        return isfinite(real) ? json_real(real) : json_string("not finite");
    }
    if (type == LDR_GGUF_U64 && bits > INT64_MAX)
        return json_real((double)bits);
    return json_integer(type == LDR_GGUF_I8    ? (int8_t)bits
                        : type == LDR_GGUF_I16 ? (int16_t)bits
                        : type == LDR_GGUF_I32 ? (int32_t)bits
                                               : (int64_t)bits);
}

ldr_status ldr_gguf_read_key(ldr_gguf_parser *parser, json_t **value, ldr_error *error) {
    uint64_t type, bits;
    *value = NULL;
    LDR_TRY(ldr_gguf_read_name(parser, error));
    LDR_TRY(read_type(parser, &type, error));
    if (type == LDR_GGUF_ARRAY) {
        LDR_TRY(skip_array(parser, 1, error));
        *value = json_string("an array");
    } else if (type == LDR_GGUF_STRING) {
        char text[LDR_MAX_STORED_NAME_BYTES + 1];
        bool plain;
        LDR_TRY(read_text(parser, text, &plain, error));
        *value = json_string(plain ? text : "long or malformed text");
    } else {
        LDR_TRY(ldr_cursor_number(&parser->cursor, widths[type], &bits, error));
        *value = scalar_of(type, bits);
    }
    return *value ? LDR_OK : ldr_out_of_memory(error);
}

/* ---- Writing ---- */

void ldr_gguf_put_bytes(ldr_gguf_builder *out, const void *bytes, size_t length) {
    out->failed = out->failed || (length && !ldr_characters_add(&out->bytes, bytes, length));
}

void ldr_gguf_put_number(ldr_gguf_builder *out, uint64_t number, size_t width) {
    ldr_gguf_put_bytes(out, &number, width);
}

void ldr_gguf_put_real(ldr_gguf_builder *out, float value) {
    ldr_gguf_put_bytes(out, &value, sizeof value);
}

void ldr_gguf_put_string(ldr_gguf_builder *out, const char *text, size_t length) {
    ldr_gguf_put_number(out, length, 8);
    ldr_gguf_put_bytes(out, text, length);
}

void ldr_gguf_put_key(ldr_gguf_builder *out, const char *name, ldr_gguf_type type) {
    out->key_count++;
    ldr_gguf_put_string(out, name, strlen(name));
    ldr_gguf_put_number(out, type, 4);
}

void ldr_gguf_put_array(ldr_gguf_builder *out, const char *name, ldr_gguf_type type, size_t count) {
    ldr_gguf_put_key(out, name, LDR_GGUF_ARRAY);
    ldr_gguf_put_number(out, type, 4);
    ldr_gguf_put_number(out, count, 8);
}

void ldr_gguf_put_value(ldr_gguf_builder *out, const char *name, const json_t *value) {
    ldr_gguf_type type = json_is_string(value)    ? LDR_GGUF_STRING
                         : json_is_real(value)    ? LDR_GGUF_F32
                         : json_is_integer(value) ? LDR_GGUF_U32
                                                  : LDR_GGUF_BOOL;
    ldr_gguf_put_key(out, name, type);
    if (type == LDR_GGUF_STRING)
        ldr_gguf_put_string(out, json_string_value(value), json_string_length(value));
    else if (type == LDR_GGUF_F32)
        ldr_gguf_put_real(out, (float)json_real_value(value));
    else
        ldr_gguf_put_number(out, (uint64_t)json_integer_value(value) + json_is_true(value),
                            widths[type]);
}
