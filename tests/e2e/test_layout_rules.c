/* The vllm layout, layout files and experts. Expected tensors are picked from the raw ones. */
#include "host/base/text.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/server.h"
#include "tests/support/support.h"

#include <string.h>

enum { HIDDEN = 12, HEADS = 4, KV_HEADS = 2, HEAD = 6, FFN = 8, VOCAB = 37, EXPERTS = 5 };

static const test_model DENSE = {2,     HIDDEN,  HEADS, KV_HEADS, HEAD, FFN,
                                 VOCAB, LDR_F32, false, true,     1,    1};

static ldr_weights *raw;

static const float *stored_row(const char *name, int64_t row) {
    const ldr_tensor *tensor = tensor_of(raw, name);
    return (const float *)tensor->data + row * (tensor->ndim == 2 ? tensor->shape[1] : 1);
}

static const float *layer_row(const char *module, int64_t row) {
    return stored_row(text_of("model.layers.1.%s.weight", module), row);
}

static const float *shaped(const ldr_weights *weights, const char *name, const char *shape) {
    const ldr_tensor *tensor = tensor_of(weights, name);
    const char *found = text_of("%s", ldr_shape_text(tensor->shape, tensor->ndim).text);
    ck_assert_str_eq(found, shape);
    return tensor->data;
}

static void assert_row(const float *found, int64_t row, const float *expected) {
    ck_assert_mem_eq(found + row * HIDDEN, expected, HIDDEN * sizeof *found);
}

static void write_dense(bool tied) {
    test_model model = DENSE;
    model.tied = tied;
    ck_assert(write_model("model", &model));
    raw = load_on_host("model", "layout=raw");
}

static void assert_comes_back(const char *settings) {
    export_to("model", text_of("%s force=true", settings), "out");
    assert_same_weights(load_on_host("model", "layout=hf"), load_on_host("out", "layout=hf"));
}

START_TEST(vllm_joins_a_ranks_rows_and_pads_the_vocabulary) {
    write_dense(false);
    ldr_weights *rank = load_on_host("model", "layout=vllm tp=2 rank=1");
    const float *qkv = shaped(rank, "model.layers.1.self_attn.qkv_proj.weight", "[24, 12]");
    const float *bias = shaped(rank, "model.layers.1.self_attn.qkv_proj.bias", "[24]");
    assert_row(qkv, 0, layer_row("self_attn.q_proj", 2 * HEAD));
    assert_row(qkv, 2 * HEAD, layer_row("self_attn.k_proj", HEAD));
    assert_row(qkv, 4 * HEAD - 1, layer_row("self_attn.v_proj", 2 * HEAD - 1));
    ck_assert(bias[2 * HEAD] == *stored_row("model.layers.1.self_attn.k_proj.bias", HEAD));
    const float *gate_up = shaped(rank, "model.layers.1.mlp.gate_up_proj.weight", "[8, 12]");
    assert_row(gate_up, 0, layer_row("mlp.gate_proj", FFN / 2));
    assert_row(gate_up, FFN / 2, layer_row("mlp.up_proj", FFN / 2));
    const float *head = shaped(rank, "lm_head.weight", "[32, 12]"), zeros[HIDDEN] = {0};
    assert_row(head, VOCAB - 33, stored_row("lm_head.weight", VOCAB - 1));
    assert_row(head, VOCAB - 32, zeros);
    ldr_weights_free(rank);
    assert_comes_back("layout=vllm");
    assert_comes_back("layout=vllm tp=4 pp=2");
}
END_TEST

START_TEST(vllm_keeps_the_name_of_an_ungated_matrix) {
    write_text("model/config.json", "{\"model_type\": \"gpt2\", \"n_layer\": 1}");
    ldr_plan *plan;
    assert_ok(try_plan("model", "layout=vllm device=cpu", &plan));
    const ldr_tensors *tensors = ldr_plan_tensors(plan);
    ck_assert_ptr_nonnull(ldr_tensors_find(tensors, 0, "transformer.h.0.mlp.c_fc.weight"));
    ck_assert_ptr_nonnull(ldr_tensors_find(tensors, 0, "transformer.h.0.mlp.c_fc.bias"));
    ldr_plan_free(plan);
}
END_TEST

