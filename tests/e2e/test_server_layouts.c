/* Engines' layouts and layout files, through a server. */
#include "tests/support/server.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LAYOUT(roles) \
    "{otherwise: \"hf\", tensors: [{name: \"blocks.{layer}.all\", roles: [" roles "]}]}"
#define KVQ LAYOUT("\"attn.k\", \"attn.v\", \"attn.q\"")
#define VKQ LAYOUT("\"attn.v\", \"attn.k\", \"attn.q\"")

START_TEST(attaching_and_exporting_give_what_a_load_does) {
    static const char *const cases[][2] = {
        {"layout=vllm", "--layout vllm"},
        {"layout=vllm tp=2 rank=1", "--layout vllm --tp 2 --rank 1"},
        {"layout=mine.hjson", "--layout mine.hjson"},
        {"layout=./mine.hjson tp=2 pp=3", "--layout ./mine.hjson --tp 2 --pp 3"}};
    write_small_model("m", 1);
    write_text("mine.hjson", KVQ);
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(check_attached("m", cases[_i][0]), 1);
    /* From another folder than the server's. */
    command_result result = run_command("mkdir work && mv mine.hjson work && cd work && "
                                        "loader export ../m %s --out a --server ../socket && "
                                        "loader export ../m %s --out b && diff -r a b",
                                        cases[_i][1], cases[_i][1]);
    ck_assert_msg(result.status == 0, "%s%s", result.out, result.err);
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 1);
    stop_server(server);
}
END_TEST

START_TEST(a_layout_file_counts_by_what_it_says) {
    write_small_model("m", 1);
    write_text("mine.hjson", KVQ);
    write_text("copy.hjson", "# the same\n" KVQ);
    pid_t server = start_server("--device cpu");
    wait_until(check_attached("m", "layout=mine.hjson") == 1 &&
               metric("opens_total{result=\"unchanged\"}") > 0);
    ck_assert_int_eq(check_attached("m", "layout=copy.hjson"), 1);
    write_text("mine.hjson", VKQ);
    ck_assert_int_eq(check_attached("m", "layout=mine.hjson"), 2);

    /* Ranks in the two layouts have the same names and shapes, and must not make one set. */
    ck_assert_int_eq(
        run_command(
            "loader export m --tp 2 --rank 0 --layout copy.hjson --out a --server socket && "
            "loader export m --tp 2 --rank 1 --layout mine.hjson --out b --server socket && "
            "mv b/* a")
            .status,
        0);
    ck_assert_int_eq(run_command("loader a").status, 1);
    stop_server(server);
}
END_TEST

START_TEST(the_routes_take_and_show_layouts) {
    write_small_model("m", 1);
    write_text("mine.hjson", KVQ);
    write_text("wrong.hjson", LAYOUT("\"attn.z\""));
    pid_t server = start_server("--device cpu");
    http_answer answer = put_model("a", "m", "\"layout\": \"vllm\"");
    ck_assert_str_eq(text_in(answer, "layout"), "vllm");
    assert_contains(answer.body, "model.layers.0.self_attn.qkv_proj.weight");
    assert_contains(put_model("b", "m", "\"layout\": \"mine.hjson\"").body, "blocks.0.all.weight");
    assert_contains(text_in(put_model("c", "m", "\"layout\": \"wrong.hjson\""), "error.message"),
                    "attn.z");

    ldr_weights *weights = attach(NULL, "name=b");
    ck_assert(digest_of(weights) == expected_digest("m", "layout=mine.hjson"));
    ldr_weights_free(weights);
    assert_fails(try_attach(NULL, "name=b layout=vllm", &weights), LDR_ERROR_USAGE, "layout");
    stop_server(server);
}
END_TEST

START_TEST(a_layout_file_must_lie_under_a_root) {
    write_text("outside.hjson", KVQ);
    ck_assert(mkdir("root", 0777) == 0 && chdir("root") == 0);
    ck_assert_int_eq(symlink("../outside.hjson", "link.hjson"), 0);
    write_small_model("m", 1);
    pid_t server = start_server("--device cpu");
    ldr_weights *weights;
    assert_fails(try_attach("m", "layout=../outside.hjson", &weights), LDR_ERROR_DENIED, "roots");
    ck_assert_int_eq(put_model("a", "m", "\"layout\": \"link.hjson\"").status, 403);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, attaching_and_exporting_give_what_a_load_does, 0, 4);
    tcase_add_test(tests, a_layout_file_counts_by_what_it_says);
    tcase_add_test(tests, the_routes_take_and_show_layouts);
    tcase_add_test(tests, a_layout_file_must_lie_under_a_root);
}
