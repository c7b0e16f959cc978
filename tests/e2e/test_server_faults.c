/* Clients and servers that die, stall or speak out of turn. */
#include "tests/support/server.h"

#include "host/attach/stream.h"
#include "host/base/checked.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define SLOW "slow.safetensors"
#define SLOW_BODY "{\"path\": \"" SLOW "\", \"layout\": \"raw\", \"device\": \"cpu\"}"

/* One thread that waits 20 ms for each read needs over a second for the slow model, however fast
 * the machine is. Most tests end that early. */
static pid_t start_with_slow_model(void) {
    write_sparse_model(SLOW, LDR_GIB / 4);
    write_small_model("m", 1);
    setenv("LD_PRELOAD", built("lib/libfaults.so"), 1);
    setenv("FAULTS", "read_microseconds=20000", 1);
    setenv("ASAN_OPTIONS", "verify_asan_link_order=0", 1);
    pid_t server = start_server("--threads 1");
    unsetenv("LD_PRELOAD");
    return server;
}

/* Runs `loader` on the slow model, with its messages in "client.log". */
static pid_t start_slow_client(void) {
    const char *command = text_of("exec '%s' " SLOW " --layout raw --device cpu --server socket "
                                  ">client.log 2>&1",
                                  built("bin/loader"));
    pid_t client = fork();
    if (client == 0) {
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
        _exit(127);
    }
    return client;
}

static void wait_for_load_to_start(void) {
    wait_until(number_in(http("GET", "/v1/models", NULL), "models.0.progress.total") > 0);
}

static int exit_status_of(pid_t process) {
    int status;
    ck_assert_int_eq(waitpid(process, &status, 0), process);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void assert_serves(const char *path) {
    ldr_weights *weights = attach(path, "");
    ck_assert(digest_of(weights) == expected_digest(path, ""));
    ldr_weights_free(weights);
}

START_TEST(a_load_ends_with_its_only_client) {
    int signal_number = _i == 0 ? SIGKILL : SIGINT;
    pid_t server = start_with_slow_model(), client = start_slow_client();
    wait_for_load_to_start();
    kill(client, signal_number);
    ck_assert_int_eq(exit_status_of(client), signal_number == SIGKILL ? 128 + SIGKILL : 1);
    wait_until(metric("memory_bytes{device=\"cpu\"}") == 0);
    ck_assert_int_eq(metric("loads_total{result=\"cancelled\"}"), 1);
    ck_assert_str_eq(text_in(http("GET", "/v1/models", NULL), "models.0.name"), "");
    assert_serves("m");
    stop_server(server);
}
END_TEST

static bool kill_other_client(void *other, uint64_t done, uint64_t total) {
    (void)done;
    pid_t *client = other;
    if (total > 0 && *client) {
        kill(*client, SIGKILL);
        exit_status_of(*client);
        *client = 0;
    }
    return true;
}

START_TEST(a_load_outlives_the_client_that_started_it) {
    pid_t server = start_with_slow_model(), client = start_slow_client();
    wait_for_load_to_start();
    ldr_options *options = options_of("server=socket layout=raw device=cpu");
    ldr_weights *weights;
    assert_ok(ldr_attach(SLOW, options, kill_other_client, &client, &weights, &test_error));
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(weights), "server.load", 0), 1);
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 1);
    ldr_weights_free(weights);
    ldr_options_free(options);
    stop_server(server);
}
END_TEST

START_TEST(other_requests_go_on_during_a_load_until_it_is_deleted) {
    pid_t server = start_with_slow_model();
    write_sparse_model(SLOW, LDR_GIB); /* it must outlast another load, on a busy machine too */
    int waiting = start_http("PUT", "/v1/models/slow", SLOW_BODY);
    wait_for_load_to_start();
    ck_assert_int_eq(put_model("small", "m", "").status, 200);
    ck_assert_str_eq(text_in(http("GET", "/v1/models/slow", NULL), "state"), "loading");
    ck_assert_int_eq(http("DELETE", "/v1/models/slow", NULL).status, 200);
    ck_assert_int_eq(finish_http(waiting).status, 409);
    ck_assert_int_eq(metric("loads_total{result=\"cancelled\"}"), 1);
    stop_server(server);
}
END_TEST

