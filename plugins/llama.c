/* LLaMA, Mistral and Qwen2 as transformers writes them, and Meta's own LLaMA files. */
#include <loader/plugin.h>

#define LAYER "model.layers.{layer}."
#define FUSED "layers.{layer}."
#define Q_WIDTH "heads * head_dim"
#define KV_WIDTH "kv_heads * head_dim"
#define LINEAR LDR_PART_TARGET_TRANSPOSED
#define LAST LDR_PART_LAST_STAGE

/* clang-format off */
static const ldr_value values[] = {
    {"_mistral",       "$model_type == 'mistral'"},
    {"_qwen2",         "$model_type == 'qwen2'"},
    {"layers",         "$num_hidden_layers"},
    {"hidden",         "$hidden_size"},
    {"heads",          "$num_attention_heads"},
    {"kv_heads",       "$num_key_value_heads ?? heads"},
    {"head_dim",       "$head_dim ?? hidden / heads"},
    {"ffn",            "$intermediate_size"},
    {"vocab",          "$vocab_size"},
    {"tied",           "$tie_word_embeddings ?? false"},
    {"norm",           "'rms'"},
    {"norm_eps",       "$rms_norm_eps ?? 1e-6"},
    {"residual",       "'sequential'"},
    {"activation",     "$hidden_act ?? 'silu'"},
    {"rope_theta",     "$rope_parameters.rope_theta ?? $rope_theta ?? 10000"},
    {"rotary_dim",     "head_dim"},
    {"rotary_pairing", "'halves'"},
    {"rope_scaling",   "$rope_scaling ?? (($rope_parameters.rope_type ?? 'default') == 'default'"
                       " ? null : $rope_parameters)"},
    {"max_positions",  "$max_position_embeddings"},
    {"sliding_window", "_mistral || _qwen2 && $use_sliding_window ? $sliding_window : null"},
    {"sliding_from_layer", "!sliding_window ? null : _qwen2 ? $max_window_layers ?? 28 : 0"},
    {"_qkv_bias",      "_qwen2 || $attention_bias"},
    {"_out_bias",      "!_qwen2 && $attention_bias"},
    {"_ffn_bias",      "$mlp_bias"},
};

static const ldr_value meta_values[] = {
    {"layers",         "$n_layers"},
    {"hidden",         "$dim"},
    {"heads",          "$n_heads"},
    {"kv_heads",       "$n_kv_heads ?? heads"},
    {"head_dim",       "$head_dim ?? hidden / heads"},
    {"_multiple",      "$multiple_of ?? 256"},
    {"ffn",            "$hidden_dim ?? _multiple * ceil("
                       "floor(($ffn_dim_multiplier ?? 1) * floor(8 * hidden / 3)) / _multiple)"},
    {"vocab",          "($vocab_size ?? -1) > 0 ? $vocab_size : rows('output.weight')"},
    {"tied",           "false"},
    {"norm",           "'rms'"},
    {"norm_eps",       "$norm_eps ?? 1e-5"},
    {"residual",       "'sequential'"},
    {"activation",     "'silu'"},
    {"rope_theta",     "$rope_theta ?? 10000"},
    {"rotary_dim",     "head_dim"},
    {"rotary_pairing", "'halves'"},
    /* params.json only says that the frequencies are scaled. These are the published figures:
     * a factor of 32 for Llama 3.2's 1B and 3B models, and of 8 for the larger ones. */
    {"_scaled",        "$use_scaled_rope"},
    {"rope_scaling",   "null"},
    {"rope_scaling.rope_type",        "_scaled ? 'llama3' : null"},
    {"rope_scaling.factor",           "_scaled ? $rope_scale_factor ?? (hidden < 4096 ? 32 : 8) : null"},
    {"rope_scaling.low_freq_factor",  "_scaled ? 1 : null"},
    {"rope_scaling.high_freq_factor", "_scaled ? 4 : null"},
    {"rope_scaling.original_max_position_embeddings", "_scaled ? 8192 : null"},
    {"max_positions",  "$max_seq_len ?? (_scaled ? 131072 : null)"},
    {"sliding_window", "$sliding_window"},
    {"sliding_from_layer", "sliding_window ? 0 : null"},
    {"_mistral",       "!!sliding_window"},
    {"_qwen2",         "false"},
    {"_qkv_bias",      "false"},
    {"_out_bias",      "false"},
    {"_ffn_bias",      "false"},
};

