/* Each kind of URL gives what the disk gives, and fetches little more than it keeps. */
#include "tests/support/pickles.h"
#include "tests/support/quantised.h"
#include "tests/support/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void write_torch(const char *path, int flags) {
    torch_writer writer = {0};
    PUT(&writer.object, "}(");
    for (int i = 0; i < 40; i++) {
        pickle_text(&writer.object, text_of("w%d", i));
        pickle_matrix(&writer, 30 + i, 100, NULL);
    }
    PUT(&writer.object, "u");
    save_torch(&writer, path, flags);
}

static void put_text(byte_buffer *out, const char *text) {
    put_number(out, strlen(text), 8);
    put_bytes(out, text, strlen(text));
}

static void put_key(byte_buffer *out, const char *key, int value) {
    put_text(out, key);
    put_number(out, 4, 4); /* uint32 */
    put_number(out, (uint64_t)value, 4);
}

/* One tensor of Q8_0, after a list as long as a small vocabulary, which takes several requests. */
static void write_gguf_part(const char *path, int part, int parts) {
    enum { WORDS = 20000, ROWS = 100, BLOCK_BYTES = 34 };
    byte_buffer out = {0};
    PUT(&out, "GGUF\3\0\0\0");
    put_number(&out, 1, 8);
    put_number(&out, 4, 8);
    put_key(&out, "split.no", part);
    put_key(&out, "split.count", parts);
    put_key(&out, "split.tensors.count", parts);
    put_text(&out, "tokenizer.ggml.tokens");
    PUT(&out, "\x09\0\0\0\x08\0\0\0"); /* an array of strings */
    put_number(&out, WORDS, 8);
    for (int i = 0; i < WORDS; i++)
        put_text(&out, "word");
    put_text(&out, text_of("w%d", part));
    put_number(&out, 2, 4);
    put_number(&out, 32, 8);
    put_number(&out, ROWS, 8);
    put_number(&out, 8, 4);
    put_number(&out, 0, 8);
    while (out.count % 32)
        PUT(&out, "\0");
    for (uint64_t i = 0, state = (uint64_t)part; i < (uint64_t)ROWS * BLOCK_BYTES; i++)
        put_number(&out, random_next(&state) % 64, 1);
    write_bytes(path, out.items, out.count);
    free(out.items);
}

START_TEST(gguf_files_give_the_bytes_on_disk) {
    const origin *server = start_services(NULL);
    ck_assert(mkdir("m", 0777) == 0 && mkdir("m/one", 0777) == 0);
    write_gguf_part("m/one/model.gguf", 0, 1);
    for (int part = 0; part < 3; part++)
        write_gguf_part(text_of("m/net-%05d-of-00003.gguf", part + 1), part, 3);
    /* The last needs a listing. */
    static const char *const paths[] = {"m/one", "m/one/model.gguf", "m/net-00001-of-00003.gguf",
                                        "m/net-00003-of-00003.gguf", "m"};
    for (size_t i = 0; i < LDR_COUNT(paths) - (_i == BY_HTTP); i++) {
        assert_loads_as(url_of(server, _i, paths[i]), paths[i], "layout=raw");
        assert_loads_as(url_of(server, _i, paths[i]), paths[i], "layout=raw dequantize=true");
    }
    ck_assert(remove("m/net-00002-of-00003.gguf") == 0);
    assert_fails(load_status(url_of(server, _i, paths[2]), "layout=raw"), LDR_ERROR_NOT_FOUND,
                 "missing: net-00002-of-00003.gguf");
}
END_TEST

START_TEST(every_format_gives_the_bytes_on_disk) {
    const origin *server = start_services(NULL);
    static const char *const folders[] = {"m",          "m/zip",  "m/legacy",
                                          "m/deflated", "m/zero", "m/zero/step"};
    for (size_t i = 0; i < LDR_COUNT(folders); i++)
        ck_assert(mkdir(folders[i], 0777) == 0);
    write_small_model("m/single", 1);
    write_larger_model("m/sharded", 2);
    write_torch("m/zip/pytorch_model.bin", 0);
    write_torch("m/legacy/pytorch_model.bin", TORCH_LEGACY);
    write_torch("m/deflated/pytorch_model.bin", TORCH_DEFLATED | TORCH_ZIP64);
    save_zero("m/zero/step", 3, 11, 0);
    write_text("m/zero/latest", "step\n");
    export_to("m/single", "tp=4 pp=3", "m/ranks");
    export_to("m/single", "tp=2 format=paddle", "m/paddle/");
    export_to("m/single", "tp=2 format=paddle", "m/prefixed/mine");
    static const char *const loads[][2] = {
        {"m/single", ""},
        {"m/single/", "layout=hf dtype=fp32"},
        {"m/single/model.safetensors", "tp=2"},
        {"m/sharded", "layout=raw"},
        {"m/sharded", "tp=4 pp=2 rank=5"},
        {"m/sharded/model.safetensors.index.json", "dtype=fp16 threads=1"},
        {"m/zip", "layout=raw"},
        {"m/legacy", "layout=raw"},
        {"m/deflated", "layout=raw"},
        {"m/zero", "layout=raw"},
        {"m/ranks", "tp=2"},
        {"m/ranks/rank-00001.safetensors", ""},
        {"m/paddle", ""},
        {"m/prefixed/mine", ""},
        {"m/prefixed/mine_dist1.pdparams", ""},
    };
    for (size_t i = 0; i < LDR_COUNT(loads); i++)
        assert_loads_as(url_of(server, _i, loads[i][0]), loads[i][0], loads[i][1]);
}
END_TEST

