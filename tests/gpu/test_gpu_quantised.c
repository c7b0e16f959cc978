/* Decoding, packed splits and quantising onto GPUs, against the same load into host memory. */
#include "tests/gpu/loads.h"
#include "tests/support/loading.h"
#include "tests/support/quantised.h"

#include <string.h>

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

static const test_encoding small_groups[] = {GPTQ_4, AWQ,      PACKED_4_ASYMMETRIC, GPTQ_4_SHUFFLED,
                                             NVFP4,  PACKED_2, FP4_NESTED};

/* What the rank would keep without decoding is the stored bytes of what it keeps. */
START_TEST(a_gpu_that_decodes_is_sent_little_more_than_is_stored) {
    const test_encoding encoding = small_groups[_i];
    const char *what =
        encoding == GPTQ_4_SHUFFLED || encoding == FP4_NESTED ? "tp=1" : "tp=4 rank=1";
    simulate_gpus("256MiB");
    write_quantised(encoding, &WIDE_LAYER, NULL);
    ldr_weights *packed = load_on_host("model", what);
    int64_t stored = ldr_info_int(ldr_weights_info(packed), "bytes", 0);
    ldr_weights_free(packed);
    ldr_weights_free(load_as_planned(what, "dequantize=true"));
    ck_assert_int_gt(simulated_count("bytes uploaded"), stored * 9 / 10);
    ck_assert_int_le(simulated_count("bytes uploaded"), stored * 11 / 10);
}
END_TEST

static void call_scales_fp16(test_tensor *tensor) {
    if (strstr(tensor->name, ".scales"))
        tensor->dtype = LDR_F16;
}

START_TEST(fp16_scales_decode_alike) {
    use_gpus("256MiB");
    write_quantised(GPTQ_4, &ONE_LAYER, call_scales_fp16);
    ck_assert_int_eq(devices_of_load("dequantize=true dtype=fp32 tp=2 rank=1", "device=cuda:0"),
                     ON_GPU_0);
}
END_TEST

/* The layers on the host take fp32 scales in the same run. */
START_TEST(a_load_decodes_on_a_gpu_and_on_the_host) {
    use_gpus("256MiB");
    write_quantised(AWQ, &QUANTISED_MODEL, NULL);
    ck_assert_int_eq(devices_of_load("dequantize=true", "max_memory=0=300KB,cpu=1GB"),
                     ON_GPU_0 | ON_HOST);
}
END_TEST

void add_tests(TCase *tests) {
    add_simulated_loop_test(tests, a_rank_is_sent_only_its_packed_part, LDR_COUNT(four_bits));
    add_simulated_loop_test(tests, a_gpu_that_decodes_is_sent_little_more_than_is_stored,
                            LDR_COUNT(small_groups));
    tcase_add_test(tests, fp16_scales_decode_alike);
    tcase_add_test(tests, a_load_decodes_on_a_gpu_and_on_the_host);
    tcase_add_loop_test(tests, every_encoding_decodes_alike, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, quantised_weights_reach_their_gpus, 0, 2);
}
