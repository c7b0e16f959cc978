/* Quantised checkpoints: decoded, packed, split and joined. What is right is their fp32 twin. */
#include "tests/support/loading.h"
#include "tests/support/quantised.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <string.h>

#define DECODED "dequantize=true layout=hf dtype=fp32"
#define DOWN "model.layers.1.mlp.down_proj."

static void assert_decodes_to_twin(const char *path) {
    assert_same_weights(load_on_host("twin", "layout=hf dtype=fp32"), load_on_host(path, DECODED));
}

static void assert_refused(const char *settings, const char *words) {
    ldr_weights *weights;
    assert_fails(try_load("model", settings, &weights), LDR_ERROR_MODEL, words);
}

START_TEST(decoding_gives_an_ordinary_model) {
    static const char *const settings[] = {"layout=raw dtype=fp32", "layout=hf dtype=fp16",
                                           "layout=fused dtype=bf16 tp=4 pp=2",
                                           "layout=vllm dtype=fp32 tp=2"};
    write_quantised(_i, &QUANTISED_MODEL, NULL);
    for (size_t i = 0; i < LDR_COUNT(settings); i++)
        assert_same_weights(load_on_host("twin", settings[i]),
                            load_on_host("model", text_of("dequantize=true %s", settings[i])));
    assert_same_weights(load_on_host("twin", "layout=hf dtype=bf16"),
                        load_on_host("model", "dequantize=true"));
}
END_TEST

START_TEST(packed_weights_load_as_stored) {
    write_quantised(_i, &QUANTISED_MODEL, NULL);
    ldr_weights *stored = load_on_host("model", "layout=raw");
    const ldr_tensors *tensors = ldr_weights_tensors(stored);
    static const char *const settings[] = {"", "dtype=fp16", "layout=raw dtype=fp16"};
    for (size_t i = 0; i < LDR_COUNT(settings); i++) {
        ldr_weights *loaded = load_on_host("model", settings[i]);
        ck_assert_uint_eq(ldr_tensors_count(ldr_weights_tensors(loaded)),
                          ldr_tensors_count(tensors));
        for (size_t j = 0; j < ldr_tensors_count(tensors); j++) {
            const ldr_tensor *expected = ldr_tensors_at(tensors, j),
                             *found = tensor_of(loaded, expected->name);
            bool cast =
                i > 0 && !strstr(expected->name, "_proj.") && !strstr(expected->name, "k_scale");
            ck_assert_str_eq(found->dtype, cast ? "F16" : expected->dtype);
            ck_assert(found->ndim == expected->ndim && found->bytes == expected->bytes);
            ck_assert(cast || memcmp(found->data, expected->data, found->bytes) == 0);
        }
        ldr_weights_free(loaded);
    }
    ldr_weights_free(stored);
}
END_TEST

START_TEST(packed_ranks_decode_and_join_again) {
    write_quantised(_i, &QUANTISED_MODEL, NULL);
    const char *split = _i < NF4 ? "tp=2 pp=2" : "pp=2";
    export_to("model", split, "ranks");
    assert_decodes_to_twin("ranks");
    assert_same_weights(load_on_host("model", ""), load_on_host("ranks", ""));
    assert_same_weights(load_on_host("model", split), load_on_host("ranks", split));
    export_to("ranks", "", "joined");
    assert_decodes_to_twin("joined");
    assert_contains(read_file("joined/config.json", NULL), "quantization_config");
    export_to("joined", DECODED, "plain");
    ck_assert(!strstr(read_file("plain/config.json", NULL), "quant"));
}
END_TEST

/* A rank's tensors must mean its share by themselves, as an engine reads them. */
START_TEST(a_rank_has_its_own_groups_and_shape) {
    write_quantised(_i ? GPTQ_4 : PACKED_4, &QUANTISED_MODEL, NULL);
    ldr_weights *rank = load_on_host("model", "tp=2 rank=1");
    const ldr_tensor *made = tensor_of(rank, _i ? DOWN "g_idx" : DOWN "weight_shape");
    ck_assert_int_eq(made->shape[0], _i ? 96 : 2);
    if (!_i)
        ck_assert(memcmp(made->data, (int64_t[]){96, 96}, 16) == 0);
    for (int k = 0; _i && k < 96; k++)
        ck_assert_int_eq(((const int32_t *)made->data)[k], k / 32);
    ldr_weights_free(rank);
}
END_TEST

