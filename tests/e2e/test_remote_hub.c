/* The hub's tokens, revisions and refusals, and its cache. */
#include "tests/support/remote.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CACHE "home/.cache/huggingface/hub/models--org--m"
#define SNAPSHOT CACHE "/snapshots/" ORIGIN_COMMIT
#define SHARD "model-00002-of-00003.safetensors"

enum { WORKING, GATED, BAD_TOKEN, DOWN, LIMITED, BARE, WITHOUT_TREE, DAMAGING, BREAKING };

static void act_by_stage(origin_exchange *exchange) {
    int stage = exchange->origin->stage;
    bool in_shard = asks_for_weights(exchange) && strstr(exchange->path, SHARD);
    exchange->bare = stage == BARE || stage == WITHOUT_TREE;
    exchange->versionless = exchange->bare;
    exchange->damaged = stage == DAMAGING && in_shard;
    exchange->closes = true;
    if (stage == GATED && exchange->ranged)
        answer_with(exchange, 403, "", "X-Error-Code: GatedRepo\r\n");
    if (stage == BAD_TOKEN)
        answer_with(exchange, 401, "",
                    "X-Error-Message: Invalid credentials in Authorization header\r\n");
    if (stage == DOWN)
        answer_with(exchange, 503, "", "%s", "");
    if (stage == LIMITED)
        answer_with(exchange, 429, "", "RateLimit: \"api\";r=0;t=300\r\n");
    if (stage == WITHOUT_TREE && strstr(exchange->path, "/tree/"))
        answer_with(exchange, 404, "", "%s", "");
    if (stage == BREAKING && in_shard && exchange->first == 1000000)
        answer_with(exchange, 400, "", "%s", "");
    else if (stage == BREAKING && in_shard)
        exchange->cut_after = 1000000;
}

static origin *start_hub(void) {
    origin *hub = start_services(act_by_stage);
    write_larger_model("m", 1);
    return hub;
}

static const char *blob_of(const char *file) {
    return text_of(CACHE "/blobs/%.64s", run_command("sha256sum m/%s", file).out);
}

START_TEST(the_commit_is_fixed_when_the_model_is_opened) {
    const origin *hub = start_hub();
    static const char *const urls[] = {"hf://org/m", "hf://org/m@main/", "hf://org/m@refs/pr/1",
                                       "hf://org/m@refs%2Fpr%2F1", ("hf://org/m@" ORIGIN_COMMIT)};
    assert_fails(load_status("hf://org/m@refs//pr/1", ""), LDR_ERROR_USAGE, "single slashes");
    for (size_t i = 0; i < LDR_COUNT(urls); i++) {
        ldr_model *model;
        assert_ok(try_open(urls[i], "", &model));
        ck_assert_str_eq(ldr_info_text(ldr_model_info(model), "path", ""),
                         "hf://org/m@" ORIGIN_COMMIT);
        ldr_model_free(model);
    }
    assert_contains(read_file(hub->log, NULL), "/revision/refs%2Fpr%2F1");
    ck_assert(!strstr(read_file(hub->log, NULL), "/resolve/main"));
    ck_assert(!file_exists("home"));
}
END_TEST

START_TEST(refusals_are_told_apart) {
    origin *hub = start_hub();
    assert_fails(load_status("hf://org/none", ""), LDR_ERROR_NOT_FOUND, "repository was not found");
    assert_contains(test_error.message, "HF_TOKEN");
    assert_fails(load_status("hf://org/m@v9", ""), LDR_ERROR_NOT_FOUND, "has no revision v9");
    assert_fails(load_status("hf://org/m/none.bin", ""), LDR_ERROR_NOT_FOUND,
                 "none.bin is missing");
    assert_fails(load_status("hf://", ""), LDR_ERROR_USAGE, "hf://org/name");
    hub->stage = GATED;
    assert_fails(load_status("hf://org/m", ""), LDR_ERROR_IO, "HTTP 403 GatedRepo");
    assert_contains(test_error.message, text_of("accept its terms at %s/hub/org/m", hub->url));
    hub->stage = BAD_TOKEN;
    assert_fails(load_status("hf://org/m", ""), LDR_ERROR_IO, "token is invalid");
}
END_TEST

