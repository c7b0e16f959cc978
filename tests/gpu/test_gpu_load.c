/* Models on GPUs, through loader.h. The right bits are those of the same load into host memory. */
#include "host/base/checked.h"
#include "host/device/device.h"
#include "tests/gpu/child.h"
#include "tests/gpu/loads.h"
#include "tests/support/loading.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

START_TEST(a_load_has_the_bits_of_the_host_load) {
    static const char *const loads[] = {"dtype=fp16 io=direct", "layout=hf dtype=fp32 io=buffered"};
    use_gpus("256MiB");
    ck_assert_int_eq(devices_of_load(loads[_i], "device=cuda") & ON_HOST, 0);
}
END_TEST

START_TEST(uneven_gpus_each_hold_what_was_planned) {
    simulate_gpus("68MiB,59MiB,62MiB");
    ck_assert_int_eq(devices_of_load("dtype=fp16", "reserve=0"), ON_GPU_0 | ON_GPU_1 | ON_GPU_2);
}
END_TEST

START_TEST(a_raw_model_spans_gpus) {
    simulate_gpus("66MiB,60MiB");
    ck_assert_int_eq(devices_of_load("layout=raw", "reserve=0"), ON_GPU_0 | ON_GPU_1);
}
END_TEST

START_TEST(the_rest_overflows_to_the_host) {
    simulate_gpus("64MiB,58MiB");
    ck_assert_int_eq(devices_of_load("dtype=fp16", "max_memory=0=6MiB,1=3MiB,cpu=1GiB"),
                     ON_HOST | ON_GPU_0 | ON_GPU_1);
}
END_TEST

static int status_of_planning(void *unused) {
    (void)unused;
    ldr_plan *plan;
    ldr_status status = try_plan("model", "device=cuda reserve=0", &plan);
    ldr_plan_free(plan);
    return (int)status;
}

/* On the smallest GPU that the planner accepts, to the byte. */
START_TEST(a_fit_with_no_byte_to_spare_loads) {
    size_t too_small = 0;
    for (size_t step = 64 * LDR_MIB; step > 0; step /= 2) {
        simulate_gpus(text_of("%zu", too_small + step));
        int status = in_child(status_of_planning, NULL);
        ck_assert(status == LDR_OK || status == LDR_ERROR_MEMORY);
        too_small += status == LDR_OK ? 0 : step;
    }
    simulate_gpus(text_of("%zu", too_small + 1));
    ck_assert_int_eq(devices_of_load("layout=fused", "device=cuda reserve=0"), ON_GPU_0);
}
END_TEST

START_TEST(a_failure_on_the_last_gpu_frees_the_others) {
    static const char *const failures[] = {"cuMemAlloc@2:1", "cuMemAlloc@2:2", "cuStreamCreate@2:2",
                                           "cuLaunchKernel@2:1", "cuStreamSynchronize@2:3"};
    ldr_plan *plan;
    ldr_weights *weights;
    simulate_gpus("64MiB,64MiB,64MiB");
    assert_ok(try_plan("model", "reserve=0", &plan));
    uint64_t before = free_on(0);
    for (size_t i = 0; i < LDR_COUNT(failures); i++) {
        simulated_fail(failures[i]);
        ck_assert_int_ne(ldr_load(plan, NULL, NULL, &weights, &test_error), LDR_OK);
        assert_contains(test_error.message, "cuda:2");
        ck_assert(!weights && free_on(0) == before && free_on(1) == before && free_on(2) == before);
    }
    ldr_plan_free(plan);
}
END_TEST

