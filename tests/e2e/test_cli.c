/* The command line as scripts see it: arguments, exit statuses and reports. */
#include "host/options/option.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <math.h>
#include <string.h>

static void write_small_model(void) {
    ck_assert(write_model("model", &SMALL_MODEL));
}

static command_result expect(int status, const char *command) {
    command_result result = run_command("%s", command);
    ck_assert_msg(result.status == status, "%s: exit %d: %.1500s", command, result.status,
                  result.err);
    return result;
}

static const struct {
    int status;
    const char *command, *words;
} failures[] = {
    {2, "loader", "Usage: loader"},
    {2, "loader --json", "argument is missing"},
    {2, "loader model model", "unexpected argument \"model\""},
    {2, "loader sumary model", "did you mean summary?"},
    {2, "loader convert model", "unknown command \"convert\""},
    {2, "loader model --dtpye fp16", "did you mean --dtype?"},
    {2, "loader model -x", "unknown option -x"},
    {2, "loader model --dtype", "--dtype needs a value"},
    {2, "loader model --dtype --json", "--dtype needs a value"},
    {2, "loader model --json=false", "takes no value"},
    {2, "loader model --dtype fp17 --json", "fp17"},
    {2, "loader model --plugin lama", "llama"},
    {2, "loader model --out out", "option of `loader export`"},
    {2, "loader export model", "--out is missing"},
    {2, "loader export model --out a --out b", "given twice"},
    {2, "RANK=1 WORLD_SIZE=3 loader model --tp 2", "rank 1"},
    {1, "loader absent --json", "absent"},
    {1, "loader -- --json", "--json"},
    {1, "loader model --tp 3", "tp"},
    {1, "loader plan model --max-memory 0=1KiB", "need"},
    {1, "RANK=1 WORLD_SIZE=2 loader absent --tp 2", "loader: rank 1: error: "},
    {1, "loader config >/dev/full", "cannot write to standard output"},
};

START_TEST(a_failure_has_its_status_and_prints_only_to_stderr) {
    command_result result = expect(failures[_i].status, failures[_i].command);
    assert_contains(result.err, failures[_i].words);
    ck_assert_str_eq(result.out, "");
}
END_TEST

static const struct {
    const char *command, *words;
} successes[] = {
    {"loader --help", "Exit status"},
    {"loader export -h", "--max-shard-size SIZE"},
    {"loader help plan", "Usage: loader plan MODEL"},
    {"loader --version", "loader 0."},
    {"loader model --device cpu", "on cpu: layers 0-2, embedding, head"},
    {"loader --dtype=half load model --device cpu", " fp16, fused layout"},
    {"loader model --device cpu --tp 2 --rank 1", "rank 1, at tp 2 and pp 1"},
    {"loader model --device cpu --profile", "Bottleneck: "},
    {"loader export model --out out --tp 2", "rank-00001.safetensors"},
    {"loader export model --out out --profile", "transform"},
    {"loader plan model --max_memory 0=1GiB,1=0", "unused"},
    {"loader plan model --max-memory 0=1,cpu=1GiB", "fits only with host memory"},
    {"loader summary model --depth -1", "model.layers.2.mlp.down_proj"},
    {"loader summary model --input-shape 2,7", "[2, 7, 101]"},
    {"loader verify model", "No NaN or infinity"},
    {"loader export model --out out && loader verify out", "stored checksums matched"},
    {"echo 'loader: {pp: 3}' | loader config --config /dev/stdin", "loader.pp in /dev/stdin"},
    {"loader plugins", "gpt-neox"},
};

START_TEST(a_success_reports_on_stdout_alone) {
    command_result result = expect(0, successes[_i].command);
    assert_contains(result.out, successes[_i].words);
    ck_assert_str_eq(result.err, "");
}
END_TEST

