/* What loader.h promises an embedding program. */
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <semaphore.h>
#include <stdlib.h>

typedef struct watcher {
    uint64_t done, total;
    int calls, cancel_at;
    sem_t finished;
    ldr_weights *weights;
    ldr_status status;
} watcher;

static bool watch(void *context, uint64_t done, uint64_t total) {
    watcher *seen = context;
    if (done < seen->done || done > total)
        abort();
    seen->done = done;
    seen->total = total;
    return ++seen->calls != seen->cancel_at;
}

static void finish(void *context, ldr_weights *weights, const ldr_error *error) {
    watcher *seen = context;
    seen->weights = weights;
    seen->status = error ? error->status : LDR_OK;
    sem_post(&seen->finished);
}

static ldr_plan *small_plan(void) {
    ldr_plan *plan = NULL;
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_ok(try_plan("model", "device=cpu", &plan));
    return plan;
}

START_TEST(progress_ends_at_the_total_and_can_cancel) {
    ldr_plan *plan = small_plan();
    ldr_weights *weights;
    watcher seen = {0};
    assert_ok(ldr_load(plan, watch, &seen, &weights, &test_error));
    ck_assert_int_eq(seen.done, ldr_info_int(ldr_weights_info(weights), "bytes", 0));
    ck_assert_int_eq(seen.done, seen.total);
    ldr_weights_free(weights);
    for (int call = 1; call <= 2; call++) {
        watcher impatient = {.cancel_at = call};
        ck_assert_int_eq(ldr_load(plan, watch, &impatient, &weights, NULL), LDR_ERROR_CANCELLED);
        ck_assert_ptr_null(weights);
    }
    ldr_plan_free(plan);
}
END_TEST

START_TEST(background_loads_outlive_their_plan) {
    ldr_plan *plan = small_plan();
    watcher seen[3] = {[2] = {.cancel_at = 1}};
    for (int i = 0; i < 3; i++) {
        sem_init(&seen[i].finished, 0, 0);
        assert_ok(ldr_load_async(plan, watch, finish, &seen[i], &test_error));
    }
    ldr_plan_free(plan);
    for (int i = 0; i < 3; i++)
        sem_wait(&seen[i].finished);
    ck_assert(seen[2].status == LDR_ERROR_CANCELLED && !seen[2].weights);
    for (int i = 0; i < 2; i++)
        assert_same_weights(load_on_host("model", ""), seen[i].weights);
}
END_TEST

static ldr_destination destination_for(const ldr_model *model, const char *name, void *data) {
    const ldr_tensor *tensor = ldr_tensors_find(ldr_model_tensors(model), LDR_FIRST_RANK, name);
    ck_assert_ptr_nonnull(tensor);
    return (ldr_destination){tensor, data, tensor->bytes, LDR_HOST};
}

static ldr_status fill(const ldr_model *model, const ldr_destination *destinations, size_t count) {
    return ldr_load_into(model, destinations, count, NULL, NULL, NULL, &test_error);
}

START_TEST(the_callers_memory_is_filled_and_checked) {
    test_model tied = SMALL_MODEL;
    tied.tied = true;
    ck_assert(write_model("model", &tied));
    ldr_model *model;
    assert_ok(try_open("model", "", &model));
    static uint16_t matrix[101 * 40], norm[41];
    ldr_destination wanted[] = {destination_for(model, "embedding", matrix),
                                destination_for(model, "lm_head", matrix),
                                destination_for(model, "final_norm.weight", norm)};
    assert_ok(fill(model, wanted, 3));
    ldr_weights *weights = load_on_host("model", "");
    ck_assert_mem_eq(matrix, tensor_of(weights, "lm_head")->data, sizeof matrix);
    ck_assert_mem_eq(norm, tensor_of(weights, "final_norm.weight")->data, 80);
    ck_assert_int_eq(norm[40], 0);

    wanted[2].data = matrix + 8;
    assert_fails(fill(model, wanted, 3), LDR_ERROR_USAGE, "overlap");
    wanted[0].bytes--;
    assert_fails(fill(model, wanted, 1), LDR_ERROR_USAGE, "its destination has 8079");
    wanted[0].tensor = tensor_of(weights, "embedding");
    assert_fails(fill(model, wanted, 1), LDR_ERROR_USAGE, "not one of ldr_model_tensors");
    ldr_weights_free(weights);
    ldr_model_free(model);
}
END_TEST

START_TEST(a_configuration_alone_plans_but_does_not_load) {
    ldr_weights *weights;
    ck_assert(write_model_config("model", &SMALL_MODEL));
    assert_fails(try_load("model", "", &weights), LDR_ERROR_NOT_FOUND, "weights are missing");
}
END_TEST

static const char *identity_of(const char *settings) {
    ldr_model *model;
    assert_ok(try_open("model", settings, &model));
    const char *identity = text_of("%s", ldr_info_text(ldr_model_info(model), "identity", ""));
    ldr_model_free(model);
    return identity;
}

START_TEST(the_identity_follows_the_contents) {
    ck_assert(write_model("model", &SMALL_MODEL));
    const char *plain = identity_of("");
    ck_assert_str_eq(plain, identity_of("layout=fused io=direct plugin=llama"));
    ck_assert_str_ne(plain, identity_of("dtype=fp16"));
    ck_assert_str_ne(identity_of("tp=2 rank=0"), identity_of("tp=2 rank=1"));
    write_text("model/config.json", text_of("%s\n", read_file("model/config.json", NULL)));
    ck_assert_str_ne(plain, identity_of(""));
}
END_TEST

START_TEST(plugins_are_found_in_order_and_never_in_the_current_folder) {
    ck_assert(write_model("model", &SMALL_MODEL));
    size_t size;
    const char *plugin = read_file(built("lib/loader/plugins/llama.so"), &size);
    write_bytes("mine/copy.so", plugin, size);
    write_bytes("mine/cut.so", plugin, size / 2);
    write_bytes("here.so", plugin, size);
    command_result listed = run_command("LOADER_PLUGIN_PATH=:mine: loader plugins --json");
    assert_contains(listed.out, "mine/copy.so has the same name and comes first");
    assert_contains(listed.out, "it is truncated");
    ck_assert_ptr_null(strstr(listed.out, "/here.so"));
    ldr_model *model;
    assert_fails(try_open("model", "plugin=mine/cut.so", &model), LDR_ERROR_USAGE, "truncated");
    assert_fails(try_open("model", "plugin=lama", &model), LDR_ERROR_USAGE,
                 "chatglm, gpt-neox, llama");
    assert_fails(try_open("model", "plugin_dir=absent", &model), LDR_ERROR_USAGE, "absent");
    assert_same_weights(load_on_host("model", ""), load_on_host("model", "plugin=here.so"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, progress_ends_at_the_total_and_can_cancel);
    tcase_add_test(tests, background_loads_outlive_their_plan);
    tcase_add_test(tests, the_callers_memory_is_filled_and_checked);
    tcase_add_test(tests, a_configuration_alone_plans_but_does_not_load);
    tcase_add_test(tests, the_identity_follows_the_contents);
    tcase_add_test(tests, plugins_are_found_in_order_and_never_in_the_current_folder);
}