START_TEST(memory_gone_since_planning_gives_fresh_figures) {
    ldr_plan *plan;
    ldr_weights *weights;
    simulate_gpus("64MiB,64MiB");
    setenv("LOADER_SIMULATED_VANISH", "1=58MiB", 1);
    assert_ok(try_plan("model", "reserve=0", &plan));
    uint64_t before = free_on(0);
    assert_fails(ldr_load(plan, NULL, NULL, &weights, &test_error), LDR_ERROR_MEMORY, "cuda:1");
    assert_contains(test_error.message, "2.00 MiB is free now");
    ck_assert_uint_eq(free_on(0), before);
    ldr_plan_free(plan);
}
END_TEST

START_TEST(each_rank_has_its_own_gpu) {
    simulate_gpus("64MiB,64MiB,64MiB,64MiB");
    ldr_weights *weights = load_as_planned("tp=2 pp=2 dtype=fp16", "device=cuda");
    check_weights(weights, "tp=2 pp=2 dtype=fp16");
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++)
        ck_assert_int_eq(ldr_tensors_at(tensors, i)->device, ldr_tensors_at(tensors, i)->rank);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(the_local_rank_picks_the_gpu) {
    simulate_gpus("64MiB,64MiB");
    setenv("WORLD_SIZE", "4", 1);
    setenv("RANK", "3", 1);
    setenv("LOCAL_RANK", "1", 1);
    ck_assert_int_eq(devices_of_load("tp=4", "device=cuda"), ON_GPU_1);
    /* A context takes hundreds of MiB of a GPU that another rank is planning with. */
    ck_assert_int_eq(simulated_count("cuDevicePrimaryCtxRetain"), 1);
}
END_TEST

START_TEST(checksums_are_checked_on_the_way_to_a_gpu) {
    ldr_plan *plan;
    ldr_weights *weights;
    use_gpus("256MiB");
    export_to("model", "layout=hf", "out");
    assert_ok(try_plan("out", "device=cuda dtype=fp16", &plan));
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    const ldr_info *report = ldr_weights_info(weights);
    ck_assert_int_eq(ldr_info_int(report, "bytes_checked", 0), ldr_info_int(report, "bytes", -1));
    ck_assert_int_eq(check_weights(weights, "dtype=fp16") & ON_HOST, 0);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    size_t size;
    char *bytes = read_file("out/model.safetensors", &size);
    bytes[size / 2] ^= 1;
    write_bytes("out/model.safetensors", bytes, size);
    assert_ok(try_plan("out", "device=cuda", &plan));
    assert_fails(ldr_load(plan, NULL, NULL, &weights, &test_error), LDR_ERROR_MODEL, "checksum");
    ldr_plan_free(plan);
}
END_TEST

START_TEST(an_overflow_on_a_gpu_names_the_tensor) {
    static const float values[] = {1, 70000};
    const test_tensor tensors[] = {{"fine", LDR_F32, 1, {1}, values},
                                   {"huge", LDR_F32, 1, {2}, values}};
    ldr_model *model;
    ldr_plan *plan;
    ldr_weights *weights;
    use_gpus("256MiB");
    ck_assert(write_safetensors("two.safetensors", tensors, LDR_COUNT(tensors), 1));
    ldr_options *options = options_from("layout=raw dtype=fp16 device=cuda");
    assert_ok(ldr_open("two.safetensors", options, &model, &test_error));
    assert_ok(ldr_plan_new(model, &plan, &test_error));
    assert_fails(ldr_load(plan, NULL, NULL, &weights, &test_error), LDR_ERROR_MODEL, "huge");
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(options);
}
END_TEST

START_TEST(the_callers_gpu_memory_is_filled) {
    ldr_block block;
    use_gpus("256MiB");
    ldr_model *model;
    assert_ok(try_open("model", "dtype=fp16", &model));
    const char *name = "layers.3.attn.qkv.weight";
    const ldr_tensor *tensor = ldr_tensors_find(ldr_model_tensors(model), 0, name);
    assert_ok(ldr_block_allocate(0, tensor->bytes + 2, false, &block, &test_error));
    ldr_destination destination = {tensor, &block, tensor->bytes, 0};
    assert_fails(ldr_load_into(model, &destination, 1, NULL, NULL, NULL, &test_error),
                 LDR_ERROR_USAGE, "not GPU memory");
    destination.data = (char *)block.data + 2;
    assert_ok(ldr_load_into(model, &destination, 1, NULL, NULL, NULL, &test_error));
    ldr_weights *reference = load_on_host("model", "dtype=fp16");
    assert_holds(0, destination.data, ldr_tensors_find(ldr_weights_tensors(reference), 0, name));
    ldr_weights_free(reference);
    ldr_block_free(&block);
    ldr_model_free(model);
}
END_TEST

