/* GGUF's row order and added ones on GPUs, against the same load into host memory. */
#include "tests/gpu/loads.h"
#include "tests/support/gguf.h"
#include "tests/support/loading.h"

#define ONE_LAYER ((test_model){1, 288, 4, 2, 32, 64, 50, LDR_BF16, false, true, 1, 1})

START_TEST(blocks_are_unpaired_whether_packed_or_decoded) {
    use_gpus("256MiB");
    ck_assert(write_model("source", &ONE_LAYER));
    write_text("source/tokenizer.json", BYTE_LEVEL_TOKENIZER);
    export_to("source", "format=gguf quantize=q8_0", "model");
    ck_assert_int_eq(devices_of_load("tp=2 rank=1", "device=cuda:0"), ON_GPU_0);
    ck_assert_int_eq(devices_of_load("dequantize=true layout=fused", "device=cuda:0"), ON_GPU_0);
}
END_TEST

START_TEST(one_is_added_to_a_norm) {
    use_gpus("256MiB");
    ck_assert(write_model("model", &ONE_LAYER));
    write_text("rules", "{otherwise: 'gguf', tensors: [{roles: ['final_norm:plus_one']}]}");
    ck_assert_int_eq(devices_of_load("layout=./rules", "device=cuda:0"), ON_GPU_0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, blocks_are_unpaired_whether_packed_or_decoded);
    tcase_add_test(tests, one_is_added_to_a_norm);
}
