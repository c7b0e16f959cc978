/* Whatever a server does, a load gives the right bytes or an error. */
#include "host/storage/remote/attempt.h"
#include "tests/support/pickles.h"
#include "tests/support/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHARD "m/model-00002-of-00003.safetensors"

/* Set before the server starts. */
static uint64_t seed;
static int manner;

static int64_t retries_of(const ldr_weights *weights) {
    return ldr_info_int(ldr_weights_info(weights), "profile.network.retries", -1);
}

/* One request in four goes wrong, but no more than six in all, which patience outlasts. */
static void misbehave(origin_exchange *exchange) {
    uint64_t state = seed * 1000 + (uint64_t)exchange->number;
    random_next(&state);
    int fault = (int)random_between(&state, 0, 31);
    if (fault >= 8 || atomic_fetch_add(&exchange->origin->stage, 1) >= 6)
        return;
    static const int statuses[] = {429, 500, 503};
    if (fault < 3)
        answer_with(exchange, statuses[fault], "busy", "Retry-After: 0\r\n");
    else if (fault == 3)
        exchange->cut_after =
            (uint64_t)random_between(&state, 0, (int64_t)(exchange->last - exchange->first));
    else if (fault == 4)
        exchange->first += exchange->first < exchange->last;
    else if (fault == 5)
        exchange->first /= 2;
    else if (fault == 6)
        exchange->last -= (exchange->last - exchange->first) / 2;
    else
        exchange->ranged = false;
}

START_TEST(failures_that_pass_are_outlasted) {
    seed = (uint64_t)_i;
    const origin *server = start_services(misbehave);
    write_larger_model("m", 1);
    assert_loads_as(url_of(server, _i % URL_KINDS, "m"), "m",
                    _i % 2 ? "layout=raw" : "tp=2 rank=1");
    ck_assert_int_gt(server->stage, 0);
}
END_TEST

static void reset_midway(origin_exchange *exchange) {
    exchange->cut_after = 300000;
    exchange->stalls =
        manner && asks_for_weights(exchange) && !atomic_exchange(&exchange->origin->stage, 1);
    /* A reset would also drop what the client has yet to read, and count as no progress. */
    exchange->closes = true;
}

START_TEST(a_broken_or_stalled_reply_is_resumed) {
    manner = _i;
    const origin *server = start_services(reset_midway);
    write_larger_model("m", 1);
    ldr_weights *weights = load_on_host(url_of(server, BY_HTTP, "m"), "layout=raw");
    int64_t bytes = ldr_info_int(ldr_weights_info(weights), "bytes", 0);
    ck_assert_int_ge(retries_of(weights), bytes / 300000 - 8);
    ck_assert_int_lt(server->sent, bytes + 4 * 32768);
    assert_same_weights(load_on_host("m", "layout=raw"), weights);
}
END_TEST

static void keep_failing(origin_exchange *exchange) {
    if (!asks_for_weights(exchange))
        return;
    if (manner >= 400) {
        answer_with(exchange, manner, "no", "%s", "");
    } else if (manner == 206) {
        exchange->first++;
    } else if (manner == 200) {
        strcpy(exchange->headers, "Content-Encoding: gzip\r\n");
    } else if (manner == 302) {
        answer_with(exchange, 302, "", "Location: %s\r\n", exchange->path);
    } else if (manner == 301) {
        answer_with(exchange, 301, "", "Location: ftp://127.0.0.1/model\r\n");
    } else {
        exchange->cut_after = 10;
        exchange->stalls = manner == 1;
    }
}

static const struct {
    int status;
    const char *words;
} lasting[] = {{429, "HTTP 429"},
               {429, "limits requests"},
               {500, "HTTP 500"},
               {503, "8 attempts"},
               {403, "HTTP 403"},
               {416, "changed after"},
               {206, "another range"},
               {200, "compressed"},
               {302, "one redirect too many"},
               {301, "neither HTTP nor HTTPS"},
               {0, "8 attempts"},
               {1, "timed out after 0.3 s"}};

START_TEST(failures_that_last_are_errors) {
    manner = lasting[_i].status;
    const origin *server = start_services(keep_failing);
    write_small_model("m", 1);
    if (manner == 1)
        setenv("LOADER_HTTP_TIMEOUT", "0.3", 1);
    assert_fails(load_status(url_of(server, BY_HTTP, "m"), ""), LDR_ERROR_IO, lasting[_i].words);
    assert_contains(test_error.message, url_of(server, BY_HTTP, "m/model.safetensors"));
    ck_assert_int_lt(server->requests, 100);
}
END_TEST

static void ask_for_a_second(origin_exchange *exchange) {
    if (exchange->number == 1)
        answer_with(exchange, 429, "", "%s\r\n",
                    manner ? "ratelimit: \"api\";r=0;t=1" : "Retry-After: 1");
}

START_TEST(retry_after_is_waited_for) {
    manner = _i;
    start_services(ask_for_a_second);
    write_small_model("m", 1);
    ldr_weights *weights = load_on_host("hf://org/m", "");
    ck_assert(ldr_info_real(ldr_weights_info(weights), "seconds", 0) >= 1);
    ck_assert_int_ge(retries_of(weights), 1);
    ldr_weights_free(weights);
}
END_TEST

