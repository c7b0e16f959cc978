/* GPT-NeoX and Pythia, with LayerNorm or with RMSNorm, whose weights are stored as `scale`. */
#include <loader/blocks.h>

#define LAYER "gpt_neox.layers.{layer}."

/* clang-format off */
static const ldr_value values[] = {
    {"_rms",          "has('gpt_neox.final_layer_norm.scale')"},
    {"kv_heads",      "heads"},
    {"head_dim",      "hidden / heads"},
    {"norm",          "_rms ? 'rms' : 'layer'"},
    {"norm_eps",      "(_rms ? $rms_norm_epsilon : null) ?? $layer_norm_eps ?? 1e-5"},
    {"residual",      "($use_parallel_residual ?? true) ? 'parallel' : 'sequential'"},
    {"activation",    "$hidden_act ?? 'gelu'"},
    {"rope_theta",    "_rope.rope_theta ?? $rotary_emb_base ?? $rope_theta ?? 10000"},
    {"_rotary_share", "_rope.partial_rotary_factor ?? $rotary_pct ?? $partial_rotary_factor ?? 0.25"},
    {"rotary_dim",    "floor(head_dim * _rotary_share)"},
    {"_warning_base",  "rope_theta == (_rope.rope_theta ?? $rotary_emb_base ?? 10000) ? null"
                       " : 'rope_theta is used here, but transformers 5 ignores it for GPT-NeoX and takes 10000."
                       " State rotary_emb_base, which both read'"},
    {"_warning_share", "_rotary_share == (_rope.partial_rotary_factor ?? $rotary_pct ?? 0.25) ? null"
                       " : 'partial_rotary_factor is used here, but transformers 5 ignores it for GPT-NeoX and"
                       " takes 0.25. State rotary_pct, which both read'"},
    {"_qkv_bias",     "$attention_bias ?? true"},
    {"_out_bias",     "_qkv_bias"},
    {"_gated",        "false"},
    {"_ffn_bias",     "true"},
};

#define NORM(path, role)                                 \
    {&ldr_norm, path,           .as = (role), .when = "!_rms"}, \
    {&ldr_norm, path "{.scale,}", .as = (role), .when = "_rms"}

/* Engines for this family add a final bias whichever norm it has. */
static const ldr_block_weight zeros[] = {{"bias", .shape = "hidden", .when = "_rms"}};
static const ldr_family_block zero_bias = {"final_norm", "Norm", LDR_TABLE(zeros)};

static const ldr_use uses[] = {
    {&ldr_embedding, "gpt_neox.embed_in"},
    NORM(LAYER "input_layernorm", "attn_norm"),
    {&ldr_attention, LAYER "attention", .rename = LDR_ONE_QKV("query_key_value") "o_proj=dense",
     .flags = LDR_WEIGHT_INTERLEAVED},
    NORM(LAYER "post_attention_layernorm", "ffn_norm"),
    {&ldr_mlp, LAYER "mlp", .rename = "up_proj=dense_h_to_4h down_proj=dense_4h_to_h"},
    NORM("gpt_neox.final_layer_norm", "final_norm"),
    {&zero_bias, "gpt_neox.final_layer_norm"},
    {&ldr_head, "embed_out"},
};

static const ldr_value layouts[] = {{"transformers", "rename: 'embed_out=lm_head'"}};

static const ldr_skip skipped[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"},
    {"attention.bias"},      {"attention.masked_bias"},
};

#define NORM_MODULE(name)                                \
    {name, "LayerNorm", "hidden", "hidden", "!_rms", 0}, \
    {name, "RMSNorm",   "hidden", "hidden", "_rms",  0}

static const ldr_module modules[] = {
    {"gpt_neox",                        "GPTNeoXModel",           "0",      "hidden"},
    {"gpt_neox.embed_in",               "Embedding",              "0",      "hidden"},
    {"gpt_neox.emb_dropout",            "Dropout",                "hidden", "hidden"},
    {"gpt_neox.layers",                 "ModuleList",             0,        0},
    {"gpt_neox.layers.{layer}",         "GPTNeoXLayer",           "hidden", "hidden"},
    NORM_MODULE(LAYER "input_layernorm"),
    NORM_MODULE(LAYER "post_attention_layernorm"),
    {LAYER "post_attention_dropout",    "Dropout",                "hidden", "hidden"},
    {LAYER "post_mlp_dropout",          "Dropout",                "hidden", "hidden"},
    {LAYER "attention",                 "GPTNeoXAttention",       "hidden", "hidden"},
    {LAYER "attention.query_key_value", "Linear",                 "hidden", "3 * hidden"},
    {LAYER "attention.dense",           "Linear",                 "hidden", "hidden"},
    {LAYER "mlp",                       "GPTNeoXMLP",             "hidden", "hidden"},
    {LAYER "mlp.dense_h_to_4h",         "Linear",                 "hidden", "ffn"},
    {LAYER "mlp.dense_4h_to_h",         "Linear",                 "ffn",    "hidden"},
    {LAYER "mlp.act",                   "Activation",             "ffn",    "ffn"},
    NORM_MODULE("gpt_neox.final_layer_norm"),
    {"gpt_neox.rotary_emb",             "GPTNeoXRotaryEmbedding", 0,        0},
    {"lm_head",                         "Linear",                 "hidden", "vocab",      0, "embed_out"},
};

static const ldr_family families[] = {
    {"transformers", "$model_type == 'gpt_neox'", .base_prefix = "gpt_neox.",
     .defaults = "hidden_size: 6144, intermediate_size: 24576, num_hidden_layers: 44,"
                 "num_attention_heads: 64, vocab_size: 50432, max_position_embeddings: 2048",
     .flags = LDR_FAMILY_REPLACES_1_0,
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .skipped = LDR_TABLE(skipped),
     .layouts = LDR_TABLE(layouts), .modules = LDR_TABLE(modules)},
};
/* clang-format on */

LDR_LINEAGE("gpt-neox", "GPT-NeoX and Pythia, with LayerNorm or RMSNorm", families);