START_TEST(what_cannot_stay_packed_is_refused) {
    write_quantised(AWQ, &QUANTISED_MODEL, NULL);
    assert_refused("layout=fused", "q_proj.weight is quantised as AWQ");
    assert_contains(test_error.message, "--dequantize");
    assert_refused("tp=4", "down_proj.weight is packed as AWQ");
    assert_contains(test_error.message, "would do: 1, 2. With --dequantize");
    write_quantised(NF4, &QUANTISED_MODEL, NULL);
    assert_refused("tp=2", "bitsandbytes");
    assert_contains(test_error.message, "would do: 1. With --dequantize");
}
END_TEST

START_TEST(an_adapter_merges_into_a_decoded_base) {
    write_quantised(_i, &QUANTISED_MODEL, NULL);
    const test_tensor factors[] = {
        {"base_model.model." DOWN "lora_A.weight", LDR_F32, 2, {4, 192}, NULL},
        {"base_model.model." DOWN "lora_B.weight", LDR_F32, 2, {96, 4}, NULL},
        {"base_model.model." DOWN "lora_magnitude_vector", LDR_F32, 1, {96}, NULL}};
    write_text("adapter/adapter_config.json",
               text_of("{\"peft_type\": \"LORA\", \"r\": 4, \"lora_alpha\": 8, \"use_dora\": %s}",
                       _i % 2 ? "true" : "false"));
    ck_assert(write_safetensors("adapter/adapter_model.safetensors", factors, 2 + _i % 2, 5));
    assert_same_weights(load_on_host("twin", "lora=adapter layout=fused dtype=bf16 tp=2"),
                        load_on_host("model", "lora=adapter layout=fused dequantize=true tp=2"));
    assert_refused("lora=adapter", "--dequantize");
}
END_TEST

START_TEST(the_summary_counts_the_weights_not_their_words) {
    write_quantised(GPTQ_4, &QUANTISED_MODEL, NULL);
    assert_contains(run_command("loader summary model --tp 2 --json").out,
                    "\"total_params\": 194400");
}
END_TEST

/* ---- Faults ---- */

static const struct {
    test_encoding encoding;
    const char *key, *value, *words;
} misstated[] = {
    {GPTQ_4, "quant_method", "'hqq'", "quant_method is \"hqq\""},
    {GPTQ_4, "quant_method", "null", "quant_method is missing"},
    {GPTQ_4, "bits", "3", "bits is 3"},
    {GPTQ_4, "bits", "8", "GPTQ"},
    {GPTQ_4, "group_size", "64", "q_proj.scales is BF16 [3, 128]"},
    {GPTQ_4, "group_size", "0", "group_size is 0"},
    {GPTQ_4, "checkpoint_format", "'marlin'", "marlin"},
    {GPTQ_4, "is_marlin_format", "true", "is_marlin_format"},
    {GPTQ_4, "rotation", "'hadamard'", "rotation is \"hadamard\""},
    {GPTQ_8_V2, "format", "'gptq'", "checkpoint_format"},
    {GPTQ_4, "quant_method", "'awq'", "AWQ"},
    {GPTQ_4, "quant_method", "'fp8'", "q_proj.qweight"},
    {AWQ, "version", "'gemv'", "gemv"},
    {AWQ, "zero_point", "false", "zero_point"},
    {FP8_BLOCK, "weight_block_size", "[64, 32]", "weight_scale_inv is F32 [4, 3]"},
    {FP8_BLOCK, "weight_block_size", "[32]", "weight_block_size"},
    {FP8_BLOCK, "fmt", "'e5m2'", "e5m2"},
    {PACKED_4, "format", "'marlin-24'", "marlin-24"},
    {PACKED_4, "transform_config", "{'a': 1}", "transform_config"},
    {PACKED_4, "sparsity_config", "{'format': 'x'}", "sparsity_config"},
    {NF4, "load_in_8bit", "true", "load_in_8bit"},
};

START_TEST(a_configuration_that_does_not_fit_is_refused_by_name) {
    write_quantised(misstated[_i].encoding, &QUANTISED_MODEL, NULL);
    restate(misstated[_i].key, misstated[_i].value);
    assert_refused("", misstated[_i].words);
    assert_refused("layout=raw dequantize=true", misstated[_i].words);
    ldr_weights_free(load_on_host("model", "layout=raw"));
}
END_TEST

static const char *edited;

static void leave_out(test_tensor *tensor) {
    if (strcmp(tensor->name, edited) == 0)
        tensor->name = NULL;
}

