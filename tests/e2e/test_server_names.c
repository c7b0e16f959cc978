/* Attaching by name, and listing and unloading from the command line. */
#include "tests/support/server.h"

#include <regex.h>
#include <string.h>
#include <unistd.h>

static uint64_t digest_by_name(const char *options) {
    ldr_weights *weights = attach(NULL, options);
    uint64_t digest = digest_of(weights);
    ldr_weights_free(weights);
    return digest;
}

static void assert_matches(const char *text, const char *pattern) {
    regex_t compiled;
    ck_assert_int_eq(regcomp(&compiled, pattern, REG_EXTENDED | REG_NEWLINE | REG_NOSUB), 0);
    ck_assert_msg(regexec(&compiled, text, 0, NULL, 0) == 0, "no %s in %s", pattern, text);
    regfree(&compiled);
}

START_TEST(a_name_gives_what_it_holds_now) {
    write_small_model("old", 1);
    write_small_model("new", 2);
    write_text("new/tokenizer.json", "{}");
    uint64_t old = expected_digest("old", ""), new = expected_digest("new", "layout=hf");
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("chat", "old", "").status, 200);
    ldr_weights *held = attach(NULL, "name=chat");
    ck_assert_str_eq(ldr_info_text(ldr_weights_info(held), "path", ""), "old");
    ck_assert_int_eq(run_command("rm -r old").status, 0);
    ck_assert(digest_by_name("name=chat") == old);

    ck_assert_int_eq(put_model("chat", "new", "\"layout\": \"hf\"").status, 200);
    ck_assert(digest_by_name("name=chat") == new &&digest_of(held) == old);
    ldr_weights_free(held);
    command_result result = run_command("loader export --server socket --name chat --out a && "
                                        "loader export new --layout hf --out b && diff -r a b");
    ck_assert_msg(result.status == 0, "%s%s", result.out, result.err);
    stop_server(server);
}
END_TEST

START_TEST(an_export_never_takes_the_tokenizer_of_a_later_model) {
    write_small_model("old", 1);
    write_small_model("new", 2);
    write_text("old/tokenizer.json", "old");
    write_text("new/tokenizer.json", "new");
    ck_assert_int_eq(symlink("old", "current"), 0);
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("hf", "current", "\"layout\": \"hf\"").status, 200);
    ck_assert_int_eq(put_model("fused", "current", "").status, 200);
    ck_assert_str_eq(run_command("loader export --server socket --name hf --out a").err, "");
    ck_assert_str_eq(read_file("a/tokenizer.json", NULL), "old");

    command_result later =
        run_command("ln -sfn new current && loader export --server socket --name hf --out b");
    ck_assert_int_eq(later.status, 0);
    assert_contains(later.err, "the tokenizer is not copied");
    ck_assert_int_ne(access("b/tokenizer.json", F_OK), 0);
    ck_assert(expected_digest("b", "") == expected_digest("old", ""));
    ck_assert_str_eq(run_command("loader export --server socket --name fused --out c").err, "");
    stop_server(server);
}
END_TEST

START_TEST(the_weights_show_whose_tokenizer_it_is) {
    static const struct {
        const char *change;
        bool copied;
    } cases[] = {{"echo >> m/config.json", true},
                 {"rm m/model.safetensors", true},
                 {"mv new/model.safetensors m", false}};
    write_small_model("m", 1);
    write_small_model("new", 2);
    write_text("m/tokenizer.json", "{}");
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("hf", "m", "\"layout\": \"hf\"").status, 200);
    command_result result =
        run_command("%s && loader export --server socket --name hf --out a", cases[_i].change);
    ck_assert_msg(result.status == 0, "%s", result.err);
    ck_assert(file_exists("a/tokenizer.json") == cases[_i].copied);
    ck_assert(!result.err[0] == cases[_i].copied);
    stop_server(server);
}
END_TEST

START_TEST(a_relative_path_is_the_servers_for_the_tokenizer_too) {
    static const struct {
        const char *setup, *path;
    } cases[] = {{"true", "m"},
                 {"true", "m/"},
                 {"mkdir m/m", "m"},
                 {"mv m/model.safetensors m/a.safetensors && cp elsewhere/model.safetensors m",
                  "m/a.safetensors"}};
    write_small_model("m", 1);
    write_small_model("elsewhere", 2);
    write_text("m/tokenizer.json", "{}");
    ck_assert_int_eq(run_command("%s", cases[_i].setup).status, 0);
    pid_t server = start_server("--device cpu");
    const char *body = text_of("{\"path\": \"%s\", \"layout\": \"hf\"}", cases[_i].path);
    ck_assert_int_eq(http("PUT", "/v1/models/hf", body).status, 200);
    ck_assert_str_eq(run_command("mkdir b && mv elsewhere b/m && cd b && "
                                 "loader export --server ../socket --name hf --out a")
                         .err,
                     "");
    ck_assert(file_exists("b/a/tokenizer.json"));
    stop_server(server);
}
END_TEST