static const char *token_sent(const origin *hub) {
    ck_assert(truncate(hub->log, 0) == 0);
    assert_fails(load_status("hf://org/none", ""), LDR_ERROR_NOT_FOUND, "not found");
    const char *token = strstr(read_file(hub->log, NULL), "Authorization: Bearer ");
    token = token ? token + strlen("Authorization: Bearer ") : "";
    return text_of("%.*s", (int)strcspn(token, "\r"), token);
}

START_TEST(the_token_is_found_where_huggingface_hub_keeps_it) {
    const origin *hub = start_services(NULL);
    ck_assert_str_eq(token_sent(hub), "");
    write_text("home/.cache/huggingface/token", "\xEF\xBB\xBF"
                                                "first\r\n");
    ck_assert_str_eq(token_sent(hub), "first");
    write_text("home/moved/token", "second\n");
    setenv("HF_HOME", "~/moved", 1);
    ck_assert_str_eq(token_sent(hub), "second");
    write_text("named", "third");
    setenv("HF_TOKEN_PATH", "named", 1);
    ck_assert_str_eq(token_sent(hub), "third");
    setenv("HF_TOKEN", " fourth\n", 1);
    ck_assert_str_eq(token_sent(hub), "fourth");
    setenv("HF_TOKEN", "two\r\nlines: x", 1);
    assert_fails(load_status("hf://org/m", ""), LDR_ERROR_USAGE, "token holds a line break");
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
    ck_assert_str_eq(token_sent(hub), "");
}
END_TEST

START_TEST(a_mirror_may_send_less_than_the_hub) {
    origin *hub = start_hub();
    hub->stage = _i;
    assert_loads_as("hf://org/m", "m", "");
    assert_loads_as("hf://org/m", "m", "cache=true");
    /* The tree has the digests, in pages. Without it, nothing can be checked and so nothing kept.
     */
    ck_assert(file_exists(SNAPSHOT "/model.safetensors.index.json") == (_i == BARE));
}
END_TEST

START_TEST(the_cache_is_filled_as_huggingface_hub_fills_it) {
    origin *hub = start_hub();
    assert_loads_as("hf://org/m", "m", "cache=true");
    ck_assert_str_eq(read_file(CACHE "/refs/main", NULL), ORIGIN_COMMIT);
    ck_assert_int_eq(run_command("diff -r m " SNAPSHOT).status, 0);
    ck_assert_str_eq(run_command("readlink -n " SNAPSHOT "/" SHARD).out,
                     text_of("../..%s", blob_of(SHARD) + strlen(CACHE)));
    ck_assert_str_eq(run_command("ls " CACHE "/blobs | wc -l").out, "5\n");

    hub->sent = 0;
    assert_loads_as("hf://org/m", "m", "");
    assert_loads_as("org/m", "m", "");
    ck_assert_int_eq(run_command("rm -r " SNAPSHOT).status, 0); /* as for a new commit */
    assert_loads_as("hf://org/m", "m", "cache=true");
    ck_assert_int_eq(run_command("diff -r m " SNAPSHOT).status, 0);
    ck_assert_uint_eq(hub->sent, 0);

    ck_assert(truncate(blob_of(SHARD), 100000) == 0);
    assert_loads_as("hf://org/m", "m", "cache=true");
    ck_assert_int_eq(run_command("diff -r m " SNAPSHOT).status, 0);
}
END_TEST

START_TEST(a_subfolder_is_cached_in_its_place) {
    start_hub();
    write_small_model("m/small", 2);
    assert_loads_as("hf://org/m@refs/pr/1/small", "m/small", "cache=true");
    ck_assert_int_eq(run_command("diff -r m/small " SNAPSHOT "/small").status, 0);
    ck_assert_str_eq(read_file(CACHE "/refs/refs/pr/1", NULL), ORIGIN_COMMIT);
}
END_TEST