static void break_the_long_reply(origin_exchange *exchange) {
    exchange->closes = true;
    if (manner && asks_for_weights(exchange) && !atomic_exchange(&exchange->origin->stage, 1))
        exchange->cut_after = 1500000;
}

/* Some builds of libcurl read on while a socket has data. Extra turns of the loop do that in any.
 */
START_TEST(a_reply_that_runs_ahead_is_paused) {
    manner = _i;
    const origin *server = start_services(break_the_long_reply);
    write_larger_model("m", 1);
    size_t size;
    const char *expected = read_file(SHARD, &size);
    ldr_files files = {0};
    ldr_source *source;
    ldr_client *client;
    assert_ok(ldr_files_open(&files, url_of(server, BY_HTTP, SHARD), &source, &test_error));
    assert_ok(ldr_client_borrow(files.remote, &client, &test_error));
    ldr_node *file = source->handle;
    ldr_fetch fetch = {file->site, file, .end = size};
    /* Windows within what has come early, across its end, and beyond it. */
    static const size_t gaps[] = {0, 0, 100, 0, 700000, 0, 0};
    static char window[150000];
    size_t offset = 0;
    for (size_t i = 0; offset + sizeof window <= size;
         offset += sizeof window + gaps[i++ % LDR_COUNT(gaps)]) {
        assert_ok(
            ldr_fetch_window(client, &fetch, offset, window, sizeof window, NULL, &test_error));
        ck_assert(!memcmp(window, expected + offset, sizeof window));
        for (int turn = 0; i < 4 && turn < 200 && !fetch.attempt->paused; turn++)
            ldr_client_turn(client);
        ck_assert(i >= 4 || fetch.attempt->paused);
        ck_assert_uint_le(fetch.body.count, 600 << 10);
    }
    ck_assert_int_eq(server->requests, 2 + manner);
    ldr_fetch_end(&fetch);
    ldr_client_return(files.remote, client);
    ldr_files_close(&files);
}
END_TEST

/* ---- Servers that lack something ---- */

enum { NO_RANGES = 1, NO_VERSIONS = 2, NO_LENGTHS = 4, BREAKS_ONCE = 8 };

static void lack(origin_exchange *exchange) {
    if ((manner & BREAKS_ONCE) && asks_for_weights(exchange) &&
        !atomic_exchange(&exchange->origin->stage, 1))
        exchange->cut_after = 100000;
    exchange->ranged &= !(manner & NO_RANGES);
    exchange->versionless = manner & NO_VERSIONS;
    exchange->chunked = manner & NO_LENGTHS;
}

START_TEST(a_server_may_lack_ranges_versions_or_lengths) {
    manner = _i;
    const origin *server = start_services(lack);
    write_larger_model("m", 1);
    assert_loads_as(url_of(server, BY_HTTP, "m"), "m", "tp=2");
    assert_loads_as("hf://org/m", "m", "pp=2 rank=1");
    torch_writer writer = {0};
    PUT(&writer.object, "}U\1w");
    pickle_matrix(&writer, 300, 100, NULL);
    PUT(&writer.object, "s");
    save_torch(&writer, "t.bin", 0);
    assert_loads_as(url_of(server, BY_HTTP, "t.bin"), "t.bin", "layout=raw");
}
END_TEST

/* ---- Files that change ---- */

enum { BEFORE_THE_WEIGHTS, BETWEEN_TWO_PARTS, DURING_THE_LAST_REPLY, WITHOUT_A_VERSION };

static void replace_file(origin_exchange *exchange) {
    exchange->versionless = manner == WITHOUT_A_VERSION;
    if (!strstr(exchange->path, "00002-of"))
        return;
    if (manner == DURING_THE_LAST_REPLY ? exchange->last > 0 : !asks_for_weights(exchange))
        return;
    if (manner == BETWEEN_TWO_PARTS && !atomic_exchange(&exchange->origin->stage, 1))
        exchange->cut_after = 100000;
    else
        rename("newer/model-00002-of-00003.safetensors", SHARD);
}

START_TEST(a_file_that_changes_is_an_error) {
    manner = _i;
    origin *server = start_services(replace_file);
    for (int kind = 0; kind < (_i < DURING_THE_LAST_REPLY ? URL_KINDS : 1); kind++) {
        server->stage = 0;
        write_larger_model("m", 1);
        write_larger_model("newer", 2);
        assert_fails(load_status(url_of(server, kind, "m"), "threads=1"), LDR_ERROR_IO,
                     "model-00002-of-00003.safetensors changed after it was opened");
    }
}
END_TEST

static void replace_configuration(origin_exchange *exchange) {
    if (strstr(exchange->path, manner ? "adapter_model.safetensors" : "model.safetensors"))
        rename("newer.json", manner ? "a/adapter_config.json" : "m/config.json");
}

