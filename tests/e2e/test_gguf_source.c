/* GGUF as a source. test_codecs has the arithmetic of its blocks. */
#include "host/formats/limits.h"
#include "tests/support/gguf.h"
#include "tests/support/loading.h"
#include "tests/support/support.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The heads are not the square of the key/value heads, which would hide a wrong divisor. */
enum { HIDDEN = 10, HEADS = 6, KV_HEADS = 2, HEAD = 4, FFN = 8, VOCAB = 7, EXPERTS = 3 };
enum { Q_ROWS = HEADS * HEAD, KV_ROWS = KV_HEADS * HEAD, SHEET = FFN * HIDDEN };
/* Each tensor's first value. */
enum { Q = 1000, K = Q + Q_ROWS * HIDDEN, V = K + KV_ROWS * HIDDEN, GATE = 2000, UP = 3000 };
enum { DOWN = 4000, K_BIAS = 5000, NORM = 6000 };

#define LAYER "model.layers.0."

static gguf_file file;

static void put_keys(const char *architecture) {
    static const struct {
        const char *name;
        int value;
    } counts[] = {{"block_count", 1},
                  {"context_length", 99},
                  {"embedding_length", HIDDEN},
                  {"feed_forward_length", FFN},
                  {"attention.head_count", HEADS},
                  {"attention.head_count_kv", KV_HEADS},
                  {"attention.key_length", HEAD}};
    gguf_text(&file, "general.architecture", architecture);
    for (size_t i = 0; i < LDR_COUNT(counts); i++)
        gguf_number(&file, text_of("%s.%s", architecture, counts[i].name), GGUF_U32,
                    counts[i].value);
    gguf_number(&file, text_of("%s.attention.layer_norm_rms_epsilon", architecture), GGUF_F32,
                1e-6);
}

static void put_ends(void) {
    gguf_tensor(&file, "token_embd.weight", SHAPE(VOCAB, HIDDEN), 0);
    gguf_tensor(&file, "output_norm.weight", SHAPE(HIDDEN), NORM);
    gguf_tensor(&file, "blk.0.attn_norm.weight", SHAPE(HIDDEN), 0);
    gguf_tensor(&file, "blk.0.ffn_norm.weight", SHAPE(HIDDEN), 0);
    gguf_tensor(&file, "blk.0.attn_output.weight", SHAPE(HIDDEN, Q_ROWS), 0);
}

static void put_attention(void) {
    gguf_tensor(&file, "blk.0.attn_q.weight", SHAPE(Q_ROWS, HIDDEN), Q);
    gguf_tensor(&file, "blk.0.attn_k.weight", SHAPE(KV_ROWS, HIDDEN), K);
    gguf_tensor(&file, "blk.0.attn_v.weight", SHAPE(KV_ROWS, HIDDEN), V);
}

static void put_feed_forward(void) {
    gguf_tensor(&file, "blk.0.ffn_gate.weight", SHAPE(FFN, HIDDEN), GATE);
    gguf_tensor(&file, "blk.0.ffn_up.weight", SHAPE(FFN, HIDDEN), UP);
    gguf_tensor(&file, "blk.0.ffn_down.weight", SHAPE(HIDDEN, FFN), DOWN);
}

static void put_model(const char *architecture) {
    put_keys(architecture);
    put_ends();
    put_attention();
    put_feed_forward();
}

static ldr_weights *save_and_load(const char *settings) {
    save_gguf(&file, "m.gguf");
    return load_on_host("m.gguf", settings);
}

static void assert_refused(const char *path, const char *words) {
    ldr_weights *weights;
    assert_fails(try_load(path, "", &weights), LDR_ERROR_MODEL, words);
}

static void assert_counts_up(const ldr_weights *weights, const char *name, int first) {
    const ldr_tensor *tensor = tensor_of(weights, name);
    for (size_t i = 0; i < tensor->bytes / sizeof(float); i++)
        if (((const float *)tensor->data)[i] != (float)first + (float)i)
            ck_abort_msg("%s differs at %zu", name, i);
}

