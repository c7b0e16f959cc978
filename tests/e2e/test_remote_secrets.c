/* Credentials go to no other host and into no message, and a server keeps to its roots. */
#include "tests/support/remote.h"

#include <stdlib.h>
#include <string.h>

static origin *other;

static const char *log_of(const origin *server) {
    return read_file(server->log, NULL);
}

/* Files under /m are on the other host. Their URLs there are signed, and good for four requests. */
static void redirect_files(origin_exchange *exchange) {
    if (exchange->ranged && strstr(exchange->path, "/m/"))
        answer_with(exchange, 302, "", "Location: %s/m%s?Signature=%d-SECRET\r\n", other->url,
                    strrchr(exchange->path, '/'), other->requests + 4);
}

static void expire(origin_exchange *exchange) {
    const char *signature = strstr(exchange->query, "Signature=");
    bool late = signature && exchange->number > strtol(signature + strlen("Signature="), NULL, 10);
    if (exchange->origin->stage == 1 || (late && asks_for_weights(exchange)))
        answer_with(exchange, 403, "<Error>SECRET has expired</Error>", "%s", "");
}

static origin *start_both(void) {
    other = start_origin("127.0.0.2", expire, true);
    origin *home = start_services(redirect_files);
    setenv("HF_TOKEN", "hf_TOKEN", 1);
    setenv("AWS_ACCESS_KEY_ID", "KEY_TOKEN", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "SECRET", 1);
    setenv("AWS_SESSION_TOKEN", "SESSION_TOKEN", 1);
    write_larger_model("m", 1);
    return home;
}

static const char *url_with_secrets(const origin *home, int kind, const char *path) {
    return kind == BY_HTTP
               ? text_of("http://me:SECRET@127.0.0.1:%d/%s?key=SECRET_TOKEN", home->port, path)
               : url_of(home, kind, path);
}

START_TEST(credentials_do_not_follow_a_redirect_to_another_host) {
    const origin *home = start_both();
    ldr_weights *weights = load_on_host(url_with_secrets(home, _i, "m"), "threads=1");
    ck_assert_int_gt(ldr_info_int(ldr_weights_info(weights), "profile.network.retries", 0), 0);
    assert_same_weights(load_on_host("m", ""), weights);
    static const char *const sent[] = {"Authorization: Basic bWU6U0VDUkVU",
                                       "Authorization: Bearer hf_TOKEN",
                                       "Authorization: AWS4-HMAC-SHA256 Credential=KEY_TOKEN/"};
    assert_contains(log_of(home), sent[_i]);
    assert_contains(log_of(other), "model-00003-of-00003.safetensors");
    ck_assert(!strcasestr(log_of(other), "authorization") && !strstr(log_of(other), "TOKEN"));
}
END_TEST

static void rename_repository(origin_exchange *exchange) {
    const char *old = strstr(exchange->path, "/org/old/");
    if (old)
        answer_with(exchange, 307, "", "Location: %.*s/org/m/%s%s\r\n", (int)(old - exchange->path),
                    exchange->path, old + strlen("/org/old/"), exchange->query);
    else if (!strstr(exchange->request, "Bearer hf_TOKEN"))
        answer_with(exchange, 401, "", "%s", "");
}

START_TEST(a_token_follows_a_redirect_within_the_hub) {
    start_services(rename_repository);
    setenv("HF_TOKEN", "hf_TOKEN", 1);
    write_small_model("m", 1);
    assert_loads_as("hf://org/old", "m", "");
}
END_TEST

static void assert_keeps_secrets(command_result result, int status) {
    ck_assert_msg(result.status == status, "%s", result.err);
    const char *all = text_of("%s%s", result.out, result.err);
    ck_assert_msg(!strstr(all, "SECRET") && !strstr(all, "_TOKEN\"") && !strstr(all, "hf_TOKEN"),
                  "%s", all);
}

START_TEST(secrets_are_in_no_message_report_or_export) {
    const origin *home = start_both();
    write_small_model("small", 1);
    write_small_adapter("a");
    const char *operands = text_of("'%s' --lora '%s'", url_with_secrets(home, _i, "small"),
                                   url_with_secrets(home, _i, "a"));
    static const char *const commands[] = {"load --device cpu --profile",
                                           "load --device cpu --json",
                                           "plan --device cpu",
                                           "summary",
                                           "summary --json",
                                           "export --layout hf --out out --json"};
    for (size_t i = 0; i < LDR_COUNT(commands); i++)
        assert_keeps_secrets(run_command("loader %s %s", commands[i], operands), 0);
    ck_assert_int_eq(run_command("grep -r SECRET out").status, 1);
    assert_keeps_secrets(run_command("loader verify '%s'", url_with_secrets(home, _i, "small")), 0);
    assert_keeps_secrets(run_command("loader config --lora '%s'", url_with_secrets(home, _i, "a")),
                         0);
    assert_keeps_secrets(run_command("loader '%s'", url_with_secrets(home, _i, "none")), 1);
    other->stage = 1;
    command_result refused = run_command("loader '%s'", url_with_secrets(home, _i, "m"));
    assert_keeps_secrets(refused, 1);
    assert_contains(refused.err, "HTTP 403");
}
END_TEST

