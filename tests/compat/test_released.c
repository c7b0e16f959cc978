/* What release 1.0 did with the models, exports, plugins and clients in 1.0/, it must do today.
 * 1.0/README.md says how its results were recorded. */
#include "tests/support/loading.h"
#include "tests/support/server.h"

#include <stdlib.h>
#include <string.h>

#define FROZEN TEST_SOURCE_DIR "/tests/compat/1.0"

/* The models of the built-in plugins come first. */
enum { BUILT_IN_MODELS = 10 };
static const struct {
    const char *name, *plugin;
} models[] = {
    {"llama", "llama"},
    {"mistral", "llama"},
    {"qwen2", "llama"},
    {"meta", "llama"},
    {"neox", "gpt-neox"},
    {"neox-rms", "gpt-neox"},
    {"chatglm-6b", "chatglm"},
    {"chatglm2", "chatglm"},
    {"chatglm2-per-head", "chatglm"},
    {"glm", "chatglm"},
    {"gpt2", "gpt2"},
    {"every-flag", "every-flag"},
    {"every-flag-base", "every-flag"},
    {"every-flag-foreign", "every-flag"},
    {"joined", "joined"},
};

static const char *frozen_plugin(int model) {
    return built(text_of("compat/plugins/%s.so", models[model].plugin));
}

static void copy_models(void) {
    ck_assert_int_eq(run_command("cp -r '" FROZEN "/models' .").status, 0);
}

static void unpack(int model) {
    copy_models();
    command_result result =
        run_command("tar -xzmf '" FROZEN "/exports.tar.gz' exports/%s", models[model].name);
    ck_assert_msg(result.status == 0, "%s", result.err);
}

static const char *text_of_json(const json_t *value) {
    char *dumped = json_dumps(value, JSON_ENCODE_ANY);
    const char *text = text_of("%.400s", dumped ? dumped : "absent");
    free(dumped);
    return text;
}

/* An object may have gained keys. Says where anything else differs, or gives NULL. */
static const char *difference(json_t *expected, json_t *found) {
    if (json_is_object(expected) && json_is_object(found)) {
        const char *key, *inner;
        json_t *value;
        json_object_foreach(expected, key, value) {
            if ((inner = difference(value, json_object_get(found, key))))
                return text_of("[%s]%s", key, inner);
        }
        return NULL;
    }
    return json_equal(expected, found)
               ? NULL
               : text_of(" was %s, and is %s", text_of_json(expected), text_of_json(found));
}

static void assert_kept(const char *what, const char *expected_text, const char *found_text,
                        const char *log) {
    json_t *expected = json_loads(expected_text, 0, NULL), *found = json_loads(found_text, 0, NULL);
    ck_assert_uint_gt(json_object_size(expected), 0);
    const char *changed = difference(expected, found), *failure = strstr(log, "failed: ");
    ck_assert_msg(!changed, "%s: %s. %.600s", what, changed, failure ? failure : "");
    json_decref(expected);
    json_decref(found);
}

/* Each line of the file holds an argument, a tab, and the JSON that `before ARGUMENT after` gave.
 */
static void replay(const char *file, const char *before, const char *after) {
    char *rest = read_file(text_of(FROZEN "/expected/%s.txt", file), NULL);
    ck_assert(*rest);
    for (char *line; (line = strsep(&rest, "\n")) && *line;) {
        const char *argument = strsep(&line, "\t");
        command_result result = run_command("%s '%s' %s", before, argument, after);
        ck_assert_msg(result.status == 0, "%s: %.1500s", argument, result.err);
        assert_kept(argument, line, result.out, result.err);
    }
}

static void replay_snapshots(int model, const char *settings) {
    unpack(model);
    replay(models[model].name, built("compat/snapshot"), settings);
}

START_TEST(models_and_exports_load_as_they_did_through_the_built_in_plugins) {
    replay_snapshots(_i, "");
}
END_TEST

/* Found, not named: so a frozen plugin must also come before any built-in family. */
START_TEST(models_and_exports_load_as_they_did_through_the_frozen_plugins) {
    replay_snapshots(_i, text_of("plugin_dir=%s", built("compat/plugins")));
}
END_TEST

