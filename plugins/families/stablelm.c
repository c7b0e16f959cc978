/* StableLM, which may have a norm for each head. */
#include "common.h"

/* clang-format off */
static const ldr_value values[] = {
    {"head_dim",  "hidden / heads"},
    {"norm",      "'layer'"},
    {"norm_eps",  "$layer_norm_eps"},
    {"residual",  "$use_parallel_residual ? 'parallel' : 'sequential'"},
    {"qk_norm",   "$qk_layernorm ? 'each_head' : null"},
    {"_qkv_bias", "$use_qkv_bias"},
    {"_out_bias", "false"},
    PARTIAL_ROTARY,
};

static const ldr_value head_indices[] = {{"head", "heads"}, {"kv_head", "kv_heads"}};
static const ldr_block_weight head_norm_weights[] = {
    {"q", "q_layernorm.norms.{head}",    "head_dim", LDR_SPLIT_ROWS,   .stack = "head"},
    {"k", "k_layernorm.norms.{kv_head}", "head_dim", LDR_SPLIT_SHARED, .stack = "kv_head"},
};
static const ldr_family_block head_norms = {
    "attn.norm", "Module", LDR_TABLE(head_norm_weights), .indices = LDR_TABLE(head_indices)};

static const ldr_use uses[] = {
    {&head_norms, LDR_LAYER "self_attn", .when = "$qk_layernorm"},
    {&ldr_norm,   LDR_LAYER "post_attention_layernorm", .as = "ffn_norm", .when = "!$use_parallel_residual"},
};

static const ldr_family families[] = {
    {"stablelm", "$model_type == 'stablelm'", &ldr_decoder,
     .defaults = SIZES(50304, 2560, 6912, 32, 32, 4096) "num_key_value_heads: 32, layer_norm_eps: 1e-5,"
                 "partial_rotary_factor: 0.25",
     .example = "[{" TINY "}, {qk_layernorm: true, use_parallel_residual: true, use_qkv_bias: true}]",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values)},
};
/* clang-format on */

LDR_LINEAGE("stablelm", "StableLM", families);
