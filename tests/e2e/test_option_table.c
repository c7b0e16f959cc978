/* What follows from the table of options. Each test runs once for each row, so a new option is
 * covered by its row. */
#include "host/api/attach_request.h"
#include "host/api/model.h"
#include "host/base/text.h"
#include "host/options/table.h"
#include "tests/support/loading.h"
#include "tests/support/server.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_SAMPLES = 16 };

/* Values to try; NULL ends them. */
typedef struct samples {
    const char *values[MAX_SAMPLES + 1];
} samples;

static samples samples_of(const ldr_option *option) {
    static const samples by_kind[] = {
        [LDR_OPTION_SWITCH] = {{"true"}},       [LDR_OPTION_COUNT] = {{"2", "4"}},
        [LDR_OPTION_SIZE] = {{"1MiB", "2MiB"}}, [LDR_OPTION_NAME] = {{"other"}},
        [LDR_OPTION_PATH] = {{"adapter"}},      [LDR_OPTION_PATHS] = {{"."}},
        [LDR_OPTION_DEVICE] = {{"cpu"}},        [LDR_OPTION_BUDGETS] = {{"cpu=1GiB"}},
        [LDR_OPTION_SHAPE] = {{"1,8"}}};
    samples result = by_kind[option->kind];
    size_t count = 0;
    for (const ldr_choice *choice = option->choices; choice && choice[1].name; choice++)
        if (choice[1].value != choice->value && count < MAX_SAMPLES)
            result.values[count++] = choice[1].name;
    ck_assert_msg(result.values[0], "no value to try for %s", option->key);
    return result;
}

static void write_model_and_adapter(void) {
    write_small_model("model", 1);
    write_small_adapter("adapter");
}

static void write_mixtral_configuration(void) {
    ck_assert_int_eq(run_command("rm model/*").status, 0);
    write_text("model/config.json", "{\"model_type\": \"mixtral\"}");
}

static const char *content_of(const char *stated) {
    ldr_options *options = options_of(stated);
    ldr_arena arena = {0};
    ldr_settings settings;
    assert_ok(ldr_settings_resolve(options, NULL, &arena, &settings, &test_error));
    json_t *content = ldr_settings_content(&settings);
    char *json = json_dumps(content, JSON_SORT_KEYS);
    const char *text = text_of("%s", json);
    free(json);
    json_decref(content);
    ldr_arena_free(&arena);
    ldr_options_free(options);
    return text;
}

typedef struct marks {
    const char *identity, *fingerprint; /* NULL if the model does not open so */
} marks;

static marks marks_of(const char *stated) {
    ldr_model *model;
    if (try_open("model", stated, &model) != LDR_OK)
        return (marks){0};
    ldr_fingerprint fingerprint;
    assert_ok(ldr_model_fingerprint(model, &fingerprint, &test_error));
    marks result = {text_of("%s", ldr_info_text(ldr_model_info(model), "identity", "")),
                    text_of("%s", fingerprint.text)};
    ldr_model_free(model);
    return result;
}

START_TEST(content_options_and_no_others_tell_weights_apart) {
    const ldr_option *option = &ldr_option_table[_i];
    bool content = option->effect == LDR_EFFECT_CONTENT;
    write_model_and_adapter();
    const char *base = option->effect == LDR_EFFECT_PART ? "tp=2 pp=3 " : "";
    if (ldr_equal(option->key, "ep")) {
        write_mixtral_configuration();
        base = "tp=4 ";
    }
    /* Unlike in a LLaMA, every layout differs in a Mixtral. */
    if (ldr_equal(option->key, "layout"))
        write_mixtral_configuration();
    marks plain = marks_of(base), found[MAX_SAMPLES];
    ck_assert(plain.identity);
    samples tried = samples_of(option);
    size_t opened = 0, changed = 0;
    for (const char **value = tried.values; *value; value++) {
        const char *stated = text_of("%s%s=%s", base, option->key, *value);
        if (content)
            ck_assert_str_ne(content_of(stated), content_of(base));
        marks now = marks_of(stated);
        if (!now.identity)
            continue;
        bool new_identity = !ldr_equal(now.identity, plain.identity);
        bool new_fingerprint = !ldr_equal(now.fingerprint, plain.fingerprint);
        ck_assert_msg(content || !new_fingerprint, "%s changes the fingerprint", stated);
        ck_assert_msg(content || new_identity == (option->effect == LDR_EFFECT_PART),
                      "%s has the wrong effect on the key", stated);
        for (size_t i = 0; content && i < opened; i++) {
            ck_assert_str_ne(found[i].identity, now.identity);
            ck_assert_str_ne(found[i].fingerprint, now.fingerprint);
        }
        found[opened++] = now;
        changed += new_identity && new_fingerprint;
    }
    /* One choice of several may be what the model gets anyway. */
    if (content)
        ck_assert_msg(changed + (opened > 1) >= opened, "%s leaves the key as it is", option->key);
}
END_TEST

