/* export --format gguf, and its files as sources. tests/peers runs them in llama.cpp. */
#include "tests/support/gguf.h"
#include "tests/support/remote.h"

#include <string.h>

#define MODEL ((test_model){2, 64, 4, 2, 16, 128, 6, LDR_BF16, false, true, 1, 1})

static gguf_file keys;

static void write_source(const test_model *model) {
    ck_assert(write_model("m", model));
    write_text("m/tokenizer.json", BYTE_LEVEL_TOKENIZER);
}

static void configure(const char *members) {
    write_text("m/config.json", text_of("{%s, %s", members, read_file("m/config.json", NULL) + 1));
}

static void assert_runs(const char *command) {
    command_result result = run_command("%s", command);
    ck_assert_msg(result.status == 0, "%s: %s%s", command, result.out, result.err);
}

static void assert_refused(const char *arguments, int status, const char *words) {
    command_result result = run_command("loader export %s --format gguf --out no.gguf", arguments);
    assert_contains(result.err, words);
    ck_assert_int_eq(result.status, status);
    ck_assert(!file_exists("no.gguf"));
}

START_TEST(the_keys_have_the_types_that_llama_cpp_needs) {
    write_source(&MODEL);
    export_to("m", "format=gguf quantize=q8_0", "out");
    gguf_text(&keys, "general.architecture", "llama");
    gguf_number(&keys, "llama.block_count", GGUF_U32, 2);
    assert_gguf_has("out/model.gguf", &keys);
    gguf_number(&keys, "llama.attention.head_count_kv", GGUF_U32, 2);
    assert_gguf_has("out/model.gguf", &keys);
    gguf_number(&keys, "llama.rope.freq_base", GGUF_F32, 10000);
    gguf_number(&keys, "general.file_type", GGUF_U32, 7);
    gguf_number(&keys, "general.quantization_version", GGUF_U32, 2);
    assert_gguf_has("out/model.gguf", &keys);
}
END_TEST

