/* DeepSeek-V2 and V3, with R1 and Kimi K2. Their attention keeps one narrow vector for each token,
 * from which every head's key and value are made. */
#include "deepseek.h"

/* clang-format off */
static const ldr_value values[] = {
    {"kv_heads",        "heads"},
    {"rotary_dim",      "$qk_rope_head_dim"},
    {"rotary_offset",   "$qk_nope_head_dim"},
    {"head_dim",        "rotary_offset + rotary_dim"},
    {"value_dim",       "$v_head_dim"},
    {"q_rank",          "$q_lora_rank"},
    {"kv_rank",         "$kv_lora_rank"},
    {"qk_norm_eps",     "1e-6"},
    {"rotary_pairing",  "($rope_interleave ?? true) ? 'adjacent' : 'halves'"},
    {"_yarn",           "rope_scaling.mscale_all_dim && rope_scaling.factor > 1"
                        " ? 0.1 * rope_scaling.mscale_all_dim * log(rope_scaling.factor) + 1 : 1"},
    {"attention_scale", "_yarn * _yarn / sqrt(head_dim)"},
    {"_cache_heads",    "1"},
    {"_cache_width",    "kv_rank + rotary_dim"},
};

static const ldr_block_weight attention_weights[] = {
    {"q_down",  "q_a_proj",           "q_rank, hidden",           LDR_SPLIT_NONE, LDR_WEIGHT_LINEAR, .bias = "_qkv_bias", .when = "q_rank"},
    {"q_norm",  "q_a_layernorm",      "q_rank",                   .when = "q_rank"},
    {"q_up",    "q_b_proj",           "heads * head_dim, q_rank", LDR_SPLIT_ROWS, LDR_WEIGHT_LINEAR, "heads", .when = "q_rank"},
    {"q_up",    "q_proj",             "heads * head_dim, hidden", LDR_SPLIT_ROWS, LDR_WEIGHT_LINEAR, "heads", .when = "!q_rank"},
    {"kv_down", "kv_a_proj_with_mqa", "kv_rank + rotary_dim, hidden", LDR_SPLIT_NONE, LDR_WEIGHT_LINEAR, .bias = "_qkv_bias"},
    {"kv_norm", "kv_a_layernorm",     "kv_rank"},
    {"kv_up",   "kv_b_proj",          "heads * (rotary_offset + value_dim), kv_rank", LDR_SPLIT_ROWS, LDR_WEIGHT_LINEAR, "heads"},
    {"out",     "o_proj",             "hidden, heads * value_dim", LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "heads", "_out_bias"},
};
static const ldr_family_block latent_attention = {
    "attn", "LatentAttention", LDR_TABLE(attention_weights), LDR_TABLE(ldr_attention_values),
    LDR_TABLE(ldr_attention_layer_values)};
static const ldr_use uses[] = {{&latent_attention, LDR_LAYER "self_attn"}};

static const ldr_value second_values[] = {
    {"rotary_pairing",     "'adjacent'"},
    {"router_scores",      "'softmax'"},
    {"router_normalises",  "false"},
    {"router_groups",      "$topk_method == 'group_limited_greedy' ? $n_group : 1"},
    {"router_top_groups",  "$topk_method == 'group_limited_greedy' ? $topk_group : 1"},
    {"router_group_score", "'max'"},
    {"_ffn_bias",          "$mlp_bias"},
};

static const ldr_family families[] = {
    {"deepseek_v3", "$model_type == 'deepseek_v3' || $model_type == 'kimi_k2'", &deepseek_moe,
     .defaults = SIZES(129280, 7168, 18432, 61, 128, 4096) "q_lora_rank: 1536, kv_lora_rank: 512,"
                 "qk_rope_head_dim: 64, qk_nope_head_dim: 128, v_head_dim: 128, first_k_dense_replace: 3,"
                 "n_routed_experts: 256, moe_intermediate_size: 2048, routed_scaling_factor: 2.5, n_group: 8, topk_group: 4",
     .example = "[{" TINY_DEEPSEEK "q_lora_rank: 12, kv_lora_rank: 14, qk_rope_head_dim: 4, qk_nope_head_dim: 6,"
                "v_head_dim: 9}, {q_lora_rank: null, attention_bias: true}]",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values)},
    {"deepseek_v2", "$model_type == 'deepseek_v2'", &families[0],
     .defaults = SIZES(102400, 4096, 11008, 32, 32, 2048) "first_k_dense_replace: 0, n_routed_experts: 64,"
                 "n_shared_experts: 2, moe_intermediate_size: 1407, routed_scaling_factor: 1, num_experts_per_tok: null",
     .values = LDR_TABLE(second_values)},
};
/* clang-format on */

LDR_LINEAGE("deepseek", "DeepSeek-V2, V3 and R1", families);