START_TEST(a_frozen_plugin_gives_the_bytes_of_the_built_in_one) {
    static const char *const layouts[] = {"fused", "hf", "vllm"};
    const char *path = text_of(FROZEN "/models/%s", models[_i].name);
    for (size_t layout = 0; layout < LDR_COUNT(layouts); layout++)
        for (int tp = 1; tp <= 4; tp *= 2)
            for (int pp = 1; pp <= 3; pp++) {
                const char *settings = text_of("layout=%s tp=%d pp=%d", layouts[layout], tp, pp);
                assert_same_weights(
                    load_on_host(path, text_of("%s plugin=%s", settings, frozen_plugin(_i))),
                    load_on_host(path, text_of("%s plugin=%s", settings, models[_i].plugin)));
            }
}
END_TEST

static void assert_exports_as_it_did(int model, const char *plugin, const char *out) {
    const char *source = text_of("models/%s", models[model].name);
    const char *earlier = text_of("exports/%s/hf", models[model].name);
    export_to(source, text_of("layout=hf plugin=%s", plugin), out);
    assert_same_weights(load_on_host(earlier, "layout=raw"), load_on_host(out, "layout=raw"));
    assert_kept(out, read_file(text_of("%s/config.json", earlier), NULL),
                read_file(text_of("%s/config.json", out), NULL), "");
}

START_TEST(an_hf_export_has_the_tensors_and_configuration_that_it_had) {
    unpack(_i);
    assert_exports_as_it_did(_i, frozen_plugin(_i), "frozen");
    if (_i < BUILT_IN_MODELS)
        assert_exports_as_it_did(_i, models[_i].plugin, "built-in");
}
END_TEST

START_TEST(the_checksums_of_old_exports_hold) {
    unpack(_i);
    command_result result = run_command(
        "for export in exports/*/*; do loader verify $export --json || exit; done >reports && "
        "grep -c '\"checksums\": *[1-9]' reports");
    ck_assert_msg(result.status == 0, "%s", result.err);
    ck_assert_str_eq(result.out, "5\n");
}
END_TEST

START_TEST(a_client_of_every_function_sees_what_it_saw) {
    const char *client = built("compat/every-call");
    command_result declared = run_command("sed -n 's/^LDR_API.*[ *]\\(ldr_[a-z_]*\\)(.*/\\1/p' "
                                          "'" FROZEN "/loader/loader.h' | sort");
    assert_contains(declared.out, "ldr_open\n");
    ck_assert_str_eq(run_command("nm -Du %s | grep -o 'ldr_[a-z_]*' | sort", client).out,
                     declared.out);

    copy_models();
    pid_t server = start_server("");
    command_result result = run_command("%s models/llama socket %s", client, frozen_plugin(0));
    ck_assert_str_eq(result.out, read_file(FROZEN "/expected/every-call.out", NULL));
    ck_assert_msg(result.status == 0, "%.1500s", result.err);
    stop_server(server);
}
END_TEST

START_TEST(the_server_speaks_attach_protocol_1) {
    copy_models();
    pid_t server = start_server("");
    replay("attach", text_of("%s socket", built("compat/attach")), "");
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    const int all = LDR_COUNT(models);
    tcase_add_loop_test(tests, models_and_exports_load_as_they_did_through_the_built_in_plugins, 0,
                        BUILT_IN_MODELS);
    tcase_add_loop_test(tests, models_and_exports_load_as_they_did_through_the_frozen_plugins, 0,
                        all);
    tcase_add_loop_test(tests, a_frozen_plugin_gives_the_bytes_of_the_built_in_one, 0,
                        BUILT_IN_MODELS);
    tcase_add_loop_test(tests, an_hf_export_has_the_tensors_and_configuration_that_it_had, 0, all);
    tcase_add_loop_test(tests, the_checksums_of_old_exports_hold, 0, all);
    tcase_add_test(tests, a_client_of_every_function_sees_what_it_saw);
    tcase_add_test(tests, the_server_speaks_attach_protocol_1);
}
