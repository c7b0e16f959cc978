#include "host/options/option.h"
#include "tests/support/support.h"

#include "host/base/checked.h"
#include "host/json/info.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

static ldr_options *options;
static ldr_info *report;
static ldr_arena arena;
static ldr_settings settings;

static void start(void) {
    clearenv();
    assert_ok(ldr_options_new(&options, &test_error));
}

static ldr_status set(const char *key, const char *value) {
    return ldr_options_set(options, key, value, &test_error);
}

/* Takes words of the form key=value; a key in capitals is an environment variable. */
static ldr_status resolve(const char *words) {
    for (char *rest = text_of("%s", words), *word; *words && (word = strsep(&rest, " "));) {
        const char *key = strsep(&word, "=");
        if (*key < 'a')
            setenv(key, word, 1);
        else
            LDR_TRY(set(key, word));
    }
    return ldr_settings_resolve(options, NULL, &arena, &settings, &test_error);
}

/* A value of the report, as JSON. */
static const char *shown(const char *path) {
    ldr_info_free(report);
    assert_ok(ldr_options_report(options, &report, &test_error));
    char *json = json_dumps(ldr_json_at(report->root, path), JSON_ENCODE_ANY);
    ck_assert_msg(json, "the report lacks %s", path);
    const char *kept = text_of("%s", json);
    free(json);
    return kept;
}

static void assert_shown(const char *path, const char *json) {
    const char *found = shown(path);
    ck_assert_str_eq(found, json);
}

START_TEST(has_defaults) {
    assert_ok(ldr_settings_resolve(NULL, NULL, &arena, &settings, &test_error));
    ck_assert(settings.tp == 1 && settings.pp == 1 && settings.dp == 1 && settings.rank == -1);
    ck_assert(settings.reserve == -1 && settings.batch == 1 && settings.depth == 3);
    ck_assert_uint_eq(settings.max_shard_size, 5000000000);
    assert_shown("dtype", "\"auto\"");
    assert_shown("rank", "null");
    assert_shown("sources.tp", "\"default\"");
}
END_TEST

START_TEST(fills_every_kind_of_field) {
    assert_ok(resolve("plugin=llama plugin-dir=a plugin_dir=b plugin-dir=a layout=HF dtype=half "
                      "device=cuda:2,0 max-memory=2=1.5GiB,0=8GB,cpu=0 reserve=1.1gb force=true "
                      "depth=-1 input-shape=2,16 io=direct format=paddle tp=2 rank=5"));
    ck_assert_str_eq(settings.plugin, "llama");
    ck_assert_uint_eq(settings.plugin_dir_count, 2);
    ck_assert_str_eq(settings.plugin_dirs[1], "b");
    ck_assert(settings.layout == LDR_LAYOUT_HF && settings.dtype == LDR_F16);
    ck_assert(settings.gpu_count == 2 && settings.gpus[0] == 2 && settings.gpus[1] == 0);
    ck_assert_uint_eq(settings.max_memory[0].bytes, 1536 * LDR_MIB);
    ck_assert_uint_eq(settings.max_memory[1].bytes, 8000000000);
    ck_assert(settings.max_memory_count == 3 && settings.max_memory[2].device == LDR_HOST);
    ck_assert_int_eq(settings.reserve, 1100000000);
    ck_assert(settings.force && !settings.peft && settings.depth == -1 && settings.rank == 5);
    ck_assert(settings.input_shape[0] == 2 && settings.input_shape[1] == 16);
    ck_assert(settings.io == LDR_IO_DIRECT && settings.format == LDR_FORMAT_PADDLE);
    assert_shown("max_memory", "\"2=1536MiB,0=8GB,cpu=0\"");
    assert_shown("sources.max_memory", "\"--max-memory\"");
}
END_TEST