static void raise_an_integer(test_tensor *tensor) {
    if (strcmp(tensor->name, edited) == 0)
        ((int32_t *)tensor->data)[2] += 6;
}

static const struct {
    test_encoding encoding;
    tensor_edit edit;
    const char *tensor, *words;
} damaged[] = {
    {FP8_BLOCK, leave_out, DOWN "weight_scale_inv", "FP8"},
    {GPTQ_4, leave_out, DOWN "scales", "GPTQ"},
    {GPTQ_4_SHUFFLED, leave_out, DOWN "g_idx", "GPTQ"},
    {AWQ, leave_out, DOWN "qzeros", "AWQ"},
    {PACKED_4_ASYMMETRIC, leave_out, DOWN "weight_zero_point", "pack-quantized"},
    {NVFP4, leave_out, DOWN "weight_global_scale", "NVFP4"},
    {NF4, leave_out, DOWN "weight.absmax", "bitsandbytes"},
    {FP4_NESTED, leave_out, DOWN "weight.nested_absmax", "bitsandbytes"},
    {GPTQ_4, raise_an_integer, DOWN "g_idx", "out of range: this GPTQ weight"},
    {PACKED_4, raise_an_integer, DOWN "weight_shape", "pack-quantized"},
};

START_TEST(damage_names_the_tensor_and_the_encoding) {
    edited = damaged[_i].tensor;
    write_quantised(damaged[_i].encoding, &QUANTISED_MODEL, damaged[_i].edit);
    assert_refused(DECODED, edited);
    assert_contains(test_error.message, damaged[_i].words);
}
END_TEST

START_TEST(groups_that_are_shuffled_unannounced_decode_and_are_not_cut) {
    write_quantised(GPTQ_4_SHUFFLED, &QUANTISED_MODEL, NULL);
    restate("desc_act", "false");
    assert_decodes_to_twin("model");
    assert_refused("tp=2", "shuffled");
}
END_TEST

START_TEST(a_side_file_stands_for_the_configuration) {
    write_quantised(_i ? AWQ : GPTQ_4, &QUANTISED_MODEL, NULL);
    ck_assert(write_model_config("model", &QUANTISED_MODEL));
    write_text(_i ? "model/quant_config.json" : "model/quantize_config.json",
               _i ? "\xef\xbb\xbf{\"w_bit\": 4, \"q_group_size\": 32, \"zero_point\": true}\r\n"
                  : "{\"bits\": 4, \"group_size\": 32}");
    export_to("model", "tp=2", "ranks");
    assert_decodes_to_twin("ranks");
}
END_TEST

START_TEST(scales_are_not_cast_without_a_configuration) {
    write_quantised(_i ? FP4_NESTED : FP8_TENSOR, &QUANTISED_MODEL, NULL);
    ck_assert(remove("model/config.json") == 0);
    ldr_weights *weights = load_on_host("model", "layout=raw dtype=fp16");
    ck_assert_str_eq(
        tensor_of(weights, _i ? DOWN "weight.nested_absmax" : DOWN "weight_scale")->dtype, "F32");
    ck_assert_str_eq(tensor_of(weights, DOWN "weight")->dtype, _i ? "BF16" : "F8_E4M3");
    ck_assert_str_eq(tensor_of(weights, "model.norm.weight")->dtype, "F16");
    ldr_weights_free(weights);
    assert_refused("layout=raw dequantize=true", "quantization_config");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, decoding_gives_an_ordinary_model, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, packed_weights_load_as_stored, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, packed_ranks_decode_and_join_again, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, a_rank_has_its_own_groups_and_shape, 0, 2);
    tcase_add_test(tests, what_cannot_stay_packed_is_refused);
    tcase_add_loop_test(tests, an_adapter_merges_into_a_decoded_base, GPTQ_8_V2, TEST_ENCODINGS);
    tcase_add_test(tests, the_summary_counts_the_weights_not_their_words);
    tcase_add_loop_test(tests, a_configuration_that_does_not_fit_is_refused_by_name, 0,
                        LDR_COUNT(misstated));
    tcase_add_loop_test(tests, damage_names_the_tensor_and_the_encoding, 0, LDR_COUNT(damaged));
    tcase_add_test(tests, groups_that_are_shuffled_unannounced_decode_and_are_not_cut);
    tcase_add_loop_test(tests, a_side_file_stands_for_the_configuration, 0, 2);
    tcase_add_loop_test(tests, scales_are_not_cast_without_a_configuration, 0, 2);
}