static const char every_key[] =
    "\xEF\xBB\xBF# An engine's own\r\notherwise: hf\r\nrename: self_attn=attention\r\ntensors: "
    "[\r\n"
    "{name: \"b.{layer}.kvq\", roles: [\"attn.k:unpaired\", \"attn.v\", \"attn.q:paired\"]}\r\n"
    "{name: \"b.{layer}.in{_w,_b}\", roles: [\"ffn.up\", \"ffn.gate\"], interleave: true}\r\n"
    "{name: \"b.{layer}.down\", roles: [\"ffn.down\"], transpose: true, layers: [1]}\r\n"
    "{name: \"out{}\", roles: [\"head\"], transpose: true, pad: 8}\r\n"
    "{name: \"unused.{layer}\", roles: [\"experts.gate\"]}\r\n]\r\n";

START_TEST(a_layout_file_joins_turns_and_reorders) {
    write_dense(_i);
    write_text("mine.hjson", every_key);
    ldr_weights *weights = load_on_host("model", "layout=mine.hjson");
    const float *kvq = shaped(weights, "b.1.kvq.weight", "[48, 12]");
    for (int j = 0; j < HEAD; j++) {
        int adjacent = j % (HEAD / 2) * 2 + j / (HEAD / 2);
        assert_row(kvq, HEAD + j, layer_row("self_attn.k_proj", HEAD + adjacent));
        assert_row(kvq, 2 * HEAD + j, layer_row("self_attn.v_proj", j));
        assert_row(kvq, 7 * HEAD + adjacent, layer_row("self_attn.q_proj", 3 * HEAD + j));
    }
    const float *in = shaped(weights, "b.1.in_w", "[16, 12]");
    const float *down = shaped(weights, "b.1.down.weight", "[8, 12]");
    for (int row = 0; row < FFN; row++) {
        assert_row(in, 2 * row, layer_row("mlp.up_proj", row));
        assert_row(in, 2 * row + 1, layer_row("mlp.gate_proj", row));
        ck_assert(down[row * HIDDEN + 5] == layer_row("mlp.down_proj", 5)[row]);
    }
    shaped(weights, "model.layers.0.mlp.down_proj.weight", "[12, 8]");
    shaped(weights, "model.layers.0.attention.o_proj.weight", "[12, 24]");
    const float *head = shaped(weights, "out", "[12, 40]");
    const char *matrix = _i ? "model.embed_tokens.weight" : "lm_head.weight";
    ck_assert(head[2 * 40 + 36] == stored_row(matrix, 36)[2] && head[2 * 40 + 37] == 0);
    ldr_weights_free(weights);
    assert_comes_back("layout=mine.hjson");
    assert_comes_back("layout=mine.hjson tp=2 pp=2");
    assert_same_weights(load_on_host("model", "layout=mine.hjson tp=4"),
                        load_on_host("out", "layout=mine.hjson tp=4"));
}
END_TEST

START_TEST(an_adapter_merges_alike_into_rows_of_any_order) {
    write_small_model("model", 1);
    write_small_adapter("adapter");
    write_text("mine.hjson", every_key);
    export_to("model", "layout=mine.hjson lora=adapter tp=2", "out");
    assert_same_weights(load_on_host("model", "layout=hf lora=adapter"),
                        load_on_host("out", "layout=hf"));
}
END_TEST

#define OVER_HF(entries) "{otherwise: 'hf', tensors: [" entries "]}"