START_TEST(an_adapter_may_be_named_with_a_slash_at_its_end) {
    write_small_model("m", 1);
    write_small_adapter("tuned");
    pid_t server = start_server("--device cpu");
    const char *stated = text_of("\"lora\": \"%s/tuned\"", getcwd((char[4096]){0}, 4096));
    ck_assert_int_eq(put_model("chat", "m", stated).status, 200);
    ck_assert(digest_by_name("name=chat lora=tuned/") == expected_digest("m", "lora=tuned"));
    ldr_weights *weights;
    assert_fails(try_attach(NULL, "name=chat lora=tune/", &weights), LDR_ERROR_USAGE, "lora");
    stop_server(server);
}
END_TEST

START_TEST(what_is_stated_beside_a_name_must_hold) {
    write_small_model("m", 1);
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("whole", "m", "").status, 200);
    ck_assert_int_eq(put_model("all", "m", "\"tp\": 2").status, 200);
    ck_assert_int_eq(put_model("one", "m", "\"tp\": 2, \"rank\": 1").status, 200);
    ck_assert(digest_by_name("name=whole dtype=bf16 layout=fused plugin=llama tp=1 device=cpu "
                             "threads=1") == expected_digest("m", ""));
    ck_assert(digest_by_name("name=one tp=2 rank=3") == expected_digest("m", "tp=2 rank=1"));
    static const char *const refused[][2] = {
        {"name=whole dtype=fp16", "dtype"}, {"name=whole layout=hf", "layout"},
        {"name=whole lora=m", "lora"},      {"name=whole tp=2", "tp"},
        {"name=all tp=2 rank=1", "rank"},   {"name=one tp=2 rank=0", "rank"}};
    ldr_weights *weights;
    for (size_t i = 0; i < LDR_COUNT(refused); i++)
        assert_fails(try_attach(NULL, refused[i][0], &weights), LDR_ERROR_USAGE,
                     text_of("with the %s", refused[i][1]));
    assert_fails(try_attach(NULL, "name=none", &weights), LDR_ERROR_NOT_FOUND, "serve list");
    assert_fails(try_attach("m", "name=whole", &weights), LDR_ERROR_USAGE, "not both");
    assert_fails(try_attach(NULL, "", &weights), LDR_ERROR_USAGE, "path");
    ck_assert_int_eq(put_model("other", "m", "\"name\": \"whole\"").status, 400);
    ck_assert_int_eq(run_command("loader --name whole").status, 2);
    ck_assert_int_eq(run_command("loader m --name whole --server socket").status, 2);
    stop_server(server);
}
END_TEST

START_TEST(the_command_lists_and_unloads) {
    write_small_model("m", 1);
    write_small_adapter("tuned");
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("a%20%2F%3F%25", "m",
                               "\"layout\": \"hf\", \"dtype\": \"half\", \"lora\": \"tuned\", "
                               "\"pinned\": true")
                         .status,
                     200);
    http("PUT", "/v1/models/bad?wait=false", "{\"path\": \"absent\"}");
    wait_until(metric("models{state=\"failed\"}") == 1);
    ldr_weights *weights = attach("m", "tp=2 rank=1");
    const char *list = run_command("loader serve list --server socket").out;
    assert_matches(list, "^a /\\?% +ready, pinned .* 0 +hf +fp16 +- +tuned +m$");
    assert_matches(list, "^m-2 +ready .* 1 +fused +bf16 +1 of 2 +- +/.*/m$");
    assert_matches(list, "^bad: absent is missing");
    assert_contains(run_command("loader serve list --server socket --json").out,
                    "\"lora\": \"tuned\"");

    ck_assert_str_eq(run_command("loader serve unload 'a /?%%' --server socket").out,
                     "Unloaded a /?%\n");
    assert_contains(run_command("loader serve unload m-2 --server socket").out, "1 client");
    assert_matches(run_command("loader serve list --server socket").out, "^- +unloaded .* 1 ");
    command_result again = run_command("loader serve unload m-2 --server socket");
    ck_assert_int_eq(again.status, 1);
    assert_contains(again.err, "no model named");
    ck_assert_int_eq(run_command("loader serve list").status, 2);
    ldr_weights_free(weights);
    stop_server(server);
    ck_assert_int_eq(run_command("loader serve list --server socket").status, 1);

    const char *log = read_file("server.log", NULL);
    const char *when = "^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}\\.[0-9]{3}Z loader:";
    assert_matches(log, text_of("%s process %d attached to m-2 in [0-9.]+ s$", when, getpid()));
    assert_matches(log, text_of("%s process %d detached from .*m after", when, getpid()));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_name_gives_what_it_holds_now);
    tcase_add_test(tests, an_export_never_takes_the_tokenizer_of_a_later_model);
    tcase_add_loop_test(tests, the_weights_show_whose_tokenizer_it_is, 0, 3);
    tcase_add_loop_test(tests, a_relative_path_is_the_servers_for_the_tokenizer_too, 0, 4);
    tcase_add_test(tests, an_adapter_may_be_named_with_a_slash_at_its_end);
    tcase_add_test(tests, what_is_stated_beside_a_name_must_hold);
    tcase_add_test(tests, the_command_lists_and_unloads);
}
