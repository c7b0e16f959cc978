/* Qwen3, and the Qwen2 and Qwen3 with experts. Dense Qwen2 is in the plugin llama. */
#include "qwen.h"

/* clang-format off */
static const ldr_value moe2_values[] = {
    {"shared_ffn",     "$shared_expert_intermediate_size"},
    {"_first_sliding", "0"},
    {"_qkv_bias",      "$qkv_bias ?? true"},
    QWEN_ROUTING,
};
static const ldr_value moe2_layer_values[] = {{"_sliding", "layer % 2 == 0 && layer < $max_window_layers"}, QWEN_SPARSE};
static const ldr_use moe2_uses[] = {QWEN_EXPERTS(ldr_experts), QWEN_SHARED_EXPERT};

static const ldr_value moe3_values[] = {{"_first_sliding", "0"}, QWEN_ROUTING};
static const ldr_value moe3_layer_values[] = {QWEN_SPARSE};
static const ldr_use moe3_uses[] = {QWEN_EXPERTS(ldr_experts)};

static const ldr_family families[] = {
    {"qwen3", "$model_type == 'qwen3'", &qwen3, .example = "[{" TINY "}, {attention_bias: true}]"},
    {"qwen2_moe", "$model_type == 'qwen2_moe'", &qwen2,
     .defaults = SIZES(151936, 2048, 5632, 24, 16, 32768) "num_key_value_heads: 16, num_experts: 60,"
                 "num_experts_per_tok: 4, moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632",
     .example = TINY TINY_EXPERTS "mlp_only_layers: [1]",
     .uses = LDR_TABLE(moe2_uses), .values = LDR_TABLE(moe2_values), .layer_values = LDR_TABLE(moe2_layer_values)},
    {"qwen3_moe", "$model_type == 'qwen3_moe'", &qwen3,
     .defaults = SIZES(151936, 2048, 6144, 24, 32, 32768) "num_key_value_heads: 4, head_dim: null,"
                 "num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768",
     .example = TINY TINY_EXPERTS "decoder_sparse_step: 2",
     .uses = LDR_TABLE(moe3_uses), .values = LDR_TABLE(moe3_values), .layer_values = LDR_TABLE(moe3_layer_values)},
};
/* clang-format on */

LDR_LINEAGE("qwen", "Qwen3, Qwen2-MoE and Qwen3-MoE", families);
