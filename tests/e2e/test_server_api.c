/* The server's HTTP interface, its limits and its life as a daemon. */
#include "tests/support/server.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static void assert_refused(http_answer answer, int status, const char *words) {
    ck_assert_msg(answer.status == status, "expected %d: %.1000s", status, answer.text);
    assert_contains(text_in(answer, "error.message"), words);
}

static bool is_in_state(const char *name, const char *state) {
    return strcmp(text_in(http("GET", text_of("/v1/models/%s", name), NULL), "state"), state) == 0;
}

START_TEST(a_model_is_put_shown_and_deleted) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    http_answer answer =
        put_model("one", "m", "\"dtype\": \"fp32\", \"tp\": 2, \"device\": \"cpu\"");
    ck_assert_int_eq(answer.status, 200);
    ck_assert_str_eq(text_in(answer, "state"), "ready");

    answer = http("GET", "/v1/models/one", NULL);
    ck_assert_str_eq(text_in(answer, "tensors.0.name"), "embedding");
    ck_assert_str_eq(text_in(answer, "tensors.0.dtype"), "F32");
    ck_assert_int_eq(number_in(answer, "tensors.0.shape.0"), 51);
    ck_assert_str_eq(text_in(answer, "placement.devices.0.id"), "cpu");
    ck_assert_int_eq(number_in(answer, "report.model.layers"), 3);
    ck_assert_int_eq(number_in(answer, "clients"), 0);
    ck_assert_int_gt(number_in(answer, "progress.done"), 0);
    ck_assert_int_eq(number_in(answer, "progress.done"), number_in(answer, "progress.total"));
    ck_assert_str_eq(text_in(http("GET", "/v1/models", NULL), "models.0.name"), "one");

    ck_assert_int_eq(http("DELETE", "/v1/models/one", NULL).status, 200);
    assert_refused(http("GET", "/v1/models/one", NULL), 404, "no model named");
    assert_refused(http("DELETE", "/v1/models/one", NULL), 404, "no model named");
    ck_assert_int_eq(metric("memory_bytes{device=\"cpu\"}"), 0);
    stop_server(server);
}
END_TEST

START_TEST(a_put_need_not_wait_and_its_failure_is_kept) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    http_answer answer = put_model("good?wait=false", "m", "");
    ck_assert_int_eq(answer.status, 202);
    ck_assert_str_eq(text_in(answer, "state"), "loading");
    ck_assert_int_eq(put_model("bad?wait=false", "absent", "").status, 202);
    wait_until(is_in_state("good", "ready") && is_in_state("bad", "failed"));
    ck_assert_str_eq(text_in(http("GET", "/v1/models/bad", NULL), "error.code"), "not_found");
    ck_assert_int_eq(put_model("bad", "m", "").status, 200);
    ck_assert(is_in_state("bad", "ready"));
    stop_server(server);
}
END_TEST

START_TEST(a_name_is_replaced_only_by_a_load_that_succeeds) {
    write_small_model("a", 1);
    write_small_model("b", 2);
    pid_t server = start_server("");
    int64_t size = number_in(put_model("name", "a", "\"device\": \"cpu\""), "allocated");
    ck_assert_int_eq(put_model("name", "absent", "").status, 404);
    ck_assert_str_eq(text_in(http("GET", "/v1/models/name", NULL), "path"), "a");
    ck_assert_str_eq(text_in(put_model("name", "b", "\"device\": \"cpu\""), "path"), "b");
    ck_assert_int_eq(metric("memory_bytes{device=\"cpu\"}"), size);
    stop_server(server);
}
END_TEST