START_TEST(quantised_folders_give_the_bytes_on_disk) {
    const origin *server = start_services(NULL);
    write_quantised((test_encoding)_i, &QUANTISED_MODEL, NULL);
    static const char *const settings[] = {"layout=hf", "dequantize=true tp=2", "pp=2 rank=1"};
    for (int kind = 0; kind < URL_KINDS; kind++)
        for (size_t i = 0; i < LDR_COUNT(settings); i++)
            assert_loads_as(url_of(server, kind, "model"), "model", settings[i]);
}
END_TEST

START_TEST(an_adapter_may_be_a_url) {
    const origin *server = start_services(NULL);
    write_small_model("m", 1);
    write_small_adapter("a");
    const char *settings = text_of("lora=%s", url_of(server, _i, "a"));
    assert_same_weights(load_on_host("m", "lora=a"), load_on_host("m", settings));
    assert_same_weights(load_on_host("m", "lora=a"),
                        load_on_host(url_of(server, (_i + 1) % URL_KINDS, "m"), settings));
}
END_TEST

START_TEST(every_command_takes_a_url) {
    const origin *server = start_services(NULL);
    write_small_model("m", 1);
    write_text("m/tokenizer.json", "{\"version\": 1}");
    const char *url = url_of(server, _i, "m");
    ck_assert_str_eq(run_command("loader summary %s | tail -n +2", url).out,
                     run_command("loader summary m | tail -n +2").out);
    assert_contains(run_command("loader plan %s --max-memory cpu=1GiB", url).out, " fits");
    assert_contains(run_command("loader plan %s --max-memory cpu=1KiB", url).err, "not fit");
    assert_contains(run_command("loader verify %s", url).out, "Verified");
    assert_contains(run_command("loader %s --device cpu --profile", url).out,
                    "requests, 0 retried");
    /* Ranks that are exported apart make one set only if their fingerprints agree. */
    for (int rank = 0; rank < 2; rank++)
        export_to(url, text_of("tp=2 rank=%d", rank), "ranks");
    assert_loads_as("ranks", "m", "");
    export_to(url, "layout=hf", "copy");
    assert_loads_as("copy", "m", "");
    ck_assert_str_eq(read_file("copy/tokenizer.json", NULL), "{\"version\": 1}");
}
END_TEST

START_TEST(a_plan_fetches_headers_and_a_stage_its_share) {
    origin *server = start_services(NULL);
    write_larger_model("m", 1);
    const char *url = url_of(server, _i, "m");
    ldr_plan *plan;
    assert_ok(try_plan(url, "device=cpu pp=4 rank=1 cache=true", &plan));
    uint64_t kept = (uint64_t)ldr_info_int(ldr_plan_info(plan), "bytes", 0);
    ldr_plan_free(plan);
    ck_assert_uint_lt(server->sent, 4 * 32768);
    server->sent = 0;
    ldr_weights *weights = load_on_host(url, "pp=4 rank=1");
    ck_assert_uint_ge(server->sent, kept);
    ck_assert_uint_lt(server->sent, kept + kept / 50 + 3 * 32768);
    ck_assert_int_ge(ldr_info_int(ldr_weights_info(weights), "profile.network.bytes", 0), kept);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(requests_are_few) {
    origin *server = start_services(NULL);
    write_larger_model("m", 1);
    /* The revision; the configuration; the index and each shard's header, in two parts at most;
     * and a request for each shard's weights. */
    ldr_weights *weights = load_on_host("hf://org/m", "threads=1 shareable=true");
    ck_assert_int_le(server->requests, 1 + 1 + 2 * 4 + 3);
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(weights), "profile.network.requests", 0),
                     server->requests);
    ck_assert_int_le(server->connections, 3 + 1);
    ldr_weights_free(weights);
    /* A split by columns wants a part of every row: 4096 of them here. */
    server->requests = 0;
    ldr_weights_free(load_on_host("hf://org/m", "tp=8 rank=3"));
    ck_assert_int_lt(server->requests, 100);
}
END_TEST