static const struct {
    const char *words, *message;
} refusals[] = {
    {"dtpye=fp16", "did you mean dtype?"},
    {"dtype=fp17", "\"fp17\" for --dtype: expected one of auto, fp32, fp16, bf16"},
    {"tp=0", "from 1 to 65536"},
    {"tp=2.5", "whole number"},
    {"tp=99999999999999999999", "whole number"},
    {"tp=4096 pp=4096", "the most is"},
    {"tp=2 tp=4", "--tp says 2, but --tp says 4"},
    {"tp=2 dp=2 rank=4", "ranks 0 to 3"},
    {"force=maybe", "true or false"},
    {"lora=", "a path"},
    {"reserve=2G", "a size"},
    {"reserve=-1GiB", "a size"},
    {"reserve=1.5", "a size"},
    {"reserve=nan", "a size"},
    {"reserve=0x10", "a size"},
    {"reserve=1e30GB", "a size"},
    {"max-shard-size=0", "above 0"},
    {"reserve=1GiB context=4096", "--reserve conflicts with --context"},
    {"batch=4", "needs --context"},
    {"device=tpu", "unknown device"},
    {"device=cuda:", "unknown device"},
    {"device=cuda:0,", "unknown device"},
    {"device=cuda:1,1", "cuda:1 is repeated"},
    {"max-memory=24GiB", "DEVICE=SIZE"},
    {"max-memory=disk=1GB", "unknown device \"disk\""},
    {"max-memory=0=1GB,cuda:0=2GB", "cuda:0 is repeated"},
    {"max-memory=0=lots", "a size"},
    {"max-memory=0=1GB device=cpu", "--device conflicts with --max-memory"},
    {"max-memory=cpu=1GB device=cuda", "no GPU has a budget"},
    {"max-memory=0=1GB device=cuda:1", "not among the devices"},
    {"max-memory=0=1GB device=cuda:0,1", "has no budget"},
    {"input-shape=8", "as in 1,2048"},
    {"zero3=8 tp=2", "--zero3 conflicts with --tp"},
    {"tp=2 RANK=1 WORLD_SIZE=3", "rank 1: the launcher started 3 processes (WORLD_SIZE)"},
    {"tp=2 dp=3 RANK=1 WORLD_SIZE=4", "need 6 at dp 3"},
    {"tp=2 RANK=2 WORLD_SIZE=2", "RANK is \"2\""},
    {"tp=2 RANK=0 WORLD_SIZE=two", "WORLD_SIZE is \"two\""},
    {"config=absent.json", "no such file"},
    {"config=.", "cannot read"},
    {"config={a:{b:1,b:2}}", "duplicate key \"b\""},
    {"config={loader:{dtpye:1}}", "unknown setting loader.dtpye"},
    {"config={loader:[]}", "loader in the --config text must be an object"},
    {"config={loader:{tp:[2]}}", "a single value"},
    {"config={loader:{lora:3}}", "a string"},
    {"config={loader:{serve:1}}", "loader.serve"},
    {"config={loader:{dtype:fp16,\n}}", "runs to the end of its line"},
    {"config={tensor_parallel:4}", "must be an object, but is 4"},
    {"config={tensor_parallel:{tp:4}}", "tensor_parallel.tp in"},
    {"config={tensor_parallel:{autotp_size:true}}", "whole number"},
    {"config={tensor_parallel:{autotp_size:2,tp:{tp_size:4}}}",
     "tp_size in the --config text says"},
    {"config={bf16:{enabled:'yes'}}", "true, false or"},
    {"config={bfloat16:{enabled:true}} dtype=fp16", "bfloat16.enabled in"},
};

START_TEST(refuses_with_the_cause) {
    assert_fails(resolve(refusals[_i].words), LDR_ERROR_USAGE, refusals[_i].message);
    ck_assert_int_eq(test_error.status, LDR_ERROR_USAGE);
}
END_TEST

static const struct {
    const char *words, *path, *json;
} outcomes[] = {
    {"dtype=BFloat16 dtype=torch.bfloat16 dtype=auto", "dtype", "\"bf16\""},
    {"reserve=1024MiB reserve=1GiB", "reserve", "\"1GiB\""},
    {"config={tensor_parallel:{autotp_size:0,tp:null}} tp=4", "tp", "4"},
    {"config={tensor_parallel:{autotp_size:2.0}}", "tp", "2"},
    {"config={fp16:{enabled:'auto'},bf16:{enabled:false}}", "dtype", "\"auto\""},
    {"config={fp16:{enabled:true},bf16:{enabled:true}}", "dtype", "\"bf16\""},
    {"config={fp16:{enabled:true},bf16:{enabled:true}}", "warnings.0",
     "\"bf16.enabled and fp16.enabled are both on in the --config text; using bf16\""},
    {"config={loader:{max_memory:{1:'8GiB',cpu:5e9}}}", "max_memory", "\"1=8GiB,cpu=5GB\""},
    {"config=/dev/null", "warnings", "[\"/dev/null is empty, so it sets nothing\"]"},
    {"config={tp:2}", "tp", "1"},
    {"config={tp:2,steps:9}", "warnings",
     "[\"tp in the --config text is ignored; to set it, put it under loader\"]"},
    {"config={loader:{reserve:0,rank:0}}", "reserve", "\"0\""},
    {"config={loader:{input_shape:[1,8]}}", "input_shape", "\"1,8\""},
    {"config={loader:{root:['a','b']}} root=c", "root", "[\"a\", \"b\", \"c\"]"},
    {"config={loader:{serve:{any:[1]}}}", "serve", "{\"any\": [1]}"},
    {"config=e2xvYWRlcjp7cHA6M319", "pp", "3"},
    {"config=e2xvYWRlcjp7cHA6MzB9fQ==", "pp", "30"},
    {"config=e2xvYWRlcjp7cHA6MzB9fQ", "sources.pp", "\"loader.pp in the --config text\""},
    {"tp=2 RANK=3 WORLD_SIZE=4", "sources.rank", "\"RANK\""},
    {"tp=2 RANK=3 WORLD_SIZE=4", "dp", "2"},
};

START_TEST(reports_the_value_in_force) {
    assert_ok(resolve(outcomes[_i].words));
    assert_shown(outcomes[_i].path, outcomes[_i].json);
}
END_TEST