static const struct {
    const char *arguments, *key;
} reports[] = {
    {"model --device cpu --profile", "profile"},
    {"export model --out out", "files"},
    {"plan model --max-memory 0=1GiB", "device_map"},
    {"summary model", "rows"},
    {"verify model", "ok"},
    {"config", "sources"},
    {"plugins", "plugins"},
};

START_TEST(json_is_one_object_and_a_warning_comes_once) {
    command_result result = expect(
        0, text_of("loader --json %s --config '{bf16: {enabled: true}, fp16: {enabled: true}}'",
                   reports[_i].arguments));
    json_t *report = json_loads(result.out, 0, NULL);
    ck_assert_msg(json_object_get(report, reports[_i].key), "%.1500s", result.out);
    json_decref(report);
    const char *warning = strstr(result.err, "loader: warning: bf16.enabled");
    ck_assert_msg(warning && !strstr(warning + 1, "loader:"), "stderr: %s", result.err);
}
END_TEST

START_TEST(every_option_has_a_flag) {
    const char *help = expect(0, "loader --help").out;
    for (size_t i = 0; i < ldr_option_count; i++) {
        char *flag = text_of("  --%s ", ldr_option_table[i].key);
        for (char *underscore; (underscore = strchr(flag, '_'));)
            *underscore = '-';
        assert_contains(help, flag);
    }
}
END_TEST

START_TEST(findings_fail_verify_and_cannot_control_the_terminal) {
    float values[] = {1, NAN};
    test_tensor tensor = {"w\xC2\x9BJ", LDR_F32, 1, {2}, values};
    ck_assert(write_safetensors("bad.safetensors", &tensor, 1, 0));
    command_result result = expect(1, "loader verify bad.safetensors --json");
    assert_contains(result.out, "\"ok\": false");
    assert_contains(result.err, "w??J");
    assert_contains(result.err, "NaN");
}
END_TEST

/* A LLaMA of one layer and width 1 has 17 parameters beside its tied embedding. */
static const struct {
    int64_t total;
    const char *shown;
} counts[] = {{999, "999"},      {1000, "1.0 K"},    {1150, "1.2 K"},      {99960, "100.0 K"},
              {999999, "999 K"}, {1000000, "1.0 M"}, {1738415616, "1.7 B"}};

START_TEST(counts_follow_lightnings_convention) {
    test_model model = {1, 1, 1, 1, 2, 2, counts[_i].total - 17, LDR_F32, true, false, 1, 1};
    ck_assert(write_model_config("counted", &model));
    assert_contains(expect(0, "loader summary counted --json").out,
                    text_of("\"total_params\": %lld,", (long long)counts[_i].total));
    assert_contains(expect(0, "loader summary counted").out,
                    text_of("%s  Total params\n", counts[_i].shown));
}
END_TEST

START_TEST(a_file_size_limit_leaves_no_partial_file) {
    command_result result = expect(1, "ulimit -f 16; loader export model --out out");
    assert_contains(result.err, "too large");
    ck_assert_str_eq(run_command("find out -type f").out, "");
}
END_TEST

START_TEST(closed_streams_do_not_damage_an_export) {
    expect(1, "loader export model --out out <&- >&- 2>&-");
    expect(0, "loader verify out");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_small_model, NULL);
    tcase_add_loop_test(tests, a_failure_has_its_status_and_prints_only_to_stderr, 0,
                        LDR_COUNT(failures));
    tcase_add_loop_test(tests, a_success_reports_on_stdout_alone, 0, LDR_COUNT(successes));
    tcase_add_loop_test(tests, json_is_one_object_and_a_warning_comes_once, 0, LDR_COUNT(reports));
    tcase_add_test(tests, every_option_has_a_flag);
    tcase_add_test(tests, findings_fail_verify_and_cannot_control_the_terminal);
    tcase_add_loop_test(tests, counts_follow_lightnings_convention, 0, LDR_COUNT(counts));
    tcase_add_test(tests, a_file_size_limit_leaves_no_partial_file);
    tcase_add_test(tests, closed_streams_do_not_damage_an_export);
}
