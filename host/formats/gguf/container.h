/* The GGUF container, which the reader and the writer share:
 *
 *     "GGUF"  version  tensors  keys | key ... | tensor record ... | padding | data
 *
 *     key            string, u32 type, value
 *     tensor record  string, u32 axes, u64 sizes from the last axis on, u32 type, u64 offset
 *     string         u64 length, bytes
 *     array          u32 type, u64 count, items */
#ifndef LDR_FORMATS_GGUF_CONTAINER_H
#define LDR_FORMATS_GGUF_CONTAINER_H

#include "host/base/dtype.h"
#include "host/formats/cursor.h"

#include <jansson.h>

#define LDR_GGUF_MAGIC "GGUF"
#define LDR_GGUF_ENDING ".gguf"

enum { LDR_GGUF_ALIGNMENT = 32, LDR_GGUF_MAX_AXES = 4 };

typedef enum ldr_gguf_type {
    LDR_GGUF_U8,
    LDR_GGUF_I8,
    LDR_GGUF_U16,
    LDR_GGUF_I16,
    LDR_GGUF_U32,
    LDR_GGUF_I32,
    LDR_GGUF_F32,
    LDR_GGUF_BOOL,
    LDR_GGUF_STRING,
    LDR_GGUF_ARRAY,
    LDR_GGUF_U64,
    LDR_GGUF_I64,
    LDR_GGUF_F64,
    LDR_GGUF_TYPE_COUNT
} ldr_gguf_type;

typedef struct ldr_ggml_type {
    uint32_t number;
    ldr_dtype dtype;  /* NONE if it has no decoder */
    int file_type;    /* general.file_type of a file that is mostly of this type; -1 for none */
    const char *name; /* only where it has no dtype */
} ldr_ggml_type;

/* Each gives NULL if there is none. */
const ldr_ggml_type *ldr_ggml_type_numbered(uint64_t number);
const ldr_ggml_type *ldr_ggml_type_of(ldr_dtype dtype);

/* ---- Reading ---- */

typedef struct ldr_gguf_parser {
    ldr_cursor cursor;
    uint64_t tensor_count, key_count;
    ldr_characters name; /* the one that was read last */
} ldr_gguf_parser;

/* Reads up to the first key. Free parser->name.items after a failure too. */
ldr_status ldr_gguf_start(ldr_gguf_parser *parser, const ldr_source *source, ldr_error *error);
/* Reads a string into parser->name. */
ldr_status ldr_gguf_read_name(ldr_gguf_parser *parser, ldr_error *error);
/* Reads a key's name likewise, and gives its value. An array, a long text or a number that JSON
 * cannot hold is passed over, and *value is a few words about it. */
ldr_status ldr_gguf_read_key(ldr_gguf_parser *parser, json_t **value, ldr_error *error);
/* How many of the first bytes are UTF-8 without a NUL, as GGUF's strings should be. */
size_t ldr_gguf_sound_text(const char *text, size_t length);
/* The shortest decimal that rounds to it, so that 1e-6 comes back as it was written. */
double ldr_gguf_real(float value);

/* ---- Writing ---- */

/* Zero it, and free bytes.items. Once memory has run out it takes nothing more. */
typedef struct ldr_gguf_builder {
    ldr_characters bytes;
    uint64_t key_count;
    bool failed;
} ldr_gguf_builder;

void ldr_gguf_put_bytes(ldr_gguf_builder *out, const void *bytes, size_t length);
void ldr_gguf_put_number(ldr_gguf_builder *out, uint64_t number, size_t width);
void ldr_gguf_put_real(ldr_gguf_builder *out, float value);
void ldr_gguf_put_string(ldr_gguf_builder *out, const char *text, size_t length);
/* Its value or items must follow. */
void ldr_gguf_put_key(ldr_gguf_builder *out, const char *name, ldr_gguf_type type);
void ldr_gguf_put_array(ldr_gguf_builder *out, const char *name, ldr_gguf_type type, size_t count);
/* A whole key: an integer as u32, a real as f32, a boolean or a string. */
void ldr_gguf_put_value(ldr_gguf_builder *out, const char *name, const json_t *value);

#endif
