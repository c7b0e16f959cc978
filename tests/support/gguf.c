#include "tests/support/gguf.h"

#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

void gguf_string(byte_buffer *out, const char *text) {
    put_number(out, strlen(text), 8);
    put_bytes(out, text, strlen(text));
}

void gguf_key(gguf_file *file, const char *name, int type) {
    file->key_count++;
    gguf_string(&file->keys, name);
    put_number(&file->keys, (uint64_t)type, 4);
}

void gguf_array(gguf_file *file, const char *name, int type, uint64_t count) {
    gguf_key(file, name, GGUF_ARRAY);
    put_number(&file->keys, (uint64_t)type, 4);
    put_number(&file->keys, count, 8);
}

void gguf_number(gguf_file *file, const char *name, int type, double value) {
    gguf_key(file, name, type);
    if (type == GGUF_F32)
        put_bytes(&file->keys, &(float){(float)value}, sizeof(float));
    else
        put_number(&file->keys, (uint64_t)(int64_t)value,
                   type == GGUF_BOOL  ? 1
                   : type == GGUF_U16 ? 2
                                      : 4);
}

void gguf_text(gguf_file *file, const char *name, const char *text) {
    gguf_key(file, name, GGUF_STRING);
    gguf_string(&file->keys, text);
}

void gguf_record(gguf_file *file, const char *name, const int64_t *shape, int type,
                 uint64_t offset) {
    size_t axes = 0;
    while (shape[axes])
        axes++;
    file->tensor_count++;
    gguf_string(&file->records, name);
    put_number(&file->records, axes, 4);
    while (axes > 0)
        put_number(&file->records, (uint64_t)shape[--axes], 8);
    put_number(&file->records, (uint64_t)type, 4);
    put_number(&file->records, offset, 8);
}

static void align(const gguf_file *file, byte_buffer *out) {
    while (out->count % (file->alignment ? file->alignment : 32) != 0)
        put_number(out, 0, 1);
}

void gguf_tensor(gguf_file *file, const char *name, const int64_t *shape, float first) {
    int64_t count = 1;
    for (const int64_t *size = shape; *size; size++)
        count *= *size;
    align(file, &file->data);
    gguf_record(file, name, shape, GGML_F32, file->data.count);
    for (int64_t i = 0; i < count; i++)
        put_bytes(&file->data, &(float){first + (float)i}, sizeof(float));
}

static void move_bytes(byte_buffer *out, byte_buffer *part) {
    if (part->count > 0)
        put_bytes(out, part->items, part->count);
    free(part->items);
}

void save_gguf(gguf_file *file, const char *path) {
    byte_buffer out = {0};
    PUT(&out, "GGUF");
    put_number(&out, file->version ? file->version : 3, 4);
    put_number(&out, file->tensor_count, 8);
    put_number(&out, file->key_count, 8);
    move_bytes(&out, &file->keys);
    move_bytes(&out, &file->records);
    align(file, &out);
    move_bytes(&out, &file->data);
    write_bytes(path, out.items, out.count);
    free(out.items);
    *file = (gguf_file){0};
}

void assert_gguf_has(const char *path, gguf_file *keys) {
    size_t size;
    const char *bytes = read_file(path, &size);
    ck_assert_msg(memmem(bytes, size, keys->keys.items, keys->keys.count),
                  "%s lacks the keys from %.*s on, or they differ", path, keys->keys.items[0],
                  keys->keys.items + 8);
    free(keys->keys.items);
    *keys = (gguf_file){0};
}
