/* --quantize, in loads and exports. test_codecs has the encoders' arithmetic. */
#include "kernels/encode.h"
#include "tests/support/loading.h"
#include "tests/support/quantised.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

#define MODEL ((test_model){1, 128, 4, 2, 128, 256, 50, LDR_BF16, false, true, 1, 1})

static const struct {
    const char *option, *dtype, *scale;
} formats[] = {
    [LDR_ENCODER_FP8_ROWS] = {"quantize=fp8", "F8_E4M3", "_scale"},
    [LDR_ENCODER_FP8_BLOCKS] = {"quantize=fp8-block", "F8_E4M3", "_scale_inv"},
    [LDR_ENCODER_Q8_0] = {"quantize=q8_0", "Q8_0", NULL},
    [LDR_ENCODER_Q4_0] = {"quantize=q4_0", "Q4_0", NULL},
};

static void assert_encoded(const ldr_weights *weights, const ldr_tensor *values,
                           ldr_encoder encoder) {
    const int64_t rows = values->shape[0], width = values->shape[1];
    ldr_encoding_job job = {encoder,
                            values->data,
                            rows,
                            width,
                            0,
                            width,
                            malloc(values->bytes / 2),
                            malloc((size_t)rows * 4)};
    ck_assert(ldr_encode_cpu(&job));
    const ldr_tensor *codes = tensor_of(weights, values->name);
    ck_assert_str_eq(codes->dtype, formats[encoder].dtype);
    ck_assert(codes->shape[0] == rows && codes->shape[1] == width);
    ck_assert_msg(memcmp(codes->data, job.codes, codes->bytes) == 0, "%s differs", values->name);
    if (formats[encoder].scale) {
        const ldr_tensor *scales =
            tensor_of(weights, text_of("%s%s", values->name, formats[encoder].scale));
        ck_assert(memcmp(scales->data, job.scales, scales->bytes) == 0);
    }
    free(job.codes);
    free(job.scales);
}

static void assert_quantised(const char *path, const char *settings, ldr_encoder encoder) {
    ldr_weights *plain = load_on_host("model", "layout=hf dtype=fp32"),
                *found = load_on_host(path, settings);
    const ldr_tensors *tensors = ldr_weights_tensors(plain);
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *values = ldr_tensors_at(tensors, i);
        if (strstr(values->name, "_proj.weight"))
            assert_encoded(found, values, encoder);
        else
            ck_assert_str_eq(tensor_of(found, values->name)->dtype, "BF16");
    }
    ldr_weights_free(plain);
    ldr_weights_free(found);
}

START_TEST(linear_weights_are_encoded_whatever_the_split) {
    ck_assert(write_model("model", &MODEL));
    assert_quantised("model", formats[_i].option, _i);
    export_to("model", text_of("%s tp=2", formats[_i].option), "ranks");
    assert_quantised("ranks", "", _i);
    export_to("model", formats[_i].option, "whole");
    assert_quantised("whole", "", _i);
    assert_same_weights(load_on_host("whole", "dequantize=true"),
                        load_on_host("ranks", "dequantize=true"));
    ck_assert_int_eq(run_command("loader verify whole").status, 0);
}
END_TEST

/* Its fp32 values pass through two bands. */
START_TEST(a_large_tensor_is_encoded_in_bands) {
    ck_assert(write_model(
        "model", &(test_model){1, 1152, 1, 1, 128, 7424, 50, LDR_BF16, false, false, 1, 1}));
    assert_quantised("model", formats[_i].option, _i);
}
END_TEST

START_TEST(scales_can_be_loaded_alone) {
    static const char name[] = "model.layers.0.mlp.down_proj.weight_scale";
    float scales[128];
    ldr_model *model;
    ck_assert(write_model("model", &MODEL));
    assert_ok(try_open("model", "quantize=fp8", &model));
    ldr_destination destination = {ldr_tensors_find(ldr_model_tensors(model), 0, name), scales,
                                   sizeof scales, LDR_HOST};
    assert_ok(ldr_load_into(model, &destination, 1, NULL, NULL, NULL, &test_error));
    ldr_weights *all = load_on_host("model", "quantize=fp8");
    ck_assert_mem_eq(scales, tensor_of(all, name)->data, sizeof scales);
    ldr_weights_free(all);
    ldr_model_free(model);
}
END_TEST

START_TEST(a_quantised_model_is_decoded_first) {
    write_quantised(GPTQ_4_SHUFFLED, &QUANTISED_MODEL, NULL);
    assert_same_weights(load_on_host("twin", "quantize=q8_0"),
                        load_on_host("model", "quantize=q8_0"));
}
END_TEST

START_TEST(weights_that_fill_no_blocks_are_left_out_and_listed) {
    test_model model = MODEL;
    model.head_dim = 32;
    ck_assert(write_model("model", &model));
    command_result result = run_command("loader export model --quantize fp8-block --out out");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "2 linear weights, such as model.layers.0.self_attn.k_proj.weight");
    assert_contains(read_file("out/config.json", NULL), "\"model.layers.0.self_attn.v_proj\"");
}
END_TEST

START_TEST(what_cannot_be_quantised_is_refused) {
    ldr_weights *weights;
    ck_assert(write_model("model", &MODEL) && write_model("small", &SMALL_MODEL));
    assert_fails(try_load("model", "quantize=fp8-block tp=4", &weights), LDR_ERROR_MODEL,
                 "would do: 1, 2.");
    assert_fails(try_load("model", "quantize=fp8 layout=fused", &weights), LDR_ERROR_MODEL,
                 "--layout hf");
    assert_fails(try_load("model", "quantize=fp8 layout=raw", &weights), LDR_ERROR_MODEL,
                 "raw layout");
    assert_fails(try_load("small", "quantize=fp8-block", &weights), LDR_ERROR_MODEL,
                 "no linear weight");
}
END_TEST

static void put_a_nan(test_tensor *tensor) {
    if (strstr(tensor->name, "1.mlp.up_proj.weight") && tensor->dtype == LDR_F8_E4M3)
        ((uint8_t *)tensor->data)[77] = 0x7f;
}

START_TEST(a_nan_is_not_quantised_away) {
    ldr_weights *weights;
    write_quantised(FP8_CHANNEL, &QUANTISED_MODEL, put_a_nan);
    assert_fails(try_load("model", "quantize=q4_0", &weights), LDR_ERROR_MODEL,
                 "1.mlp.up_proj.weight cannot be quantised");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, linear_weights_are_encoded_whatever_the_split, 1,
                        LDR_COUNT(formats));
    tcase_add_loop_test(tests, a_large_tensor_is_encoded_in_bands, LDR_ENCODER_FP8_BLOCKS,
                        LDR_ENCODER_Q8_0 + 1);
    tcase_add_test(tests, scales_can_be_loaded_alone);
    tcase_add_test(tests, a_quantised_model_is_decoded_first);
    tcase_add_test(tests, weights_that_fill_no_blocks_are_left_out_and_listed);
    tcase_add_test(tests, what_cannot_be_quantised_is_refused);
    tcase_add_test(tests, a_nan_is_not_quantised_away);
}
