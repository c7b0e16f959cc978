/* A server whose roots are URLs. */
#include "tests/support/remote.h"

#include <stdlib.h>
#include <string.h>

static int64_t check_url(const char *url, const char *path) {
    ldr_weights *weights = attach(url, "");
    ck_assert(digest_of(weights) == expected_digest(path, ""));
    int64_t load = ldr_info_int(ldr_weights_info(weights), "server.load", -1);
    ldr_weights_free(weights);
    return load;
}

START_TEST(a_remote_model_is_shared_until_it_changes) {
    const origin *services = start_services(NULL);
    write_small_model("m", 1);
    write_text("m/tokenizer.json", "{}");
    const char *url = url_of(services, _i, "m");
    pid_t server = start_server(text_of("--device cpu --root %s", url));
    ck_assert_int_eq(check_url(url, "m"), 1);
    ck_assert_int_eq(check_url(url, "m"), 1);
    ck_assert_int_eq(number_in(put_model("named", url, ""), "load"), 1);
    command_result result = run_command("loader export %s --layout hf --out a --server socket && "
                                        "loader export %s --layout hf --out b && diff -r a b",
                                        url, url);
    ck_assert_msg(result.status == 0 && file_exists("a/tokenizer.json"), "%s%s", result.out,
                  result.err);

    uint64_t old = expected_digest("m", "");
    write_small_model("new", 2);
    ck_assert_int_eq(run_command("touch -d tomorrow new/* && mv new/model.safetensors m").status,
                     0);
    ck_assert_int_eq(check_url(url, "m"), 3);
    int requests = services->requests;
    ldr_weights *weights = attach(NULL, "name=named");
    ck_assert(digest_of(weights) == old && services->requests == requests);
    ldr_weights_free(weights);
    stop_server(server);
}
END_TEST

START_TEST(an_export_never_takes_the_tokenizer_of_a_later_upload) {
    const char *url = url_of(start_services(NULL), _i ? BY_S3 : BY_HTTP, "m");
    write_small_model("m", 1);
    write_small_model("new", 2);
    write_text("new/tokenizer.json", "{}");
    pid_t server = start_server(text_of("--device cpu --root %s", url));
    ck_assert_int_eq(put_model("hf", url, "\"layout\": \"hf\"").status, 200);
    command_result result = run_command("touch -d tomorrow new/* && mv new/model* new/token* m && "
                                        "loader export --server socket --name hf --out a");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "no longer holds the files");
    ck_assert(!file_exists("a/tokenizer.json"));
    stop_server(server);
}
END_TEST

START_TEST(nothing_is_fetched_outside_the_roots) {
    const origin *services = start_services(NULL);
    write_small_model("m", 1);
    write_small_model("m2", 2);
    write_small_adapter("adapter");
    pid_t server = start_server(text_of("--device cpu --root %s", url_of(services, _i, "m")));
    ldr_weights *weights;
    for (int kind = 0; kind < URL_KINDS; kind++) {
        const char *outside = url_of(services, kind, kind == _i ? "m2" : "m");
        assert_fails(try_attach(outside, "", &weights), LDR_ERROR_DENIED, "roots");
        ck_assert_int_eq(put_model("x", outside, "").status, 403);
        assert_fails(
            try_attach("m", text_of("lora=%s", url_of(services, kind, "adapter")), &weights),
            LDR_ERROR_DENIED, "roots");
    }
    ck_assert_int_ne(try_attach(url_of(services, _i, "m/../m2"), "", &weights), LDR_OK);
    ck_assert_int_eq(services->requests, 0);
    stop_server(server);
}
END_TEST

static void redirect_out_of_the_root(origin_exchange *exchange) {
    if (strncmp(exchange->path, "/m/", 3) == 0)
        answer_with(exchange, 302, "", "Location: /private/%s\r\n", exchange->path + 3);
}

START_TEST(a_redirect_out_of_the_roots_is_not_followed) {
    const origin *services = start_services(redirect_out_of_the_root);
    write_small_model("private", 1);
    pid_t server = start_server(text_of("--device cpu --root %s/m", services->url));
    ck_assert_int_eq(put_model("x", url_of(services, BY_HTTP, "m/model.safetensors"), "").status,
                     403);
    ck_assert_ptr_null(strstr(read_file(services->log, NULL), "/private"));
    stop_server(server);
}
END_TEST

static void give_no_version(origin_exchange *exchange) {
    exchange->versionless = true;
}

START_TEST(a_file_without_a_version_is_loaded_each_time) {
    const origin *services = start_services(give_no_version);
    write_sparse_model("m.safetensors", 8 << 20);
    const char *url = url_of(services, BY_HTTP, "m.safetensors");
    pid_t server = start_server(text_of("--device cpu --root %s", services->url));
    ck_assert_int_eq(check_url(url, "m.safetensors"), 1);
    ck_assert_int_eq(
        run_command("printf x | dd of=m.safetensors bs=1 seek=7000000 conv=notrunc").status, 0);
    ck_assert_int_eq(check_url(url, "m.safetensors"), 2);
    stop_server(server);
}
END_TEST

START_TEST(a_urls_secrets_reach_no_other_client) {
    const origin *services = start_services(NULL);
    write_small_model("m", 1);
    write_small_adapter("a");
    pid_t server = start_server(text_of("--device cpu --root %s", services->url));
    const char *base = text_of("http://me:hunter2@127.0.0.1:%d", services->port);
    ldr_weights *weights =
        attach(text_of("%s/m?key=hunter2", base), text_of("lora=%s/a?key=hunter2", base));
    ldr_weights *named = attach(NULL, "name=m-1");
    const char *shown[] = {
        ldr_info_json(ldr_weights_info(weights)),
        ldr_info_json(ldr_weights_info(named)),
        text_of("%s", http("GET", "/v1/models/m-1", NULL).body),
        text_of("%s", put_model("bad", text_of("%s/absent?key=hunter2", base), "").body),
        text_of("%s", http("GET", "/metrics", NULL).body),
        run_command("loader serve unload m-1 --server socket; loader serve list --server socket")
            .out,
        read_file("server.log", NULL)};
    for (size_t i = 0; i < LDR_COUNT(shown); i++)
        ck_assert_msg(!strstr(shown[i], "hunter2"), "%.1000s", shown[i]);
    ldr_weights_free(weights);
    ldr_weights_free(named);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_remote_model_is_shared_until_it_changes, 0, URL_KINDS);
    tcase_add_loop_test(tests, an_export_never_takes_the_tokenizer_of_a_later_upload, 0, 2);
    tcase_add_loop_test(tests, nothing_is_fetched_outside_the_roots, 0, URL_KINDS);
    tcase_add_test(tests, a_redirect_out_of_the_roots_is_not_followed);
    tcase_add_test(tests, a_file_without_a_version_is_loaded_each_time);
    tcase_add_test(tests, a_urls_secrets_reach_no_other_client);
}