START_TEST(vectors_are_fp32_and_rows_of_part_blocks_fp16) {
    test_model model = MODEL;
    model.ffn = 72;
    write_source(&model);
    export_to("m", "format=gguf quantize=q4_0", "m.gguf");
    ldr_weights *weights = load_on_host("m.gguf", "layout=raw");
    static const char *const dtypes[][2] = {
        {"token_embd.weight", "Q4_0"},     {"output.weight", "Q4_0"},
        {"blk.1.ffn_up.weight", "Q4_0"},   {"blk.1.ffn_down.weight", "F16"},
        {"blk.1.attn_norm.weight", "F32"}, {"blk.1.attn_q.bias", "F32"}};
    for (size_t i = 0; i < LDR_COUNT(dtypes); i++)
        ck_assert_str_eq(tensor_of(weights, dtypes[i][0])->dtype, dtypes[i][1]);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(an_export_gives_its_source_back) {
    test_model model = MODEL;
    model.tied = _i;
    write_source(&model);
    export_to("m", "format=gguf", "m.gguf");
    assert_same_weights(load_on_host("m", "dtype=fp32 tp=2 pp=2"),
                        load_on_host("m.gguf", "dtype=fp32 tp=2 pp=2 layout=fused"));
    export_to("m", "format=gguf quantize=q8_0", "q8.gguf");
    assert_runs("loader export m.gguf --format gguf --quantize q8_0 --out a.gguf &&"
                "loader export q8.gguf --format gguf --out b.gguf &&"
                "cmp q8.gguf a.gguf && cmp q8.gguf b.gguf && loader verify q8.gguf");
    export_to("q8.gguf", "tp=2", "ranks");
    assert_same_weights(load_on_host("q8.gguf", "dequantize=true dtype=fp32"),
                        load_on_host("ranks", "dequantize=true dtype=fp32"));
}
END_TEST

START_TEST(llama_3_s_scaling_is_a_tensor_and_comes_back) {
    write_source(&MODEL);
    configure(
        "\"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": 32, \"low_freq_factor\": 1,"
        "\"high_freq_factor\": 4, \"original_max_position_embeddings\": 8192}");
    export_to("m", "format=gguf", "m.gguf");
    ldr_weights *raw = load_on_host("m.gguf", "layout=raw"), *back = load_on_host("m.gguf", "");
    const float *divisors = tensor_of(raw, "rope_freqs.weight")->data;
    ck_assert(divisors[0] == 1 && divisors[7] == 32);
    const ldr_info *info = ldr_weights_info(back);
    ck_assert_str_eq(ldr_info_text(info, "model.rope_scaling.rope_type", ""), "llama3");
    ck_assert(ldr_info_real(info, "model.rope_scaling.factor", 0) == 32);
    ldr_weights_free(raw);
    ldr_weights_free(back);
}
END_TEST

START_TEST(an_adapter_is_merged_and_brings_its_tokenizer) {
    write_source(&SMALL_MODEL);
    write_small_adapter("lora");
    write_text("lora/tokenizer.json", BYTE_LEVEL_TOKENIZER);
    write_text("lora/chat_template.jinja", "tuned");
    write_text("m/chat_template.jinja", "base");
    export_to("m", "format=gguf lora=lora dtype=fp32", "m.gguf");
    assert_same_weights(load_on_host("m", "lora=lora layout=hf dtype=fp32"),
                        load_on_host("m.gguf", ""));
    gguf_text(&keys, "tokenizer.chat_template", "tuned");
    assert_gguf_has("m.gguf", &keys);
}
END_TEST

START_TEST(what_llama_cpp_would_run_wrongly_is_refused) {
    write_source(&MODEL);
    assert_refused("m --tp 2", 2, "a GGUF file holds a whole model");
    assert_refused("m --layout hf", 2, "a GGUF file holds a whole model");
    assert_refused("m --quantize fp8", 1, "cannot hold weights that are quantised as fp8");
    configure("\"rope_scaling\": {\"rope_type\": \"yarn\", \"factor\": 2, \"beta_fast\": 9}");
    assert_refused("m", 1, "YaRN");
    write_source(&MODEL);
    configure("\"is_causal\": false");
    assert_refused("m", 1, "its attention is bidirectional");
    write_source(&MODEL);
    assert_runs("sed -i s/silu/gelu/ m/config.json");
    assert_refused("m", 1, "its activation is not SiLU");
    write_text("neox/config.json", "{\"model_type\": \"gpt_neox\"}");
    assert_contains(run_command("loader summary neox --layout gguf").err, "no gguf layout");
}
END_TEST

START_TEST(a_name_alone_does_not_choose_the_format) {
    write_source(&MODEL);
    assert_contains(run_command("loader export m --out m.gguf").err, "give --format gguf");
    ck_assert(file_exists("m.gguf/model.safetensors"));
}
END_TEST

START_TEST(only_the_named_file_is_replaced_and_only_by_force) {
    write_source(&MODEL);
    assert_runs("loader export m --format gguf --out m/a.gguf && cp m/a.gguf first &&"
                "loader export m --format gguf --out m/b.gguf");
    const char *again = "loader export m --format gguf --quantize q8_0 --out m/b.gguf";
    assert_contains(run_command("%s", again).err, "--force");
    assert_runs(text_of("cmp m/b.gguf first && %s --force && cmp m/a.gguf first &&"
                        "! cmp m/b.gguf first && test -f m/model.safetensors",
                        again));
    command_result result =
        run_command("loader export m/a.gguf --format gguf --out m/a.gguf --force");
    ck_assert_int_ne(result.status, 0);
    assert_contains(result.err, "source");
}
END_TEST

START_TEST(urls_give_what_the_disk_gives) {
    const origin *server = start_services(NULL);
    write_source(&MODEL);
    write_text("m/chat_template.jinja", "text");
    export_to("m", "format=gguf quantize=q8_0", "g");
    export_to(url_of(server, _i, "m"), "format=gguf quantize=q8_0", "a.gguf");
    export_to(url_of(server, _i, "g/model.gguf"), "format=gguf", "b.gguf");
    assert_runs("cmp g/model.gguf a.gguf && cmp g/model.gguf b.gguf");
    assert_loads_as(url_of(server, _i, "g"), "g", "dequantize=true tp=2 rank=1");
}
END_TEST

START_TEST(a_server_loads_and_exports_them) {
    write_source(&MODEL);
    export_to("m", "format=gguf quantize=q8_0", "m.gguf");
    pid_t server = start_server("--device cpu");
    check_attached("m.gguf", "");
    check_attached("m.gguf", "dequantize=true layout=fused tp=2 rank=1");
    check_attached("m", "layout=gguf quantize=q8_0");
    assert_runs("loader export m --format gguf --quantize q8_0 --out a.gguf --server socket &&"
                "loader export m.gguf --format gguf --out b.gguf --server socket &&"
                "cmp m.gguf a.gguf && cmp m.gguf b.gguf");
    stop_server(server);
}
END_TEST

/* Two of each, in old/ and new/, that differ in their weights and chat templates. */
static void write_two_versions(void) {
    static const char *const versions[] = {"old", "new"};
    write_source(&SMALL_MODEL);
    for (int i = 0; i < 2; i++) {
        const char *version = versions[i];
        assert_runs(text_of("mkdir %s", version));
        write_text("m/chat_template.jinja", version);
        export_to("m", i ? "format=gguf dtype=fp16" : "format=gguf", text_of("%s/m.gguf", version));
        write_small_adapter(text_of("%s/lora", version));
        write_text(text_of("%s/lora/tokenizer.json", version), BYTE_LEVEL_TOKENIZER);
        write_text(text_of("%s/lora/chat_template.jinja", version), text_of("%s tuned", version));
    }
    assert_runs("ln -s old current && mkdir elsewhere && cp -r new elsewhere/current");
}

START_TEST(a_server_exports_the_tokenizer_of_what_it_loaded) {
    static const char model[] = "\"path\": \"current/m.gguf\"",
                      tuned[] = "\"path\": \"m\", \"lora\": \"current/lora\"";
    static const struct {
        const char *loaded, *before, *arguments, *template; /* NULL for a refusal */
    } cases[] = {
        {model, "cd elsewhere", "--name g", "old"},
        {model, "cd elsewhere", "../old/m.gguf", "old"},
        {model, "ln -sfn new current", "old/m.gguf", "old"},
        {model, "ln -sfn new current", "--name g", NULL},
        {tuned, "true", "--name g", "old tuned"},
        {tuned, "ln -sfn new current", "m --lora old/lora", "old tuned"},
        {tuned, "ln -sfn new current", "--name g", NULL},
        {tuned, "rm -r old/lora", "--name g", NULL},
        {tuned, "cd elsewhere", "--name g", NULL},
    };
    write_two_versions();
    pid_t server = start_server("--device cpu");
    const char *body = text_of("{%s, \"format\": \"gguf\"}", cases[_i].loaded);
    ck_assert_int_eq(http("PUT", "/v1/models/g", body).status, 200);
    command_result result = run_command(
        "top=$PWD && %s && loader export %s --server $top/socket --format gguf --out $top/out.gguf",
        cases[_i].before, cases[_i].arguments);
    if (cases[_i].template) {
        ck_assert_msg(result.status == 0, "%s", result.err);
        gguf_text(&keys, "tokenizer.chat_template", cases[_i].template);
        assert_gguf_has("out.gguf", &keys);
    } else {
        assert_contains(result.err, "error: the tokenizer is not copied");
        ck_assert(!file_exists("out.gguf"));
    }
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_keys_have_the_types_that_llama_cpp_needs);
    tcase_add_test(tests, vectors_are_fp32_and_rows_of_part_blocks_fp16);
    tcase_add_loop_test(tests, an_export_gives_its_source_back, 0, 2);
    tcase_add_test(tests, llama_3_s_scaling_is_a_tensor_and_comes_back);
    tcase_add_test(tests, an_adapter_is_merged_and_brings_its_tokenizer);
    tcase_add_test(tests, what_llama_cpp_would_run_wrongly_is_refused);
    tcase_add_test(tests, a_name_alone_does_not_choose_the_format);
    tcase_add_test(tests, only_the_named_file_is_replaced_and_only_by_force);
    tcase_add_loop_test(tests, urls_give_what_the_disk_gives, 0, URL_KINDS);
    tcase_add_test(tests, a_server_loads_and_exports_them);
    tcase_add_loop_test(tests, a_server_exports_the_tokenizer_of_what_it_loaded, 0, 9);
}
