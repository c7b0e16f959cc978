/* Folders as trainers and downloads leave them, through the command. */
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <math.h>
#include <string.h>

#define Q_PROJ "base_model.model.model.layers.0.self_attn.q_proj"
#define POINTER "version https://git-lfs.github.com/spec/v1\nsize 5\n"

static void write_small(const char *folder, int shards, uint64_t seed) {
    test_model model = SMALL_MODEL;
    model.shards = shards;
    model.seed = seed;
    ck_assert(write_model(folder, &model));
}

/* `keys` is JSON text, with a comma after each. */
static void add_to_config(const char *folder, const char *keys) {
    const char *path = text_of("%s/config.json", folder);
    write_text(path, text_of("{%s%s", keys, read_file(path, NULL) + 1));
}

/* Factors of rank 1 for the first layer's query projection. `a` may be NULL. */
static void write_adapter(const char *folder, const char *targets, const float *a) {
    const test_tensor factors[] = {{Q_PROJ ".lora_A.weight", LDR_F32, 2, {1, 40}, a},
                                   {Q_PROJ ".lora_B.weight", LDR_F32, 2, {64, 1}, NULL}};
    write_text(text_of("%s/adapter_config.json", folder),
               text_of("{\"peft_type\": \"LORA\", \"r\": 1, \"target_modules\": %s}", targets));
    ck_assert(write_safetensors(text_of("%s/adapter_model.safetensors", folder), factors, 2, 1));
}

static const char *stderr_of(int status, const char *command) {
    command_result result = run_command("%s", command);
    ck_assert_msg(result.status == status, "%s: exit %d: %s", command, result.status, result.err);
    return result.err;
}

START_TEST(an_adapter_beside_the_weights_is_mentioned_unless_one_is_merged) {
    write_small("m", 1, 1);
    write_small("plain", 1, 1);
    write_adapter("m", "[\"layers.0.self_attn.q_proj\"]", NULL);
    assert_contains(stderr_of(0, "loader m"), "--lora m");
    assert_same_weights(load_on_host("plain", ""), load_on_host("m", ""));
    ck_assert_str_eq(stderr_of(0, "loader m --lora m"), "");
    ck_assert_str_eq(stderr_of(0, "loader m/model.safetensors"), "");
}
END_TEST

START_TEST(an_adapter_that_lacks_targeted_modules_is_mentioned) {
    write_small("m", 1, 1);
    write_adapter("a", "[\"q_proj\", \"1.self_attn.v_proj\"]", NULL);
    const char *said = stderr_of(0, "loader m --lora a");
    assert_contains(said, "no factors for 3 of the matrices");
    assert_contains(said, "model.layers.1.self_attn.q_proj.weight");
}
END_TEST

START_TEST(a_diverged_adapter_is_mentioned_once) {
    const float a[40] = {[39] = _i ? INFINITY : NAN};
    write_small("m", 1, 1);
    write_adapter("a", "[\"layers.0.self_attn.q_proj\"]", a);
    /* A finite weight that becomes infinite is also an overflow. */
    const char *said = stderr_of(_i, "loader export m --lora a --out out --tp 2 --dtype fp32");
    assert_contains(said, "q_proj.lora_A.weight holds NaN or infinity");
    ck_assert_ptr_null(strstr(strchr(said, '\n'), "holds NaN"));
    assert_contains(stderr_of(1, "loader verify a/adapter_model.safetensors"), "lora_A");
}
END_TEST

/* Copies a model, with `prefix` before each name, less the tensor `dropped` and with `added`. */
static void write_renamed(const char *from, const char *to, const char *prefix, const char *dropped,
                          const char *added) {
    ldr_weights *weights = load_on_host(from, "layout=raw");
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    test_tensor copies[100] = {{added, LDR_F32, 1, {1}, NULL}};
    size_t count = added != NULL;
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *at = ldr_tensors_at(tensors, i);
        ck_assert_uint_lt(count, LDR_COUNT(copies));
        if (strcmp(at->name, dropped) != 0)
            copies[count++] = (test_tensor){text_of("%s%s", prefix, at->name),
                                            LDR_BF16,
                                            at->ndim,
                                            {at->shape[0], at->shape[at->ndim - 1]},
                                            at->data};
    }
    write_text(text_of("%s/config.json", to), read_file(text_of("%s/config.json", from), NULL));
    ck_assert(write_safetensors(text_of("%s/model.safetensors", to), copies, count, 1));
    ldr_weights_free(weights);
}

START_TEST(a_model_loads_from_under_an_attribute) {
    write_small("m", 1, 1);
    write_renamed("m", "lightning", "model.", "", NULL);
    assert_same_weights(load_on_host("m", "tp=2"), load_on_host("lightning", "tp=2"));
    export_to("lightning", "", "out");
    assert_same_weights(load_on_host("m", "layout=hf"), load_on_host("out", "layout=hf"));

    write_renamed("m", "trl", "module.pretrained_model.", "", "v_head.summary.bias");
    assert_contains(stderr_of(1, "loader trl"), "no place: v_head.summary.bias.");
    assert_same_weights(load_on_host("m", ""), load_on_host("trl", "allow_unused=true"));

    write_renamed("m", "two", "student.", "", "teacher.model.embed_tokens.weight");
    assert_contains(stderr_of(1, "loader two --allow-unused"), "more than one model");
}
END_TEST

