/* Phi-1 and Phi-2, Phi-3 and Phi-4, and Phi-3.5-MoE. */
#include "../gguf.h"
#include "mixtral.h"

/* clang-format off */
static const ldr_value phi_values[] = {
    {"norm",       "'layer'"},
    {"norm_eps",   "$layer_norm_eps"},
    {"residual",   "'parallel'"},
    {"qk_norm",    "$qk_layernorm ? 'head' : null"},
    {"_qkv_bias",  "true"},
    {"_out_bias",  "true"},
    {"_gated",     "false"},
    {"_ffn_bias",  "true"},
    {"_head_bias", "true"},
    PARTIAL_ROTARY,
};
static const ldr_use phi_uses[] = {
    WITHOUT("ffn_norm"),
    {&ldr_attention,  LDR_LAYER "self_attn",   .rename = "o_proj=dense"},
    {&ldr_head_norms, LDR_LAYER "self_attn",   .when = "$qk_layernorm", .rename = "q_norm=q_layernorm k_norm=k_layernorm"},
    {&ldr_mlp,        LDR_LAYER "mlp",         .rename = "up_proj=fc1 down_proj=fc2"},
    {&ldr_norm,       "model.final_layernorm", .as = "final_norm"},
};

/* Early files call longrope "su" or "yarn". */
static const ldr_value phi3_values[] = {
    {"sliding_window", "$sliding_window"},
    {"rope_scaling.rope_type", "rope_scaling ? 'longrope' : null"},
    ALL_LAYERS_ALIKE, NO_ATTENTION_BIAS, PARTIAL_ROTARY,
};
static const ldr_use phi3_uses[] = {
    {&ldr_attention, LDR_LAYER "self_attn", .rename = LDR_ONE_QKV("qkv_proj")},
    {&ldr_mlp,       LDR_LAYER "mlp",       .rename = LDR_ONE_GATE_UP("gate_up_proj")},
};

static const ldr_value phi3_layouts[] = {
    {"gguf", "tensors: [{name: 'blk.{layer}.attn_qkv', roles: ['attn.q', 'attn.k', 'attn.v']},"
             "          {name: 'blk.{layer}.ffn_up', roles: ['ffn.gate', 'ffn.up']}]"}};
static const ldr_value phi3_to_gguf[] = {
    TO_GGUF("phi3"),
    {"attention.sliding_window",             "sliding_window ?? 0"},
    {"rope.scaling.original_context_length", "$original_max_position_embeddings"},
    {"_rope",                                "null"},
};
static const ldr_value phi3_from_gguf[] = {
    FROM_GGUF(GGUF_IS("phi3"), "phi3", "Phi3"),
    {"sliding_window",                   GGUF_WINDOW},
    {"original_max_position_embeddings", "$rope.scaling.original_context_length ?? $context_length"},
    {"partial_rotary_factor:f32",        "$rope.dimension_count / ($attention.key_length ?? $embedding_length / $attention.head_count)"},
};

static const ldr_value moe_values[] = {
    {"norm",              "'layer'"},
    {"router_scores",     "'sparsemixer'"},
    {"router_normalises", "false"},
    {"router_jitter",     "$router_jitter_noise"},
    {"_qkv_bias",         "$attention_bias"},
    {"_out_bias",         "$attention_bias"},
    {"_head_bias",        "$lm_head_bias"},
};
static const ldr_value moe_layouts[] = {{"transformers", "rename: 'mlp.gate=mlp.router'"}};

static const ldr_family families[] = {
    {"phi", "$model_type == 'phi'", &ldr_decoder,
     .defaults = SIZES(51200, 2048, 8192, 24, 32, 2048) "hidden_act: 'gelu_new', layer_norm_eps: 1e-5,"
                 "partial_rotary_factor: 0.5",
     .example = "[{" TINY "}, {qk_layernorm: true, head_dim: 12}, {tie_word_embeddings: true}]",
     .uses = LDR_TABLE(phi_uses), .values = LDR_TABLE(phi_values)},
    {"phi3", "$model_type == 'phi3'", &ldr_decoder,
     .defaults = SIZES(32064, 3072, 8192, 32, 32, 4096) "rms_norm_eps: 1e-5, original_max_position_embeddings: 4096",
     .example = TINY, .uses = LDR_TABLE(phi3_uses), .values = LDR_TABLE(phi3_values),
     .layouts = LDR_TABLE(phi3_layouts), GGUF(phi3)},
    {"phimoe", "$model_type == 'phimoe'", &mixtral,
     .defaults = "vocab_size: 32064, intermediate_size: 6400, num_local_experts: 16, router_jitter_noise: 0.01",
     .example = "[{" TINY "num_local_experts: 5}, {attention_bias: true, lm_head_bias: true}]",
     .values = LDR_TABLE(moe_values), .layouts = LDR_TABLE(moe_layouts)},
};
/* clang-format on */

LDR_LINEAGE("phi", "Phi-1 to Phi-4, and Phi-3.5-MoE", families);
