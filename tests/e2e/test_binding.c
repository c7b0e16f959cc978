/* A load is complete or it fails: names, shapes, dtypes, ties and adapters, on a model of one
 * layer whose every matrix is 2 by 2. */
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>

#define LAYER "model.layers.0."
#define Q_PROJ LAYER "self_attn.q_proj"
#define TIED ", \"tie_word_embeddings\": true"

static const float base[] = {1, 2, 3, 4}, other[] = {5, 6, 7, 8, 9, 10};
static test_tensor tensors[32];
static size_t count;

static test_tensor *add(const char *name, int64_t rows, int64_t columns, const float *data) {
    tensors[count] = (test_tensor){name, LDR_F32, columns ? 2 : 1, {rows, columns}, data};
    return &tensors[count++];
}

static test_tensor *stored(const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(tensors[i].name, name) == 0)
            return &tensors[i];
    ck_abort_msg("no %s", name);
    return tensors;
}

static void drop(const char *name) {
    test_tensor *tensor = stored(name);
    *tensor = tensors[--count];
}

static void start_model(void) {
    static const char *const modules[] = {"model.embed_tokens",
                                          "lm_head",
                                          Q_PROJ,
                                          LAYER "self_attn.k_proj",
                                          LAYER "self_attn.v_proj",
                                          LAYER "self_attn.o_proj",
                                          LAYER "mlp.gate_proj",
                                          LAYER "mlp.up_proj",
                                          LAYER "mlp.down_proj",
                                          "model.norm",
                                          LAYER "input_layernorm",
                                          LAYER "post_attention_layernorm"};
    count = 0;
    for (size_t i = 0; i < LDR_COUNT(modules); i++)
        add(text_of("%s.weight", modules[i]), 2, strstr(modules[i], "norm") ? 0 : 2, base);
}

static void save_model(const char *more_config) {
    write_text("model/config.json",
               text_of("{\"model_type\": \"llama\", \"num_hidden_layers\": 1, \"hidden_size\": 2, "
                       "\"num_attention_heads\": 1, \"intermediate_size\": 2, \"vocab_size\": 2%s}",
                       more_config));
    ck_assert(write_safetensors("model/model.safetensors", tensors, count, 0));
    count = 0;
}

static void save_adapter(const char *more_config) {
    write_text("adapter/adapter_config.json",
               text_of("{\"peft_type\": \"LORA\", \"r\": 1, \"lora_alpha\": 2%s}", more_config));
    for (size_t i = 0; i < count; i++)
        tensors[i].name = text_of("base_model.model.%s", tensors[i].name);
    ck_assert(write_safetensors("adapter/adapter_model.safetensors", tensors, count, 0));
}

static void assert_refused(const char *settings, const char *words) {
    ldr_weights *weights;
    assert_fails(try_load("model", settings, &weights), LDR_ERROR_MODEL, words);
}

static void assert_floats(const ldr_tensor *tensor, const float *wanted, size_t bytes) {
    ck_assert_int_eq(tensor->bytes, bytes);
    for (size_t i = 0; i < bytes / sizeof *wanted; i++)
        ck_assert_float_eq(((const float *)tensor->data)[i], wanted[i]);
}

#define assert_values(weights, name, ...) \
    assert_floats(tensor_of(weights, name), (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}))

START_TEST(missing_tensors_are_named_together) {
    start_model();
    drop("lm_head.weight");
    drop(Q_PROJ ".weight");
    save_model("");
    assert_refused("", "2 tensors are missing: " Q_PROJ ".weight, lm_head.weight");
}
END_TEST