static void note_longest_range(origin_exchange *exchange) {
    int length = exchange->ranged ? (int)(exchange->last - exchange->first) : 0;
    for (int longest = 0; longest < length;)
        if (atomic_compare_exchange_strong(&exchange->origin->stage, &longest, length))
            break;
}

/* Whole chunks of 4 MiB would make 8 and 2. */
START_TEST(connections_take_equal_shares) {
    const origin *server = start_services(note_longest_range);
    ck_assert(write_safetensors("w.safetensors",
                                &(test_tensor){"w", LDR_F32, 2, {10240, 256}, NULL}, 1, 1));
    assert_loads_as(url_of(server, BY_HTTP, "w.safetensors"), "w.safetensors",
                    "layout=raw threads=2");
    ck_assert_int_gt(server->stage, 4 << 20);
    ck_assert_int_lt(server->stage, (5 << 20) + (512 << 10));
}
END_TEST

START_TEST(names_that_need_escaping) {
    const origin *server = start_services(NULL);
    ck_assert(mkdir("m", 0777) == 0);
    write_small_model("m/a b+c&d=%41\xC3\xA9#?", 1);
    const char *spelled =
        _i == BY_HTTP ? "m/a b+c&d=%2541\xC3\xA9%23%3F" : "m/a b+c&d=%41\xC3\xA9#?";
    assert_loads_as(url_of(server, _i, spelled), "m/a b+c&d=%41\xC3\xA9#?", "");

    ck_assert(write_safetensors("m/1 %20?#.safetensors", &(test_tensor){"w", LDR_F32, 1, {5}, NULL},
                                1, 1));
    write_text("m/model.safetensors.index.json",
               "{\"weight_map\": {\"w\": \"1 %20?#.safetensors\"}}");
    assert_loads_as(url_of(server, _i, "m"), "m", "layout=raw");
}
END_TEST

START_TEST(what_is_missing_is_named) {
    const origin *server = start_services(NULL);
    write_larger_model("m", 1);
    assert_fails(load_status(url_of(server, _i, "m/other"), ""), LDR_ERROR_NOT_FOUND, "/other");
    assert_contains(test_error.message, "missing");
    ck_assert(remove("m/model-00002-of-00003.safetensors") == 0);
    assert_fails(load_status(url_of(server, _i, "m"), ""), LDR_ERROR_NOT_FOUND,
                 "1 of its 3 shards is missing: model-00002-of-00003.safetensors");
    write_text("m/model-00002-of-00003.safetensors", "");
    assert_fails(load_status(url_of(server, _i, "m"), ""), LDR_ERROR_MODEL, "is empty");
    assert_fails(load_status(url_of(server, _i, "m/../m"), ""), LDR_ERROR_USAGE, "\"..\"");
}
END_TEST

static void serve_index_page(origin_exchange *exchange) {
    if (!strcmp(exchange->path, "/m"))
        answer_with(exchange, 301, "", "Location: /m/\r\n");
    else if (!strcmp(exchange->path, "/m/"))
        answer_with(
            exchange, 200,
            "<a href=\"../\">up</a> <a href=\"?C=N\">sort</a> <a href=\"my%20net.safetensors\">",
            "Content-Type: text/html\r\n");
    else if (!strstr(exchange->path, "my net"))
        answer_with(exchange, 200, "<html>Our front page", "Content-Type: text/html\r\n");
}

START_TEST(an_index_page_lists_a_folder) {
    const origin *server = start_services(serve_index_page);
    write_small_model("m", 1);
    ck_assert(rename("m/model.safetensors", "m/my net.safetensors") == 0);
    assert_loads_as(url_of(server, BY_HTTP, "m"), "m", "layout=raw");
    assert_fails(load_status(url_of(server, BY_HTTP, "blob/model.safetensors"), "layout=raw"),
                 LDR_ERROR_MODEL, "web page");
}
END_TEST

static void send_to_a_login_page(origin_exchange *exchange) {
    if (!strcmp(exchange->path, "/m/"))
        answer_with(exchange, 302, "", "Location: ftp://127.0.0.1/login\r\n");
}

