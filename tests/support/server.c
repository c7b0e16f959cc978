#include "tests/support/server.h"

#include "host/base/list.h"
#include "host/base/text.h"
#include "host/device/device.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

void pause_briefly(void) {
    usleep(2000);
}

int connect_to_server(void) {
    struct sockaddr_un address = {AF_UNIX, "socket"};
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0 || connect(connection, (struct sockaddr *)&address, sizeof address) == 0)
        return connection;
    close(connection);
    return -1;
}

static bool has_started(pid_t server) {
    ck_assert_msg(waitpid(server, NULL, WNOHANG) == 0, "%s", read_file("server.log", NULL));
    int connection = connect_to_server();
    return connection >= 0 && close(connection) == 0;
}

pid_t start_server(const char *flags) {
    const char *command = text_of("exec '%s' serve --socket socket --root . %s 2>server.log",
                                  built("bin/loader"), flags);
    unsetenv("NOTIFY_SOCKET");
    pid_t server = fork();
    ck_assert_int_ge(server, 0);
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
        _exit(127);
    }
    wait_until(has_started(server));
    ck_assert_int_eq(http("GET", "/healthz", NULL).status, 200);
    return server;
}

void stop_server(pid_t server) {
    int status;
    ck_assert_int_eq(kill(server, SIGTERM), 0);
    ck_assert_int_eq(waitpid(server, &status, 0), server);
    size_t size;
    const char *log = read_file("server.log", &size);
    ck_assert_msg(status == 0, "status %#x: %s", status, log + (size > 3000 ? size - 3000 : 0));
    ck_assert(!file_exists("socket"));
}

/* A server that has refused a request may have closed the connection already. */
void send_text(int connection, const char *text) {
    send(connection, text, strlen(text), MSG_NOSIGNAL);
}

int start_http(const char *method, const char *target, const char *body) {
    int connection = connect_to_server();
    ck_assert_int_ge(connection, 0);
    char header[1024];
    snprintf(header, sizeof header,
             "%s %s HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: %zu\r\n\r\n",
             method, target, body ? strlen(body) : 0);
    send_text(connection, header);
    if (body)
        send_text(connection, body);
    return connection;
}

http_answer finish_http(int connection) {
    enum { CHUNK = 65536 };
    static _Thread_local LDR_LIST(char) text;
    static _Thread_local json_t *json;
    ssize_t received = 0;
    text.count = 0;
    do {
        text.count += (size_t)received;
        if (!ldr_list_reserve(&text.items, &text.capacity, text.count + CHUNK + 1, 1))
            abort();
    } while ((received = read(connection, text.items + text.count, CHUNK)) > 0);
    close(connection);
    text.items[text.count] = '\0';
    const char *body = strstr(text.items, "\r\n\r\n");
    json_decref(json);
    json = body ? json_loads(body, 0, NULL) : NULL;
    int status = body ? (int)strtol(text.items + strlen("HTTP/1.1"), NULL, 10) : 0;
    return (http_answer){status, text.items, body ? body + 4 : "", json};
}

http_answer http(const char *method, const char *target, const char *body) {
    return finish_http(start_http(method, target, body));
}

http_answer put_model(const char *name, const char *path, const char *more) {
    char target[512], body[1024];
    snprintf(target, sizeof target, "/v1/models/%s", name);
    snprintf(body, sizeof body, "{\"path\": \"%s\"%s%s}", path, *more ? ", " : "", more);
    return http("PUT", target, body);
}

int64_t number_in(http_answer answer, const char *path) {
    return ldr_info_int(&(ldr_info){answer.json, NULL}, path, -1);
}

const char *text_in(http_answer answer, const char *path) {
    return ldr_info_text(&(ldr_info){answer.json, NULL}, path, "");
}

int64_t metric(const char *name) {
    char start[256];
    snprintf(start, sizeof start, "\nloader_%s ", name);
    const char *line = strstr(http("GET", "/metrics", NULL).body, start);
    return line ? strtoll(line + strlen(start), NULL, 10) : -1;
}

