/* A server whose storage hangs, or whose clients dawdle. */
#include "tests/support/server.h"

#include "host/base/checked.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define HUNG_BODY "{\"path\": \"hung.safetensors\", \"layout\": \"raw\"}"

/* "hung.safetensors" hangs, as `faults` say, until "hold" is removed. */
static pid_t start_with_hung_model(const char *faults, const char *flags) {
    write_sparse_model("hung.safetensors", 8 * LDR_MIB);
    write_small_model("m", 1);
    write_text("hold", "");
    setenv("LD_PRELOAD", built("lib/libfaults.so"), 1);
    setenv("FAULTS", faults, 1);
    setenv("ASAN_OPTIONS", "verify_asan_link_order=0", 1);
    pid_t server = start_server(text_of("--device cpu --io buffered %s", flags));
    unsetenv("LD_PRELOAD");
    return server;
}

static const char *state_of(const char *name) {
    return text_in(http("GET", text_of("/v1/models/%s", name), NULL), "state");
}

START_TEST(a_hung_model_holds_up_no_other) {
    /* When it is opened, when it is placed, and when it is loaded. */
    static const char *const faults[] = {"hanging_open=1", "hanging_open=2",
                                         "hanging_bytes=262144"};
    pid_t server = start_with_hung_model(faults[_i], "--max-loads 1");
    int waiting = start_http("PUT", "/v1/models/hung", HUNG_BODY);
    wait_until(metric("stalled") == 1);
    ck_assert_int_eq(put_model("m", "m", "").status, 200);
    ck_assert_str_eq(state_of("hung"), "loading");
    assert_contains(read_file("server.log", NULL), "other models go ahead");

    ck_assert_int_eq(unlink("hold"), 0);
    ck_assert_int_eq(finish_http(waiting).status, 200);
    ck_assert_int_eq(metric("stalled"), 0);
    stop_server(server);
}
END_TEST

START_TEST(requests_for_a_hung_model_take_few_threads) {
    pid_t server = start_with_hung_model("hanging_open=1", "");
    /* Half are given up, which does not end their threads. */
    for (int i = 0; i < 40; i++) {
        const char *target = text_of("/v1/models/%d", i);
        ck_assert_int_eq(http("PUT", text_of("%s?wait=false", target), HUNG_BODY).status, 202);
        if (i % 2)
            ck_assert_int_eq(http("DELETE", target, NULL).status, 200);
    }
    ck_assert_int_eq(put_model("m", "m", "").status, 200);
    wait_until(metric("stalled") == 4);
    ck_assert_int_le(strtol(run_command("ls /proc/%d/task | wc -l", server).out, NULL, 10), 8);

    ck_assert_int_eq(unlink("hold"), 0);
    wait_until(metric("models{state=\"ready\"}") == 21);
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 2);
    stop_server(server);
}
END_TEST

START_TEST(readiness_and_clients_wait_for_every_preload) {
    pid_t server = start_with_hung_model("hanging_open=1",
                                         "--config '{loader: {serve: {preload: {a: {path: \"m\"}, "
                                         "b: " HUNG_BODY ", c: {path: \"absent\"}}}}}'");
    wait_until(strcmp(state_of("a"), "ready") == 0 && strcmp(state_of("c"), "failed") == 0);
    http_answer answer = http("GET", "/readyz", NULL);
    ck_assert_int_eq(answer.status, 503);
    ck_assert_str_eq(text_in(answer, "preloads.a"), "");
    ck_assert_str_eq(text_in(answer, "preloads.b"), "loading");
    ck_assert_str_eq(text_in(answer, "preloads.c"), "failed");
    ck_assert_int_eq(metric("opens_total{result=\"failed\"}"), 1);
    ldr_weights *weights;
    assert_fails(try_attach(NULL, "name=c", &weights), LDR_ERROR_NOT_FOUND, "absent");

    command_result client = run_command(
        "loader --server socket --name b & while kill -0 $! && ! grep -q 'takes long' server.log; "
        "do sleep 0.05; done; rm hold; wait $!");
    ck_assert_msg(client.status == 0, "%s", client.err);
    assert_contains(client.out, "Attached b");
    ck_assert_int_eq(http("GET", "/readyz", NULL).status, 503);
    if (_i == 0)
        ck_assert_int_eq(put_model("c", "m", "").status, 200);
    else
        ck_assert_int_eq(http("DELETE", "/v1/models/c", NULL).status, 200);
    ck_assert_int_eq(http("GET", "/readyz", NULL).status, 200);
    stop_server(server);
}
END_TEST

START_TEST(a_client_that_trickles_is_dropped_and_a_lease_is_not) {
    static const char *const starts[] = {
        "GET /healthz HTTP/1.1\r\nX: ",
        "PUT /v1/models/m HTTP/1.1\r\nHost: test\r\nContent-Length: 100000\r\n\r\n"};
    write_small_model("m", 1);
    pid_t server = start_server("--idle-timeout 1 --device cpu");
    ldr_weights *weights = attach("m", "");
    int slow = connect_to_server();
    send_text(slow, starts[_i]);
    for (int sent = 0; send(slow, "a", 1, MSG_NOSIGNAL) == 1; sent++) {
        ck_assert_int_lt(sent, 300);
        usleep(100000);
    }
    close(slow);
    ck_assert_int_eq(metric("clients"), 1);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_hung_model_holds_up_no_other, 0, 3);
    tcase_add_test(tests, requests_for_a_hung_model_take_few_threads);
    tcase_add_loop_test(tests, readiness_and_clients_wait_for_every_preload, 0, 2);
    tcase_add_loop_test(tests, a_client_that_trickles_is_dropped_and_a_lease_is_not, 0, 2);
}