/* In a head of four, the rows 0, 1, 2 and 3 are stored at 0, 2, 1 and 3. */
static void assert_unpaired(const ldr_weights *weights, const char *name, int first, int width) {
    static const int stored_at[HEAD] = {0, 2, 1, 3};
    const ldr_tensor *tensor = tensor_of(weights, name);
    for (int i = 0; i < tensor->shape[0] * width; i++) {
        int row = i / width, stored = row - row % HEAD + stored_at[row % HEAD];
        if (((const float *)tensor->data)[i] != (float)(first + stored * width + i % width))
            ck_abort_msg("%s differs in row %d", name, row);
    }
}

START_TEST(the_keys_give_the_configuration) {
    file.version = _i ? 2 : 3;
    put_model("llama");
    gguf_number(&file, "llama.rope.freq_base", GGUF_F32, 5e5);
    gguf_number(&file, "llama.rope.scaling.factor", GGUF_F32, 2);
    write_text("config.json", "not read");
    ldr_weights *weights = save_and_load("");
    const ldr_info *info = ldr_weights_info(weights);
    ck_assert_str_eq(ldr_info_text(info, "layout", ""), "hf");
    ck_assert_int_eq(ldr_info_int(info, "model.kv_heads", 0), KV_HEADS);
    ck_assert_int_eq(ldr_info_int(info, "model.vocab", 0), VOCAB);
    ck_assert(ldr_info_real(info, "model.norm_eps", 0) == 1e-6);
    ck_assert(ldr_info_real(info, "model.rope_theta", 0) == 5e5);
    ck_assert_str_eq(ldr_info_text(info, "model.rope_scaling.rope_type", ""), "linear");
    ck_assert(tensor_of(weights, "lm_head.weight")->data ==
              tensor_of(weights, "model.embed_tokens.weight")->data);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(attention_may_look_both_ways) {
    put_model("llama");
    gguf_number(&file, "llama.attention.causal", GGUF_BOOL, _i);
    save_gguf(&file, "m.gguf");
    assert_contains(run_command("loader m.gguf --device cpu --json").out,
                    _i ? "\"causal\": true" : "\"causal\": false");
}
END_TEST

START_TEST(q_and_k_are_unpaired_only_where_llama_cpp_pairs_them) {
    put_model(_i ? "qwen2" : "llama");
    gguf_tensor(&file, "blk.0.attn_q.bias", SHAPE(Q_ROWS), 0);
    gguf_tensor(&file, "blk.0.attn_k.bias", SHAPE(KV_ROWS), K_BIAS);
    gguf_tensor(&file, "blk.0.attn_v.bias", SHAPE(KV_ROWS), 0);
    if (!_i)
        gguf_tensor(&file, "blk.0.attn_output.bias", SHAPE(HIDDEN), 0);
    ldr_weights *weights = save_and_load(""), *rank = load_on_host("m.gguf", "tp=2 rank=1");
    if (_i) {
        assert_counts_up(weights, LAYER "self_attn.q_proj.weight", Q);
        assert_counts_up(weights, LAYER "self_attn.k_proj.bias", K_BIAS);
    } else {
        assert_unpaired(weights, LAYER "self_attn.q_proj.weight", Q, HIDDEN);
        assert_unpaired(weights, LAYER "self_attn.k_proj.weight", K, HIDDEN);
        assert_unpaired(weights, LAYER "self_attn.k_proj.bias", K_BIAS, 1);
        assert_unpaired(rank, LAYER "self_attn.k_proj.weight", K + HEAD * HIDDEN, HIDDEN);
    }
    assert_counts_up(weights, LAYER "self_attn.v_proj.weight", V);
    ldr_weights_free(weights);
    ldr_weights_free(rank);
    weights = load_on_host("m.gguf", "layout=gguf");
    assert_counts_up(weights, "blk.0.attn_q.weight", Q);
    ck_assert_str_eq(ldr_info_text(ldr_weights_info(weights), "model.rotary_pairing", ""),
                     _i ? "halves" : "adjacent");
    ldr_weights_free(weights);
}
END_TEST

START_TEST(q_k_and_v_may_be_joined) {
    put_model("llama");
    ldr_weights *apart = save_and_load("");
    put_keys("llama");
    put_ends();
    put_feed_forward();
    gguf_tensor(&file, "blk.0.attn_qkv.weight", SHAPE(Q_ROWS + 2 * KV_ROWS, HIDDEN), Q);
    assert_same_weights(apart, save_and_load(""));
}
END_TEST

enum { STACKED, ONE_BY_ONE, GATE_WITH_UP, EXPERT_FORMS };

START_TEST(experts_are_read_in_each_form) {
    put_keys("llama");
    gguf_number(&file, "llama.expert_count", GGUF_U32, EXPERTS);
    gguf_number(&file, "llama.expert_used_count", GGUF_U32, 2);
    put_ends();
    put_attention();
    gguf_tensor(&file, "blk.0.ffn_gate_inp.weight", SHAPE(EXPERTS, HIDDEN), 0);
    if (_i == STACKED) {
        gguf_tensor(&file, "blk.0.ffn_gate_exps.weight", SHAPE(EXPERTS, FFN, HIDDEN), GATE);
        gguf_tensor(&file, "blk.0.ffn_up_exps.weight", SHAPE(EXPERTS, FFN, HIDDEN), UP);
    } else if (_i == GATE_WITH_UP) {
        gguf_tensor(&file, "blk.0.ffn_gate_up_exps.weight", SHAPE(EXPERTS, 2L * FFN, HIDDEN), GATE);
    }
    if (_i != ONE_BY_ONE)
        gguf_tensor(&file, "blk.0.ffn_down_exps.weight", SHAPE(EXPERTS, HIDDEN, FFN), DOWN);
    for (int e = 0; _i == ONE_BY_ONE && e < EXPERTS; e++) {
        float at = (float)(e * SHEET);
        gguf_tensor(&file, text_of("blk.0.ffn_gate.%d.weight", e), SHAPE(FFN, HIDDEN), GATE + at);
        gguf_tensor(&file, text_of("blk.0.ffn_up.%d.weight", e), SHAPE(FFN, HIDDEN), UP + at);
        gguf_tensor(&file, text_of("blk.0.ffn_down.%d.weight", e), SHAPE(HIDDEN, FFN), DOWN + at);
    }
    for (int split = 0; split < 2; split++) {
        ldr_weights *weights =
            split ? load_on_host("m.gguf", "tp=2 ep=2 rank=1") : save_and_load("");
        assert_counts_up(weights, LAYER "block_sparse_moe.experts.2.w1.weight",
                         GATE + (_i == GATE_WITH_UP ? 4 : 2) * SHEET);
        assert_counts_up(weights, LAYER "block_sparse_moe.experts.2.w3.weight",
                         _i == GATE_WITH_UP ? GATE + 5 * SHEET : UP + 2 * SHEET);
        assert_counts_up(weights, LAYER "block_sparse_moe.experts.2.w2.weight", DOWN + 2 * SHEET);
        ldr_weights_free(weights);
    }
}
END_TEST

START_TEST(gemma_s_norms_lose_the_one_that_was_added) {
    put_model("gemma2");
    gguf_tensor(&file, "blk.0.post_attention_norm.weight", SHAPE(HIDDEN), 10);
    gguf_tensor(&file, "blk.0.post_ffw_norm.weight", SHAPE(HIDDEN), 20);
    ldr_weights *weights = save_and_load("");
    assert_counts_up(weights, "model.norm.weight", NORM - 1);
    assert_counts_up(weights, LAYER "post_attention_layernorm.weight", 9);
    assert_counts_up(weights, LAYER "post_feedforward_layernorm.weight", 19);
    ldr_weights_free(weights);
    weights = load_on_host("m.gguf", "layout=gguf");
    assert_counts_up(weights, "output_norm.weight", NORM);
    ck_assert_int_eq(ldr_info_int(ldr_weights_info(weights), "model.norm_offset", -1), 0);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(the_alignment_is_followed_and_other_keys_are_passed_over) {
    put_model("llama");
    ldr_weights *usual = save_and_load("");
    file.alignment = 256;
    gguf_number(&file, "general.alignment", GGUF_U32, 256);
    gguf_text(&file, "general.description", text_of("%9000s\xFF", ""));
    gguf_number(&file, "general.odd", GGUF_F32, NAN);
    gguf_array(&file, "general.nested", GGUF_ARRAY, 1);
    PUT(&file.keys, "\x08\0\0\0\1\0\0\0\0\0\0\0");
    gguf_string(&file.keys, "inner");
    put_model("llama");
    assert_same_weights(usual, save_and_load(""));
}
END_TEST

START_TEST(an_unknown_architecture_loads_raw) {
    put_model("novel");
    save_gguf(&file, "m.gguf");
    command_result result = run_command("loader m.gguf --device cpu");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "general.architecture is novel; it loads in the raw layout");
}
END_TEST

/* ---- Split files ---- */

static void save_part(int number, int count, int tensors) {
    gguf_number(&file, "split.no", GGUF_U16, number - 1);
    gguf_number(&file, "split.count", GGUF_U16, count);
    gguf_number(&file, "split.tensors.count", GGUF_I32, tensors);
    save_gguf(&file, text_of("parts/m-%05d-of-%05d.gguf", number, count));
}

static void write_parts(void) {
    put_keys("llama");
    save_part(1, 3, 11);
    put_ends();
    put_feed_forward();
    save_part(2, 3, 11);
    put_attention();
    save_part(3, 3, 11);
}

START_TEST(any_part_or_their_folder_names_the_whole) {
    static const char *const paths[] = {"parts", "parts/m-00001-of-00003.gguf",
                                        "parts/m-00003-of-00003.gguf"};
    write_parts();
    write_text("parts/mmproj-f16.gguf", "GGUF");
    put_model("llama");
    assert_same_weights(save_and_load(""), load_on_host(paths[_i], ""));
}
END_TEST

START_TEST(parts_must_be_complete_and_belong_together) {
    write_parts();
    put_attention();
    save_part(3, 3, 12);
    assert_refused("parts", "m-00003-of-00003.gguf is not part 3 of 3");
    gguf_tensor(&file, "output_norm.weight", SHAPE(HIDDEN), 0);
    save_part(3, 3, 11);
    assert_refused("parts", "output_norm.weight");
    ck_assert(unlink("parts/m-00003-of-00003.gguf") == 0);
    assert_contains(run_command("loader parts").err, "m-00003-of-00003.gguf");
    ck_assert(rename("parts/m-00001-of-00003.gguf", "renamed.gguf") == 0);
    assert_refused("renamed.gguf", "is one of 3 parts");
    assert_refused("parts", "first part, is missing");
}
END_TEST

START_TEST(a_folder_of_several_models_asks_for_one) {
    put_model("llama");
    save_gguf(&file, "m/m-Q4_0.gguf");
    put_model("llama");
    save_gguf(&file, "m/m-Q8_0.gguf");
    command_result result = run_command("loader m");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "m-Q4_0.gguf and m-Q8_0.gguf");
}
END_TEST