START_TEST(a_file_that_shrinks_mid_load_gives_no_weights) {
    pid_t server = start_with_slow_model(), client = start_slow_client();
    wait_for_load_to_start();
    ck_assert_int_eq(truncate(SLOW, 4096), 0);
    ck_assert_int_eq(exit_status_of(client), 1);
    assert_contains(read_file("client.log", NULL), SLOW);
    ck_assert_int_eq(metric("memory_bytes{device=\"cpu\"}"), 0);
    stop_server(server);
}
END_TEST

START_TEST(waiting_clients_fail_when_the_server_ends) {
    pid_t server = start_with_slow_model(), client = start_slow_client();
    wait_for_load_to_start();
    int waiting = start_http("PUT", "/v1/models/slow", SLOW_BODY);
    wait_until(http("GET", "/v1/models/slow", NULL).status == 200);
    bool orderly = _i == 0;
    if (orderly)
        stop_server(server);
    else
        kill(server, SIGKILL);
    ck_assert_int_eq(finish_http(waiting).status, orderly ? 503 : 0);
    ck_assert_int_eq(exit_status_of(client), 1);
    assert_contains(read_file("client.log", NULL), orderly ? "shutting down" : "closed");
}
END_TEST

START_TEST(a_dead_clients_hold_ends) {
    write_small_model("m", 1);
    pid_t server = start_server(""), client = fork();
    if (client == 0) {
        attach("m", "device=cpu");
        sleep(60);
        _exit(0);
    }
    wait_until(metric("clients") == 1);
    ck_assert_int_eq(number_in(http("GET", "/v1/models/m-1", NULL), "client_pids.0"), client);
    ck_assert_int_eq(http("DELETE", "/v1/models/m-1", NULL).status, 200);
    ck_assert_int_gt(metric("memory_bytes{device=\"cpu\"}"), 0);
    kill(client, SIGKILL);
    wait_until(metric("clients") == 0 && metric("memory_bytes{device=\"cpu\"}") == 0);
    stop_server(server);
}
END_TEST

START_TEST(weights_outlive_their_server) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    ldr_weights *first = attach("m", ""), *second = attach("m", "");
    if (_i == 0) {
        stop_server(server);
    } else {
        kill(server, SIGKILL);
        exit_status_of(server);
    }
    uint64_t expected = expected_digest("m", "");
    ck_assert_int_eq(run_command("rm -r m").status, 0);
    ck_assert(digest_of(first) == expected);
    ldr_weights_free(first);
    assert_ok(ldr_weights_export(second, NULL, "out", NULL, NULL, NULL, &test_error));
    ck_assert(expected_digest("out", "") == expected);
    ldr_weights_free(second);
}
END_TEST

START_TEST(unloading_races_with_attaching) {
    write_small_model("m", 1);
    uint64_t expected = expected_digest("m", "device=cpu"), random = 1;
    pid_t server = start_server("--device cpu");
    for (int round = 0; round < 60; round++) {
        int put = start_http("PUT", round % 2 ? "/v1/models/m" : "/v1/models/m?wait=false",
                             "{\"path\": \"m\"}");
        useconds_t delay = (useconds_t)random_between(&random, 0, 6000);
        pid_t unloader = fork();
        if (unloader == 0) {
            usleep(delay);
            _exit(http("DELETE", "/v1/models/m", NULL).status == 0);
        }
        ldr_weights *weights = attach("m", "device=cpu");
        ck_assert_int_eq(exit_status_of(unloader), 0);
        ck_assert(digest_of(weights) == expected);
        ldr_weights_free(weights);
        int status = finish_http(put).status;
        ck_assert_msg(status == 200 || status == 202 || status == 409, "%d", status);
    }
    wait_until(metric("clients") == 0);
    stop_server(server);
}
END_TEST

