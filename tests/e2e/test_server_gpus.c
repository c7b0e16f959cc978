/* A server and its clients on simulated GPUs. */
#include "tests/support/gpus.h"
#include "tests/support/server.h"

#include "host/base/checked.h"

#include <stdlib.h>
#include <string.h>

static int device_of(const ldr_weights *weights) {
    return ldr_tensors_at(ldr_weights_tensors(weights), 0)->device;
}

START_TEST(a_client_names_gpus_by_its_own_ordinals) {
    simulate_gpus("256MiB,256MiB,256MiB");
    write_small_model("m", 1);
    pid_t server = start_server("");
    ck_assert_int_eq(put_model("m", "m", "\"device\": \"cuda:2\"").status, 200);
    setenv("CUDA_VISIBLE_DEVICES", "2,0", 1);
    ldr_weights *weights = attach("m", "device=cuda:0");
    const ldr_info *info = ldr_weights_info(weights);
    ck_assert_str_eq(ldr_info_text(info, "server.name", ""), "m");
    ck_assert_int_eq(device_of(weights), 0);
    ck_assert_int_eq(ldr_info_int(info, "devices.0.id", -1), 0);
    ck_assert_int_eq(ldr_info_int(info, "device_map.lm_head", -1), 0);
    ck_assert(digest_of(weights) == expected_digest("m", "device=cpu"));
    ldr_weights_free(weights);

    weights = attach("m", "tp=2");
    ck_assert(digest_of(weights) == expected_digest("m", "tp=2 device=cpu"));
    ck_assert_int_eq(metric("memory_bytes{device=\"cuda:1\"}"), 0);
    ldr_weights_free(weights);

    weights = attach("m", "max_memory=1=64MiB");
    ck_assert_int_eq(device_of(weights), 1);
    const char *name = ldr_info_text(ldr_weights_info(weights), "server.name", "");
    ck_assert_int_eq(
        number_in(http("GET", text_of("/v1/models/%s", name), NULL), "tensors.0.device"), 0);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

START_TEST(a_launchers_rank_gets_its_local_gpu) {
    simulate_gpus("256MiB,256MiB");
    write_small_model("m", 1);
    pid_t server = start_server("");
    ck_assert_int_eq(put_model("odd", "m", "\"tp\": 4, \"rank\": 3").status, 200);
    ldr_weights *weights = attach("m", "tp=4 rank=3");
    ck_assert_str_eq(ldr_info_text(ldr_weights_info(weights), "server.name", ""), "odd");
    ldr_weights_free(weights);
    setenv("RANK", "2", 1);
    setenv("LOCAL_RANK", "1", 1);
    setenv("WORLD_SIZE", "4", 1);
    weights = attach("m", "device=local");
    ck_assert_int_eq(device_of(weights), 1);
    ldr_weights_free(weights);
    ck_assert_int_eq(put_model("local", "m", "\"device\": \"local\"").status, 400);
    weights = attach("m", "tp=4");
    ck_assert_int_eq(device_of(weights), 1);
    ck_assert(digest_of(weights) == expected_digest("m", "tp=4 rank=2 device=cpu"));
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

START_TEST(a_server_keeps_to_its_devices) {
    simulate_gpus("256MiB,256MiB");
    write_small_model("m", 1);
    pid_t server = start_server("--max-memory 1=64MiB");
    ldr_weights *weights;
    assert_fails(try_attach("m", "device=cuda:0", &weights), LDR_ERROR_DEVICE, "cuda:1");
    assert_fails(try_attach("m", "device=cpu", &weights), LDR_ERROR_DEVICE, "cuda:1");
    weights = attach("m", "");
    ck_assert_int_eq(device_of(weights), 1);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

/* The GPU has room for two of these, beside its context, the staging ring and the reserve. */
START_TEST(free_memory_decides_without_budgets) {
    simulate_gpus("110MiB");
    const char *const names[] = {"a", "b", "c", "d"};
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        write_sparse_model(text_of("%s.safetensors", names[i]), 20 * LDR_MIB);
    write_sparse_model("large.safetensors", 70 * LDR_MIB);
    pid_t server = start_server("");
    for (size_t i = 0; i < 3; i++)
        ck_assert_int_eq(put_model(names[i], text_of("%s.safetensors", names[i]), "").status, 200);
    ck_assert_int_eq(http("GET", "/v1/models/a", NULL).status, 404);
    ck_assert_int_eq(put_model("large", "large.safetensors", "").status, 507);
    ck_assert_int_eq(metric("evictions_total"), 1);

    int puts[LDR_COUNT(names)], loaded = 0;
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        puts[i] = start_http("PUT", text_of("/v1/models/%s", names[i]),
                             text_of("{\"path\": \"%s.safetensors\", \"pinned\": true}", names[i]));
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        loaded += finish_http(puts[i]).status == 200;
    ck_assert_int_eq(loaded, 2);
    stop_server(server);
}
END_TEST

START_TEST(an_export_does_not_need_enough_gpus) {
    simulate_gpus("256MiB");
    write_small_model("m", 1);
    pid_t server = start_server("");
    command_result result =
        run_command("loader export m --tp 4 --out served --server socket && "
                    "loader export m --tp 4 --out alone && diff -r served alone");
    ck_assert_msg(result.status == 0, "%s", result.err);
    stop_server(server);
}
END_TEST

START_TEST(a_driver_that_comes_up_after_the_server_is_found) {
    simulate_gpus("256MiB,256MiB");
    write_small_model("m", 1);
    const char *down = text_of("%s/down", getenv("LOADER_SIMULATED_STATE"));
    write_text(down, "");
    pid_t server = start_server("");
    ck_assert_int_eq(remove(down), 0);
    ck_assert_int_eq(metric("memory_bytes{device=\"cuda:0\"}"), -1);
    ldr_weights *weights = attach("m", "tp=2");
    ck_assert_int_eq(device_of(weights), 0);
    ck_assert_int_gt(metric("memory_bytes{device=\"cuda:1\"}"), 0);
    ck_assert(digest_of(weights) == expected_digest("m", "tp=2 device=cpu"));
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

START_TEST(clients_hear_of_a_server_without_their_gpus) {
    simulate_gpus("256MiB");
    write_small_model("m", 1);
    setenv("LOADER_SIMULATED_FAIL", "cuInit:1+", 1);
    pid_t server = start_server("");
    unsetenv("LOADER_SIMULATED_FAIL");
    command_result result = run_command("loader m --server socket");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "the server sees none of this process's GPUs");
    assert_contains(result.err, "cannot start CUDA");
    assert_contains(text_in(put_model("m", "m", ""), "warnings.0"), "using host memory");
    ck_assert_str_eq(run_command("loader m --server socket --device cpu").err, "");
    ck_assert_int_eq(run_command("loader m --server socket --device cuda").status, 1);
    stop_server(server);
}
END_TEST

START_TEST(a_name_on_another_device_than_stated_is_refused) {
    simulate_gpus("256MiB,256MiB");
    write_small_model("m", 1);
    pid_t server = start_server("");
    ck_assert_int_eq(put_model("m", "m", "\"device\": \"cuda:1\"").status, 200);
    ldr_weights *weights;
    assert_fails(try_attach(NULL, "name=m device=cpu", &weights), LDR_ERROR_DEVICE, "cuda:1");
    weights = attach(NULL, "name=m device=cuda");
    ck_assert_int_eq(device_of(weights), 1);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    if (!can_simulate_gpus())
        skip_program("this build has no CUDA, and so no simulated driver");
    tcase_add_test(tests, a_client_names_gpus_by_its_own_ordinals);
    tcase_add_test(tests, a_launchers_rank_gets_its_local_gpu);
    tcase_add_test(tests, a_driver_that_comes_up_after_the_server_is_found);
    tcase_add_test(tests, clients_hear_of_a_server_without_their_gpus);
    tcase_add_test(tests, a_name_on_another_device_than_stated_is_refused);
    tcase_add_test(tests, a_server_keeps_to_its_devices);
    tcase_add_test(tests, free_memory_decides_without_budgets);
    tcase_add_test(tests, an_export_does_not_need_enough_gpus);
}