START_TEST(a_folder_needs_no_index_page) {
    const origin *server = start_services(send_to_a_login_page);
    write_small_model("m", 1);
    assert_loads_as(url_of(server, BY_HTTP, "m"), "m", "threads=1");
    /* The probe, which holds the header; the weights; and the check that they did not change. */
    ck_assert_str_eq(run_command("grep -c 'GET /m/model.safetensors ' %s", server->log).out, "3\n");
}
END_TEST

static void count_at_once(origin_exchange *exchange) {
    static atomic_int waiting;
    exchange->old = true;
    if (++waiting > 5)
        exchange->origin->stage = 1;
    usleep(5000);
    waiting--;
}

/* Python's http.server drops the connections that do not fit its queue of five. */
START_TEST(an_old_server_gets_few_requests_at_once) {
    const origin *server = start_services(count_at_once);
    write_small_model("m", 1);
    assert_loads_as(url_of(server, BY_HTTP, "m"), "m", "");
    ck_assert_int_gt(server->requests, 20);
    ck_assert_int_eq(server->stage, 0);
}
END_TEST

START_TEST(what_is_nearly_a_url_is_put_right) {
    const origin *proxy = start_services(NULL);
    setenv("https_proxy", proxy->url, 1); /* so that nothing could leave this machine */
    assert_fails(load_status("hf:/org/m", ""), LDR_ERROR_NOT_FOUND, "must start with hf://");
    assert_fails(load_status("az://m?sig=secret", ""), LDR_ERROR_NOT_FOUND, "az://m is missing");
    assert_fails(load_status("https://huggingface.co/org/m/", ""), LDR_ERROR_USAGE,
                 "Name hf://org/m");
    assert_fails(load_status("https://hf.co/org/m/blob/v1/a/b.gguf", ""), LDR_ERROR_USAGE,
                 "Name hf://org/m@v1/a/b.gguf");
    ck_assert_int_eq(proxy->requests, 0);
}
END_TEST

START_TEST(a_proxy_is_used) {
    const origin *proxy = start_services(NULL);
    const origin *behind = start_origin("127.0.0.2", NULL, true);
    write_small_model("m", 1);
    setenv("http_proxy", proxy->url, 1);
    assert_loads_as(url_of(behind, BY_HTTP, "m"), "m", "");
    ck_assert(proxy->requests > 0 && behind->requests == 0);
    setenv("no_proxy", "127.0.0.2", 1);
    assert_loads_as(url_of(behind, BY_HTTP, "m"), "m", "");
    ck_assert(behind->requests > 0);
}
END_TEST

START_TEST(a_local_load_needs_no_libcurl) {
    const origin *server = start_services(NULL);
    write_small_model("m", 1);
    ldr_weights_free(load_on_host("m", ""));
    assert_fails(load_status("org/m", ""), LDR_ERROR_NOT_FOUND, "hf://org/m");
    ck_assert_int_eq(server->requests, 0);
    ck_assert_int_ne(run_command("grep libcurl /proc/%d/maps", getpid()).status, 0);
    ldr_weights_free(load_on_host("hf://org/m", ""));
    ck_assert_int_eq(run_command("grep libcurl /proc/%d/maps", getpid()).status, 0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, every_format_gives_the_bytes_on_disk, 0, URL_KINDS);
    tcase_add_loop_test(tests, gguf_files_give_the_bytes_on_disk, 0, URL_KINDS);
    tcase_add_loop_test(tests, quantised_folders_give_the_bytes_on_disk, 0, TEST_ENCODINGS);
    tcase_add_loop_test(tests, an_adapter_may_be_a_url, 0, URL_KINDS);
    tcase_add_loop_test(tests, every_command_takes_a_url, 0, URL_KINDS);
    tcase_add_loop_test(tests, a_plan_fetches_headers_and_a_stage_its_share, 0, URL_KINDS);
    tcase_add_test(tests, requests_are_few);
    tcase_add_test(tests, connections_take_equal_shares);
    tcase_add_loop_test(tests, names_that_need_escaping, 0, URL_KINDS);
    tcase_add_loop_test(tests, what_is_missing_is_named, 0, URL_KINDS);
    tcase_add_test(tests, an_index_page_lists_a_folder);
    tcase_add_test(tests, a_folder_needs_no_index_page);
    tcase_add_test(tests, an_old_server_gets_few_requests_at_once);
    tcase_add_test(tests, what_is_nearly_a_url_is_put_right);
    tcase_add_test(tests, a_proxy_is_used);
    tcase_add_test(tests, a_local_load_needs_no_libcurl);
}
