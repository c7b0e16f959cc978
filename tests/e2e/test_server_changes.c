/* A server opens a model again only when it has to, and then always. */
#include "tests/support/server.h"

#include "host/base/checked.h"

#include <string.h>
#include <unistd.h>

#define UNCHANGED "opens_total{result=\"unchanged\"}"

static void shell(const char *command) {
    command_result result = run_command("%s", command);
    ck_assert_msg(result.status == 0, "%s: %s%s", command, result.out, result.err);
}

/* Files that were just written are opened each time, until they are old enough to be trusted. */
static int64_t attach_until_remembered(const char *path, const char *options) {
    int64_t before = metric(UNCHANGED), load;
    wait_until((load = check_attached(path, options), metric(UNCHANGED) > before));
    return load;
}

START_TEST(each_change_is_noticed) {
    static const struct {
        const char *path, *options, *change;
    } cases[] = {
        {"m", "", "mv new/model.safetensors m"},
        {"m", "",
         "touch -r m/model.safetensors new/model.safetensors && "
         "cp -p new/model.safetensors m"},
        {"m/model.safetensors", "", "cat new/model.safetensors >m/model.safetensors"},
        {"m", "", "sed -i 's/^{/{\"added\": 1,/' m/config.json"},
        {"m", "", "mv m old && mv new m"},
        {"current", "", "ln -sfn new current"},
        {"links", "", "ln -sfn new current"},
        {"hub/models--org--name", "", "printf def >hub/models--org--name/refs/main"},
        {"m", "lora=adapter", "sed -i s/2/4/ adapter/adapter_config.json"},
        {"m", "",
         "cp \"$(dirname \"$(command -v loader)\")/../lib/loader/plugins/llama.so\" plugins"},
    };
    write_small_model("m", 1);
    write_small_model("new", 2);
    write_small_adapter("adapter");
    shell("mkdir -p plugins links hub/models--org--name/snapshots && ln -s m current && "
          "ln -s ../current/config.json ../current/model.safetensors links && "
          "cd hub/models--org--name && mkdir refs && printf abc >refs/main && "
          "cp -r ../../m snapshots/abc && cp -r ../../new snapshots/def");
    pid_t server = start_server("--device cpu --plugin-dir plugins");
    ck_assert_int_eq(attach_until_remembered(cases[_i].path, cases[_i].options), 1);
    shell(cases[_i].change);
    ck_assert_int_eq(check_attached(cases[_i].path, cases[_i].options), 2);
    stop_server(server);
}
END_TEST

START_TEST(the_server_follows_a_hub_reference_itself) {
    shell("mkdir -p hub/models--org--name/snapshots");
    write_small_model("hub/models--org--name/snapshots/abc", 1);
    write_small_model("hub/models--org--name/snapshots/def", 2);
    write_text("hub/models--org--name/refs/main", "abc");
    pid_t server = start_server("--device cpu");
    wait_until(put_model("m", "hub/models--org--name", "").status == 200 && metric(UNCHANGED) > 0);
    write_text("hub/models--org--name/refs/main", "def");
    ck_assert_int_eq(number_in(put_model("m", "hub/models--org--name", ""), "load"), 2);
    stop_server(server);
}
END_TEST

START_TEST(a_file_that_goes_or_comes_is_noticed) {
    write_small_model("m", 1);
    pid_t server = start_server("--device cpu");
    attach_until_remembered("m", "");
    shell("echo notes >m/README.md");
    ck_assert_int_eq(attach_until_remembered("m", ""), 1);
    shell("rm m/model.safetensors");
    ldr_weights *weights;
    ck_assert_int_ne(try_attach("m", "", &weights), LDR_OK);
    stop_server(server);
}
END_TEST

START_TEST(a_new_mode_or_link_disturbs_no_client) {
    write_small_model("m", 1);
    pid_t server = start_server("--device cpu");
    ck_assert_int_eq(put_model("m", "m", "\"pinned\": true").status, 200);
    attach_until_remembered("m", "");
    ldr_weights *held = attach("m", "");
    shell(_i == 0 ? "chmod 400 m/*" : "cp -al m backup");
    ldr_weights *named = attach(NULL, "name=m");
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 1);
    int64_t load = check_attached("m", "");
    ck_assert_int_eq(attach_until_remembered("m", ""), load);
    ck_assert(digest_of(held) == expected_digest("m", "") && digest_of(named) == digest_of(held));
    ldr_weights_free(held);
    ldr_weights_free(named);
    stop_server(server);
}
END_TEST

START_TEST(a_remembered_request_has_its_own_checks_and_warnings) {
    write_small_model("m", 1);
    shell("sed -i 's/\"num_hidden_layers\": *3/\"num_hidden_layers\": 2/' m/config.json");
    pid_t server = start_server("--device cpu");
    attach_until_remembered("m", "allow_unused=true");
    ldr_weights *weights = attach("m", "allow_unused=true");
    assert_contains(ldr_info_text(ldr_weights_info(weights), "warnings.0", ""), "layers.2");
    ldr_weights_free(weights);
    assert_fails(try_attach("m", "", &weights), LDR_ERROR_MODEL, "layers.2");
    stop_server(server);
}
END_TEST

START_TEST(a_dtype_that_changes_nothing_shares_the_load) {
    const char *const spellings[] = {"", "--dtype bf16"};
    write_small_model("m", 1);
    test_tensor mixed[] = {{"a", LDR_BF16, 1, {4}, NULL}, {"b", LDR_F32, 1, {4}, NULL}};
    ck_assert(write_safetensors("mixed.safetensors", mixed, 2, 1));
    pid_t server = start_server("--device cpu");
    /* Whichever comes first, each export is what it would be without a server. */
    for (int i = 0; i < 2; i++) {
        const char *dtype = spellings[(i + _i) % 2];
        shell(text_of("rm -rf a b && loader export m --tp 2 %s --out a --server socket && "
                      "loader export m --tp 2 %s --out b && diff -r a b",
                      dtype, dtype));
    }
    ck_assert_int_eq(metric("loads_total{result=\"loaded\"}"), 1);
    ck_assert_int_eq(check_attached("m", "tp=2 dtype=fp16"), 2);
    ck_assert_int_eq(check_attached("mixed.safetensors", "layout=raw"), 3);
    ck_assert_int_eq(check_attached("mixed.safetensors", "layout=raw dtype=bf16"), 4);
    ck_assert_int_eq(check_attached("mixed.safetensors", "layout=raw dtype=fp32"), 5);
    stop_server(server);
}
END_TEST

START_TEST(placement_and_checking_options_make_loads_of_their_own) {
    static const char *const options[] = {"",          "reserve=1MiB",      "context=8",
                                          "peft=true", "context=8 batch=2", "checksums=all"};
    write_small_model("m", 1);
    pid_t server = start_server("--device cpu");
    for (size_t i = 0; i < 2 * LDR_COUNT(options); i++)
        ck_assert_int_eq(check_attached("m", options[i % LDR_COUNT(options)]),
                         i % LDR_COUNT(options) + 1);
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, each_change_is_noticed, 0, 10);
    tcase_add_test(tests, the_server_follows_a_hub_reference_itself);
    tcase_add_test(tests, a_file_that_goes_or_comes_is_noticed);
    tcase_add_loop_test(tests, a_new_mode_or_link_disturbs_no_client, 0, 2);
    tcase_add_test(tests, a_remembered_request_has_its_own_checks_and_warnings);
    tcase_add_loop_test(tests, a_dtype_that_changes_nothing_shares_the_load, 0, 2);
    tcase_add_test(tests, placement_and_checking_options_make_loads_of_their_own);
}