static const struct {
    const char *text, *entry, *cause;
} wrong_files[] = {
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.qq']}"), "tensors[0] (a.{layer})", "role attn.qq"},
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.q']}, {name: 'b.{layer}', roles: ['attn.q']}"),
     "tensors[1] (b.{layer})", "attn.q is used twice"},
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.q']}, {name: 'a.{layer}', roles: ['attn.k']}"),
     "tensors[1] (a.{layer})", "two tensors have the name a.0.weight"},
    {OVER_HF("{name: 'model.norm', roles: ['embedding']}"), "tensors[0] (model.norm)",
     "two tensors"},
    {OVER_HF("{name: 'a.{layer}', roles: ['ffn.up', 'ffn.down']}"), "tensors[0] (a.{layer})",
     "do not join"},
    {OVER_HF("{name: 'a', roles: ['attn.q']}"), "tensors[0] (a)", "lack {layer}"},
    {OVER_HF("{name: 'a.{layer}', roles: ['head']}"), "tensors[0] (a.{layer})", "unknown index"},
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.q'], pad: 8}"), "tensors[0]", "cannot be padded"},
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.q'], transposed: true}"), "tensors[0]",
     "unknown key \"transposed\""},
    {OVER_HF("{name: 'a.{layer}', roles: 'attn.q'}"), "tensors[0]", "roles should be a list"},
    {OVER_HF("{name: 'a.{layer}', roles: ['attn.q:x']}"), "tensors[0]", ":paired"},
    {"{otherwise: 'vllm', tensors: [{name: 'a.{layer}', roles: ['attn.q']}]}", "tensors[0]",
     "only some of the roles"},
    {"{tensors: [{name: 'e', roles: ['embedding']}]}", "wrong.hjson", "no entry for the role"},
    {"{otherwise: 'hf', rename: 'k_proj=v_proj'}", "wrong.hjson", "attn.k and attn.v"},
    {"{otherwise: 'fused', rename: 'gate=up'}", "wrong.hjson", "two tensors have the name"},
    {"{otherwise: 'hf', rename: 'model.norm.weight='}", "wrong.hjson", "empty name"},
    {OVER_HF("{name: '{}', roles: ['final_norm']}"), "tensors[0]", "empty name"},
    {"{otherwise: 'raw'}", "wrong.hjson", "expected one of"},
    {"{otherwise: 'hf', tensors: [", "wrong.hjson", "line 1"},
};

START_TEST(a_wrong_layout_file_is_refused_by_its_entry) {
    write_dense(false);
    write_text("wrong.hjson", wrong_files[_i].text);
    command_result result = run_command("loader model --layout wrong.hjson");
    ck_assert_int_eq(result.status, 2);
    assert_contains(result.err, wrong_files[_i].entry);
    assert_contains(result.err, wrong_files[_i].cause);
}
END_TEST

static void write_mixtral(void) {
    test_tensor tensors[32] = {{"model.embed_tokens.weight", LDR_F32, 2, {VOCAB, HIDDEN}, NULL},
                               {"model.norm.weight", LDR_F32, 1, {HIDDEN}, NULL}};
    size_t count = 2;
    static const struct {
        const char *name;
        int64_t rows, columns;
    } shared[] = {{"input_layernorm", HIDDEN, 0},
                  {"post_attention_layernorm", HIDDEN, 0},
                  {"self_attn.q_proj", HIDDEN, HIDDEN},
                  {"self_attn.k_proj", HIDDEN, HIDDEN},
                  {"self_attn.v_proj", HIDDEN, HIDDEN},
                  {"self_attn.o_proj", HIDDEN, HIDDEN},
                  {"block_sparse_moe.gate", EXPERTS, HIDDEN}};
    for (size_t i = 0; i < LDR_COUNT(shared); i++)
        tensors[count++] = (test_tensor){text_of("model.layers.0.%s.weight", shared[i].name),
                                         LDR_F32,
                                         shared[i].columns ? 2 : 1,
                                         {shared[i].rows, shared[i].columns},
                                         NULL};
    for (int i = 0; i < 3 * EXPERTS; i++) {
        bool down = i % 3 == 1;
        tensors[count++] = (test_tensor){
            text_of("model.layers.0.block_sparse_moe.experts.%d.w%d.weight", i / 3, i % 3 + 1),
            LDR_F32,
            2,
            {down ? HIDDEN : FFN, down ? FFN : HIDDEN},
            NULL};
    }
    write_text(
        "model/config.json",
        "{\"model_type\": \"mixtral\", \"vocab_size\": 37, \"hidden_size\": 12,"
        "\"intermediate_size\": 8, \"num_hidden_layers\": 1, \"num_attention_heads\": 4,"
        "\"num_key_value_heads\": 4, \"num_local_experts\": 5, \"tie_word_embeddings\": true}");
    ck_assert(write_safetensors("model/model.safetensors", tensors, count, 1));
    raw = load_on_host("model", "layout=raw");
}

static const float *expert_row(int expert, int matrix, int64_t row) {
    return stored_row(
        text_of("model.layers.0.block_sparse_moe.experts.%d.w%d.weight", expert, matrix), row);
}