static const struct {
    const char *words;
    int rank, local_rank;
} launches[] = {
    {"tp=2 RANK=1 WORLD_SIZE=2 LOCAL_RANK=0", 1, 0},
    {"pp=2 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", 3, 1},
    {"tp=2 PMI_RANK=1 PMI_SIZE=2", 1, -1},
    {"tp=2 PMI_RANK=1 PMI_SIZE=2 SLURM_PROCID=1 SLURM_LOCALID=0", 1, 0},
    {"tp=2 SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0", 0, 0},
    {"tp=2 SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_JOB_ID=7", -1, -1},
    {"tp=2 SLURM_PROCID=0 SLURM_NTASKS=1", -1, -1},
    {"tp=4 RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0", 3, 1},
    {"RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", -1, -1},
    {"tp=2 RANK=1", -1, -1},
    {"tp=2 rank=0 RANK=2 WORLD_SIZE=3 LOCAL_RANK=2", 0, 2},
};

START_TEST(follows_the_launcher) {
    assert_ok(resolve(launches[_i].words));
    ck_assert_int_eq(settings.rank, launches[_i].rank);
    ck_assert_int_eq(settings.local_rank, launches[_i].local_rank);
}
END_TEST

START_TEST(a_refused_configuration_changes_nothing) {
    assert_ok(set("tp", "2"));
    const char *before = shown("");
    assert_fails(set("config", "{bf16: {enabled: true}, fp16: {enabled: true},"
                               " loader: {pp: 2, serve: {}, tp: 4}}"),
                 LDR_ERROR_USAGE, "--tp says 2, but loader.tp in the --config text says 4");
    assert_shown("", before);
}
END_TEST

START_TEST(includes_other_configurations) {
    write_text("site.hjson", "loader: {\n  config: deepspeed.json\n  pp: 2\n}");
    write_text("deepspeed.json", "{\"tensor_parallel\": {\"autotp_size\": 4}}");
    write_text("loop.hjson", "loader: {config: 'loop.hjson'}");
    assert_ok(set("config", "site.hjson"));
    assert_shown("sources.tp", "\"tensor_parallel.autotp_size in deepspeed.json\"");
    assert_fails(set("config", "loop.hjson"), LDR_ERROR_USAGE, "include itself");
}
END_TEST

START_TEST(stated_options_set_the_same_again) {
    assert_ok(resolve("config={bf16:{enabled:true},loader:{max_memory:{0:1e9}}} root=a root=b "
                      "peft=true input-shape=1x4 device=cuda:0"));
    json_t *stated = ldr_options_stated(options), *value;
    const char *key;
    ldr_options_free(options);
    assert_ok(ldr_options_new(&options, &test_error));
    json_object_foreach(stated, key, value) {
        for (size_t i = 0; i < json_array_size(value); i++)
            assert_ok(set(key, json_string_value(json_array_get(value, i))));
        if (!json_is_array(value))
            assert_ok(set(key, json_string_value(value)));
    }
    json_t *again = ldr_options_stated(options);
    ck_assert_uint_eq(json_object_size(stated), 6);
    ck_assert(json_equal(stated, again));
    assert_shown("dtype", "\"bf16\"");
    json_decref(stated);
    json_decref(again);
}
END_TEST

START_TEST(the_default_configuration_lists_every_option_and_sets_none) {
    const char *path = TEST_SOURCE_DIR "/conf/loader.hjson", *before = shown("");
    assert_ok(set("config", path));
    assert_shown("", before);
    for (size_t i = 0; i < ldr_option_count; i++)
        assert_contains(read_file(path, NULL), text_of(" %s: ", ldr_option_table[i].key));
}
END_TEST

START_TEST(every_example_loads) {
    glob_t found;
    ck_assert_int_eq(glob(TEST_SOURCE_DIR "/conf/examples/*json", 0, NULL, &found), 0);
    const char *defaults = shown("sources");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        ldr_options_free(options);
        assert_ok(ldr_options_new(&options, &test_error));
        assert_ok(set("config", found.gl_pathv[i]));
        ck_assert(strcmp(shown("sources"), defaults) != 0);
    }
    globfree(&found);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, start, NULL);
    tcase_add_test(tests, has_defaults);
    tcase_add_test(tests, fills_every_kind_of_field);
    tcase_add_loop_test(tests, refuses_with_the_cause, 0, LDR_COUNT(refusals));
    tcase_add_loop_test(tests, reports_the_value_in_force, 0, LDR_COUNT(outcomes));
    tcase_add_loop_test(tests, follows_the_launcher, 0, LDR_COUNT(launches));
    tcase_add_test(tests, a_refused_configuration_changes_nothing);
    tcase_add_test(tests, includes_other_configurations);
    tcase_add_test(tests, stated_options_set_the_same_again);
    tcase_add_test(tests, the_default_configuration_lists_every_option_and_sets_none);
    tcase_add_test(tests, every_example_loads);
}
