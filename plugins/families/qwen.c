/* Qwen3, and the Qwen2 and Qwen3 with experts. Dense Qwen2 is in the plugin llama. */
#include "qwen.h"
#include "../gguf.h"

/* clang-format off */
static const ldr_value moe2_values[] = {
    {"shared_ffn",     "$shared_expert_intermediate_size"},
    {"_first_sliding", "0"},
    {"_qkv_bias",      "$qkv_bias ?? true"},
    QWEN_ROUTING,
};
static const ldr_value moe2_layer_values[] = {{"_sliding", "layer % 2 == 0 && layer < $max_window_layers"}, QWEN_SPARSE};
static const ldr_use moe2_uses[] = {QWEN_EXPERTS(ldr_experts), QWEN_SHARED_EXPERT};

static const ldr_value moe3_values[] = {{"_first_sliding", "0"}, ALL_LAYERS_ALIKE, QWEN_ROUTING};
static const ldr_value moe3_layer_values[] = {QWEN_SPARSE};
static const ldr_use moe3_uses[] = {QWEN_EXPERTS(ldr_experts)};

static const ldr_value qwen3_to_gguf[] = {TO_GGUF("qwen3"), GGUF_NO_BIAS};
static const ldr_value qwen3_from_gguf[] = {FROM_GGUF(GGUF_IS("qwen3"), "qwen3", "Qwen3")};
static const ldr_value moe3_to_gguf[] = {
    TO_GGUF("qwen3moe"), GGUF_NO_BIAS, GGUF_EXPERTS,
    {"expert_feed_forward_length", "expert_ffn"},
    {"_sparse",  "sparse || refuse('llama.cpp needs experts in every layer')"},
    {"_routing", "router_normalises || refuse('llama.cpp needs norm_topk_prob to be true')"},
};
static const ldr_value moe3_from_gguf[] = {
    FROM_GGUF(GGUF_IS("qwen3moe"), "qwen3_moe", "Qwen3Moe"),
    {"num_experts",           "$expert_count"},
    {"moe_intermediate_size", "$expert_feed_forward_length ?? $feed_forward_length / $expert_used_count"},
    {"norm_topk_prob",        "true"},
};

static const ldr_family families[] = {
    {"qwen3", "$model_type == 'qwen3'", &qwen3, .example = "[{" TINY "}, {attention_bias: true}]", GGUF(qwen3)},
    {"qwen2_moe", "$model_type == 'qwen2_moe'", &qwen2,
     .defaults = SIZES(151936, 2048, 5632, 24, 16, 32768) "num_key_value_heads: 16, num_experts: 60,"
                 "num_experts_per_tok: 4, moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632",
     .example = TINY TINY_EXPERTS "mlp_only_layers: [1]",
     .uses = LDR_TABLE(moe2_uses), .values = LDR_TABLE(moe2_values), .layer_values = LDR_TABLE(moe2_layer_values)},
    {"qwen3_moe", "$model_type == 'qwen3_moe'", &qwen3,
     .defaults = SIZES(151936, 2048, 6144, 24, 32, 32768) "num_key_value_heads: 4, head_dim: null,"
                 "num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768",
     .example = TINY TINY_EXPERTS "decoder_sparse_step: 2",
     .uses = LDR_TABLE(moe3_uses), .values = LDR_TABLE(moe3_values), .layer_values = LDR_TABLE(moe3_layer_values),
     GGUF(moe3)},
};
/* clang-format on */

LDR_LINEAGE("qwen", "Qwen3, Qwen2-MoE and Qwen3-MoE", families);
