/* A folder's tokenizer, or that of its model.gguf, on its way to GGUF's keys. */
#include "host/formats/gguf/tokenizer.h"
#include "tests/fuzz/harness.h"

#include <stdlib.h>
#include <string.h>

enum { ROWS = 5, KEY_COUNT_AT = 16 };

/* The header that was written must parse to its last byte. */
static void read_back(ldr_files *files, ldr_gguf_builder *out) {
    ldr_source *source;
    ldr_gguf_parser parser;
    ldr_error error;
    memcpy(out->bytes.items + KEY_COUNT_AT, &out->key_count, sizeof out->key_count);
    REQUIRE(ldr_files_add_memory(files, "output", out->bytes.items, out->bytes.count, &source,
                                 NULL) == LDR_OK);
    ldr_status status = ldr_gguf_start(&parser, source, &error);
    for (uint64_t i = 0; status == LDR_OK && i < parser.key_count; i++) {
        json_t *value;
        status = ldr_gguf_read_key(&parser, &value, &error);
        json_decref(value);
    }
    REQUIRE(status == LDR_OK && parser.cursor.position == source->size);
    free(parser.name.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char start[KEY_COUNT_AT + 8] = "GGUF\3";
    const char *folder = folder_from_input(data, size);
    ldr_files files = {0};
    ldr_arena arena = {0};
    ldr_gguf_builder out = {0};
    ldr_error error = {0};
    ldr_tokenizer_job job = {.files = &files,
                             .adapter_folder = folder,
                             .gguf_file = ldr_path_join(&arena, folder, "model.gguf"),
                             .vocab = ROWS};
    ldr_gguf_put_bytes(&out, start, sizeof start);
    if (ldr_gguf_put_tokenizer(&job, &out, &error) == LDR_OK)
        read_back(&files, &out);
    else
        REQUIRE(error.message[0]);
    free(out.bytes.items);
    ldr_arena_free(&arena);
    ldr_files_close(&files);
    return 0;
}
