/* A model's tokenizer, from its Hugging Face files to GGUF's keys. */
#ifndef LDR_FORMATS_GGUF_TOKENIZER_H
#define LDR_FORMATS_GGUF_TOKENIZER_H

#include "host/formats/gguf/container.h"

typedef struct ldr_tokenizer_job {
    ldr_files *files;
    /* The first of these that has a tokenizer is taken. Each may be NULL. */
    const char *adapter_folder, *gguf_file, *folder;
    const json_t *config;
    size_t vocab; /* the rows of the embedding */
    const ldr_warnings *warnings;
} ldr_tokenizer_job;

/* Fails if there is none, or if llama.cpp would split text in another way. */
ldr_status ldr_gguf_put_tokenizer(const ldr_tokenizer_job *job, ldr_gguf_builder *out,
                                  ldr_error *error);

/* ---- What its readers fill ---- */

#define LDR_SPACE_MARK "\xE2\x96\x81"

/* SentencePiece numbers them alike. */
typedef enum ldr_token_type {
    LDR_TOKEN_NORMAL = 1,
    LDR_TOKEN_UNKNOWN,
    LDR_TOKEN_CONTROL,
    LDR_TOKEN_USER_DEFINED,
    LDR_TOKEN_UNUSED,
    LDR_TOKEN_BYTE
} ldr_token_type;

typedef struct ldr_token {
    const char *text; /* with a NUL after it; NULL for a row that no token has */
    size_t length;
    float score;
    ldr_token_type type;
} ldr_token;

typedef struct ldr_vocabulary {
    ldr_arena arena;
    ldr_token *tokens;
    size_t count;
    const char *splitter; /* llama.cpp's name for a byte-level one's pattern; else NULL */
    ldr_gguf_builder merges;
    size_t merge_count;
    bool adds_space;        /* before the text */
    const char *normaliser; /* a change to the text that llama.cpp does not make; or NULL */
} ldr_vocabulary;

/* In each, a message starts with a verb, for the caller to put the file's name before it. */

ldr_status ldr_vocabulary_set(ldr_vocabulary *vocabulary, int64_t id, ldr_token token,
                              ldr_error *error);
/* tokenizer.model */
ldr_status ldr_read_sentencepiece(const char *bytes, size_t size, ldr_vocabulary *vocabulary,
                                  ldr_error *error);
/* tokenizer.json, with a NUL after it. *outline is all of it but the tokens and the merges; release
 * it after a failure too. */
ldr_status ldr_read_tokenizer_outline(const char *text, size_t size, json_t **outline,
                                      ldr_error *error);
bool ldr_tokenizer_is_byte_level(const json_t *outline);
ldr_status ldr_read_tokenizer_json(const char *text, size_t size, const json_t *outline,
                                   ldr_vocabulary *vocabulary, ldr_error *error);
/* Step `index` of a part of the outline, which may be one step or a sequence. NULL past the end. */
const json_t *ldr_tokenizer_step(const json_t *part, size_t index);

#endif
