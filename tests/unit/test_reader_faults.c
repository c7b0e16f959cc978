/* Every allocation and every read of the readers fails in turn. */
#include "tests/faults/faults.h"
#include "tests/support/checkpoints.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"

#include <sys/stat.h>

static void write_sharded(void) {
    ck_assert(write_model("m", &(test_model){1, 4, 2, 1, 2, 6, 5, LDR_F16, true, false, 2, 1}));
}

static void write_torch(int flags) {
    torch_writer writer = {0};
    PUT(&writer.object, "}U\5model}U\1w");
    pickle_matrix(&writer, 2, 3, NULL);
    PUT(&writer.object, "ss");
    save_torch(&writer, "m/pytorch_model.bin", flags);
}

static void write_deflated(void) {
    write_torch(TORCH_DEFLATED | TORCH_ZIP64);
}

static void write_legacy(void) {
    write_torch(TORCH_LEGACY);
}

static void write_zero(void) {
    save_zero("m", 3, 2, 0);
}

static void write_adapter(void) {
    static const test_tensor factors[] = {{"q.lora_A.weight", LDR_F32, 2, {2, 3}, NULL},
                                          {"q.lora_B.weight", LDR_F32, 2, {3, 2}, NULL}};
    ck_assert(write_safetensors("m/adapter_model.safetensors", factors, 2, 1));
    write_text("m/adapter_config.json",
               "{\"peft_type\": \"LORA\", \"r\": 2, \"alpha_pattern\": {\"k|q\": 6}}");
}

static void (*const writers[])(void) = {write_sharded, write_deflated, write_legacy, write_zero,
                                        write_adapter};

/* Opens "m" and closes it. *digest sums up what it held. */
static ldr_status open_and_close(bool as_adapter, uint64_t *digest) {
    ldr_files files = {0};
    ldr_adapter adapter = {0};
    ldr_checkpoint *checkpoint = &adapter.checkpoint;
    ldr_status status = as_adapter
                            ? ldr_adapter_open(&files, "m", NULL, &adapter, &test_error)
                            : ldr_checkpoint_open(&files, "m", NULL, checkpoint, &test_error);
    *digest = json_object_size(checkpoint->config) + checkpoint->digests.count;
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        *digest = *digest * 31 + checkpoint->tensors.items[i].pieces->offset;
    for (size_t i = 0; i < adapter.changes.count; i++)
        *digest = *digest * 31 + (uint64_t)adapter.changes.items[i].scale;
    ldr_adapter_close(&adapter);
    ldr_files_close(&files);
    return status;
}

static void fail_each(int kind, atomic_long *counter, atomic_long *failing, ldr_status expected) {
    bool as_adapter = writers[kind] == write_adapter;
    uint64_t whole, digest;
    ck_assert_int_eq(mkdir("m", 0777), 0);
    writers[kind]();
    assert_ok(open_and_close(as_adapter, &whole));
    for (long step = 1;; step++) {
        long injected = faults.injected, live = faults.live_allocations;
        *failing = *counter + step;
        ldr_status status = open_and_close(as_adapter, &digest);
        *failing = 0;
        long leaked = faults.live_allocations - live;
        ck_assert_msg(leaked == 0, "step %ld leaks", step);
        /* qsort, for one, gets by without its memory. */
        ck_assert_msg(status == expected || (status == LDR_OK && digest == whole), "step %ld: %s",
                      step, test_error.message);
        if (faults.injected == injected) {
            ck_assert_int_gt(step, 2);
            return;
        }
    }
}

START_TEST(a_failed_allocation_is_an_error) {
    fail_each(_i, &faults.allocations, &faults.failing_allocation, LDR_ERROR_MEMORY);
}
END_TEST

START_TEST(a_failed_read_is_an_error) {
    fail_each(_i, &faults.reads, &faults.failing_read, LDR_ERROR_IO);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_failed_allocation_is_an_error, 0, LDR_COUNT(writers));
    tcase_add_loop_test(tests, a_failed_read_is_an_error, 0, LDR_COUNT(writers));
}
