/* Machines and processes that the loader shares with others. */
#include "tests/gpu/loads.h"
#include "tests/support/loading.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *first_warning(const ldr_weights *weights) {
    return ldr_info_text(ldr_weights_info(weights), "warnings.0", "none");
}

static const struct {
    const char *gpu, *cause;
} unusable[] = {
    {"1MiB", "The GPU is full"},
    {"256MiB:taken", "exclusive mode, and another process has it"},
    {"256MiB:prohibited", "compute mode is prohibited"},
    {"256MiB:sm35", "too old: its compute capability is 3.5"},
};

START_TEST(an_unusable_gpu_is_left_out) {
    ldr_plan *plan;
    simulate_gpus(text_of("%s,256MiB", unusable[_i].gpu));
    ldr_weights *weights = load_as_planned("layout=hf", "");
    ck_assert_int_eq(check_weights(weights, "layout=hf"), ON_GPU_1);
    assert_contains(first_warning(weights), unusable[_i].cause);
    ldr_weights_free(weights);
    ck_assert_int_ne(try_plan("model", "device=cuda:0", &plan), LDR_OK);
    assert_contains(test_error.message, unusable[_i].cause);
    assert_fails(try_plan("model", "device=cuda:1,2", &plan), LDR_ERROR_DEVICE, "no GPU cuda:2");
}
END_TEST

START_TEST(with_no_usable_gpu_only_auto_takes_host_memory) {
    ldr_plan *plan;
    simulate_gpus(unusable[_i].gpu);
    ldr_weights *weights = load_as_planned("layout=hf", "");
    ck_assert_int_eq(check_weights(weights, "layout=hf"), ON_HOST);
    assert_contains(first_warning(weights), "using host memory");
    ldr_weights_free(weights);
    ck_assert_int_ne(try_plan("model", "device=cuda", &plan), LDR_OK);
    ck_assert_int_ne(try_plan("model", "tp=2 rank=0", &plan), LDR_OK);
    assert_contains(test_error.message, unusable[_i].cause);
}
END_TEST

START_TEST(ranks_pass_over_gpus_without_room) {
    simulate_gpus("256MiB:taken,256MiB,20MiB,256MiB,256MiB");
    ck_assert_int_eq(devices_of_load("layout=hf tp=2", ""), ON_GPU_1 | ON_GPU_2 << 1);
    ck_assert_int_eq(simulated_count("cuDevicePrimaryCtxRetain"), 4);
    ck_assert_int_eq(simulated_count("contexts"), 2);
}
END_TEST

/* A server lists its devices once, so a GPU that is only busy must stay among them. */
START_TEST(listing_devices_keeps_busy_gpus_and_no_context) {
    ldr_info *report;
    simulate_gpus("256MiB:sm35,256MiB:taken,256MiB");
    assert_ok(ldr_devices(NULL, &report, &test_error));
    ck_assert_int_eq(ldr_info_int(report, "devices.0.id", -1), 1);
    ck_assert_int_eq(ldr_info_int(report, "devices.0.budget", -1), 0);
    ck_assert_int_gt(ldr_info_int(report, "devices.1.budget", -1), 0);
    assert_contains(ldr_info_text(report, "warnings.1", "none"), "exclusive");
    ck_assert_int_eq(simulated_count("contexts"), 0);
    ldr_info_free(report);
}
END_TEST

/* The simulated opening ends at once when all eight have begun. */
START_TEST(contexts_open_together) {
    simulate_gpus("1GiB,1GiB,1GiB,1GiB,1GiB,1GiB,1GiB,1GiB");
    setenv("LOADER_SIMULATED_CONTEXT", "300MiB,20000", 1);
    const char *stated = "max_memory=0=1GB,1=1GB,2=1GB,3=1GB,4=1GB,5=1GB,6=1GB,7=1GB";
    ldr_weights_free(load_as_planned("layout=hf tp=8", _i ? stated : ""));
    ck_assert_int_eq(simulated_count("contexts opened at once"), 8);
    ck_assert_int_eq(simulated_count("cuDevicePrimaryCtxRetain"), 8);
}
END_TEST

START_TEST(only_gpus_that_hold_weights_keep_a_context) {
    simulate_gpus("256MiB:exclusive,512MiB:exclusive,256MiB");
    ldr_weights *weights = load_as_planned("layout=raw", "");
    ck_assert_int_eq(simulated_count("contexts"), 1);
    ck_assert_int_eq(run_command("loader model --layout raw --device cuda:0").status, 0);
    assert_contains(run_command("loader model --layout raw --device cuda:1").err, "exclusive");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(a_plan_that_is_never_loaded_gives_its_gpus_back) {
    ldr_plan *plan;
    simulate_gpus("256MiB:exclusive,256MiB:exclusive");
    assert_ok(try_plan("model", "layout=hf", &plan));
    ck_assert_int_eq(simulated_count("contexts"), 2);
    ldr_plan_free(plan);
    ck_assert_int_eq(simulated_count("contexts"), 0);
    ck_assert_int_eq(run_command("loader model --device cuda:1").status, 0);
    ck_assert_int_eq(devices_of_load("layout=hf", ""), ON_GPU_0 | ON_GPU_1);
}
END_TEST

START_TEST(the_local_device_is_the_only_one_opened) {
    simulate_gpus("256MiB,256MiB,256MiB");
    setenv("WORLD_SIZE", "6", 1);
    setenv("RANK", "4", 1);
    setenv("LOCAL_RANK", "1", 1);
    ck_assert_int_eq(devices_of_load("layout=hf", "device=local"), ON_GPU_1);
    ck_assert_int_eq(simulated_count("cuDevicePrimaryCtxRetain"), 1);
    ck_assert_int_eq(devices_of_load("layout=hf", ""), ON_GPU_0 | ON_GPU_1 | ON_GPU_2);
}
END_TEST

START_TEST(the_local_device_follows_the_launcher) {
    static const char *const cases[][2] = {
        {"", "cuda:0"},
        {"LOCAL_RANK=1", "cuda:1"},
        {"SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1", "cuda:1"},
        {"RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=1", "cuda:0"},
        {"RANK=2 WORLD_SIZE=3 LOCAL_RANK=2", "local rank 2 needs a GPU of its own"},
        {"PMI_RANK=1 PMI_SIZE=2", "gives no local rank"},
        {"LOCAL_RANK=one", "LOCAL_RANK is \"one\""},
    };
    simulate_gpus("256MiB,256MiB");
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        command_result result = run_command("%s loader plan model --device local", cases[i][0]);
        bool succeeds = strncmp(cases[i][1], "cuda:", 5) == 0;
        ck_assert_int_eq(result.status == 0, succeeds);
        assert_contains(succeeds ? result.out : result.err, cases[i][1]);
    }
}
END_TEST

