/* What clients of a server get, which of them share a load, and who makes room for whom. */
#include "tests/support/server.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int64_t load_of(const ldr_weights *weights) {
    return ldr_info_int(ldr_weights_info(weights), "server.load", -1);
}

static bool is_resident(const char *name) {
    return http("GET", text_of("/v1/models/%s", name), NULL).status == 200;
}

START_TEST(attached_weights_equal_loaded_ones) {
    test_model tied = SMALL_MODEL;
    tied.tied = tied.biases = true;
    ck_assert(write_model("m", &tied));
    test_tensor odd[] = {{"empty", LDR_F32, 2, {0, 3}, NULL}, {"scalar", LDR_F32, 0, {0}, NULL}};
    ck_assert(write_safetensors("odd.safetensors", odd, 2, 1));
    ck_assert(write_safetensors("empty.safetensors", odd, 1, 1));
    pid_t server = start_server("");
    const char *const options[] = {"",           "layout=hf",        "layout=raw",
                                   "dtype=fp32", "tp=2 pp=3 rank=5", "tp=4 pp=2 device=cpu"};
    for (size_t i = 0; i < LDR_COUNT(options); i++)
        ck_assert_int_eq(check_attached("m", options[i]), i + 1);
    check_attached("odd.safetensors", "layout=raw");
    check_attached("empty.safetensors", "layout=raw");
    stop_server(server);
}
END_TEST

START_TEST(requests_that_agree_share_a_load) {
    write_small_model("m", 1);
    ck_assert_int_eq(symlink("m", "link"), 0);
    pid_t server = start_server("");
    int puts[6];
    for (size_t i = 0; i < LDR_COUNT(puts); i++)
        puts[i] = start_http("PUT", text_of("/v1/models/%zu", i / 2),
                             "{\"path\": \"m\", \"dtype\": \"half\"}");
    for (size_t i = 0; i < LDR_COUNT(puts); i++)
        ck_assert_int_eq(number_in(finish_http(puts[i]), "load"), 1);
    ck_assert_int_eq(check_attached("m", "dtype=FP16 io=buffered threads=1"), 1);
    ck_assert_int_eq(check_attached("link/", "dtype=fp16 allow_overflow=true allow_unused=true"),
                     1);
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 1);
    http("DELETE", "/v1/models/0", NULL);
    ck_assert_int_eq(check_attached("m", "dtype=fp16"), 1);

    write_small_model("new", 2);
    ck_assert_int_eq(run_command("mv new/model.safetensors m/").status, 0);
    ck_assert_int_eq(check_attached("m", "dtype=fp16"), 2);
    stop_server(server);
}
END_TEST

START_TEST(a_hub_name_shares_the_load_of_its_snapshot) {
    ck_assert_int_eq(run_command("mkdir -p hub/models--org--name/snapshots").status, 0);
    write_small_model("hub/models--org--name/snapshots/abc", 1);
    write_small_model("hub/models--org--name/snapshots/def", 2);
    write_text("hub/models--org--name/refs/main", "abc");
    setenv("HF_HUB_CACHE", "hub", 1);
    pid_t server = start_server("");
    ck_assert_int_eq(check_attached("org/name", ""), 1);
    ck_assert_int_eq(http("GET", "/v1/models/name-1", NULL).status, 200);
    ck_assert_int_eq(number_in(put_model("named", "org/name", ""), "load"), 1);
    write_text("hub/models--org--name/refs/main", "def");
    ck_assert_int_eq(number_in(put_model("named", "org/name", ""), "load"), 2);
    stop_server(server);
}
END_TEST

START_TEST(a_clients_writes_are_its_own) {
    write_small_model("m", 1);
    pid_t server = start_server("");
    ldr_weights *writer = attach("m", "device=cpu"), *reader = attach("m", "device=cpu");
    const ldr_tensor *tensor = ldr_tensors_at(ldr_weights_tensors(writer), 0);
    memset(tensor->data, 0x55, tensor->bytes);
    ck_assert(digest_of(writer) != digest_of(reader));
    ck_assert(digest_of(reader) == expected_digest("m", ""));
    ck_assert_int_eq(check_attached("m", "device=cpu"), load_of(writer));
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(reader), "bytes_read", -1), 0);
    ck_assert_int_gt(ldr_info_int(ldr_weights_info(writer), "bytes_read", -1), 0);
    ldr_weights_free(writer);
    ldr_weights_free(reader);
    stop_server(server);
}
END_TEST

static void write_overflowing_model(void) {
    static const float values[] = {1, 1e30F};
    test_tensor spike = {"spike", LDR_F32, 1, {2}, values};
    ck_assert(write_safetensors("spike.safetensors", &spike, 1, 1));
}