/* ---- Refusals ---- */

static void nest_too_deep(void) {
    gguf_array(&file, "deep", GGUF_ARRAY, 1);
    for (int depth = 0; depth < LDR_MAX_GGUF_NESTING; depth++)
        PUT(&file.keys, "\x09\0\0\0\1\0\0\0\0\0\0\0");
}

/* Gives words of the error, or NULL past the last way. */
static const char *spoil(int way) {
    const uint64_t end = 1 << 16;
    switch (way) {
    case 0:
        file.version = 1;
        return "version 1 of GGUF";
    case 1:
        file.version = 3 << 24;
        return "big-endian";
    case 2:
        file.tensor_count = UINT64_MAX / 24 + 2;
        return "past the limit of 100000000 bytes";
    case 3:
        while (file.key_count <= LDR_MAX_GGUF_KEYS)
            gguf_number(&file, "again", GGUF_U32, 0);
        return "16385 keys; the limits are";
    case 4:
        gguf_number(&file, "llama.block_count", GGUF_U32, 1);
        return "the key llama.block_count twice";
    case 5:
        gguf_key(&file, "odd", 13);
        return "the key odd has the unknown type 13";
    case 6:
        nest_too_deep();
        return "the key deep nests its arrays";
    case 7:
        gguf_array(&file, "long", GGUF_U32, 1 << 20);
        return "truncated";
    case 8:
        gguf_number(&file, "general.alignment", GGUF_U32, 0);
        return "general.alignment";
    case 9:
        gguf_record(&file, "\xFF", SHAPE(1), GGML_F32, end);
        return "is not UTF-8";
    case 10:
        gguf_record(&file, "t", SHAPE(1, 1, 1, 1, 1), GGML_F32, end);
        return "t has 5 axes";
    case 11:
        gguf_record(&file, "t", SHAPE(256), 16, end);
        return "t is of ggml's type 16 (IQ2_XXS)";
    case 12:
        gguf_record(&file, "t", SHAPE(256), 999, end);
        return "t is of ggml's type 999 (unknown)";
    case 13:
        gguf_record(&file, "t", SHAPE(2, 48), GGML_Q8_0, end);
        return "t has the shape [2, 48]";
    case 14:
        gguf_record(&file, "t", SHAPE(1LL << 40, 1LL << 40), GGML_F32, end);
        return "too large";
    case 15:
        gguf_record(&file, "t", SHAPE(-1), GGML_F32, end);
        return "t has the shape [-1]";
    case 16:
        gguf_record(&file, "t", SHAPE(1), GGML_F32, 32);
        return "the offset 32 of t overlaps";
    case 17:
        gguf_record(&file, "t", SHAPE(1), GGML_F32, end + 4);
        return "the offset 65540 of t";
    case 18:
        gguf_record(&file, "t", SHAPE(8), GGML_F32, -(uint64_t)32);
        return "the offset 18446744073709551584 of t";
    case 19:
        gguf_tensor(&file, "output_norm.weight", SHAPE(HIDDEN), 0);
        return "output_norm.weight";
    case 20:
        gguf_tensor(&file, "blk.0.novel.weight", SHAPE(1), 0);
        return "blk.0.novel.weight";
    case 21:
        gguf_tensor(&file, "output.weight", SHAPE(VOCAB, HIDDEN + 1), 0);
        return "output.weight";
    case 22:
        gguf_number(&file, "llama.rope.freq_base", GGUF_F32, INFINITY);
        return "rope_theta is not a finite number";
    case 23:
        gguf_number(&file, "llama.expert_count", GGUF_U32, 2);
        return "its key expert_used_count is missing";
    default:
        return NULL;
    }
}