static const ldr_part parts[] = {
    /* target                  source                                   rows      columns   groups      when         split */
    {"embedding",              "model.embed_tokens.weight",             "vocab",  "hidden", 0,          0,           LDR_SPLIT_PADDED,  0},
    {FUSED "attn_norm.weight", LAYER "input_layernorm.weight",          "hidden", 0,        0,          0,           LDR_SPLIT_NONE,    0},
    {FUSED "attn.qkv.weight",  LAYER "self_attn.q_proj.weight",         Q_WIDTH,  "hidden", "heads",    0,           LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "attn.qkv.weight",  LAYER "self_attn.k_proj.weight",         KV_WIDTH, "hidden", "kv_heads", 0,           LDR_SPLIT_SHARED,  LINEAR},
    {FUSED "attn.qkv.weight",  LAYER "self_attn.v_proj.weight",         KV_WIDTH, "hidden", "kv_heads", 0,           LDR_SPLIT_SHARED,  LINEAR},
    {FUSED "attn.qkv.bias",    LAYER "self_attn.q_proj.bias",           Q_WIDTH,  0,        "heads",    "_qkv_bias", LDR_SPLIT_ROWS,    0},
    {FUSED "attn.qkv.bias",    LAYER "self_attn.k_proj.bias",           KV_WIDTH, 0,        "kv_heads", "_qkv_bias", LDR_SPLIT_SHARED,  0},
    {FUSED "attn.qkv.bias",    LAYER "self_attn.v_proj.bias",           KV_WIDTH, 0,        "kv_heads", "_qkv_bias", LDR_SPLIT_SHARED,  0},
    {FUSED "attn.out.weight",  LAYER "self_attn.o_proj.weight",         "hidden", Q_WIDTH,  "heads",    0,           LDR_SPLIT_COLUMNS, LINEAR},
    {FUSED "attn.out.bias",    LAYER "self_attn.o_proj.bias",           "hidden", 0,        0,          "_out_bias", LDR_SPLIT_NONE,    0},
    {FUSED "ffn_norm.weight",  LAYER "post_attention_layernorm.weight", "hidden", 0,        0,          0,           LDR_SPLIT_NONE,    0},
    {FUSED "ffn.gate.weight",  LAYER "mlp.gate_proj.weight",            "ffn",    "hidden", 0,          0,           LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "ffn.gate.bias",    LAYER "mlp.gate_proj.bias",              "ffn",    0,        0,          "_ffn_bias", LDR_SPLIT_ROWS,    0},
    {FUSED "ffn.up.weight",    LAYER "mlp.up_proj.weight",              "ffn",    "hidden", 0,          0,           LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "ffn.up.bias",      LAYER "mlp.up_proj.bias",                "ffn",    0,        0,          "_ffn_bias", LDR_SPLIT_ROWS,    0},
    {FUSED "ffn.down.weight",  LAYER "mlp.down_proj.weight",            "hidden", "ffn",    0,          0,           LDR_SPLIT_COLUMNS, LINEAR},
    {FUSED "ffn.down.bias",    LAYER "mlp.down_proj.bias",              "hidden", 0,        0,          "_ffn_bias", LDR_SPLIT_NONE,    0},
    {"final_norm.weight",      "model.norm.weight",                     "hidden", 0,        0,          0,           LDR_SPLIT_NONE,    LAST},
    {"lm_head",                "lm_head.weight",                        "vocab",  "hidden", 0,          0,           LDR_SPLIT_PADDED,  LAST},
};

/* A module whose class carries the family's name. */
#define NAMED(name, class, in, out)                             \
    {name, "Llama" class,   in, out, "!_mistral && !_qwen2", 0}, \
    {name, "Mistral" class, in, out, "_mistral",             0}, \
    {name, "Qwen2" class,   in, out, "_qwen2",               0}