START_TEST(overflowed_weights_go_only_to_those_who_allow_them) {
    write_overflowing_model();
    pid_t server = start_server("");
    const char *start =
        "{\"path\": \"spike.safetensors\", \"layout\": \"raw\", \"dtype\": \"fp16\"";
    for (int round = 0; round < 10; round++) {
        int puts[4];
        for (int i = 0; i < 4; i++)
            puts[i] = start_http(
                "PUT", text_of("/v1/models/%d", i),
                text_of("%s, \"allow_overflow\": %s}", start, (i + round) % 2 ? "true" : "false"));
        for (int i = 0; i < 4; i++) {
            http_answer answer = finish_http(puts[i]);
            ck_assert_int_eq(answer.status, (i + round) % 2 ? 200 : 422);
            assert_contains(text_in(answer, answer.status == 200 ? "warnings.0" : "error.message"),
                            "spike");
        }
        ldr_weights *weights;
        assert_fails(try_attach("spike.safetensors", "layout=raw dtype=fp16", &weights),
                     LDR_ERROR_MODEL, "spike");
        for (int i = 0; i < 4; i++)
            http("DELETE", text_of("/v1/models/%d", i), NULL);
    }
    stop_server(server);
}
END_TEST

static void assert_same_through_server(const char *environment, const char *arguments) {
    command_result alone = run_command("cd work && rm -rf out alone && %s loader %s; status=$?; "
                                       "mkdir -p out && mv out alone; exit $status",
                                       environment, arguments);
    /* The second time, the load is shared. */
    for (int time = 0; time < 2; time++) {
        command_result served = run_command(
            "cd work && rm -rf out && %s loader %s --server ../socket", environment, arguments);
        ck_assert_msg(served.status == alone.status && strcmp(served.err, alone.err) == 0,
                      "%s:\n%d %s\n%d %s", arguments, alone.status, alone.err, served.status,
                      served.err);
        command_result files = run_command("cd work && mkdir -p out && diff -r alone out");
        ck_assert_msg(files.status == 0, "%s: %s", arguments, files.out);
    }
}

START_TEST(messages_statuses_and_files_are_the_same_through_a_server) {
    ck_assert(mkdir("work", 0777) == 0 && chdir("work") == 0);
    write_small_model("m", 1);
    write_text("m/tokenizer.json", "{}");
    write_small_model("cut", 1);
    ck_assert_int_eq(truncate("cut/model.safetensors", 5000), 0);
    write_text("hub/models--org--name/refs/main", "abc");
    ck_assert_int_eq(run_command("mkdir hub/models--org--name/snapshots && "
                                 "cp -r m hub/models--org--name/snapshots/abc")
                         .status,
                     0);
    write_text("twin/tokenizer.json", "{\"another\": true}");
    ck_assert_int_eq(run_command("ln m/config.json m/model.safetensors twin").status, 0);
    write_overflowing_model();
    ck_assert_int_eq(chdir(".."), 0);
    pid_t server = start_server("");
    const char *const cases[][2] = {
        {"", "export m --out out --layout hf --max-shard-size 40KB"},
        {"", "export m --out out --tp 4 --pp 2"},
        {"", "export m --out out/model --format paddle --tp 2"},
        {"", "export m --out out/model --format paddle --pp 3 --rank 1"},
        {"", "export twin --out out --layout hf"},
        {"", "export m --out m --layout hf --force"},
        {"", "export m --out out --config '{bf16: {enabled: true}, fp16: {enabled: true}}'"},
        {"RANK=3 WORLD_SIZE=4", "export m --out out --tp 2"},
        {"HF_HUB_CACHE=hub", "export org/name --out out"},
        {"", "export spike.safetensors --out out --dtype fp16 --allow-overflow"},
        {"", "export spike.safetensors --out out --dtype fp16"},
        {"", "cut"},
        {"", "absent"},
        {"", "m --lora absent"},
        {"", "m --tp 3"},
        {"", "m --plugin nonesuch"},
        {"", "m --max-memory cpu=1KB"},
        {"", "m --device cuda:99"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++)
        assert_same_through_server(cases[i][0], cases[i][1]);
    stop_server(server);
    command_result result = run_command("loader work/m --server socket");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "loader serve");
}
END_TEST

/* A plugin of another name, made from one that is built: the names have the same length. */
static void write_new_plugin(const char *path) {
    size_t size;
    char *bytes = read_file(built("lib/loader/plugins/llama.so"), &size);
    for (char *at = bytes; (at = memmem(at, size - (size_t)(at - bytes), "llama", sizeof "llama"));)
        memcpy(at, "camel", sizeof "camel");
    write_bytes(path, bytes, size);
}