START_TEST(the_cache_serves_when_the_hub_cannot) {
    origin *hub = start_hub();
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_fails(load_status("hf://org/m", ""), LDR_ERROR_NOT_FOUND, "HF_HUB_OFFLINE");
    ck_assert_int_eq(hub->requests, 0);
    unsetenv("HF_HUB_OFFLINE");
    assert_ok(load_status("hf://org/m", "cache=true"));

    hub->stage = _i;
    ldr_weights *weights = load_on_host("hf://org/m", "");
    assert_contains(ldr_info_json(ldr_weights_info(weights)), "may be out of date");
    /* Waiting for the limit to end would take 42 s. */
    ck_assert(ldr_info_real(ldr_weights_info(weights), "seconds", 99) < 40);
    assert_same_weights(load_on_host("m", ""), weights);
    hub->requests = 0;
    setenv("HF_HUB_OFFLINE", "TRUE", 1);
    assert_same_weights(load_on_host("m", ""), load_on_host("hf://org/m", "root=hf://org"));
    ck_assert(unlink(blob_of(SHARD)) == 0);
    assert_fails(load_status("hf://org/m", ""), LDR_ERROR_NOT_FOUND, SHARD);
    ck_assert_int_eq(hub->requests, 0);
}
END_TEST

START_TEST(a_damaged_file_does_not_enter_the_cache) {
    origin *hub = start_hub();
    hub->stage = DAMAGING;
    assert_fails(load_status("hf://org/m", "cache=true"), LDR_ERROR_MODEL, "SHA-256");
    ck_assert(!file_exists(blob_of(SHARD)) && !file_exists(SNAPSHOT "/" SHARD));
    ck_assert(!file_exists(text_of("%s.incomplete", blob_of(SHARD))));
    assert_fails(load_status("hf://org/m", "checksums=all"), LDR_ERROR_MODEL, "SHA-256");
}
END_TEST

START_TEST(an_interrupted_download_resumes) {
    origin *hub = start_hub();
    hub->stage = BREAKING;
    assert_fails(load_status("hf://org/m", "cache=true"), LDR_ERROR_IO, "HTTP 400");
    size_t kept;
    const char *part = text_of("%s.incomplete", blob_of(SHARD));
    char *bytes = read_file(part, &kept);
    ck_assert(!file_exists(blob_of(SHARD)) && !file_exists(SNAPSHOT "/" SHARD));
    ck_assert_uint_eq(kept, 1000000);
    bytes[kept / 2] = (char)(bytes[kept / 2] ^ _i); /* what was kept may since have been damaged */
    write_bytes(part, bytes, kept);
    hub->stage = WORKING;
    ck_assert(truncate(hub->log, 0) == 0);
    assert_loads_as("hf://org/m", "m", "cache=true");
    assert_contains(read_file(hub->log, NULL), "Range: bytes=1000000-");
    ck_assert_int_eq(run_command("diff -r m " SNAPSHOT).status, 0);
}
END_TEST

START_TEST(ranks_share_one_download) {
    origin *hub = start_hub();
    command_result ranks = run_command("for rank in 0 1 2 3; do loader hf://org/m --cache --device "
                                       "cpu --tp 4 --rank $rank & done | grep -c Loaded");
    ck_assert_msg(!strcmp(ranks.out, "4\n"), "%s", ranks.err);
    ck_assert_int_eq(run_command("diff -r m " SNAPSHOT).status, 0);
    ck_assert_uint_lt(hub->sent, strtoull(run_command("cat m/* | wc -c").out, NULL, 10) + 1000000);
}
END_TEST

START_TEST(a_cache_that_cannot_be_written_is_named) {
    start_hub();
    write_text("file", "");
    setenv("HF_HUB_CACHE", "file/cache", 1);
    assert_fails(load_status("hf://org/m", "cache=true"), LDR_ERROR_IO, "leave out --cache");
    assert_loads_as("hf://org/m", "m", "");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_commit_is_fixed_when_the_model_is_opened);
    tcase_add_test(tests, refusals_are_told_apart);
    tcase_add_test(tests, the_token_is_found_where_huggingface_hub_keeps_it);
    tcase_add_loop_test(tests, a_mirror_may_send_less_than_the_hub, BARE, WITHOUT_TREE + 1);
    tcase_add_test(tests, the_cache_is_filled_as_huggingface_hub_fills_it);
    tcase_add_test(tests, a_subfolder_is_cached_in_its_place);
    tcase_add_loop_test(tests, the_cache_serves_when_the_hub_cannot, DOWN, LIMITED + 1);
    tcase_add_test(tests, a_damaged_file_does_not_enter_the_cache);
    tcase_add_loop_test(tests, an_interrupted_download_resumes, 0, 2);
    tcase_add_test(tests, ranks_share_one_download);
    tcase_add_test(tests, a_cache_that_cannot_be_written_is_named);
}
