/* Placements and summaries, from a configuration alone. */
#include "tests/support/gpus.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

/* In bf16 every tensor is a multiple of 256 bytes, so there is no padding. */
static const test_model model = {4, 128, 4, 2, 32, 256, 100, LDR_BF16, false, false, 1, 1};
enum {
    LAYER_PARAMS = 128 * (128 + 64 + 64 + 128 + 3 * 256 + 2),
    LAYER = 2 * LAYER_PARAMS,
    ENDS = 2 * 128 * (2 * 100 + 1),
    CACHE_PER_TOKEN = 2 * 2 * 32 * 2
};

static ldr_plan *plan;

static const ldr_info *plan_with(const char *settings) {
    ldr_plan_free(plan);
    ck_assert(write_model_config("model", &model));
    assert_ok(try_plan("model", settings, &plan));
    return ldr_plan_info(plan);
}

static void assert_no_plan(const char *settings, const char *words) {
    ldr_plan *refused;
    ck_assert(write_model_config("model", &model));
    assert_fails(try_plan("model", settings, &refused), LDR_ERROR_MEMORY, words);
}

START_TEST(a_model_fits_to_the_byte) {
    int all = ENDS + 4 * LAYER;
    const ldr_info *info = plan_with(text_of("max_memory=0=%d", all));
    ck_assert_int_eq(ldr_info_int(info, "devices.0.bytes", 0), all);
    assert_no_plan(text_of("max_memory=0=%d", all - 1), text_of("(%d bytes), and there is", all));
}
END_TEST

START_TEST(only_what_must_goes_to_the_host) {
    const ldr_info *info =
        plan_with(text_of("max_memory=3=%d,1=%d,cpu=1GiB", ENDS + LAYER, 3 * LAYER - 1));
    assert_contains(ldr_info_json(info), "\"model.layers.0\": 3, \"model.layers.1\": 1, "
                                         "\"model.layers.2\": 1, \"model.layers.3\": \"cpu\"");
    assert_contains(ldr_info_json(info), "\"model.rotary_emb\": 3, \"lm_head\": 3");
    const ldr_tensors *tensors = ldr_plan_tensors(plan);
    ck_assert_int_eq(ldr_tensors_find(tensors, 0, "layers.3.ffn.up.weight")->device, LDR_HOST);
    ck_assert_int_eq(ldr_tensors_find(tensors, 0, "lm_head")->device, 3);
    assert_no_plan(text_of("max_memory=0=%d,cpu=%d", ENDS, 4 * LAYER - 1), "does not fit");
}
END_TEST

START_TEST(the_cache_is_reserved_where_its_layers_are) {
    int cache = CACHE_PER_TOKEN * 1000 * 2;
    const char *budgets =
        text_of("max_memory=0=%d,1=%d", ENDS + LAYER + cache, 3 * (LAYER + cache));
    const ldr_info *info = plan_with(text_of("%s context=1000 batch=2", budgets));
    ck_assert_int_eq(ldr_info_int(info, "devices.0.reserve", 0), cache);
    ck_assert_int_eq(ldr_info_int(info, "devices.1.reserve", 0), 3 * cache);
    ck_assert_int_eq(ldr_info_int(info, "devices.1.budget", 0), 3 * LAYER);
    assert_no_plan(text_of("%s context=1001 batch=2", budgets), "key/value cache");
}
END_TEST

START_TEST(a_reserve_above_the_memory_is_named) {
    assert_no_plan("max_memory=0=1GiB reserve=2GiB", "a reserve of 2.00 GiB leaves no room");
    assert_no_plan("device=cpu reserve=900TiB", "a reserve of 900.0 TiB leaves no room");
}
END_TEST

START_TEST(each_rank_has_a_device) {
    const ldr_info *info = plan_with("tp=2 max_memory=5=1GiB,2=1GiB,0=1GiB");
    ck_assert_int_eq(ldr_info_int(info, "devices.1.id", 0), 2);
    ck_assert_int_eq(ldr_info_int(info, "devices.1.ranks.0", 0), 1);
    info = plan_with("tp=2 rank=1 max_memory=5=1GiB,2=1GiB");
    ck_assert_int_eq(ldr_info_int(info, "devices.0.id", 0), 2);
    assert_no_plan("tp=2 pp=2 max_memory=0=1GiB,1=1GiB", "need 4 GPUs");
    assert_no_plan("tp=2 max_memory=0=1GiB,1=1KiB", "rank 1 does not fit");
}
END_TEST