START_TEST(a_rank_stacks_its_share_of_its_experts) {
    write_mixtral();
    ldr_weights *rank = load_on_host("model", "layout=vllm tp=4 ep=2 rank=3");
    const float *w13 =
        shaped(rank, "model.layers.0.block_sparse_moe.experts.w13_weight", "[2, 8, 12]");
    const float *w2 =
        shaped(rank, "model.layers.0.block_sparse_moe.experts.w2_weight", "[2, 12, 4]");
    assert_row(w13, 0, expert_row(3, 1, FFN / 2));
    assert_row(w13, FFN + FFN / 2, expert_row(4, 3, FFN / 2));
    ck_assert(w2[(HIDDEN + 7) * 4 + 1] == expert_row(4, 2, 7)[FFN / 2 + 1]);
    ldr_weights_free(rank);
    static const char *const layouts[] = {"vllm", "fused", "hf", "transformers"};
    for (size_t i = 0; i < LDR_COUNT(layouts); i++) {
        assert_comes_back(text_of("layout=%s tp=4 ep=2", layouts[i]));
        assert_comes_back(text_of("layout=%s tp=2", layouts[i]));
    }
    assert_comes_back("format=paddle tp=2");
}
END_TEST

START_TEST(paddle_refuses_a_layout_that_it_would_not_write) {
    write_dense(false);
    write_text("mine.hjson", every_key);
    ldr_model *model;
    assert_fails(try_open("model",
                          _i ? "format=paddle layout=vllm" : "format=paddle layout=mine.hjson",
                          &model),
                 LDR_ERROR_USAGE, "layout of their own");
}
END_TEST

START_TEST(one_is_added_in_fp32) {
    write_small_model("model", 1);
    write_text("mine.hjson", OVER_HF("{name: 'norm', roles: ['final_norm:plus_one']}"));
    raw = load_on_host("model", "layout=raw dtype=fp32");
    ldr_weights *weights = load_on_host("model", "layout=mine.hjson dtype=bf16");
    const ldr_tensor *norm = tensor_of(weights, "norm.weight");
    ck_assert_str_eq(norm->dtype, "F32");
    for (int64_t i = 0; i < norm->shape[0]; i++)
        ck_assert(((const float *)norm->data)[i] == *stored_row("model.norm.weight", i) + 1);
    ldr_weights_free(weights);
}
END_TEST

/* They act on a head before it rotates, so they must follow its rows. */
START_TEST(the_norms_of_heads_can_be_paired) {
    test_tensor tensors[] = {
        {"model.embed_tokens.weight", LDR_F32, 2, {VOCAB, HIDDEN}, NULL},
        {"model.norm.weight", LDR_F32, 1, {HIDDEN}, NULL},
        {"model.layers.0.self_attn.q_norm.weight", LDR_F32, 1, {_i ? HIDDEN : HEAD}, NULL},
        {"model.layers.0.self_attn.k_norm.weight", LDR_F32, 1, {_i ? HIDDEN : HEAD}, NULL},
        {"model.layers.0.post_attention_layernorm.weight", LDR_F32, 1, {HIDDEN}, NULL},
        {_i ? "model.layers.0.post_feedforward_layernorm.weight"
            : "model.layers.0.input_layernorm.weight",
         LDR_F32,
         1,
         {HIDDEN},
         NULL},
        [12] = {0}};
    static const char *const matrices[] = {"self_attn.q", "self_attn.k", "self_attn.v",
                                           "self_attn.o", "mlp.gate",    "mlp.up",
                                           "mlp.down"};
    for (size_t i = 0; i < LDR_COUNT(matrices); i++)
        tensors[6 + i] = (test_tensor){text_of("model.layers.0.%s_proj.weight", matrices[i]),
                                       LDR_F32,
                                       2,
                                       {HIDDEN, HIDDEN},
                                       NULL};
    write_text("model/config.json",
               text_of("{\"model_type\": \"%s\", \"vocab_size\": 37, \"hidden_size\": 12,"
                       "\"intermediate_size\": 12, \"num_hidden_layers\": 1, \"head_dim\": 6,"
                       "\"num_attention_heads\": 2, \"num_key_value_heads\": 2,"
                       "\"tie_word_embeddings\": true}",
                       _i ? "olmo2" : "qwen3"));
    ck_assert(write_safetensors("model/model.safetensors", tensors, LDR_COUNT(tensors), 1));
    write_text("mine.hjson", OVER_HF("{roles: ['attn.norm.q:paired', 'attn.norm.k:paired']}"));
    raw = load_on_host("model", "layout=raw");
    ldr_weights *weights = load_on_host("model", "layout=mine.hjson");
    for (const test_tensor *norm = tensors + 2; norm < tensors + 4; norm++) {
        const float *paired = tensor_of(weights, norm->name)->data;
        for (int j = 0; j < norm->shape[0]; j++)
            ck_assert(paired[j] ==
                      *stored_row(norm->name, j - j % HEAD + j % 2 * (HEAD / 2) + j % HEAD / 2));
    }
    ldr_weights_free(weights);
    assert_comes_back("layout=mine.hjson tp=2");
}
END_TEST

