/* Experts, and rows that a layout reorders, on a GPU. */
#include "tests/gpu/loads.h"

enum { HIDDEN = 128, FFN = 256, EXPERTS = 4, VOCAB = 64 };

static test_tensor tensors[32];
static size_t count;

static void add(const char *module, int64_t rows, int64_t columns) {
    ck_assert_uint_lt(count, LDR_COUNT(tensors));
    tensors[count++] = (test_tensor){
        text_of("%s.weight", module), LDR_BF16, columns ? 2 : 1, {rows, columns}, NULL};
}

static void write_mixtral(void) {
    add("model.embed_tokens", VOCAB, HIDDEN);
    add("lm_head", VOCAB, HIDDEN);
    add("model.norm", HIDDEN, 0);
    add("model.layers.0.input_layernorm", HIDDEN, 0);
    add("model.layers.0.post_attention_layernorm", HIDDEN, 0);
    add("model.layers.0.block_sparse_moe.gate", EXPERTS, HIDDEN);
    for (const char *letter = "qkvo"; *letter; letter++)
        add(text_of("model.layers.0.self_attn.%c_proj", *letter), HIDDEN, HIDDEN);
    for (int expert = 0; expert < EXPERTS; expert++)
        for (int w = 1; w <= 3; w++)
            add(text_of("model.layers.0.block_sparse_moe.experts.%d.w%d", expert, w),
                w == 2 ? HIDDEN : FFN, w == 2 ? FFN : HIDDEN);
    write_text(
        "model/config.json",
        text_of("{\"model_type\": \"mixtral\", \"num_hidden_layers\": 1, \"hidden_size\": %d,"
                " \"intermediate_size\": %d, \"num_local_experts\": %d, \"vocab_size\": %d,"
                " \"num_attention_heads\": 4, \"num_key_value_heads\": 4}",
                HIDDEN, FFN, EXPERTS, VOCAB));
    ck_assert(write_safetensors("model/model.safetensors", tensors, count, 1));
    write_text("turned.hjson",
               "{otherwise: 'hf', tensors: ["
               "{name: 'qk.{layer}', roles: ['attn.q:paired', 'attn.k:unpaired'], transpose: true},"
               "{name: 'in.{layer}', roles: ['experts.gate', 'experts.up'], interleave: true,"
               " transpose: true}]}");
}

static const char *const loads[] = {
    "layout=fused dtype=fp16",
    "layout=transformers",
    "layout=vllm tp=4 rank=1",
    "layout=vllm tp=2 ep=2 rank=1",
    "layout=fused dtype=fp16 tp=4 rank=3",
    "layout=turned.hjson dtype=fp16 tp=2 rank=1",
};

START_TEST(experts_have_the_bits_of_the_host_load) {
    use_gpus("256MiB");
    ck_assert_int_eq(devices_of_load(loads[_i], "device=cuda:0"), ON_GPU_0);
}
END_TEST

START_TEST(a_rank_is_sent_only_its_part_of_the_experts) {
    simulate_gpus("256MiB");
    ldr_weights *weights = load_as_planned(loads[_i], "");
    int64_t kept = ldr_info_int(ldr_weights_info(weights), "bytes", 0);
    ck_assert_int_le(simulated_count("bytes uploaded"), kept * 11 / 10);
    ck_assert_int_gt(simulated_count("bytes uploaded"), kept / 2);
    ldr_weights_free(weights);
}
END_TEST

/* As gpt-oss is published, with the columns of gate and up alternating. */
START_TEST(alternating_columns_are_sent_once) {
    const char *what = "layout=fused tp=2 rank=1";
    simulate_gpus("256MiB");
    ck_assert_int_eq(run_command("mv model plain && loader export plain --layout turned.hjson "
                                 "--out model")
                         .status,
                     0);
    ldr_weights *weights = load_as_planned(what, "");
    check_weights(weights, what);
    int64_t kept = ldr_info_int(ldr_weights_info(weights), "bytes", 0);
    ck_assert_int_le(simulated_count("bytes uploaded"), kept * 11 / 10);
    ldr_weights_free(weights);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_mixtral, NULL);
    tcase_add_loop_test(tests, experts_have_the_bits_of_the_host_load, 0, LDR_COUNT(loads));
    add_simulated_loop_test(tests, a_rank_is_sent_only_its_part_of_the_experts, LDR_COUNT(loads));
    add_simulated_test(tests, alternating_columns_are_sent_once);
}
