/* GPT-NeoX and Pythia, with LayerNorm or with RMSNorm, whose weights are stored as `scale`. */
#include <loader/plugin.h>

#define LAYER "gpt_neox.layers.{layer}."
#define FUSED "layers.{layer}."
#define LINEAR LDR_PART_TARGET_TRANSPOSED
#define PER_HEAD LDR_PART_INTERLEAVED
#define LAST LDR_PART_LAST_STAGE

/* clang-format off */
static const ldr_value values[] = {
    {"_rms",           "has('gpt_neox.final_layer_norm.scale')"},
    {"_bias",          "$attention_bias ?? true"},
    {"layers",         "$num_hidden_layers"},
    {"hidden",         "$hidden_size"},
    {"heads",          "$num_attention_heads"},
    {"kv_heads",       "heads"},
    {"head_dim",       "hidden / heads"},
    {"ffn",            "$intermediate_size"},
    {"vocab",          "$vocab_size"},
    {"tied",           "$tie_word_embeddings ?? false"},
    {"norm",           "_rms ? 'rms' : 'layer'"},
    {"norm_eps",       "(_rms ? $rms_norm_epsilon : null) ?? $layer_norm_eps ?? 1e-5"},
    {"residual",       "($use_parallel_residual ?? true) ? 'parallel' : 'sequential'"},
    {"activation",     "$hidden_act ?? 'gelu'"},
    {"rope_theta",     "$rope_parameters.rope_theta ?? $rotary_emb_base ?? $rope_theta ?? 10000"},
    {"rotary_dim",     "floor(head_dim * ($rope_parameters.partial_rotary_factor ?? $rotary_pct"
                       " ?? $partial_rotary_factor ?? 0.25))"},
    {"rotary_pairing", "'halves'"},
    {"rope_scaling",   "$rope_scaling ?? (($rope_parameters.rope_type ?? 'default') == 'default'"
                       " ? null : $rope_parameters)"},
    {"max_positions",  "$max_position_embeddings"},
};

#define NORM(target, source, flags)                                                   \
    {target ".weight", source ".weight", "hidden", 0, 0, "!_rms", LDR_SPLIT_NONE, flags}, \
    {target ".bias",   source ".bias",   "hidden", 0, 0, "!_rms", LDR_SPLIT_NONE, flags}, \
    {target ".weight", source ".scale",  "hidden", 0, 0, "_rms",  LDR_SPLIT_NONE, flags}

static const ldr_part parts[] = {
    /* target                 source                                    rows      columns   groups   when     split */
    {"embedding",             "gpt_neox.embed_in.weight",               "vocab",  "hidden", 0,       0,       LDR_SPLIT_PADDED,  0},
    NORM(FUSED "attn_norm",   LAYER "input_layernorm", 0),
    {FUSED "attn.qkv.weight", LAYER "attention.query_key_value.weight", "hidden", "hidden", "heads", 0,       LDR_SPLIT_ROWS,    LINEAR | PER_HEAD},
    {FUSED "attn.qkv.weight", LAYER "attention.query_key_value.weight", "hidden", "hidden", "heads", 0,       LDR_SPLIT_ROWS,    LINEAR | PER_HEAD},
    {FUSED "attn.qkv.weight", LAYER "attention.query_key_value.weight", "hidden", "hidden", "heads", 0,       LDR_SPLIT_ROWS,    LINEAR | PER_HEAD},
    {FUSED "attn.qkv.bias",   LAYER "attention.query_key_value.bias",   "hidden", 0,        "heads", "_bias", LDR_SPLIT_ROWS,    PER_HEAD},
    {FUSED "attn.qkv.bias",   LAYER "attention.query_key_value.bias",   "hidden", 0,        "heads", "_bias", LDR_SPLIT_ROWS,    PER_HEAD},
    {FUSED "attn.qkv.bias",   LAYER "attention.query_key_value.bias",   "hidden", 0,        "heads", "_bias", LDR_SPLIT_ROWS,    PER_HEAD},
    {FUSED "attn.out.weight", LAYER "attention.dense.weight",           "hidden", "hidden", "heads", 0,       LDR_SPLIT_COLUMNS, LINEAR},
    {FUSED "attn.out.bias",   LAYER "attention.dense.bias",             "hidden", 0,        0,       "_bias", LDR_SPLIT_NONE,    0},
    NORM(FUSED "ffn_norm",    LAYER "post_attention_layernorm", 0),
    {FUSED "ffn.up.weight",   LAYER "mlp.dense_h_to_4h.weight",         "ffn",    "hidden", 0,       0,       LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "ffn.up.bias",     LAYER "mlp.dense_h_to_4h.bias",           "ffn",    0,        0,       0,       LDR_SPLIT_ROWS,    0},
    {FUSED "ffn.down.weight", LAYER "mlp.dense_4h_to_h.weight",         "hidden", "ffn",    0,       0,       LDR_SPLIT_COLUMNS, LINEAR},
    {FUSED "ffn.down.bias",   LAYER "mlp.dense_4h_to_h.bias",           "hidden", 0,        0,       0,       LDR_SPLIT_NONE,    0},
    NORM("final_norm",        "gpt_neox.final_layer_norm", LAST),
    {"final_norm.bias",       0,                                        "hidden", 0,        0,       "_rms",  LDR_SPLIT_NONE,    LAST},
    {"lm_head",               "embed_out.weight",                       "vocab",  "hidden", 0,       0,       LDR_SPLIT_PADDED,  LAST},
};