START_TEST(bad_requests_get_json_errors) {
    write_small_model("m", 1);
    write_small_model("cut", 1);
    ck_assert_int_eq(truncate("cut/model.safetensors", 5000), 0);
    pid_t server = start_server("");
    const char *target = "/v1/models/x";
    assert_refused(http("PUT", target, NULL), 400, "not JSON");
    assert_refused(http("PUT", target, "{\"path\": "), 400, "not JSON");
    assert_refused(http("PUT", target, "{\"path\": \"m\", \"path\": \"m\"}"), 400, "duplicate");
    assert_refused(http("PUT", target, "{\"path\": \"m\\u0000x\"}"), 400, "not JSON");
    assert_refused(http("PUT", target, "[1]"), 400, "\"path\"");
    assert_refused(http("PUT", target, "{\"path\": 7}"), 400, "\"path\"");
    assert_refused(put_model("x", "m", "\"dtype\": \"fp17\""), 400, "fp17");
    assert_refused(put_model("x", "m", "\"dtpye\": \"fp16\""), 400, "did you mean dtype");
    assert_refused(put_model("x", "m", "\"tp\": {}"), 400, "--tp");
    assert_refused(put_model("x", "m", "\"pinned\": 1"), 400, "true or false");
    assert_refused(put_model("x", "m", "\"force\": true"), 400, "not an option of a load");
    assert_refused(put_model("x?wait=soon", "m", ""), 400, "wait");
    assert_refused(put_model("x", "m", "\"device\": \"cuda:1000\""), 503, "cuda:1000");
    assert_refused(put_model("x", "absent", ""), 404, "absent");
    assert_refused(put_model("x", "cut", ""), 422, "truncated");
    assert_refused(http("GET", "/v2/models", NULL), 404, "no route");
    assert_refused(http("POST", "/v1/attach", "{\"path\": \"m\"}"), 426, "loader-attach/1");
    http_answer answer = http("POST", target, "{}");
    assert_refused(answer, 405, "takes");
    assert_contains(answer.text, "Allow: GET, PUT, DELETE");
    ck_assert_str_eq(text_in(http("GET", "/v1/models", NULL), "models.0.name"), "");

    int connection = connect_to_server();
    send_text(connection, "\x01\x02 nonsense\r\n\r\n");
    ck_assert_int_ne(finish_http(connection).status, 200);
    ck_assert_int_eq(put_model("x", "m", "").status, 200);
    stop_server(server);
}
END_TEST

START_TEST(clients_stay_inside_the_roots_and_name_no_code) {
    write_small_model("outside", 1);
    ck_assert(mkdir("root", 0777) == 0 && chdir("root") == 0);
    write_small_model("m", 1);
    ck_assert_int_eq(run_command("ln -s ../outside link && mkdir half && cp m/config.json half && "
                                 "ln -s ../../outside/model.safetensors half/")
                         .status,
                     0);
    write_text("settings.json", "{}");
    pid_t server = start_server("");
    const char *const escapes[] = {"../outside", "../absent", "link", "half"};
    for (size_t i = 0; i < LDR_COUNT(escapes); i++)
        assert_refused(put_model("x", escapes[i], ""), 403, "root");
    const char *const forbidden[] = {
        "\"lora\": \"../outside\"",
        "\"root\": \"..\"",
        "\"plugin-dir\": \"..\"",
        "\"plugin\": \"./mine.so\"",
        "\"plugin\": \"mine.so\"",
        "\"config\": \"settings.json\"",
        "\"config\": [\"settings.json\"]",
        "\"config\": {\"loader\": {\"root\": \"..\"}}",
        "\"config\": {\"loader\": {\"plugin\": \"a/mine\"}}",
        "\"config\": {\"loader\": {\"config\": \"settings.json\"}}",
        "\"config\": \"{loader: {config: 'settings.json'}}\"",
    };
    for (size_t i = 0; i < LDR_COUNT(forbidden); i++)
        ck_assert_msg(put_model("x", "m", forbidden[i]).status == 403, "%s", forbidden[i]);
    http_answer answer = put_model("x", "m", "\"config\": {\"fp16\": {\"enabled\": true}}");
    ck_assert_str_eq(text_in(answer, "tensors.0.dtype"), "F16");
    ldr_weights *weights;
    assert_fails(try_attach("../outside", "", &weights), LDR_ERROR_DENIED, "root");
    stop_server(server);
}
END_TEST

START_TEST(names_stay_text) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    ck_assert_str_eq(text_in(put_model("org/a%22%7D%5C%25s", "m", ""), "name"), "org/a\"}\\%s");
    ck_assert_int_eq(metric("model_clients{name=\"org/a\\\"}\\\\%s\"}"), 0);
    const char *const bad[] = {"", "a%0Ab", "a%00b", "a%1B", "%FF", text_of("%0201d", 0)};
    for (size_t i = 0; i < LDR_COUNT(bad); i++)
        assert_refused(put_model(bad[i], "m", ""), 400, "name");
    ck_assert_int_eq(put_model("x", "absent\\nloader: forged\\u001b[2J", "").status, 404);
    stop_server(server);
    const char *log = read_file("server.log", NULL);
    assert_contains(log, "loaded org/a\"}\\%s");
    ck_assert(!strstr(log, "\nloader: forged") && !strchr(log, '\033'));
}
END_TEST

