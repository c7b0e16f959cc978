/* A folder, as a model and as an adapter: indexes, ZeRO, exports, Paddle's files and PEFT's. */
#include "host/formats/peft/adapter.h"
#include "tests/fuzz/harness.h"

#include <math.h>

static void open_adapter(ldr_files *files, const char *folder) {
    ldr_adapter adapter;
    ldr_error error = {0};
    ldr_status status = ldr_adapter_open(files, folder, NULL, &adapter, &error);
    check_outcome(status, &adapter.checkpoint, &error);
    size_t used = 0;
    for (size_t i = 0; status == LDR_OK && i < adapter.changes.count; i++) {
        const ldr_lora_delta *change = &adapter.changes.items[i];
        REQUIRE(!change->a == !change->b && isfinite(change->scale));
        used += !!change->a + !!change->b + !!change->magnitude + !!change->replacement;
    }
    /* Spare copies, and factors that the configuration does not target, stay unused. */
    REQUIRE(status != LDR_OK || (used > 0 && used <= adapter.checkpoint.tensors.count));
    ldr_adapter_close(&adapter);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *folder = folder_from_input(data, size);
    ldr_files files = {0};
    ldr_checkpoint checkpoint;
    ldr_error error = {0};
    check_outcome(ldr_checkpoint_open(&files, folder, NULL, &checkpoint, &error), &checkpoint,
                  &error);
    ldr_checkpoint_close(&checkpoint);
    open_adapter(&files, folder);
    ldr_files_close(&files);
    return 0;
}