static int start_raw_attach(const char *body) {
    int connection = connect_to_server();
    send_text(connection,
              text_of("POST /v1/attach HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\n"
                      "Upgrade: loader-attach/9, loader-attach/1\r\n"
                      "Content-Length: %zu\r\n\r\n%s",
                      strlen(body), body));
    return connection;
}

START_TEST(a_client_that_does_not_read_is_dropped) {
    enum { TENSORS = 3000 }; /* whose list is more than a socket holds */
    test_tensor *tensors = calloc(TENSORS, sizeof *tensors);
    for (int i = 0; i < TENSORS; i++)
        tensors[i] = (test_tensor){text_of("%0400d", i), LDR_F32, 1, {1}, NULL};
    ck_assert(write_safetensors("many.safetensors", tensors, TENSORS, 1));
    free(tensors);
    pid_t server = start_server("--idle-timeout 1");
    int stalled = start_raw_attach("{\"path\": \"many.safetensors\"}");
    wait_until(metric("attaches_total") == 1);
    send_text(stalled, "out of turn");
    assert_serves("many.safetensors");
    wait_until(metric("clients") == 0);
    close(stalled);
    assert_contains(finish_http(start_raw_attach("{\"path\": 1}")).body, "\"error\"");
    stop_server(server);
}
END_TEST

START_TEST(a_client_refuses_a_wrong_answer) {
    static const char *const answers[][2] = {
        {"SSH-2.0\r\n", "cannot understand"},
        {"HTTP/1.1 400 Bad\r\n\r\n<html>\n", "cannot understand"},
        {"HTTP/1.1 101 OK\r\n\r\n{\"weights\": {}}\n", "cannot understand"},
        {"HTTP/1.1 101 OK\r\n\r\n{\"error\": {\"status\": 0, \"message\": \"\"}}\n", "understand"},
        {"HTTP/1.1 101 OK\r\n\r\n{\"novelty\": 1}\n{\"weights\": {\"manif", "closed"},
    };
    write_small_model("m", 1);
    struct sockaddr_un address = {AF_UNIX, "socket"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    ck_assert(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
              listen(listener, 1) == 0);
    for (size_t i = 0; i < LDR_COUNT(answers); i++) {
        if (fork() == 0) {
            send_text(accept(listener, NULL, NULL), answers[i][0]);
            _exit(0);
        }
        ldr_weights *weights;
        assert_fails(try_attach("m", "device=cpu", &weights), LDR_ERROR_IO, answers[i][1]);
        ck_assert_ptr_null(weights);
    }
}
END_TEST

START_TEST(more_descriptors_than_one_message_takes_arrive) {
    int ends[2], descriptors[300];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    for (size_t i = 0; i < LDR_COUNT(descriptors); i++)
        descriptors[i] = STDERR_FILENO;
    assert_ok(ldr_wire_send(ends[0], json_pack("[s]", "weights"), descriptors,
                            LDR_COUNT(descriptors), &test_error));
    ldr_wire_reader reader = {.connection = ends[1]};
    const char *line;
    while (!(line = ldr_wire_next_line(&reader)))
        assert_ok(ldr_wire_receive(&reader, &test_error));
    ck_assert_str_eq(line, "[\"weights\"]");
    ck_assert_int_eq(reader.descriptors.count, LDR_COUNT(descriptors));
    ldr_wire_reader_free(&reader);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_load_ends_with_its_only_client, 0, 2);
    tcase_add_test(tests, a_load_outlives_the_client_that_started_it);
    tcase_add_test(tests, other_requests_go_on_during_a_load_until_it_is_deleted);
    tcase_add_test(tests, a_file_that_shrinks_mid_load_gives_no_weights);
    tcase_add_loop_test(tests, waiting_clients_fail_when_the_server_ends, 0, 2);
    tcase_add_test(tests, a_dead_clients_hold_ends);
    tcase_add_loop_test(tests, weights_outlive_their_server, 0, 2);
    tcase_add_test(tests, unloading_races_with_attaching);
    tcase_add_test(tests, a_client_that_does_not_read_is_dropped);
    tcase_add_test(tests, a_client_refuses_a_wrong_answer);
    tcase_add_test(tests, more_descriptors_than_one_message_takes_arrive);
}
