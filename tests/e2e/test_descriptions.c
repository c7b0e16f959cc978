/* Configurations that are easily misread. The values are those of transformers, and for the files
 * that it does not read, of its converter for Llama, of vLLM's for Mistral, and of ChatGLM's code.
 */
#include "host/json/info.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>

#define PARAMS "\"dim\": 8, \"n_layers\": 4, \"n_heads\": 4, \"hidden_dim\": 12, "
#define SMALL "\"vocab_size\": 7, "
#define LLAMA_3 "\"vocab_size\": 128256"
#define YARN                                                                                \
    "\"yarn\": {\"original_max_position_embeddings\": 4096, \"factor\": 64, \"beta\": 32, " \
    "\"alpha\": 1"
#define CHATGLM2                                                                                   \
    "\"num_layers\": 2, \"hidden_size\": 8, \"num_attention_heads\": 4, \"ffn_hidden_size\": 12, " \
    "\"padded_vocab_size\": 7, \"seq_length\": 32768, "
#define TYPE(name) "\"model_type\": \"" name "\", \"num_hidden_layers\": 2, "
#define SECOND_SLIDES \
    "\"sliding_window\": 4, \"layer_types\": [\"full_attention\", \"sliding_attention\"]"

/* `expected` maps dotted paths to their values, with null for one that is absent. */
static void assert_holds(const char *text, const char *expected) {
    json_t *found = json_loads(text, 0, NULL), *wanted = json_loads(expected, 0, NULL), *value;
    const char *path;
    ck_assert_msg(found && wanted, "%s", text);
    json_object_foreach(wanted, path, value) {
        const json_t *at = ldr_json_at(found, path);
        ck_assert_msg(json_equal(at ? at : json_null(), value), "%s in %s", path, text);
    }
    json_decref(found);
    json_decref(wanted);
}

static const struct {
    const char *file, *keys, *expected;
} described[] = {
    {"params", PARAMS SMALL YARN ", \"apply_scale\": true}, \"max_position_embeddings\": 262144",
     "{\"model.max_positions\": 262144, \"model.rope_scaling\": {\"rope_type\": \"yarn\", "
     "\"factor\": 64, \"original_max_position_embeddings\": 4096, \"beta_fast\": 32, "
     "\"beta_slow\": 1}}"},
    {"params", PARAMS SMALL YARN ", \"apply_scale\": false}, \"llama_4_scaling\": {\"beta\": 0.5}",
     "{\"model.rope_scaling.attention_factor\": 1, "
     "\"model.rope_scaling.llama_4_scaling_beta\": 0.5}"},
    {"params", PARAMS SMALL "\"sliding_window\": [null, 32]",
     "{\"model.sliding_window\": 32, \"model.sliding_from_layer\": 1, "
     "\"model.per_layer.window\": [null, 32, null, 32]}"},
    {"params", PARAMS SMALL "\"sliding_window\": 16, \"tied_embeddings\": true",
     "{\"model.per_layer.window\": [16, 16, 16, 16], \"model.tied\": true}"},
    {"params", PARAMS LLAMA_3, "{\"model.max_positions\": 8192, \"model.rope_scaling\": null}"},
    {"params", PARAMS SMALL "\"moe\": null, \"vision_chunk_size\": -1", "{\"variant\": \"meta\"}"},
    {"config", CHATGLM2 "\"model_type\": \"chatglm\", \"rope_ratio\": 16",
     "{\"model.rope_theta\": 10000, "
     "\"model.rope_scaling\": {\"rope_type\": \"linear\", \"factor\": 16}}"},
    {"config", CHATGLM2 "\"model_type\": \"chatglm\", \"rope_ratio\": 50",
     "{\"model.rope_theta\": 500000, \"model.rope_scaling\": null}"},
    {"config", CHATGLM2 "\"auto_map\": {\"AutoConfig\": \"configuration_chatglm.ChatGLMConfig\"}",
     "{\"variant\": \"chatglm2\"}"},
    {"config", TYPE("llama") "\"is_causal\": true", "{\"model.causal\": true}"},
    {"config", TYPE("llama") "\"is_causal\": false", "{\"model.causal\": false}"},
    {"config", TYPE("gemma3_text") "\"is_causal\": false",
     "{\"model.causal\": false, \"model.sliding_window\": 4096}"},
    {"config",
     TYPE("qwen2") "\"original_max_position_embeddings\": 16, \"rope_scaling\": {\"type\": "
                   "\"yarn\", \"factor\": 4, \"original_max_position_embeddings\": 128}",
     "{\"model.rope_scaling.original_max_position_embeddings\": 16, \"model.causal\": true}"},
    {"config", TYPE("llama") "\"original_max_position_embeddings\": 16",
     "{\"model.rope_scaling\": null}"},
    {"config", TYPE("mistral") SECOND_SLIDES, "{\"model.per_layer.window\": [null, 4]}"},
    {"config", TYPE("mistral") SECOND_SLIDES ", \"is_causal\": false",
     "{\"model.per_layer.window\": [null, 5]}"},
    {"config", TYPE("qwen2") "\"layer_types\": [\"full_attention\"]", "{\"model.layers\": 2}"},
    {"config", TYPE("gemma4_text") "\"rope_theta\": 20000", "{\"model.rope_theta\": 1000000}"},
    {"config",
     TYPE("gemma3_text") "\"rope_parameters\": {\"sliding_attention\": {\"type\": \"linear\", "
                         "\"factor\": 2}}, \"sliding_window_pattern\": 2",
     "{\"model.per_layer.rope_scaling\": [{\"type\": \"linear\", \"factor\": 2}, null]}"},
    {"config", TYPE("mixtral") SECOND_SLIDES, "{\"model.per_layer.window\": [4, 4]}"},
};

