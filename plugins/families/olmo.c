/* OLMo 2, OLMo 3 and OLMoE, whose norms of q and of k run over all heads. */
#include "common.h"

/* clang-format off */
static const ldr_value wide_norm_values[] = {{"qk_norm", "'wide'"}};
static const ldr_block_weight wide_norm_weights[] = {
    {"q", "q_norm", "heads * head_dim",    .groups = "heads"},
    {"k", "k_norm", "kv_heads * head_dim", .groups = "kv_heads"},
};
static const ldr_family_block wide_norms = {
    "attn.norm", "Attention", LDR_TABLE(wide_norm_weights), LDR_TABLE(wide_norm_values)};

static const ldr_use second_uses[] = {
    WITHOUT("attn_norm"), WITHOUT("ffn_norm"),
    {&wide_norms, LDR_LAYER "self_attn"},
    OUTPUT_NORMS("post_attention_layernorm", "post_feedforward_layernorm"),
};

static const ldr_value third_values[] = {{"sliding_window", "$sliding_window"}, FULL_ROPE};
static const ldr_value third_layer_values[] = {{"_sliding", "(layer + 1) % 4 != 0"}, SLIDING_ROPE("500000")};

static const ldr_value moe_values[] = {
    {"experts",           "$num_local_experts ?? $num_experts"},
    {"router_normalises", "!!$norm_topk_prob"},
    {"qkv_limit",         "$clip_qkv"},
};
static const ldr_use moe_uses[] = {
    WITHOUT("ffn"),
    {&wide_norms,  LDR_LAYER "self_attn"},
    {&ldr_router,  LDR_LAYER "mlp.gate"},
    {&ldr_experts, LDR_LAYER "mlp.experts"},
};

static const ldr_family families[] = {
    {"olmo2", "$model_type == 'olmo2'", &ldr_decoder,
     .defaults = SIZES(50304, 4096, 11008, 32, 32, 2048) "rms_norm_eps: 1e-5",
     .example = TINY, .uses = LDR_TABLE(second_uses)},
    {"olmo3", "$model_type == 'olmo3'", &families[0], .defaults = "sliding_window: 4096, rope_theta: 5e5",
     .values = LDR_TABLE(third_values), .layer_values = LDR_TABLE(third_layer_values)},
    {"olmoe", "$model_type == 'olmoe'", &ldr_decoder,
     .defaults = SIZES(50304, 2048, 2048, 16, 16, 4096) "rms_norm_eps: 1e-5, num_experts: 64, num_experts_per_tok: 8",
     .example = TINY "num_experts: 5", .uses = LDR_TABLE(moe_uses), .values = LDR_TABLE(moe_values)},
};
/* clang-format on */

LDR_LINEAGE("olmo", "OLMo 2, OLMo 3 and OLMoE", families);