static const ldr_module modules[] = {
    NAMED("model",                          "Model",           "0",      "hidden"),
    {"model.embed_tokens",                  "Embedding",       "0",      "hidden", 0, 0},
    {"model.layers",                        "ModuleList",      0,        0,        0, 0},
    NAMED("model.layers.{layer}",           "DecoderLayer",    "hidden", "hidden"),
    NAMED(LAYER "self_attn",                "Attention",       "hidden", "hidden"),
    {LAYER "self_attn.q_proj",              "Linear",          "hidden", Q_WIDTH,  0, 0},
    {LAYER "self_attn.k_proj",              "Linear",          "hidden", KV_WIDTH, 0, 0},
    {LAYER "self_attn.v_proj",              "Linear",          "hidden", KV_WIDTH, 0, 0},
    {LAYER "self_attn.o_proj",              "Linear",          Q_WIDTH,  "hidden", 0, 0},
    NAMED(LAYER "mlp",                      "MLP",             "hidden", "hidden"),
    {LAYER "mlp.gate_proj",                 "Linear",          "hidden", "ffn",    0, 0},
    {LAYER "mlp.up_proj",                   "Linear",          "hidden", "ffn",    0, 0},
    {LAYER "mlp.down_proj",                 "Linear",          "ffn",    "hidden", 0, 0},
    {LAYER "mlp.act_fn",                    "Activation",      "ffn",    "ffn",    0, 0},
    NAMED(LAYER "input_layernorm",          "RMSNorm",         "hidden", "hidden"),
    NAMED(LAYER "post_attention_layernorm", "RMSNorm",         "hidden", "hidden"),
    NAMED("model.norm",                     "RMSNorm",         "hidden", "hidden"),
    NAMED("model.rotary_emb",               "RotaryEmbedding", 0,        0),
    {"lm_head",                             "Linear",          "hidden", "vocab",  0, 0},
};

static const ldr_buffer buffers[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"}, {"rope.freqs"},
};

static const ldr_alias meta_names[] = {
    {"model.embed_tokens.weight",             "tok_embeddings.weight",        0},
    {LAYER "input_layernorm.weight",          FUSED "attention_norm.weight",  0},
    {LAYER "self_attn.q_proj.weight",         FUSED "attention.wq.weight",    LDR_ALIAS_PAIRED_ROWS},
    {LAYER "self_attn.k_proj.weight",         FUSED "attention.wk.weight",    LDR_ALIAS_PAIRED_ROWS},
    {LAYER "self_attn.v_proj.weight",         FUSED "attention.wv.weight",    0},
    {LAYER "self_attn.o_proj.weight",         FUSED "attention.wo.weight",    0},
    {LAYER "post_attention_layernorm.weight", FUSED "ffn_norm.weight",        0},
    {LAYER "mlp.gate_proj.weight",            FUSED "feed_forward.w1.weight", 0},
    {LAYER "mlp.up_proj.weight",              FUSED "feed_forward.w3.weight", 0},
    {LAYER "mlp.down_proj.weight",            FUSED "feed_forward.w2.weight", 0},
    {"model.norm.weight",                     "norm.weight",                  0},
    {"lm_head.weight",                        "output.weight",                0},
};

static const ldr_value hf_config[] = {{"vocab_size", "vocab"}};

static const ldr_value meta_hf_config[] = {
    {"architectures.0",         "_mistral ? 'MistralForCausalLM' : 'LlamaForCausalLM'"},
    {"model_type",              "_mistral ? 'mistral' : 'llama'"},
    {"num_hidden_layers",       "layers"},
    {"hidden_size",             "hidden"},
    {"num_attention_heads",     "heads"},
    {"num_key_value_heads",     "kv_heads"},
    {"head_dim",                "head_dim"},
    {"intermediate_size",       "ffn"},
    {"vocab_size",              "vocab"},
    {"hidden_act",              "activation"},
    {"rms_norm_eps",            "norm_eps"},
    {"rope_theta",              "rope_theta"},
    {"rope_scaling",            "rope_scaling"},
    {"max_position_embeddings", "max_positions"},
    {"sliding_window",          "sliding_window"},
};
/* clang-format on */

static const ldr_variant variants[] = {
    {
        .name = "transformers",
        .claims = "$model_type == 'llama' || $model_type == 'mistral' || $model_type == 'qwen2'",
        .base_prefix = "model.",
        .values = LDR_TABLE(values),
        .parts = LDR_TABLE(parts),
        .modules = LDR_TABLE(modules),
        .buffers = LDR_TABLE(buffers),
        .hf_config = LDR_TABLE(hf_config),
    },
    {
        .name = "meta",
        .claims = "$model_type == null && $dim != null && $n_layers != null && $n_heads != null",
        .flags = LDR_VARIANT_FOREIGN_CONFIG,
        .values = LDR_TABLE(meta_values),
        .parts = LDR_TABLE(parts),
        .modules = LDR_TABLE(modules),
        .buffers = LDR_TABLE(buffers),
        .aliases = LDR_TABLE(meta_names),
        .hf_config = LDR_TABLE(meta_hf_config),
    },
};

LDR_PLUGIN("llama", "LLaMA, Mistral and Qwen2", variants);