START_TEST(a_configuration_is_described) {
    ldr_model *model;
    write_text(text_of("m/%s.json", described[_i].file), text_of("{%s}", described[_i].keys));
    assert_ok(try_open("m", "", &model));
    assert_holds(ldr_info_json(ldr_model_info(model)), described[_i].expected);
    ldr_model_free(model);
}
END_TEST

#define NESTED "\"rope_parameters\": {\"full_attention\": {\"rope_theta\": 20000}}"
#define FLAT "\"rope_parameters\": {\"rope_theta\": 20000}"
#define PER_LAYER "\"per_layer_config\": {\"1\": {\"head_dim\": 128}}"

/* Keys that transformers does not read as they seem to mean, and their harmless neighbours. */
static const struct {
    const char *keys, *warning;
} doubted[] = {
    {TYPE("gpt_neox") "\"rope_theta\": 20000", "State rotary_emb_base"},
    {TYPE("gpt_neox") "\"partial_rotary_factor\": 0.5", "State rotary_pct"},
    {TYPE("gpt_neox") "\"rope_theta\": 10000, \"partial_rotary_factor\": 0.25", NULL},
    {TYPE("gpt_neox") "\"rope_theta\": 20000, \"rotary_emb_base\": 20000, "
                      "\"partial_rotary_factor\": 0.5, \"rotary_pct\": 0.5",
     NULL},
    {TYPE("gpt_neox") FLAT, NULL},
    {TYPE("gpt_neox") NESTED, "nested by layer type"},
    {TYPE("mistral") NESTED, "nested by layer type"},
    {TYPE("qwen2") NESTED, "nested by layer type"},
    {TYPE("qwen3") NESTED, "nested by layer type"},
    {TYPE("qwen3") FLAT, NULL},
    {TYPE("gemma3_text") NESTED, NULL},
    {TYPE("olmo3") NESTED, NULL},
    {TYPE("olmo3") FLAT, "nested under full_attention"},
    {TYPE("gemma3_text") "\"rope_parameters\": {\"type\": \"linear\", \"factor\": 2}",
     "nested under full_attention"},
    {TYPE("gemma4_text") "\"rope_scaling\": {\"full_attention\": {\"rope_theta\": 20000}}",
     "in place of all rope_parameters"},
    {TYPE("llama") PER_LAYER, "per_layer_config is ignored"},
    {TYPE("llama") "\"per_layer_config\": {}", NULL},
    {TYPE("gemma4_text") PER_LAYER, NULL},
};

START_TEST(a_key_that_would_mislead_gets_a_warning) {
    write_text("m/config.json", text_of("{%s}", doubted[_i].keys));
    command_result result = run_command("loader plan m --max-memory cpu=1TiB");
    ck_assert_msg(result.status == 0, "%s", result.err);
    if (doubted[_i].warning)
        assert_contains(result.err, doubted[_i].warning);
    else
        ck_assert_str_eq(result.err, "");
}
END_TEST

