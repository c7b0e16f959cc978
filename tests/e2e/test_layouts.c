/* Every family, in every layout and split, against values that the planner had no part in. */
#include "tests/support/families.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

static int random_tp(const family_model *model, uint64_t *random) {
    for (;;) {
        int tp = (int)random_between(random, 1, 6);
        if (model->heads % tp == 0 && model->ffn % tp == 0 &&
            (model->kv_heads % tp == 0 || tp % model->kv_heads == 0))
            return tp;
    }
}

static void assert_loads_fused(const char *path, const family_model *model, uint64_t *random) {
    int tp = random_tp(model, random), pp = (int)random_between(random, 1, model->layers);
    ldr_weights *weights = load_on_host(path, text_of("tp=%d pp=%d", tp, pp));
    assert_fused(weights, model, tp, pp);
    ldr_weights_free(weights);
}

START_TEST(any_chain_of_exports_gives_the_original_back) {
    uint64_t random = (uint64_t)_i;
    family_model model = random_family_model(&random);
    const char *original = write_family_model("original", &model), *path = original;
    for (int step = 0; step < 3; step++) {
        assert_loads_fused(path, &model, &random);
        int tp = random_tp(&model, &random), pp = (int)random_between(&random, 1, model.layers);
        const char *out = text_of("step%d", step);
        export_to(
            path,
            text_of("tp=%d pp=%d layout=%s", tp, pp, random_next(&random) % 2 ? "hf" : "fused"),
            out);
        path = out;
    }
    assert_loads_fused(path, &model, &random);
    export_to(path, "layout=hf", "merged");
    assert_same_weights(
        load_on_host(original, model.family == FAMILY_META ? "layout=hf" : "layout=raw"),
        load_on_host("merged", "layout=raw"));
}
END_TEST

START_TEST(one_rank_is_that_rank_of_all) {
    ck_assert(write_model("model", &SMALL_MODEL));
    ldr_weights *all = load_on_host("model", "tp=4 pp=2");
    ldr_weights *one = load_on_host("model", "tp=4 pp=2 rank=14");
    const ldr_tensors *tensors = ldr_weights_tensors(one);
    ck_assert_int_eq(ldr_tensors_count(tensors), 9);
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *mine = ldr_tensors_at(tensors, i);
        const ldr_tensor *same = ldr_tensors_find(ldr_weights_tensors(all), 6, mine->name);
        ck_assert(same && mine->rank == 14 && same->bytes == mine->bytes);
        ck_assert_mem_eq(mine->data, same->data, mine->bytes);
    }
    ldr_weights_free(all);
    ldr_weights_free(one);
}
END_TEST

START_TEST(a_tied_head_that_differs_is_not_taken_for_a_stages_copy) {
    test_model tied = SMALL_MODEL;
    tied.tied = true;
    ck_assert(write_model("model", &SMALL_MODEL));
    ldr_weights *expected = load_on_host("model", "");
    ck_assert(write_model_config("model", &tied));
    export_to("model", "pp=2", "stages");
    assert_same_weights(expected, load_on_host("stages", ""));
}
END_TEST

START_TEST(impossible_splits_name_the_dimension) {
    test_model odd = SMALL_MODEL;
    odd.heads = 12, odd.kv_heads = 4, odd.ffn = 30;
    ck_assert(write_model("model", &odd));
    ldr_model *model;
    assert_fails(try_open("model", "tp=5", &model), LDR_ERROR_MODEL, "does not divide heads (12)");
    assert_fails(try_open("model", "tp=6", &model), LDR_ERROR_MODEL, "kv_heads (4), nor is it");
    assert_fails(try_open("model", "tp=4", &model), LDR_ERROR_MODEL, "does not divide ffn (30)");
    assert_fails(try_open("model", "pp=4", &model), LDR_ERROR_MODEL, "3 layers");
    assert_fails(try_open("model", "tp=2 layout=raw", &model), LDR_ERROR_MODEL, "cannot be split");
}
END_TEST

/* Its tensors are larger than a band, so the export clips transposed transfers mid-row. */
START_TEST(an_export_in_bands_is_what_a_load_holds) {
    test_model wide = {1, 2050, 2, 1, 8, 4100, 7, LDR_BF16, false, false, 1, 1};
    ck_assert(write_model("model", &wide));
    export_to("model", "dtype=fp32", "out");
    assert_same_weights(load_on_host("model", "dtype=fp32"), load_on_host("out", "layout=raw"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, any_chain_of_exports_gives_the_original_back, 0, 60);
    tcase_add_test(tests, one_rank_is_that_rank_of_all);
    tcase_add_test(tests, a_tied_head_that_differs_is_not_taken_for_a_stages_copy);
    tcase_add_test(tests, impossible_splits_name_the_dimension);
    tcase_add_test(tests, an_export_in_bands_is_what_a_load_holds);
}