START_TEST(the_description_follows_the_order_of_rows) {
    write_text("model/config.json", text_of("{\"model_type\": \"%s\"}", _i ? "glm" : "llama"));
    const char *order = _i ? "unpaired" : "paired";
    write_text("mine.hjson",
               text_of(OVER_HF("{name: 'a.{layer}', roles: ['attn.v', 'attn.k:%s', 'attn.q:%s']}"),
                       order, order));
    ldr_model *model;
    assert_ok(try_open("model", "layout=mine.hjson", &model));
    ck_assert_str_eq(ldr_info_text(ldr_model_info(model), "model.rotary_pairing", ""),
                     _i ? "halves" : "adjacent");
    ldr_model_free(model);
}
END_TEST

static const char *layout_of(const char *path, const char *settings) {
    ldr_model *model;
    assert_ok(try_open(path, settings, &model));
    const ldr_info *info = ldr_model_info(model);
    const char *found =
        text_of("%s %s", ldr_info_text(info, "layout", ""), ldr_info_text(info, "plugin", "none"));
    ldr_model_free(model);
    return found;
}

#define assert_default(path, settings, expected) \
    assert_contains(layout_of(path, settings), expected)

START_TEST(a_newer_family_loads_as_it_did_unless_more_is_asked) {
    write_mixtral();
    assert_default("model", "", "raw mixtral");
    assert_default("model", "tp=2", "fused mixtral");
    assert_default("model", "plugin=mixtral", "fused mixtral");
    export_to("model", "layout=vllm", "out");
    assert_default("out", "", "vllm mixtral");
    write_text("bare/config.json", read_file("model/config.json", NULL));
    assert_default("bare", "", "hf mixtral");
    command_result result = run_command("sed -i 's/: 5/: 6/' model/config.json && loader model");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "raw layout");
    ck_assert_int_eq(run_command("loader model --layout hf").status, 1);
}
END_TEST

START_TEST(a_checkpoint_may_have_the_live_models_names) {
    write_mixtral();
    export_to("model", "layout=transformers", "live");
    export_to("live", "layout=raw", "saved");
    write_text("saved/config.json", read_file("model/config.json", NULL));
    ldr_weights_free(raw);
    shaped(raw = load_on_host("saved", ""), "model.layers.0.mlp.experts.gate_up_proj",
           "[5, 16, 12]");
    assert_same_weights(load_on_host("model", "layout=hf"), load_on_host("saved", "layout=hf"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, vllm_joins_a_ranks_rows_and_pads_the_vocabulary);
    tcase_add_test(tests, vllm_keeps_the_name_of_an_ungated_matrix);
    tcase_add_loop_test(tests, a_layout_file_joins_turns_and_reorders, 0, 2);
    tcase_add_test(tests, an_adapter_merges_alike_into_rows_of_any_order);
    tcase_add_loop_test(tests, a_wrong_layout_file_is_refused_by_its_entry, 0,
                        LDR_COUNT(wrong_files));
    tcase_add_test(tests, a_rank_stacks_its_share_of_its_experts);
    tcase_add_loop_test(tests, paddle_refuses_a_layout_that_it_would_not_write, 0, 2);
    tcase_add_test(tests, one_is_added_in_fp32);
    tcase_add_loop_test(tests, the_norms_of_heads_can_be_paired, 0, 2);
    tcase_add_loop_test(tests, the_description_follows_the_order_of_rows, 0, 2);
    tcase_add_test(tests, a_newer_family_loads_as_it_did_unless_more_is_asked);
    tcase_add_test(tests, a_checkpoint_may_have_the_live_models_names);
}