/* This family tells its norm by a stored name, which is found only with the attribute. */
START_TEST(a_family_probes_under_the_attribute) {
    const char *model = TEST_SOURCE_DIR "/tests/compat/1.0/models/neox-rms";
    write_renamed(model, "m", "lm.", "", NULL);
    export_to("m", "", "out");
    assert_same_weights(load_on_host(model, ""), load_on_host("out", ""));
}
END_TEST

START_TEST(an_unmerged_peft_state_is_named) {
    write_small("m", 1, 1);
    write_renamed("m", "whole", "base_model.model.", "", Q_PROJ ".lora_A.default.weight");
    assert_contains(stderr_of(1, "loader whole"), "merge_and_unload()");
}
END_TEST

START_TEST(a_model_without_a_head_is_named) {
    write_small("m", 1, 1);
    write_renamed("m", "scorer", "", "lm_head.weight", "score.weight");
    ck_assert_ptr_null(strstr(stderr_of(1, "loader scorer"), "classifier"));
    stderr_of(0, "sed -i s/ForCausalLM/ForSequenceClassification/ scorer/config.json");
    assert_contains(stderr_of(1, "loader scorer"),
                    "only with --layout raw; this is a LlamaForSequenceClassification");
}
END_TEST

START_TEST(an_export_does_not_name_its_sources_file) {
    write_small("m", 1, 1);
    write_small("tuned", 1, 2);
    stderr_of(0, "cp tuned/model.safetensors m/tuned.safetensors");
    add_to_config("m", "\"transformers_weights\": \"tuned.safetensors\",");
    export_to("m", "layout=hf", "out");
    assert_same_weights(load_on_host("tuned", ""), load_on_host("out", ""));
    ck_assert_ptr_null(strstr(read_file("out/config.json", NULL), "transformers_weights"));
}
END_TEST

START_TEST(other_configuration_files_are_mentioned) {
    write_small("m", 1, 1);
    add_to_config("m", "\"configuration_files\": [\"config.5.0.0.json\"],");
    assert_contains(stderr_of(0, "loader m"), "configuration_files");
}
END_TEST

START_TEST(a_plan_needs_no_fetched_weights) {
    static const struct {
        int shards;
        const char *damage, *cause;
    } cases[] = {
        {3, "rm m/*.safetensors", "3 of its 3 shards are missing"},
        {3, "for file in m/*.safetensors; do cp pointer $file; done", "git lfs pull"},
        {1, "cp pointer m/model.safetensors", "git lfs pull"},
    };
    write_text("pointer", POINTER);
    write_small("m", cases[_i].shards, 1);
    const char *summary = run_command("loader summary m").out;
    assert_contains(summary, "Total params");
    stderr_of(0, cases[_i].damage);

    ck_assert_str_eq(run_command("loader summary m").out, summary);
    assert_contains(stderr_of(0, "loader plan m --max-memory 0=1GiB"), cases[_i].cause);
    static const char *const need_weights[] = {"m", "m --layout raw", "export m --out out",
                                               "verify m"};
    for (size_t i = 0; i < LDR_COUNT(need_weights); i++) {
        const char *said = stderr_of(1, text_of("loader %s", need_weights[i]));
        assert_contains(strstr(said, "error: "), cases[_i].cause);
    }
}
END_TEST

START_TEST(a_partial_download_is_not_planned) {
    write_small("m", 3, 1);
    stderr_of(0, "rm m/model-00001-*");
    assert_contains(stderr_of(1, "loader plan m"), "1 of its 3 shards is missing");
}
END_TEST

START_TEST(more_shards_than_the_soft_limit_load) {
    write_small("m", 30, 1);
    assert_contains(stderr_of(1, "ulimit -n 24 && loader m --device cpu"), "ulimit -n");
    stderr_of(0, "ulimit -Sn 24 && loader m --device cpu");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, an_adapter_beside_the_weights_is_mentioned_unless_one_is_merged);
    tcase_add_test(tests, an_adapter_that_lacks_targeted_modules_is_mentioned);
    tcase_add_loop_test(tests, a_diverged_adapter_is_mentioned_once, 0, 2);
    tcase_add_test(tests, a_model_loads_from_under_an_attribute);
    tcase_add_test(tests, a_family_probes_under_the_attribute);
    tcase_add_test(tests, an_unmerged_peft_state_is_named);
    tcase_add_test(tests, a_model_without_a_head_is_named);
    tcase_add_test(tests, an_export_does_not_name_its_sources_file);
    tcase_add_test(tests, other_configuration_files_are_mentioned);
    tcase_add_loop_test(tests, a_plan_needs_no_fetched_weights, 0, 3);
    tcase_add_test(tests, a_partial_download_is_not_planned);
    tcase_add_test(tests, more_shards_than_the_soft_limit_load);
}