START_TEST(a_configuration_that_is_older_than_its_weights_is_an_error) {
    manner = _i / 2;
    const origin *server = start_services(replace_configuration);
    int kind = _i % 2 ? BY_S3 : BY_HTTP;
    write_small_model("m", 1);
    write_small_adapter("a");
    const char *config = manner ? "a/adapter_config.json" : "m/config.json";
    write_text("newer.json", text_of("%s\n", read_file(config, NULL)));
    assert_fails(manner ? load_status("m", text_of("lora=%s", url_of(server, kind, "a")))
                        : load_status(url_of(server, kind, "m"), ""),
                 LDR_ERROR_IO, "config.json changed after it was opened");
}
END_TEST

/* ---- Cancelling ---- */

static void stall(origin_exchange *exchange) {
    if (!asks_for_weights(exchange))
        return;
    exchange->origin->stage = 1;
    exchange->cut_after = 10;
    exchange->stalls = true;
    if (manner)
        answer_with(exchange, manner, "", "Retry-After: 3000\r\n");
}

static bool until_stalled(void *server, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return !((origin *)server)->stage;
}

/* Were a request waited for, the test would run out of time. */
START_TEST(cancelling_ends_requests_and_waits) {
    manner = _i % 2 ? 503 : 0;
    origin *server = start_services(stall);
    setenv("LOADER_HTTP_TIMEOUT", "3000", 1);
    write_larger_model("m", 1);
    ldr_plan *plan;
    ldr_weights *weights;
    assert_ok(try_plan("hf://org/m", _i / 2 ? "device=cpu cache=true" : "device=cpu", &plan));
    assert_fails(ldr_load(plan, until_stalled, server, &weights, &test_error), LDR_ERROR_CANCELLED,
                 "cancelled");
    ldr_plan_free(plan);
}
END_TEST

static void stall_tokenizer(origin_exchange *exchange) {
    if (!strstr(exchange->path, "tokenizer.json"))
        return;
    exchange->origin->stage = 1;
    exchange->cut_after = 1;
    exchange->stalls = true;
}

START_TEST(cancelling_an_export_ends_the_request_for_its_tokenizer) {
    origin *server = start_services(stall_tokenizer);
    setenv("LOADER_HTTP_TIMEOUT", "3000", 1);
    write_small_model("m", 1);
    write_text("m/tokenizer.json", "{}");
    ldr_model *model;
    assert_ok(try_open(url_of(server, _i % 2 ? BY_S3 : BY_HTTP, "m"),
                       _i / 2 ? "format=gguf" : "layout=hf", &model));
    assert_fails(ldr_export(model, "out", until_stalled, server, NULL, &test_error),
                 LDR_ERROR_CANCELLED, "cancelled");
    ldr_model_free(model);
}
END_TEST

static void stall_headers(origin_exchange *exchange) {
    if (!strstr(exchange->path, ".safetensors"))
        return;
    mkdir("asked", 0700);
    exchange->cut_after = 10;
    exchange->stalls = true;
}

START_TEST(a_signal_ends_a_command_that_waits_for_headers) {
    static const char *const commands[] = {"load", "verify"};
    start_services(stall_headers);
    setenv("LOADER_HTTP_TIMEOUT", "3000", 1);
    write_small_model("m", 1);
    command_result result =
        run_command("loader %s s3://m & until [ -e asked ]; do sleep 0.05; done; kill $!; wait $!",
                    commands[_i]);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "interrupted by SIGTERM");
}
END_TEST

START_TEST(no_connection_outlasts_a_call) {
    const origin *server = start_services(NULL);
    write_larger_model("m", 1);
    const char *count = text_of("ls -l /proc/%d/fd | grep -c -e socket: -e eventpoll", getpid());
    ldr_weights_free(load_on_host("m", ""));
    const char *before = run_command("%s", count).out;
    ldr_plan *plan;
    ldr_weights *weights;
    assert_ok(try_plan(url_of(server, BY_HTTP, "m"), "device=cpu", &plan));
    ck_assert_str_eq(run_command("%s", count).out, before);
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    ck_assert_str_eq(run_command("%s", count).out, before);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, failures_that_pass_are_outlasted, 0, 18);
    tcase_add_loop_test(tests, a_broken_or_stalled_reply_is_resumed, 0, 2);
    tcase_add_loop_test(tests, failures_that_last_are_errors, 0, LDR_COUNT(lasting));
    tcase_add_loop_test(tests, retry_after_is_waited_for, 0, 2);
    tcase_add_loop_test(tests, a_reply_that_runs_ahead_is_paused, 0, 2);
    tcase_add_loop_test(tests, a_server_may_lack_ranges_versions_or_lengths, 1, 2 * BREAKS_ONCE);
    tcase_add_loop_test(tests, a_file_that_changes_is_an_error, 0, WITHOUT_A_VERSION + 1);
    tcase_add_loop_test(tests, a_configuration_that_is_older_than_its_weights_is_an_error, 0, 4);
    tcase_add_loop_test(tests, cancelling_ends_requests_and_waits, 0, 4);
    tcase_add_loop_test(tests, a_signal_ends_a_command_that_waits_for_headers, 0, 2);
    tcase_add_loop_test(tests, cancelling_an_export_ends_the_request_for_its_tokenizer, 0, 4);
    tcase_add_test(tests, no_connection_outlasts_a_call);
}
