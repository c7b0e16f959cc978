/* Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention. */
#include "qwen_tower.h"

/* clang-format off */
static const ldr_value values[] = {
    {"norm_offset",           "1"},
    {"sliding_window",        "null"},
    {"query_gate",            "true"},
    {"delta_key_heads",       "$linear_num_key_heads"},
    {"delta_value_heads",     "$linear_num_value_heads"},
    {"delta_key_dim",         "$linear_key_head_dim"},
    {"delta_value_dim",       "$linear_value_head_dim"},
    {"delta_conv",            "$linear_conv_kernel_dim"},
    {"_keys",                 "delta_key_heads * delta_key_dim"},
    {"_values",               "delta_value_heads * delta_value_dim"},
    PARTIAL_ROTARY,
};
static const ldr_value layer_values[] = {
    {"linear",       "$layer_types ? $layer_types[layer] == 'linear_attention' : (layer + 1) % ($full_attention_interval ?? 4) != 0"},
    {"_cache_heads", "linear ? 0 : kv_heads"},
    {"_cache_state", "linear ? _values * delta_key_dim + (2 * _keys + _values) * delta_conv : 0"},
};

/* q has each head's query, then that head's gate. */
static const ldr_block_weight attention_weights[] = {
    {"q",   "q_proj", "2 * heads * head_dim, hidden", LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, "heads",    "_qkv_bias"},
    {"k",   "k_proj", "kv_heads * head_dim, hidden",  LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias"},
    {"v",   "v_proj", "kv_heads * head_dim, hidden",  LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias"},
    {"out", "o_proj", "hidden, heads * head_dim",     LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "heads",    "_out_bias"},
};
static const ldr_family_block attention = {
    "attn", "Attention", LDR_TABLE(attention_weights), LDR_TABLE(ldr_attention_values),
    LDR_TABLE(ldr_attention_layer_values)};

/* Ranks divide all of it by key heads. The norm has a plain weight, with no offset. */
#define BY_KEY_HEADS(role, stored, shape, flags) {role, stored, shape, LDR_SPLIT_ROWS, flags, "delta_key_heads"}
static const ldr_block_weight projection_weights[] = {
    BY_KEY_HEADS("q", "in_proj_qkv", "_keys, hidden", LDR_WEIGHT_LINEAR),
    BY_KEY_HEADS("k", "in_proj_qkv", "_keys, hidden", LDR_WEIGHT_LINEAR),
    BY_KEY_HEADS("v", "in_proj_qkv", "_values, hidden", LDR_WEIGHT_LINEAR),
    BY_KEY_HEADS("z", "in_proj_z", "_values, hidden", LDR_WEIGHT_LINEAR),
    BY_KEY_HEADS("b", "in_proj_b", "delta_value_heads, hidden", LDR_WEIGHT_LINEAR),
    BY_KEY_HEADS("a", "in_proj_a", "delta_value_heads, hidden", LDR_WEIGHT_LINEAR),
};
static const ldr_block_weight delta_weights[] = {
    BY_KEY_HEADS("conv.q", "conv1d", "_keys, 1, delta_conv", 0),
    BY_KEY_HEADS("conv.k", "conv1d", "_keys, 1, delta_conv", 0),
    BY_KEY_HEADS("conv.v", "conv1d", "_values, 1, delta_conv", 0),
    BY_KEY_HEADS("log_decay", "A_log{}", "delta_value_heads", 0),
    BY_KEY_HEADS("step_offset", "dt_bias{}", "delta_value_heads", 0),
    {"norm", "norm", "delta_value_dim"},
    {"out", "out_proj", "hidden, _values", LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "delta_key_heads"},
};
static const ldr_family_block projections = {"delta.in", "GatedDeltaNet", LDR_TABLE(projection_weights)};
static const ldr_family_block delta_net = {"delta", "GatedDeltaNet", LDR_TABLE(delta_weights)};

static const ldr_use uses[] = {
    {&attention,      LDR_LAYER "self_attn",   .when = "!linear"},
    {&ldr_head_norms, LDR_LAYER "self_attn",   .when = "!linear"},
    {&projections,    LDR_LAYER "linear_attn", .when = "linear"},
    {&delta_net,      LDR_LAYER "linear_attn", .when = "linear"},
};
static const ldr_skip skipped[] = {{"mtp.*", .what = "draft layers"}};

/* Qwen3-Next stores the projections key head by key head, in two tensors. */
static const ldr_use next_uses[] = {
    {&projections, LDR_LAYER "linear_attn", .when = "linear", .flags = LDR_WEIGHT_INTERLEAVED,
     .rename = "in_proj_qkv=in_proj_qkvz in_proj_z=in_proj_qkvz in_proj_b=in_proj_ba in_proj_a=in_proj_ba"},
    QWEN_EXPERTS(ldr_experts), QWEN_SHARED_EXPERT,
};
static const ldr_value next_values[] = {{"shared_ffn", "$shared_expert_intermediate_size"}, QWEN_ROUTING};
static const ldr_value next_layer_values[] = {QWEN_SPARSE};

static const ldr_use moe_uses[] = {QWEN_EXPERTS(ldr_stacked_experts), QWEN_SHARED_EXPERT};
static const ldr_value moe_values[] = {
    {"experts",    "$num_local_experts ?? $num_experts"},
    {"ffn",        "expert_ffn"},
    {"shared_ffn", "$shared_expert_intermediate_size"},
};
static const ldr_value moe_layer_values[] = {{"sparse", "true"}};

static const ldr_use wrapper_uses[] = {QWEN_TOWER};
static const ldr_value wrapper_values[] = {{"tied", "$.tie_word_embeddings"}};

#define TINY_HYBRID \
    TINY TINY_EXPERTS "linear_num_key_heads: 2, linear_num_value_heads: 4, linear_key_head_dim: 4, linear_value_head_dim: 6"
#define EXPERT_SIZES "num_key_value_heads: 2, moe_intermediate_size: 512, shared_expert_intermediate_size: 512,"
#define WRAPPER(name, text)                                                                        \
    {name, "$model_type == '" name "'", text, "model=model.language_model", .text_config = "text_config", \
     .example = "text_config: {" TINY_HYBRID "}," TINY_TOWER,                                      \
     .uses = LDR_TABLE(wrapper_uses), .values = LDR_TABLE(wrapper_values)}

static const ldr_family families[] = {
    {"qwen3_5_text", "$model_type == 'qwen3_5_text'", &qwen3,
     .defaults = SIZES(248320, 4096, 12288, 32, 16, 32768) "num_key_value_heads: 4, head_dim: 256,"
                 "partial_rotary_factor: 0.25, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,"
                 "linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 32",
     .example = TINY_HYBRID, .uses = LDR_TABLE(uses), .values = LDR_TABLE(values),
     .layer_values = LDR_TABLE(layer_values), .skipped = LDR_TABLE(skipped)},
    {"qwen3_5_moe_text", "$model_type == 'qwen3_5_moe_text'", &families[0],
     .defaults = EXPERT_SIZES "hidden_size: 2048, num_hidden_layers: 40, num_experts: 256, num_experts_per_tok: 8",
     .uses = LDR_TABLE(moe_uses), .values = LDR_TABLE(moe_values), .layer_values = LDR_TABLE(moe_layer_values)},
    {"qwen3_next", "$model_type == 'qwen3_next'", &families[0],
     .defaults = SIZES(151936, 2048, 5632, 48, 16, 32768) EXPERT_SIZES
                 "num_experts: 512, num_experts_per_tok: 10, norm_topk_prob: true",
     .uses = LDR_TABLE(next_uses), .values = LDR_TABLE(next_values), .layer_values = LDR_TABLE(next_layer_values)},
    WRAPPER("qwen3_5", &families[0]),
    WRAPPER("qwen3_5_moe", &families[1]),
};
/* clang-format on */

LDR_LINEAGE("qwen-next", "Qwen3-Next and Qwen3.5", families);
