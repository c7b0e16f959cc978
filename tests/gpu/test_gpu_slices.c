/* ldr_load_slices into GPU memory. */
#include "host/device/device.h"
#include "tests/support/gpus.h"
#include "tests/support/loading.h"
#include "tests/support/slices.h"
#include "tests/support/support.h"

START_TEST(random_views_match_a_plain_loop) {
    use_gpus("1GiB");
    const char *path = write_sliced_checkpoint(_i);
    ldr_weights *weights = load_on_host(path, "layout=raw");
    ldr_model *model;
    assert_ok(try_open(path, "layout=raw", &model));
    assert_random_slices(_i == 0 ? ldr_weights_tensors(weights) : ldr_model_tensors(model), weights,
                         0, true);
    ldr_model_free(model);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(host_memory_is_no_gpu_memory_and_the_reverse) {
    use_gpus("1GiB");
    ldr_plan *plan;
    ldr_weights *weights;
    ldr_model *model;
    const char *path = write_sliced_checkpoint(0);
    assert_ok(try_open(path, "layout=raw device=cuda:0", &model));
    float value;
    ldr_slice_copy slice = {.tensor = ldr_tensors_find(ldr_model_tensors(model), 0, "scalar"),
                            .data = &value,
                            .bytes = sizeof value,
                            .device = 0};
    assert_fails(ldr_load_slices(ldr_model_tensors(model), NULL, &slice, 1, sizeof slice, NULL,
                                 NULL, NULL, &test_error),
                 LDR_ERROR_USAGE, "slice 0, of scalar");

    assert_ok(ldr_plan_new(model, &plan, &test_error));
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    slice.tensor = tensor_of(weights, "scalar");
    slice.device = LDR_HOST;
    assert_fails(ldr_load_slices(ldr_weights_tensors(weights), NULL, &slice, 1, sizeof slice, NULL,
                                 NULL, NULL, &test_error),
                 LDR_ERROR_USAGE, "the tensor is on a GPU");
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, random_views_match_a_plain_loop, 0, SLICED_CHECKPOINTS);
    tcase_add_test(tests, host_memory_is_no_gpu_memory_and_the_reverse);
}