START_TEST(a_refused_pin_is_a_warning) {
    simulate_gpus("256MiB");
    simulated_fail("cuMemHostRegister:1");
    ldr_weights *weights = load_as_planned("dtype=fp16", "");
    check_weights(weights, "dtype=fp16");
    assert_contains(first_warning(weights), "uploads will be slower: cuda:0: cannot pin");
    ldr_weights_free(weights);
    weights = load_as_planned("layout=hf", "");
    ck_assert_str_eq(first_warning(weights), "none");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(one_build_serves_old_drivers_and_new_gpus) {
    static const struct {
        const char *gpu;
        int version, compilations;
    } cases[] = {{"256MiB:sm86", CUDA_VERSION, 0},
                 {"256MiB:sm90", 12000, CUDA_VERSION >= 13000},
                 {"256MiB:sm990", CUDA_VERSION, 1}};
    simulate_gpus(cases[_i].gpu);
    setenv("LOADER_SIMULATED_VERSION", text_of("%d", cases[_i].version), 1);
    ck_assert_int_eq(devices_of_load("layout=hf", "device=cuda"), ON_GPU_0);
    ck_assert_int_eq(simulated_count("compilations"), cases[_i].compilations);
}
END_TEST

static bool cancel_midway(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)total;
    return done == 0;
}

START_TEST(a_load_leaves_a_graph_capture_alone) {
    ldr_plan *plan;
    ldr_weights *weights, *cancelled;
    simulate_gpus("256MiB");
    ck_assert_int_eq(ldr_gpu_count(NULL), 1);
    simulated_capture(0);
    assert_ok(try_plan("model", "layout=hf", &plan));
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    ck_assert_int_eq(ldr_load(plan, cancel_midway, NULL, &cancelled, NULL), LDR_ERROR_CANCELLED);
    ck_assert_int_eq(simulated_count("captures broken"), 0);
    ldr_weights_free(weights);
    ck_assert_int_eq(simulated_count("captures broken"), 1);
    ldr_plan_free(plan);
}
END_TEST

START_TEST(a_sticky_error_fails_the_load_and_spares_the_other_gpu) {
    ldr_plan *plan;
    ldr_weights *weights;
    simulate_gpus("256MiB,256MiB");
    assert_ok(try_plan("model", "dtype=fp16", &plan));
    simulated_fail("cuEventRecord@1:1!");
    assert_fails(ldr_load(plan, NULL, NULL, &weights, &test_error), LDR_ERROR_DEVICE, "cuda:1");
    ldr_plan_free(plan);
    weights = load_as_planned("layout=hf", "");
    ck_assert_int_eq(check_weights(weights, "layout=hf"), ON_GPU_0);
    assert_contains(first_warning(weights), "CUDA_ERROR_ILLEGAL_ADDRESS");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(a_driver_that_starts_late_is_found) {
    ldr_error why;
    simulate_gpus("256MiB");
    const char *down = text_of("%s/down", getenv("LOADER_SIMULATED_STATE"));
    write_text(down, "");
    ck_assert_int_eq(ldr_gpu_count(&why), 0);
    assert_contains(why.message, "CUDA_ERROR_SYSTEM_NOT_READY");
    unlink(down);
    reload_simulated_driver();
    ck_assert_int_eq(devices_of_load("layout=hf", ""), ON_GPU_0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_checkpoint, NULL);
    add_simulated_loop_test(tests, an_unusable_gpu_is_left_out, LDR_COUNT(unusable));
    add_simulated_loop_test(tests, with_no_usable_gpu_only_auto_takes_host_memory,
                            LDR_COUNT(unusable));
    add_simulated_test(tests, ranks_pass_over_gpus_without_room);
    add_simulated_test(tests, listing_devices_keeps_busy_gpus_and_no_context);
    add_simulated_loop_test(tests, contexts_open_together, 2);
    add_simulated_test(tests, only_gpus_that_hold_weights_keep_a_context);
    add_simulated_test(tests, a_plan_that_is_never_loaded_gives_its_gpus_back);
    add_simulated_test(tests, the_local_device_is_the_only_one_opened);
    add_simulated_test(tests, the_local_device_follows_the_launcher);
    add_simulated_test(tests, a_refused_pin_is_a_warning);
    add_simulated_loop_test(tests, one_build_serves_old_drivers_and_new_gpus, 3);
    add_simulated_test(tests, a_load_leaves_a_graph_capture_alone);
    add_simulated_test(tests, a_sticky_error_fails_the_load_and_spares_the_other_gpu);
    add_simulated_test(tests, a_driver_that_starts_late_is_found);
}