ldr_options *options_of(const char *options) {
    ldr_options *made;
    char words[1024], *rest;
    snprintf(words, sizeof words, "%s", options);
    assert_ok(ldr_options_new(&made, &test_error));
    for (char *key = strtok_r(words, " ", &rest); key; key = strtok_r(NULL, " ", &rest)) {
        char *equals = strchr(key, '=');
        *equals = '\0';
        assert_ok(ldr_options_set(made, key, equals + 1, &test_error));
    }
    return made;
}

ldr_status try_attach(const char *path, const char *options, ldr_weights **weights) {
    ldr_options *made = options_of(options);
    assert_ok(ldr_options_set(made, "server", "socket", &test_error));
    ldr_status status = ldr_attach(path, made, NULL, NULL, weights, &test_error);
    ldr_options_free(made);
    return status;
}

ldr_weights *attach(const char *path, const char *options) {
    ldr_weights *weights;
    assert_ok(try_attach(path, options, &weights));
    return weights;
}

uint64_t digest_of(const ldr_weights *weights) {
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    uint64_t digest = 0;
    bool readable = true;
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *tensor = ldr_tensors_at(tensors, i);
        void *copy = malloc(tensor->bytes + 1);
        readable &= ldr_device_read(tensor->device, tensor->data, copy, tensor->bytes, NULL) == 0;
        digest += (uint64_t)tensor->rank + (tensor->alias_of ? 1 << 20 : 0);
        digest = XXH64(tensor->name, strlen(tensor->name), digest);
        digest = XXH64(tensor->dtype, strlen(tensor->dtype), digest);
        digest = XXH64(tensor->shape, (size_t)tensor->ndim * sizeof(int64_t), digest);
        digest = XXH64(copy, tensor->bytes, digest);
        free(copy);
    }
    ck_assert(readable);
    return digest;
}

uint64_t expected_digest(const char *path, const char *options) {
    ldr_options *made = options_of(options);
    ldr_model *model;
    ldr_plan *plan;
    ldr_weights *weights;
    assert_ok(ldr_open(path, made, &model, &test_error));
    assert_ok(ldr_plan_new(model, &plan, &test_error));
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    uint64_t digest = digest_of(weights);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(made);
    return digest;
}

void write_small_model(const char *folder, uint64_t seed) {
    test_model model = SMALL_MODEL;
    model.seed = seed;
    ck_assert(write_model(folder, &model));
}

void write_sparse_model(const char *file, uint64_t bytes) {
    enum { HEADER = 248 };
    char start[8 + HEADER + 1] = {(char)HEADER};
    const char *header = text_of("{\"zeros\": {\"dtype\": \"U8\", \"shape\": [%" PRIu64
                                 "], \"data_offsets\": [0, %" PRIu64 "]}}",
                                 bytes, bytes);
    snprintf(start + 8, HEADER + 1, "%-*s", HEADER, header);
    write_bytes(file, start, 8 + HEADER);
    ck_assert_int_eq(truncate(file, (off_t)(8 + HEADER + bytes)), 0);
}

void write_small_adapter(const char *folder) {
    write_text(text_of("%s/adapter_config.json", folder),
               "{\"peft_type\": \"LORA\", \"r\": 1, \"lora_alpha\": 2}");
    const test_tensor factors[] = {
        {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", LDR_F32, 2, {1, 40}, NULL},
        {"base_model.model.model.layers.0.mlp.up_proj.lora_B.weight", LDR_F32, 2, {72, 1}, NULL}};
    ck_assert(write_safetensors(text_of("%s/adapter_model.safetensors", folder), factors, 2, 1));
}

int64_t check_attached(const char *path, const char *options) {
    ldr_weights *weights = attach(path, options);
    ck_assert_msg(digest_of(weights) == expected_digest(path, options), "%s %s", path, options);
    int64_t load = ldr_info_int(ldr_weights_info(weights), "server.load", -1);
    ldr_weights_free(weights);
    return load;
}