START_TEST(more_than_a_dense_text_model_is_refused_by_name) {
    static const char *const cases[][2] = {
        {"\"moe\": {\"num_experts\": 8}", "it has experts"},
        {"\"moe_args\": {\"num_experts\": 16}", "it has experts"},
        {"\"vision_encoder\": {\"hidden_size\": 4}", "vision or audio part"},
        {"\"vision_chunk_size\": 560", "vision or audio part"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        ldr_model *model;
        write_text("m/params.json", text_of("{" PARAMS SMALL "%s}", cases[i][0]));
        assert_fails(try_open("m", "", &model), LDR_ERROR_MODEL, cases[i][1]);
    }
}
END_TEST

/* As after layers were stacked. transformers refuses it too. */
START_TEST(a_short_list_of_layer_types_is_refused_outside_raw) {
    static const char *const types[] = {"gemma3_text", "gemma4_text", "gpt_oss", "llama4_text",
                                        "qwen3_next"};
    for (size_t i = 0; i < LDR_COUNT(types); i++) {
        ldr_model *model;
        write_text("m/config.json",
                   text_of("{" TYPE("%s") "\"layer_types\": [\"full_attention\"]}", types[i]));
        assert_fails(try_open("m", "layout=hf", &model), LDR_ERROR_MODEL, "lists fewer layers");
    }
    test_tensor stored = {"model.norm.weight", LDR_BF16, 1, {2}, NULL};
    ck_assert(write_safetensors("m/model.safetensors", &stored, 1, 1));
    ldr_weights_free(load_on_host("m", ""));
}
END_TEST

/* Meta's files for a model of that vocabulary, with more keys. */
static void write_meta(int vocabulary, const char *keys) {
    static const char *const layer_names[] = {
        "attention.wq",    "attention.wk",    "attention.wv",   "attention.wo", "feed_forward.w1",
        "feed_forward.w2", "feed_forward.w3", "attention_norm", "ffn_norm"};
    test_tensor tensors[3 + 2 * LDR_COUNT(layer_names)] = {
        {"tok_embeddings.weight", LDR_BF16, 2, {vocabulary, 2}, NULL},
        {"output.weight", LDR_BF16, 2, {vocabulary, 2}, NULL},
        {"norm.weight", LDR_BF16, 1, {2}, NULL}};
    for (size_t i = 0; i < 2 * LDR_COUNT(layer_names); i++) {
        const char *name = text_of("layers.%zu.%s.weight", i % 2, layer_names[i / 2]);
        tensors[3 + i] = (test_tensor){name, LDR_BF16, strstr(name, "norm") ? 1 : 2, {2, 2}, NULL};
    }
    write_text("m/params.json",
               text_of("{\"dim\": 2, \"n_layers\": 2, \"n_heads\": 1, \"hidden_dim\": 2%s}", keys));
    ck_assert(write_safetensors("m/consolidated.safetensors", tensors, LDR_COUNT(tensors), 1));
}

static const struct {
    int vocabulary;
    const char *keys, *expected;
} exported[] = {
    {7, "", "{\"bos_token_id\": null, \"eos_token_id\": null, \"layer_types\": null}"},
    {128256, "",
     "{\"bos_token_id\": 128000, \"eos_token_id\": [128001, 128009], "
     "\"max_position_embeddings\": 8192}"},
    {128256, ", \"use_scaled_rope\": true", "{\"eos_token_id\": [128001, 128008, 128009]}"},
    {7, ", \"sliding_window\": [null, 32]",
     "{\"model_type\": \"mistral\", \"sliding_window\": 32, "
     "\"layer_types\": [\"full_attention\", \"sliding_attention\"]}"},
    {7, ", " YARN "}", "{\"rope_scaling.rope_type\": \"yarn\", \"rope_scaling.factor\": 64}"},
};

START_TEST(an_hf_export_states_what_params_json_implies) {
    write_meta(exported[_i].vocabulary, exported[_i].keys);
    export_to("m", "layout=hf", "out");
    assert_holds(read_file("out/config.json", NULL), exported[_i].expected);
    assert_same_weights(load_on_host("m", ""), load_on_host("out", ""));
}
END_TEST

START_TEST(the_text_model_beside_a_vision_part_still_loads) {
    write_meta(7, ", \"vision_encoder\": {\"hidden_size\": 4}");
    export_to("m", "tp=1 pp=2", "out");
    assert_same_weights(load_on_host("m", ""), load_on_host("out", ""));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_configuration_is_described, 0, LDR_COUNT(described));
    tcase_add_loop_test(tests, a_key_that_would_mislead_gets_a_warning, 0, LDR_COUNT(doubted));
    tcase_add_test(tests, more_than_a_dense_text_model_is_refused_by_name);
    tcase_add_loop_test(tests, an_hf_export_states_what_params_json_implies, 0,
                        LDR_COUNT(exported));
    tcase_add_test(tests, a_short_list_of_layer_types_is_refused_outside_raw);
    tcase_add_test(tests, the_text_model_beside_a_vision_part_still_loads);
}
