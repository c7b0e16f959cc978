/* GLM-4-0414 and GLM-4.5. The earlier GLMs are in the plugin chatglm. */
#include "deepseek.h"

/* clang-format off */
static const ldr_value dense_values[] = {{"rotary_pairing", "'adjacent'"}, {"_out_bias", "false"}, PARTIAL_ROTARY};
static const ldr_use dense_uses[] = {
    {&ldr_mlp, LDR_LAYER "mlp", .rename = LDR_ONE_GATE_UP("gate_up_proj")},
    OUTPUT_NORMS("post_self_attn_layernorm", "post_mlp_layernorm"),
};

static const ldr_value moe_values[] = {
    {"head_dim",  "$head_dim ?? floor(hidden / heads)"},
    {"qk_norm",   "$use_qk_norm ? 'head' : null"},
    {"_out_bias", "false"},
    PARTIAL_ROTARY,
};
static const ldr_use moe_uses[] = {{&ldr_head_norms, LDR_LAYER "self_attn", .when = "$use_qk_norm"}};

static const ldr_family families[] = {
    {"glm4", "$model_type == 'glm4'", &ldr_decoder,
     .defaults = SIZES(151552, 4096, 13696, 40, 32, 131072) "num_key_value_heads: 2, head_dim: 128,"
                 "rms_norm_eps: 1.5625e-7, attention_bias: true, partial_rotary_factor: 0.5",
     .example = TINY, .uses = LDR_TABLE(dense_uses), .values = LDR_TABLE(dense_values)},
    {"glm4_moe", "$model_type == 'glm4_moe'", &deepseek_moe,
     .defaults = SIZES(151552, 4096, 10944, 46, 96, 131072) "num_key_value_heads: 8, rms_norm_eps: 1e-5,"
                 "partial_rotary_factor: 0.5, n_routed_experts: 128, moe_intermediate_size: 1408, first_k_dense_replace: 1",
     .example = "[{" TINY_DEEPSEEK "}, {use_qk_norm: true, attention_bias: true}]",
     .uses = LDR_TABLE(moe_uses), .values = LDR_TABLE(moe_values)},
};
/* clang-format on */

LDR_LINEAGE("glm4", "GLM-4-0414 and GLM-4.5", families);
