/* One weights file: safetensors, GGUF, a zip, a legacy torch.save file, or else a bare pickle. */
#include "host/formats/gguf/gguf.h"
#include "host/formats/identify.h"
#include "host/formats/safetensors/reader.h"
#include "host/formats/torch/torch.h"
#include "tests/fuzz/harness.h"

#include <stdlib.h>

static void read_bare_pickle(const ldr_source *source) {
    ldr_pickle pickle = {0};
    ldr_pickled *value;
    ldr_cursor cursor;
    ldr_cursor_start(&cursor, source, 0, source->size);
    if (ldr_pickle_read(&pickle, &cursor, &value, NULL) == LDR_OK)
        REQUIRE(value && cursor.position <= source->size);
    ldr_pickle_free(&pickle);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ldr_files files = {0};
    ldr_checkpoint checkpoint = {.files = &files, .weights_prefix = "", .shard_count = 1};
    ldr_error error = {0};
    ldr_source *source;
    ldr_file_head head;
    char *bytes = file_from_input(data, size);
    REQUIRE(ldr_files_add_memory(&files, "input", bytes, size, &source, NULL) == LDR_OK);
    free(bytes);
    ldr_status status = ldr_read_head(source, &head, &error);
    if (status == LDR_OK && !ldr_is_safetensors(&head) && !ldr_is_torch(&head) &&
        !ldr_is_gguf(&head))
        status = ldr_refuse_unknown(&head, &error);
    if (status != LDR_OK)
        read_bare_pickle(source);
    else if (ldr_is_safetensors(&head))
        status = ldr_safetensors_add(&checkpoint, source, 0, NULL, &error);
    else if (ldr_is_gguf(&head))
        status = ldr_gguf_add(&checkpoint, source, 0, NULL, &error);
    else
        status = ldr_torch_add(&checkpoint, source, 0, NULL, &error);
    check_outcome(status, &checkpoint, &error);
    ldr_checkpoint_close(&checkpoint);
    ldr_files_close(&files);
    return 0;
}