START_TEST(simulate_runs_a_command_and_reports_its_faults) {
    const char *simulate = text_of("LOADER_BUILD='%s' '%s/tests/gpu/simulate' 66MiB,60MiB",
                                   built(""), TEST_SOURCE_DIR);
    command_result result = run_command("%s loader model --reserve 0", simulate);
    ck_assert_msg(result.status == 0, "%s", result.err);
    assert_contains(result.out, "cuda:1");
    result = run_command("%s loader model --reserve 10MiB", simulate);
    ck_assert_int_eq(result.status, 1);
    result = run_command("LOADER_SIMULATED_FAIL=bad %s sh -c 'loader model; true'", simulate);
    ck_assert_int_eq(result.status, 70);
    assert_contains(result.err, "simulate: fault in loader");
}
END_TEST

static pid_t start_server(void) {
    const char *program = built("bin/loader");
    pid_t server = fork();
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (freopen("server.log", "w", stderr))
            execl(program, program, "serve", "--socket", "socket", "--root", ".", NULL);
        _exit(EXIT_FAILURE);
    }
    while (!file_exists("socket") && waitpid(server, NULL, WNOHANG) == 0)
        usleep(10000);
    ck_assert_msg(file_exists("socket"), "%s", read_file("server.log", NULL));
    return server;
}

START_TEST(attached_weights_survive_a_killed_server) {
    ldr_weights *weights;
    use_gpus("68MiB,62MiB");
    pid_t server = start_server();
    ldr_options *options = options_from("server=socket dtype=fp16 device=cuda reserve=0");
    ck_assert_msg(ldr_gpu_count(&test_error) > 0, "%s", test_error.message);
    assert_ok(ldr_attach("model", options, NULL, NULL, &weights, &test_error));
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    /* If the memory had been released, a new block could take it. */
    ldr_block other;
    assert_ok(ldr_block_allocate(0, 16 * LDR_MIB, true, &other, &test_error));
    ck_assert_int_eq(check_weights(weights, "dtype=fp16") & ON_HOST, 0);
    ldr_block_free(&other);
    ldr_weights_free(weights);
    ldr_options_free(options);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_checkpoint, NULL);
    tcase_add_loop_test(tests, a_load_has_the_bits_of_the_host_load, 0, 2);
    tcase_add_test(tests, checksums_are_checked_on_the_way_to_a_gpu);
    tcase_add_test(tests, an_overflow_on_a_gpu_names_the_tensor);
    tcase_add_test(tests, the_callers_gpu_memory_is_filled);
    tcase_add_test(tests, attached_weights_survive_a_killed_server);
    add_simulated_test(tests, uneven_gpus_each_hold_what_was_planned);
    add_simulated_test(tests, a_raw_model_spans_gpus);
    add_simulated_test(tests, the_rest_overflows_to_the_host);
    add_simulated_test(tests, a_fit_with_no_byte_to_spare_loads);
    add_simulated_test(tests, a_failure_on_the_last_gpu_frees_the_others);
    add_simulated_test(tests, memory_gone_since_planning_gives_fresh_figures);
    add_simulated_test(tests, each_rank_has_its_own_gpu);
    add_simulated_test(tests, the_local_rank_picks_the_gpu);
    add_simulated_test(tests, simulate_runs_a_command_and_reports_its_faults);
}