START_TEST(only_whole_suffixes_are_buffers) {
    start_model();
    add(LAYER "self_attn.rotary_emb.inv_freq", 1, 0, base);
    add(LAYER "my_rotary_emb.inv_freq", 1, 0, base);
    save_model("");
    assert_refused("", "no place: " LAYER "my_rotary_emb.inv_freq. ");
    ldr_weights *weights = load_on_host("model", "allow_unused=true");
    assert_contains(ldr_info_text(ldr_weights_info(weights), "warnings.0", ""), "my_rotary_emb");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(shapes_and_dtypes_are_checked) {
    static const struct {
        test_tensor tensor;
        const char *words;
    } cases[] = {
        {{Q_PROJ ".weight", LDR_F32, 2, {1, 4}, NULL},
         "[1, 4], but the configuration gives [2, 2]"},
        {{Q_PROJ ".weight", LDR_F32, 3, {2, 2, 1}, NULL}, "[2, 2, 1]"},
        {{Q_PROJ ".weight", LDR_F32, 1, {0}, NULL}, "ZeRO-3 placeholder"},
        {{Q_PROJ ".weight", LDR_I8, 2, {2, 2}, NULL}, "No quantization_config"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        start_model();
        *stored(Q_PROJ ".weight") = cases[i].tensor;
        save_model("");
        assert_refused("", cases[i].words);
    }
}
END_TEST

START_TEST(a_bad_configuration_names_its_key) {
    static const char *const cases[][2] = {
        {", \"head_dim\": \"2\"", "head_dim in the configuration is the text \"2\""},
        {", \"head_dim\": 2.5", "is 2.5, where a whole number"},
        {", \"tie_word_embeddings\": \"false\"", "where true or false is expected"},
        {", \"rope_theta\": NaN", "rope_theta is not a finite number"},
        {", \"num_key_value_heads\": 2", "1 heads cannot share 2"},
        {", \"quantization_config\": {\"quant_method\": \"awq\"}", "quantised with awq"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        start_model();
        save_model(cases[i][0]);
        assert_refused("", cases[i][1]);
        ldr_weights_free(load_on_host("model", "layout=raw"));
    }
}
END_TEST

START_TEST(wrappers_are_seen_through_unless_they_collide) {
    start_model();
    stored(Q_PROJ ".weight")->name = "module.layers.0._orig_mod.self_attn.q_proj.weight";
    save_model("");
    ldr_weights *weights = load_on_host("model", "layout=hf");
    assert_values(weights, Q_PROJ ".weight", 1, 2, 3, 4);
    ldr_weights_free(weights);
    start_model();
    add("module.lm_head.weight", 2, 2, other);
    save_model("");
    assert_refused("", "lm_head.weight is stored twice");
}
END_TEST

START_TEST(sources_that_differ_in_dtype_give_fp32) {
    start_model();
    static const uint16_t halves[] = {0x4500, 0x4600, 0x4700, 0x4800};
    *stored(Q_PROJ ".weight") = (test_tensor){Q_PROJ ".weight", LDR_F16, 2, {2, 2}, halves};
    save_model("");
    ldr_weights *weights = load_on_host("model", "");
    assert_values(weights, "layers.0.attn.qkv.weight", 5, 7, 1, 3, 1, 3, 6, 8, 2, 4, 2, 4);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(an_overflow_names_the_tensor_and_its_source) {
    start_model();
    stored(Q_PROJ ".weight")->data = (float[]){1, 70000, 3, 4};
    save_model("");
    assert_refused("dtype=fp16", "layers.0.attn.qkv.weight (from " Q_PROJ ".weight");
    ldr_weights *weights = load_on_host("model", "dtype=fp16 allow_overflow=true");
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(weights), "overflowed", 0), 1);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(a_tied_head_that_is_stored_is_loaded) {
    start_model();
    stored("lm_head.weight")->data = other;
    save_model(TIED);
    ldr_weights *weights = load_on_host("model", "");
    assert_values(weights, "embedding", 1, 2, 3, 4);
    assert_values(weights, "lm_head", 5, 6, 7, 8);
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(weights), "model.tied", -1), 0);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(an_update_follows_the_weight_into_the_fused_layout) {
    start_model();
    save_model("");
    add(LAYER "self_attn.k_proj.lora_A.weight", 1, 2, (float[]){1, 10});
    add(LAYER "self_attn.k_proj.lora_B.weight", 2, 1, (float[]){1, 100});
    save_adapter(_i ? ", \"fan_in_fan_out\": true" : "");
    ldr_weights *weights = load_on_host("model", "lora=adapter");
    assert_values(weights, "layers.0.attn.qkv.weight", 1, 3, 3, 203, 1, 3, 2, 4, 22, 2004, 2, 4);
    assert_contains(ldr_info_text(ldr_weights_info(weights), "warnings.0", "none"),
                    _i ? "fan_in_fan_out" : "none");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(an_embedding_update_unties_the_head) {
    start_model();
    drop("lm_head.weight");
    save_model(TIED);
    add("model.embed_tokens.lora_embedding_A", 1, 2, (float[]){1, 10});
    add("model.embed_tokens.lora_embedding_B", 2, 1, (float[]){1, 100});
    save_adapter("");
    ldr_weights *weights = load_on_host("model", "lora=adapter");
    assert_values(weights, "embedding", 3, 202, 23, 2004);
    assert_values(weights, "lm_head", 1, 2, 3, 4);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(dora_scales_each_row_to_its_length) {
    start_model();
    save_model("");
    add(Q_PROJ ".lora_A.weight", 1, 2, (float[]){1, 1});
    add(Q_PROJ ".lora_B.weight", 2, 1, (float[]){1, 0});
    add(Q_PROJ ".lora_magnitude_vector", 2, 0, (float[]){10, 20});
    save_adapter(", \"use_dora\": true");
    if (_i)
        write_text("model/config.json", "{}");
    ldr_weights *weights =
        load_on_host("model", _i ? "lora=adapter layout=raw" : "lora=adapter layout=hf");
    assert_values(weights, Q_PROJ ".weight", 6, 8, 12, 16);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(a_replaced_embedding_sets_the_vocabulary) {
    start_model();
    save_model("");
    add("model.embed_tokens.weight", 3, 2, other);
    add("lm_head.weight", 3, 2, other);
    save_adapter(", \"modules_to_save\": [\"embed_tokens\", \"lm_head\"]");
    export_to("model", "lora=adapter layout=hf", "out");
    assert_contains(read_file("out/config.json", NULL), "\"vocab_size\": 3");
    ldr_weights *weights = load_on_host("out", "");
    assert_values(weights, "lm_head", 5, 6, 7, 8, 9, 10);
    ldr_weights_free(weights);

    count = 0;
    add("model.embed_tokens.weight", 3, 2, other);
    save_adapter(", \"modules_to_save\": [\"embed_tokens\"]");
    assert_refused("lora=adapter", "lm_head.weight has the shape [2, 2]");
}
END_TEST

START_TEST(an_adapter_must_fit_the_model) {
    static const char *const cases[][2] = {
        {"model.layers.1.mlp.up_proj", "has no such tensor"},
        {"model.norm", "is no matrix"},
        {Q_PROJ, "has 3 inputs and 2 outputs, but the model's tensor has 2 and 2"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        start_model();
        save_model("");
        add(text_of("%s.lora_A.weight", cases[i][0]), 1, 3, other);
        add(text_of("%s.lora_B.weight", cases[i][0]), 2, 1, other);
        save_adapter("");
        assert_refused("lora=adapter", cases[i][1]);
        assert_refused("lora=adapter layout=raw", cases[i][1]);
    }
}
END_TEST

static void disown_model(const char *more_config) {
    write_text("model/config.json",
               text_of("{\"model_type\": \"unknown\", \"vocab_size\": 2%s}", more_config));
}

/* With a family, and without. */
START_TEST(raw_merges_by_stored_names) {
    start_model();
    add(LAYER "self_attn.rotary_emb.inv_freq", 1, 0, other);
    save_model("");
    if (_i)
        disown_model("");
    add(LAYER "self_attn.k_proj.lora_A.weight", 1, 2, (float[]){1, 10});
    add(LAYER "self_attn.k_proj.lora_B.weight", 2, 1, (float[]){1, 100});
    add("model.embed_tokens.lora_embedding_A", 1, 2, (float[]){1, 10});
    add("model.embed_tokens.lora_embedding_B", 2, 1, (float[]){1, 100});
    add("model.norm.weight", 2, 0, other);
    save_adapter(", \"modules_to_save\": [\"norm\"]");
    ldr_weights *weights = load_on_host("model", "lora=adapter layout=raw");
    assert_values(weights, LAYER "self_attn.k_proj.weight", 3, 22, 203, 2004);
    assert_values(weights, "model.embed_tokens.weight", 3, 202, 23, 2004);
    assert_values(weights, "model.norm.weight", 5, 6);
    assert_values(weights, Q_PROJ ".weight", 1, 2, 3, 4);
    assert_values(weights, LAYER "self_attn.rotary_emb.inv_freq", 5);
    ck_assert_str_eq(ldr_info_text(ldr_weights_info(weights), "warnings.0", "none"), "none");
    ldr_weights_free(weights);

    start_model();
    drop("lm_head.weight");
    save_model(TIED);
    if (_i)
        disown_model(TIED);
    assert_refused("lora=adapter layout=raw", "unties the embedding");
}
END_TEST

START_TEST(raw_follows_the_adapter_where_no_family_gives_the_orientation) {
    add("h.0.c_fc.weight", 2, 3, other);
    add("h.0.codes.weight", 2, 3, NULL)->dtype = LDR_I8;
    save_model("");
    disown_model("");
    add("transformer.h.0.c_fc.lora_A.weight", 1, 2, (float[]){1, 10});
    add("transformer.h.0.c_fc.lora_B.weight", 3, 1, (float[]){1, 100, 0});
    save_adapter(", \"fan_in_fan_out\": true");
    ldr_weights *weights = load_on_host("model", "lora=adapter layout=raw");
    assert_values(weights, "h.0.c_fc.weight", 7, 206, 7, 28, 2009, 10);
    ldr_weights_free(weights);

    count = 0;
    add("h.0.codes.lora_A.weight", 1, 3, other);
    add("h.0.codes.lora_B.weight", 2, 1, other);
    save_adapter("");
    assert_refused("lora=adapter layout=raw", "cannot change h.0.codes.weight, which is I8");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, missing_tensors_are_named_together);
    tcase_add_test(tests, only_whole_suffixes_are_buffers);
    tcase_add_test(tests, shapes_and_dtypes_are_checked);
    tcase_add_test(tests, a_bad_configuration_names_its_key);
    tcase_add_test(tests, wrappers_are_seen_through_unless_they_collide);
    tcase_add_test(tests, sources_that_differ_in_dtype_give_fp32);
    tcase_add_test(tests, an_overflow_names_the_tensor_and_its_source);
    tcase_add_test(tests, a_tied_head_that_is_stored_is_loaded);
    tcase_add_loop_test(tests, an_update_follows_the_weight_into_the_fused_layout, 0, 2);
    tcase_add_test(tests, an_embedding_update_unties_the_head);
    tcase_add_loop_test(tests, dora_scales_each_row_to_its_length, 0, 2);
    tcase_add_test(tests, a_replaced_embedding_sets_the_vocabulary);
    tcase_add_test(tests, an_adapter_must_fit_the_model);
    tcase_add_loop_test(tests, raw_merges_by_stored_names, 0, 2);
    tcase_add_test(tests, raw_follows_the_adapter_where_no_family_gives_the_orientation);
}