START_TEST(a_new_plugin_needs_no_restart) {
    write_small_model("m", 1);
    ck_assert_int_eq(mkdir("plugins", 0777), 0);
    pid_t server = start_server("--plugin-dir plugins");
    ldr_weights *weights = attach("m", "plugin=llama");
    ck_assert_int_eq(put_model("new", "m", "\"plugin\": \"camel\"").status, 400);
    write_new_plugin("plugins/camel.so");
    write_text("plugins/broken.so", "not a plugin");
    assert_contains(http("POST", "/v1/plugins/rescan", NULL).body, "camel.so");
    assert_contains(http("GET", "/v1/plugins", NULL).body, "broken.so");
    http_answer answer = put_model("new", "m", "\"plugin\": \"camel\"");
    ck_assert_msg(strcmp(text_in(answer, "report.plugin"), "camel") == 0, "%s", answer.body);
    ck_assert_int_eq(check_attached("m", "plugin=llama"), load_of(weights));
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

/* Starts a server with room for `count` of the small models a, b, c and d. Gives one's size. */
static int64_t start_with_room_for(int count, pid_t *server) {
    for (int i = 0; i < 4; i++)
        write_small_model(text_of("%c", 'a' + i), (uint64_t)i + 1);
    *server = start_server("--device cpu");
    int64_t size = number_in(put_model("a", "a", ""), "allocated");
    stop_server(*server);
    *server = start_server(text_of("--max-memory cpu=%" PRId64, size * count + size / 100));
    return size;
}

START_TEST(the_least_recently_used_idle_model_is_evicted) {
    pid_t server;
    int64_t size = start_with_room_for(3, &server);
    ck_assert_int_eq(put_model("a", "a", "").status, 200);
    ck_assert_int_eq(put_model("b", "b", "").status, 200);
    ck_assert_int_eq(put_model("c", "c", "").status, 200);
    check_attached("a", "");
    ck_assert_int_eq(put_model("d", "d", "").status, 200);
    ck_assert(is_resident("a") && !is_resident("b") && is_resident("c") && is_resident("d"));
    ck_assert_int_eq(metric("memory_bytes{device=\"cpu\"}"), 3 * size);

    write_sparse_model("large.safetensors", 4 * (uint64_t)size);
    ck_assert_int_eq(put_model("large", "large.safetensors", "").status, 507);
    ck_assert_int_eq(metric("evictions_total"), 1);
    stop_server(server);
}
END_TEST

START_TEST(attached_and_pinned_models_keep_their_room) {
    pid_t server;
    int64_t size = start_with_room_for(2, &server);
    ck_assert_int_eq(put_model("a", "a", "\"pinned\": true").status, 200);
    ck_assert_int_eq(put_model("b", "b", "").status, 200);
    ldr_weights *weights = attach("b", ""), *refused;
    http_answer answer = put_model("c", "c", "");
    ck_assert_int_eq(answer.status, 507);
    assert_contains(text_in(answer, "error.message"), "of its budget of");
    assert_fails(try_attach("c", "max_memory=cpu=1GiB", &refused), LDR_ERROR_MEMORY, "it needs");

    ck_assert_int_eq(number_in(http("DELETE", "/v1/models/b", NULL), "clients"), 1);
    answer = http("GET", "/v1/models", NULL);
    ck_assert_int_eq(number_in(answer, "unloaded.0.client_pids.0"), getpid());
    ck_assert_int_eq(number_in(answer, "devices.0.allocated"), 2 * size);
    ck_assert_int_eq(put_model("c", "c", "").status, 507);
    ck_assert(digest_of(weights) == expected_digest("b", ""));
    ldr_weights_free(weights);
    ck_assert_int_eq(put_model("c", "c", "").status, 200);
    ck_assert_int_eq(metric("evictions_total"), 0);
    stop_server(server);
}
END_TEST

START_TEST(loads_at_once_do_not_count_on_the_same_room) {
    pid_t server;
    start_with_room_for(2, &server);
    int puts[4], loaded = 0;
    for (int i = 0; i < 4; i++)
        puts[i] = start_http("PUT", text_of("/v1/models/%c", 'a' + i),
                             text_of("{\"path\": \"%c\", \"pinned\": true}", 'a' + i));
    for (int i = 0; i < 4; i++)
        loaded += finish_http(puts[i]).status == 200;
    ck_assert_int_eq(loaded, 2);
    ck_assert_int_eq(metric("loads_total{result=\"refused\"}"), 2);
    stop_server(server);
}
END_TEST

START_TEST(the_number_of_models_is_limited) {
    write_small_model("m", 1);
    pid_t server = start_server("--max-models 2");
    ck_assert_int_eq(put_model("a", "m", "\"pinned\": true").status, 200);
    ck_assert_int_eq(put_model("b", "m", "\"layout\": \"hf\"").status, 200);
    ldr_weights *weights = attach("m", "layout=raw");
    ck_assert(is_resident("a") && !is_resident("b"));
    assert_contains(text_in(put_model("c", "m", ""), "error.message"), "--max-models");
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, attached_weights_equal_loaded_ones);
    tcase_add_test(tests, requests_that_agree_share_a_load);
    tcase_add_test(tests, a_hub_name_shares_the_load_of_its_snapshot);
    tcase_add_test(tests, a_clients_writes_are_its_own);
    tcase_add_test(tests, overflowed_weights_go_only_to_those_who_allow_them);
    tcase_add_test(tests, messages_statuses_and_files_are_the_same_through_a_server);
    tcase_add_test(tests, a_new_plugin_needs_no_restart);
    tcase_add_test(tests, the_least_recently_used_idle_model_is_evicted);
    tcase_add_test(tests, attached_and_pinned_models_keep_their_room);
    tcase_add_test(tests, loads_at_once_do_not_count_on_the_same_room);
    tcase_add_test(tests, the_number_of_models_is_limited);
}
