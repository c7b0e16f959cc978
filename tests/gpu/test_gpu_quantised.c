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

/* Rows of at most 64 bytes are sent whole, so the packed rows here are longer, as real ones are. */
#define WIDE_LAYER ((test_model){1, 1024, 4, 4, 256, 1024, 8, LDR_BF16, false, false, 1, 1})

static const test_encoding four_bits[] = {GPTQ_4, AWQ, PACKED_4_ASYMMETRIC};

START_TEST(a_rank_is_sent_only_its_packed_part) {
    simulate_gpus("256MiB");
    write_quantised(four_bits[_i], &WIDE_LAYER, NULL);
    ldr_weights *weights = load_as_planned("tp=4 rank=1", "");
    int64_t kept = ldr_info_int(ldr_weights_info(weights), "bytes", 0);
    ck_assert_int_le(simulated_count("bytes uploaded"), kept * 11 / 10);
    ck_assert_int_gt(simulated_count("bytes uploaded"), kept / 2);
    ldr_weights_free(weights);
}
END_TEST

/* Beside its 4-bit codes, a group of 32 values takes a scale and a zero point, both in fp32. */
START_TEST(a_rank_that_decodes_is_sent_only_its_scales) {
    const long hidden = WIDE_LAYER.hidden;
    const long values = (4 * hidden * hidden + 3 * hidden * WIDE_LAYER.ffn) / 4;
    const long needed = values / 2 + values / 32 * 8;
    simulate_gpus("256MiB");
    write_quantised(four_bits[_i], &WIDE_LAYER, NULL);
    devices_of_load("dequantize=true tp=4 rank=1", "");
    ck_assert_int_ge(simulated_count("bytes uploaded"), needed);
    ck_assert_int_le(simulated_count("bytes uploaded"), needed * 11 / 10);
}
END_TEST

void add_tests(TCase *tests) {
    add_simulated_loop_test(tests, a_rank_is_sent_only_its_packed_part, LDR_COUNT(four_bits));
    add_simulated_loop_test(tests, a_rank_that_decodes_is_sent_only_its_scales,
                            LDR_COUNT(four_bits));
    tcase_add_loop_test(tests, every_encoding_decodes_alike, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, quantised_weights_reach_their_gpus, 0, 2);
}