START_TEST(each_fault_is_named) {
    for (int way = 0;; way++) {
        put_model("llama");
        const char *words = spoil(way);
        save_gguf(&file, "m.gguf");
        if (!words)
            break;
        assert_refused("m.gguf", words);
    }
}
END_TEST

START_TEST(a_missing_tensor_has_its_gguf_name) {
    put_keys("llama");
    put_ends();
    put_feed_forward();
    save_gguf(&file, "m.gguf");
    assert_refused("m.gguf", "blk.0.attn_q.weight");
}
END_TEST

START_TEST(a_file_that_is_cut_anywhere_is_truncated) {
    size_t size;
    put_model("llama");
    save_gguf(&file, "m.gguf");
    const char *bytes = read_file("m.gguf", &size);
    for (size_t kept = size - 1; kept > 13; kept -= 13) {
        write_bytes("cut.gguf", bytes, kept);
        assert_refused("cut.gguf", "truncated");
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, the_keys_give_the_configuration, 0, 2);
    tcase_add_loop_test(tests, attention_may_look_both_ways, 0, 2);
    tcase_add_loop_test(tests, q_and_k_are_unpaired_only_where_llama_cpp_pairs_them, 0, 2);
    tcase_add_test(tests, q_k_and_v_may_be_joined);
    tcase_add_loop_test(tests, experts_are_read_in_each_form, 0, EXPERT_FORMS);
    tcase_add_test(tests, gemma_s_norms_lose_the_one_that_was_added);
    tcase_add_test(tests, the_alignment_is_followed_and_other_keys_are_passed_over);
    tcase_add_test(tests, an_unknown_architecture_loads_raw);
    tcase_add_loop_test(tests, any_part_or_their_folder_names_the_whole, 0, 3);
    tcase_add_test(tests, parts_must_be_complete_and_belong_together);
    tcase_add_test(tests, a_folder_of_several_models_asks_for_one);
    tcase_add_test(tests, each_fault_is_named);
    tcase_add_test(tests, a_missing_tensor_has_its_gguf_name);
    tcase_add_test(tests, a_file_that_is_cut_anywhere_is_truncated);
}
