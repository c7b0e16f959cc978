/* Decoding, packed splits and quantising onto GPUs, against the same load into host memory. */
#include "tests/gpu/loads.h"
#include "tests/support/quantised.h"

#define ONE_LAYER ((test_model){1, 96, 4, 2, 32, 192, 50, LDR_BF16, false, false, 1, 1})

START_TEST(every_encoding_decodes_alike) {
    use_gpus("256MiB");
    write_quantised(_i, &ONE_LAYER, NULL);
    ck_assert_int_eq(devices_of_load("dequantize=true dtype=fp32", "device=cuda:0"), ON_GPU_0);
    ck_assert_int_eq(devices_of_load("dequantize=true layout=fused tp=2 rank=1", "device=cuda:0"),
                     ON_GPU_0);
    if (_i < NF4)
        ck_assert_int_eq(devices_of_load("tp=2 rank=1", "device=cuda:0"), ON_GPU_0);
}
END_TEST

START_TEST(quantised_weights_reach_their_gpus) {
    use_gpus("256MiB");
    ck_assert(write_model("model", &ONE_LAYER));
    ck_assert_int_eq(
        devices_of_load(_i ? "quantize=fp8 tp=2 rank=1" : "quantize=q4_0", "device=cuda:0"),
        ON_GPU_0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, every_encoding_decodes_alike, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, quantised_weights_reach_their_gpus, 0, 2);
}