#define NORM_MODULE(name)                                \
    {name, "LayerNorm", "hidden", "hidden", "!_rms", 0}, \
    {name, "RMSNorm",   "hidden", "hidden", "_rms",  0}

static const ldr_module modules[] = {
    {"gpt_neox",                        "GPTNeoXModel",           "0",      "hidden",     0, 0},
    {"gpt_neox.embed_in",               "Embedding",              "0",      "hidden",     0, 0},
    {"gpt_neox.emb_dropout",            "Dropout",                "hidden", "hidden",     0, 0},
    {"gpt_neox.layers",                 "ModuleList",             0,        0,            0, 0},
    {"gpt_neox.layers.{layer}",         "GPTNeoXLayer",           "hidden", "hidden",     0, 0},
    NORM_MODULE(LAYER "input_layernorm"),
    NORM_MODULE(LAYER "post_attention_layernorm"),
    {LAYER "post_attention_dropout",    "Dropout",                "hidden", "hidden",     0, 0},
    {LAYER "post_mlp_dropout",          "Dropout",                "hidden", "hidden",     0, 0},
    {LAYER "attention",                 "GPTNeoXAttention",       "hidden", "hidden",     0, 0},
    {LAYER "attention.query_key_value", "Linear",                 "hidden", "3 * hidden", 0, 0},
    {LAYER "attention.dense",           "Linear",                 "hidden", "hidden",     0, 0},
    {LAYER "mlp",                       "GPTNeoXMLP",             "hidden", "hidden",     0, 0},
    {LAYER "mlp.dense_h_to_4h",         "Linear",                 "hidden", "ffn",        0, 0},
    {LAYER "mlp.dense_4h_to_h",         "Linear",                 "ffn",    "hidden",     0, 0},
    {LAYER "mlp.act",                   "Activation",             "ffn",    "ffn",        0, 0},
    NORM_MODULE("gpt_neox.final_layer_norm"),
    {"gpt_neox.rotary_emb",             "GPTNeoXRotaryEmbedding", 0,        0,            0, 0},
    {"lm_head",                         "Linear",                 "hidden", "vocab",      0, "embed_out"},
};

static const ldr_buffer buffers[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"},
    {"attention.bias"},      {"attention.masked_bias"},
};
/* clang-format on */

/* A state_dict() of transformers 5 has the head's live name. */
static const ldr_alias aliases[] = {{"embed_out.weight", "lm_head.weight", 0}};

static const ldr_value hf_config[] = {{"vocab_size", "vocab"}};

static const ldr_variant variants[] = {
    {
        .name = "transformers",
        .claims = "$model_type == 'gpt_neox'",
        .base_prefix = "gpt_neox.",
        .values = LDR_TABLE(values),
        .parts = LDR_TABLE(parts),
        .modules = LDR_TABLE(modules),
        .buffers = LDR_TABLE(buffers),
        .aliases = LDR_TABLE(aliases),
        .hf_config = LDR_TABLE(hf_config),
    },
};

LDR_PLUGIN("gpt-neox", "GPT-NeoX and Pythia, with LayerNorm or RMSNorm", variants);