START_TEST(oversized_requests_are_refused) {
    pid_t server = start_server("--max-request-bytes 2000");
    assert_refused(http("PUT", "/v1/models/x", text_of("%2001s", "{}")), 413, "2000 bytes");
    int connection = connect_to_server();
    send_text(connection, "PUT /v1/models/x HTTP/1.1\r\nHost: test\r\nConnection: close\r\n"
                          "Transfer-Encoding: chunked\r\n\r\n");
    send_text(connection, text_of("1000\r\n%4096s\r\n0\r\n\r\n", "{}"));
    assert_refused(finish_http(connection), 413, "2000 bytes");
    connection = connect_to_server();
    send_text(connection, text_of("GET /healthz HTTP/1.1\r\nLong: %0100000d\r\n\r\n", 0));
    ck_assert_int_ne(finish_http(connection).status, 200);
    stop_server(server);
}
END_TEST

START_TEST(stalled_requests_time_out_but_leases_do_not) {
    write_small_model("m", 1);
    pid_t server = start_server("--idle-timeout 1 --max-connections 3 --max-clients 1");
    ldr_weights *weights = attach("m", ""), *second;
    assert_fails(try_attach("m", "", &second), LDR_ERROR_IO, "--max-clients");
    wait_until(metric("connections") == 1);
    const char *const stalls[] = {
        "", "GET /heal", "PUT /v1/models/x HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{"};
    int stalled[LDR_COUNT(stalls)];
    for (size_t i = 0; i < LDR_COUNT(stalls); i++)
        send_text(stalled[i] = connect_to_server(), stalls[i]);
    assert_refused(http("GET", "/healthz", NULL), 503, "--max-connections");
    for (size_t i = 0; i < LDR_COUNT(stalls); i++)
        ck_assert_int_ne(finish_http(stalled[i]).status, 200);
    wait_until(metric("connections") == 1);
    ck_assert_int_eq(metric("clients"), 1);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

static http_answer ask_port(long port, const char *line) {
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    ck_assert_int_eq(connect(connection, (struct sockaddr *)&address, sizeof address), 0);
    send_text(connection, text_of("%s HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n", line));
    return finish_http(connection);
}

START_TEST(the_port_serves_only_monitoring) {
    pid_t server = start_server("--metrics-listen 127.0.0.1:0");
    const char *log = read_file("server.log", NULL);
    assert_contains(log, "on port ");
    long port = strtol(strstr(log, "on port ") + strlen("on port "), NULL, 10);
    ck_assert_int_eq(ask_port(port, "GET /healthz").status, 200);
    assert_contains(ask_port(port, "GET /metrics").body, "# TYPE loader_loads_total counter\n");
    const char *const others[] = {"GET /v1/models", "PUT /v1/models/x", "DELETE /v1/models/x",
                                  "POST /v1/attach", "POST /v1/plugins/rescan"};
    for (size_t i = 0; i < LDR_COUNT(others); i++)
        assert_refused(ask_port(port, others[i]), 404, "no route");
    stop_server(server);
}
END_TEST

START_TEST(the_socket_is_private_and_a_stale_one_is_replaced) {
    umask(0);
    pid_t server = start_server("");
    struct stat file;
    ck_assert(stat("socket", &file) == 0 && (file.st_mode & 0777) == 0600);
    command_result second = run_command("loader serve --socket socket --root .");
    ck_assert_int_eq(second.status, 1);
    assert_contains(second.err, "already running");
    ck_assert_int_eq(http("GET", "/healthz", NULL).status, 200);

    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    ck_assert(file_exists("socket"));
    server = start_server("--socket-mode 660");
    ck_assert(stat("socket", &file) == 0 && (file.st_mode & 0777) == 0660);
    stop_server(server);

    write_text("socket", "precious");
    assert_contains(run_command("loader serve --socket socket --root .").err, "not a socket");
    ck_assert_str_eq(read_file("socket", NULL), "precious");
}
END_TEST

START_TEST(wrong_settings_stop_the_start) {
    const char *const cases[][2] = {
        {"--root .", "--socket"},
        {"--socket s", "--root"},
        {"--socket s --root absent", "absent"},
        {"--socket s --root . --max-loads 0", "max_loads"},
        {"--socket s --root . --metrics-listen 127.0.0.1:70000", "port"},
        {"--socket s --root . --dtype fp16", "dtype"},
        {"--socket s --root . --config '{loader: {serve: {sockets: 1}}}'", "sockets"},
        {"--socket s --root . --config '{loader: {serve: {preload: {a: 1}}}}'", "preload.a"},
        {text_of("--root . --socket %0200d", 0), "107"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        command_result result = run_command("loader serve %s", cases[i][0]);
        ck_assert_msg(result.status == 2, "%s: %d: %s", cases[i][0], result.status, result.err);
        assert_contains(result.err, cases[i][1]);
        ck_assert(!file_exists("s"));
    }
}
END_TEST

START_TEST(models_are_preloaded) {
    write_small_model("m", 1);
    write_text("serve.hjson", "loader: {serve: {preload: {\n"
                              "kept: {path: 'm', pinned: true, dtype: 'fp16'}\n"
                              "lost: {path: 'absent'}}}}");
    pid_t server = start_server("--config serve.hjson");
    wait_until(is_in_state("kept", "ready") && is_in_state("lost", "failed"));
    ck_assert_int_eq(number_in(http("GET", "/v1/models/kept", NULL), "pinned"), 1);
    ldr_weights *weights = attach("m", "dtype=half");
    ck_assert_str_eq(ldr_info_text(ldr_weights_info(weights), "server.name", ""), "kept");
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

START_TEST(the_service_manager_is_told) {
    struct sockaddr_un address = {AF_UNIX, "notify"};
    int manager = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    ck_assert_int_eq(bind(manager, (struct sockaddr *)&address, sizeof address), 0);
    ck_assert_int_eq(run_command("NOTIFY_SOCKET=notify loader serve --socket socket --root . & "
                                 "while [ ! -S socket ] && kill -0 $!; do sleep 0.01; done; "
                                 "kill $!; wait $!")
                         .status,
                     0);
    char ready[16] = "", stopping[16] = "";
    recv(manager, ready, sizeof ready - 1, MSG_DONTWAIT);
    recv(manager, stopping, sizeof stopping - 1, MSG_DONTWAIT);
    ck_assert_str_eq(ready, "READY=1");
    ck_assert_str_eq(stopping, "STOPPING=1");
}
END_TEST

/* Every operation that the description lists is one that the server has. */
START_TEST(the_description_matches_the_routes) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    json_t *description = json_load_file(TEST_SOURCE_DIR "/docs/openapi.json", 0, NULL);
    const char *path, *method;
    json_t *operations, *operation;
    int count = 0;
    json_object_foreach(json_object_get(description, "paths"), path, operations) {
        json_object_foreach(operations, method, operation) {
            if (!json_is_object(operation))
                continue;
            char *verb = text_of("%s", method);
            for (char *letter = verb; *letter; letter++)
                *letter = (char)(*letter - 'a' + 'A');
            put_model("x", "m", "");
            int status = http(verb, strchr(path, '{') ? "/v1/models/x" : path,
                              verb[0] == 'P' ? "{\"path\": \"m\"}" : NULL)
                             .status;
            ck_assert_msg(status != 404 && ldr_json_at(operation, text_of("responses.%d", status)),
                          "%s %s gave %d", verb, path, status);
            count++;
        }
    }
    ck_assert_int_eq(count, 10);
    json_decref(description);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_model_is_put_shown_and_deleted);
    tcase_add_test(tests, a_put_need_not_wait_and_its_failure_is_kept);
    tcase_add_test(tests, a_name_is_replaced_only_by_a_load_that_succeeds);
    tcase_add_test(tests, bad_requests_get_json_errors);
    tcase_add_test(tests, clients_stay_inside_the_roots_and_name_no_code);
    tcase_add_test(tests, names_stay_text);
    tcase_add_test(tests, oversized_requests_are_refused);
    tcase_add_test(tests, stalled_requests_time_out_but_leases_do_not);
    tcase_add_test(tests, the_port_serves_only_monitoring);
    tcase_add_test(tests, the_socket_is_private_and_a_stale_one_is_replaced);
    tcase_add_test(tests, wrong_settings_stop_the_start);
    tcase_add_test(tests, models_are_preloaded);
    tcase_add_test(tests, the_service_manager_is_told);
    tcase_add_test(tests, the_description_matches_the_routes);
}