START_TEST(a_request_has_all_but_the_callers_options_with_absolute_paths) {
    const ldr_option *option = &ldr_option_table[_i];
    write_model_and_adapter();
    const char *value = option->file_offset ? "./mine" : samples_of(option).values[0];
    const char *needs = ldr_equal(option->key, "batch")  ? "context=8 "
                        : ldr_equal(option->key, "name") ? "server=socket "
                        : ldr_equal(option->key, "ep")   ? "tp=4 "
                                                         : "";
    ldr_options *options = options_of(text_of("%sdevice=cpu %s=%s", needs, option->key, value));
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_attach_request request;
    assert_ok(ldr_settings_resolve(options, NULL, &arena, &settings, &test_error));
    assert_ok(ldr_attach_request_make("model", options, &settings, &arena, &request, &test_error));
    const json_t *sent = json_object_get(request.body, option->key);
    /* The name is sent in place of the path. */
    ck_assert_int_eq(sent != NULL, option->effect != LDR_EFFECT_CALLER || settings.name);
    char folder[4096];
    if (sent && (option->kind == LDR_OPTION_PATH || option->file_offset))
        ck_assert_str_eq(json_string_value(sent),
                         text_of("%s/%s", getcwd(folder, sizeof folder), value));
    json_decref(request.body);
    ldr_arena_free(&arena);
    ldr_options_free(options);
}
END_TEST

static char *with_dashes(const char *key, const char *dash) {
    char *flag = text_of("%s%s", dash, dash);
    for (; *key; key++)
        flag =
            *key == '_' || *key == '-' ? text_of("%s%s", flag, dash) : text_of("%s%c", flag, *key);
    return flag;
}

/* The line that has `start`, and then no more of a word, must name each choice. */
static void assert_listed(const char *where, const char *text, const char *start,
                          const ldr_choice *choices) {
    const char *line = text;
    do {
        line = strstr(line, start);
        ck_assert_msg(line, "%s lacks %s", where, start);
        line += strlen(start);
    } while (*line == '-' || *line == '_' || (*line >= 'a' && *line <= 'z'));
    line = text_of("%.*s", (int)strcspn(line, "\n"), line);
    for (const ldr_choice *choice = choices; choice && choice->name; choice++) {
        bool first_name = choice == choices || choice->value != choice[-1].value;
        if (first_name && !ldr_equal(choice->name, "auto") && !ldr_equal(choice->name, "none"))
            ck_assert_msg(strstr(line, choice->name), "%s lacks %s at %s", where, choice->name,
                          start);
    }
}

static void assert_in_file(const char *path, const char *start, const ldr_choice *choices) {
    assert_listed(path, read_file(text_of("%s/%s", TEST_SOURCE_DIR, path), NULL), start, choices);
}

/* The completions take the flags from --help, but have the choices themselves. */
START_TEST(every_option_is_documented) {
    const char *help = run_command("loader --help").out;
    command_result manual = run_command(
        "cmake -D program=loader -D output=loader.1 -D template='%s/sdk/share/loader.1.in' "
        "-P '%s/sdk/cmake/MakeManual.cmake' && cat loader.1",
        TEST_SOURCE_DIR, TEST_SOURCE_DIR);
    ck_assert_msg(manual.status == 0, "%s", manual.err);
    for (const ldr_option *option = ldr_option_table; option < ldr_option_table + ldr_option_count;
         option++) {
        const char *flag = with_dashes(option->key, "-");
        assert_listed("--help", help, text_of("\n  %s", flag), option->choices);
        assert_listed("the man page", manual.out, text_of(".B %s", with_dashes(option->key, "\\-")),
                      NULL);
        assert_in_file("docs/cli.md", text_of("`%s", flag), option->choices);
        assert_in_file("conf/loader.hjson", text_of("\n  %s", option->key), option->choices);
        if (option->choices) {
            assert_in_file("sdk/share/loader.bash", flag, option->choices);
            assert_in_file("sdk/share/loader.zsh", flag, option->choices);
        }
    }
}
END_TEST

/* The value is what release 1.0 wrote for this model and these settings. */
START_TEST(a_rank_of_the_first_release_has_todays_fingerprint) {
    ldr_model *model;
    ldr_fingerprint fingerprint;
    assert_ok(try_open(TEST_SOURCE_DIR "/tests/compat/export-v1/hf-shards",
                       "tp=2 rank=1 dtype=fp16", &model));
    assert_ok(ldr_model_fingerprint(model, &fingerprint, &test_error));
    ck_assert_str_eq(fingerprint.text, "c2cbbb25d46dc3295e2d615b463fd542");
    ldr_model_free(model);
}
END_TEST

void add_tests(TCase *tests) {
    int rows = (int)ldr_option_count;
    tcase_add_loop_test(tests, content_options_and_no_others_tell_weights_apart, 0, rows);
    tcase_add_loop_test(tests, a_request_has_all_but_the_callers_options_with_absolute_paths, 0,
                        rows);
    tcase_add_test(tests, every_option_is_documented);
    tcase_add_test(tests, a_rank_of_the_first_release_has_todays_fingerprint);
}