START_TEST(a_raw_model_spans_devices_only_if_it_must) {
    ck_assert(write_model("model", &model));
    assert_contains(ldr_info_json(plan_with("layout=raw max_memory=0=1MiB,1=2MiB")),
                    "\"device_map\": {\"\": 1}");
    const char *json = ldr_info_json(plan_with("layout=raw max_memory=0=1MiB,1=1MiB"));
    assert_contains(json, "\"device_map\": {\"lm_head.weight\": 0,");
    assert_contains(json, "\"model.norm.weight\": 1}");
}
END_TEST

START_TEST(a_broken_driver_is_not_taken_for_an_absent_one) {
    simulate_gpus("1GiB");
    ck_assert(write_model_config("model", &model));
    command_result broken = run_command("LOADER_SIMULATED_FAIL=cuInit:1 loader plan model --json");
    assert_contains(broken.err, "using host memory, because the NVIDIA driver cannot start");
    assert_contains(broken.out, "\"id\": \"cpu\"");
    ck_assert_str_eq(run_command("CUDA_VISIBLE_DEVICES= loader plan model --json").err, "");
}
END_TEST

static ldr_info *summary_of(const char *settings) {
    ldr_model *opened;
    ldr_info *summary;
    assert_ok(try_open("model", settings, &opened));
    assert_ok(ldr_summary(opened, &summary, &test_error));
    ldr_model_free(opened);
    return summary;
}

START_TEST(a_tied_matrix_counts_once_on_each_stage) {
    test_model tied = model;
    tied.tied = true;
    ck_assert(write_model_config("model", &tied));
    ldr_info *summary = summary_of("depth=1 pp=2 input_shape=3,7");
    ck_assert_int_eq(ldr_info_int(summary, "total_params", 0), 4 * LAYER_PARAMS + 128 * 101);
    ck_assert_int_eq(ldr_info_int(summary, "params_per_device", 0), 2 * LAYER_PARAMS + 128 * 101);
    ck_assert_int_eq(ldr_info_int(summary, "rows.1.params", 0), 128 * 100);
    assert_contains(ldr_info_json(summary), "\"in_sizes\": [3, 7], \"out_sizes\": [3, 7, 128]");
    ldr_info_free(summary);
}
END_TEST

START_TEST(a_raw_summary_follows_the_names) {
    test_tensor tensors[] = {{"block.linear.weight", LDR_F32, 2, {3, 5}, NULL},
                             {"scale", LDR_F32, 1, {7}, NULL}};
    write_text("model/config.json", "{}");
    ck_assert(write_safetensors("model/model.safetensors", tensors, 2, 0));
    ldr_info *summary = summary_of("zero3=4");
    ck_assert_str_eq(ldr_info_text(summary, "rows.1.name", ""), "block.linear");
    ck_assert_str_eq(ldr_info_text(summary, "rows.2.name", ""), "other params");
    ck_assert_int_eq(ldr_info_int(summary, "rows.2.params", 0), 7);
    ck_assert_int_eq(ldr_info_int(summary, "params_per_device", 0), 4 + 2);
    ldr_info_free(summary);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_model_fits_to_the_byte);
    tcase_add_test(tests, only_what_must_goes_to_the_host);
    tcase_add_test(tests, the_cache_is_reserved_where_its_layers_are);
    tcase_add_test(tests, a_reserve_above_the_memory_is_named);
    tcase_add_test(tests, each_rank_has_a_device);
    tcase_add_test(tests, a_raw_model_spans_devices_only_if_it_must);
    if (can_simulate_gpus())
        tcase_add_test(tests, a_broken_driver_is_not_taken_for_an_absent_one);
    tcase_add_test(tests, a_tied_matrix_counts_once_on_each_stage);
    tcase_add_test(tests, a_raw_summary_follows_the_names);
}