START_TEST(a_malformed_url_keeps_its_secrets) {
    assert_fails(load_status("http://me:SE/CRET@127.0.0.1/m", ""), LDR_ERROR_USAGE,
                 "not a usable URL");
    ck_assert(!strstr(test_error.message, "CRET") && !strstr(test_error.message, "me:"));
}
END_TEST

/* ---- Roots ---- */

START_TEST(nothing_is_fetched_outside_the_roots) {
    origin *server = start_services(NULL);
    write_small_model("m", 1);
    write_small_model("m2", 1);
    write_small_model("m/inner", 1);
    const char *root = text_of("root=%s", url_of(server, _i, "m/inner"));
    static const char *const outside[] = {
        "m", "m2", "m/inner2", "m/inner/..", "m/inner/../../m2", "m/inner/..\\x"};
    for (size_t i = 0; i < LDR_COUNT(outside); i++)
        ck_assert_int_eq(load_status(url_of(server, _i, outside[i]), root), LDR_ERROR_DENIED);
    const char *inside = url_of(server, _i, "m/inner");
    ck_assert_int_eq(load_status(url_of(server, (_i + 1) % URL_KINDS, "m/inner"), root),
                     LDR_ERROR_DENIED);
    ck_assert_int_eq(load_status("m/inner", root), LDR_ERROR_DENIED);
    ck_assert_int_eq(load_status(inside, "root=m"), LDR_ERROR_DENIED);
    ck_assert_int_eq(load_status("m", text_of("root=m lora=%s", inside)), LDR_ERROR_DENIED);
    ck_assert_int_eq(server->requests, 0);
    assert_same_weights(load_on_host("m/inner", ""), load_on_host(inside, root));
}
END_TEST

START_TEST(a_root_holds_only_what_it_names) {
    const origin *server = start_services(NULL);
    write_small_model("m", 1);
    const char *web = text_of("127.0.0.1:%d", server->port);
    const struct {
        const char *root, *url;
        ldr_status status;
    } cases[] = {
        {"hf://org", "hf://org/m", LDR_OK},
        {"hf://org/", "hf://org/m@refs/pr/1", LDR_OK},
        {"hf://org/m@main", "hf://org/m@main/model.safetensors", LDR_OK},
        {"hf://org/m@main", "hf://org/m@refs/pr/1", LDR_ERROR_DENIED},
        {"hf://or", "hf://org/m", LDR_ERROR_DENIED},
        {"hf://org/m", "hf://org/m@..%2F..%2Fother", LDR_ERROR_DENIED},
        {text_of("HTTP://%s/%%6d/", web), text_of("http://%s/m", web), LDR_OK},
        {text_of("http://%s/m", web), text_of("http://%s/m/%%2e%%2E/other", web), LDR_ERROR_DENIED},
        {text_of("http://%s/m", web), text_of("http://%s/m%%2Fother", web), LDR_ERROR_DENIED},
        {text_of("http://%s/m", web), text_of("http://%s@127.0.0.2:%d/m", web, server->port),
         LDR_ERROR_DENIED},
        {text_of("https://%s/m", web), text_of("http://%s/m", web), LDR_ERROR_DENIED},
        {"http://127.0.0.1", text_of("http://%s/m", web), LDR_ERROR_DENIED},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++)
        ck_assert_msg(load_status(cases[i].url, text_of("root=%s", cases[i].root)) ==
                          cases[i].status,
                      "%s under %s: %s", cases[i].url, cases[i].root, test_error.message);
}
END_TEST

START_TEST(only_a_service_may_redirect_out_of_the_roots) {
    const origin *home = start_both();
    const char *url = url_of(home, _i, "m"), *root = text_of("root=%s", url);
    if (_i == BY_HTTP) {
        assert_fails(load_status(url, root), LDR_ERROR_DENIED, "redirects, and");
        ck_assert_int_eq(other->requests, 0);
        root = text_of("%s root=%s/m", root, other->url);
    }
    assert_same_weights(load_on_host("m", ""), load_on_host(url, root));
}
END_TEST

START_TEST(a_second_redirect_must_stay_in_the_roots) {
    origin *third = other = start_origin("127.0.0.2", NULL, true);
    other = start_origin("127.0.0.2", redirect_files, true);
    start_services(redirect_files);
    write_small_model("m", 1);
    assert_fails(load_status("hf://org/m", "root=hf://org"), LDR_ERROR_DENIED, "redirects, and");
    ck_assert(other->requests > 0 && third->requests == 0);
    assert_loads_as("hf://org/m", "m", "");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, credentials_do_not_follow_a_redirect_to_another_host, 0, URL_KINDS);
    tcase_add_test(tests, a_token_follows_a_redirect_within_the_hub);
    tcase_add_loop_test(tests, secrets_are_in_no_message_report_or_export, 0, URL_KINDS);
    tcase_add_test(tests, a_malformed_url_keeps_its_secrets);
    tcase_add_loop_test(tests, nothing_is_fetched_outside_the_roots, 0, URL_KINDS);
    tcase_add_test(tests, a_root_holds_only_what_it_names);
    tcase_add_loop_test(tests, only_a_service_may_redirect_out_of_the_roots, 0, URL_KINDS);
    tcase_add_test(tests, a_second_redirect_must_stay_in_the_roots);
}
