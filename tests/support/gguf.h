/* Writes GGUF files and tokenizers, with no help from the library. */
#ifndef TESTS_SUPPORT_GGUF_H
#define TESTS_SUPPORT_GGUF_H

#include "tests/support/pickles.h"

enum { GGUF_U16 = 2, GGUF_U32 = 4, GGUF_I32, GGUF_F32, GGUF_BOOL, GGUF_STRING, GGUF_ARRAY };
enum { GGML_F32 = 0, GGML_Q8_0 = 8 };

/* A file in the making. Zero it first. */
typedef struct gguf_file {
    byte_buffer keys, records, data;
    uint64_t key_count, tensor_count;
    uint64_t version, alignment; /* 0 for 3 and 32 */
} gguf_file;

void gguf_string(byte_buffer *out, const char *text);
/* Its value, or its items, must follow in file->keys. */
void gguf_key(gguf_file *file, const char *name, int type);
void gguf_array(gguf_file *file, const char *name, int type, uint64_t count);
/* For the types from GGUF_U16 to GGUF_BOOL. */
void gguf_number(gguf_file *file, const char *name, int type, double value);
void gguf_text(gguf_file *file, const char *name, const char *text);

/* `shape` has the outer axis first, and ends with 0. */
#define SHAPE(...) ((const int64_t[]){__VA_ARGS__, 0})
/* A record alone, which may be wrong. */
void gguf_record(gguf_file *file, const char *name, const int64_t *shape, int type,
                 uint64_t offset);
/* In fp32, element i holds `first` + i. */
void gguf_tensor(gguf_file *file, const char *name, const int64_t *shape, float first);
/* It frees the file. */
void save_gguf(gguf_file *file, const char *path);

/* Asserts that the file at `path` has these keys, in a row, and frees them. */
void assert_gguf_has(const char *path, gguf_file *keys);

/* A byte-level tokenizer.json with the tokens a, b, ab, and the added <|end|>. */
#define BYTE_LEVEL_STEP "\"pre_tokenizer\": {\"type\": \"ByteLevel\"}"
#define BYTE_LEVEL_MODEL                                                          \
    "\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, " \
    "\"merges\": [[\"a\", \"b\"]]}"
#define BYTE_LEVEL_TOKENIZER                                                        \
    "{\"added_tokens\": [{\"id\": 3, \"content\": \"<|end|>\"}],\n" BYTE_LEVEL_STEP \
    ",\n" BYTE_LEVEL_MODEL "}\n"

#endif
