/* The three ways in which GLM models are stored: ChatGLM-6B; ChatGLM2, ChatGLM3 and GLM-4 as their
 * authors write them; and transformers' `glm`. */
#include <loader/plugin.h>

#define FUSED "layers.{layer}."
#define Q_WIDTH "heads * head_dim"
#define KV_WIDTH "kv_heads * head_dim"
#define LINEAR LDR_PART_TARGET_TRANSPOSED
#define PER_HEAD LDR_PART_INTERLEAVED
#define LAST LDR_PART_LAST_STAGE

/* clang-format off */
#define VOCABULARY(target, source, flags) \
    {target, source ".weight", "vocab", "hidden", 0, 0, LDR_SPLIT_PADDED, flags}

/* A module's weight and, where `bias` holds, its bias. */
#define NORM(target, source, bias, flags)                                          \
    {target ".weight", source ".weight", "hidden", 0, 0, 0,    LDR_SPLIT_NONE, flags}, \
    {target ".bias",   source ".bias",   "hidden", 0, 0, bias, LDR_SPLIT_NONE, flags}
#define WIDENS(target, source, rows, groups, split, when, bias, flags)                              \
    {FUSED target ".weight", source ".weight", rows, "hidden", groups, when, split, LINEAR | (flags)}, \
    {FUSED target ".bias",   source ".bias",   rows, 0,        groups, bias, split, flags}
#define NARROWS(target, source, columns, groups, bias)                                                   \
    {FUSED target ".weight", source ".weight", "hidden", columns, groups, 0,    LDR_SPLIT_COLUMNS, LINEAR}, \
    {FUSED target ".bias",   source ".bias",   "hidden", 0,       0,      bias, LDR_SPLIT_NONE,    0}
#define QKV(q, k, v, when, bias, flags)                                                \
    WIDENS("attn.qkv", q, Q_WIDTH,  "heads",    LDR_SPLIT_ROWS,   when, bias, flags), \
    WIDENS("attn.qkv", k, KV_WIDTH, "kv_heads", LDR_SPLIT_SHARED, when, bias, flags), \
    WIDENS("attn.qkv", v, KV_WIDTH, "kv_heads", LDR_SPLIT_SHARED, when, bias, flags)
#define PACKED_QKV(source, when, bias, flags) QKV(source, source, source, when, bias, flags)
#define GATE_AND_UP(source, bias)                                   \
    WIDENS("ffn.gate", source, "ffn", 0, LDR_SPLIT_ROWS, 0, bias, 0), \
    WIDENS("ffn.up",   source, "ffn", 0, LDR_SPLIT_ROWS, 0, bias, 0)

/* ---- ChatGLM-6B ---- */

#define FIRST "transformer.layers.{layer}."

static const ldr_value first_values[] = {
    {"layers",         "$num_layers"},
    {"hidden",         "$hidden_size"},
    {"heads",          "$num_attention_heads"},
    {"kv_heads",       "heads"},
    {"head_dim",       "hidden / heads"},
    {"ffn",            "$inner_hidden_size"},
    {"vocab",          "$vocab_size"},
    {"tied",           "$tie_word_embeddings ?? true"},
    {"norm",           "'layer'"},
    {"norm_eps",       "$layernorm_epsilon ?? 1e-5"},
    {"residual",       "'sequential'"},
    {"residual_from",  "'normed'"},
    {"residual_scale", "sqrt(2 * layers)"},
    {"activation",     "'gelu_new'"},
    {"rope_theta",     "10000"},
    {"rotary_dim",     "head_dim"},
    {"rotary_pairing", "($position_encoding_2d ?? true) ? 'halves_2d' : 'halves'"},
    {"rope_scaling",   "null"},
    {"max_positions",  "$max_sequence_length"},
};

static const ldr_part first_parts[] = {
    VOCABULARY("embedding", "transformer.word_embeddings", 0),
    NORM(FUSED "attn_norm", FIRST "input_layernorm", 0, 0),
    PACKED_QKV(             FIRST "attention.query_key_value", 0, 0, PER_HEAD),
    NARROWS("attn.out",     FIRST "attention.dense", Q_WIDTH, "heads", 0),
    NORM(FUSED "ffn_norm",  FIRST "post_attention_layernorm", 0, 0),
    WIDENS("ffn.up",        FIRST "mlp.dense_h_to_4h", "ffn", 0, LDR_SPLIT_ROWS, 0, 0, 0),
    NARROWS("ffn.down",     FIRST "mlp.dense_4h_to_h", "ffn", 0, 0),
    NORM("final_norm",      "transformer.final_layernorm", 0, LAST),
    VOCABULARY("lm_head",   "lm_head", LAST),
};

static const ldr_module first_modules[] = {
    {"transformer",                     "ChatGLMModel",    "0",      "hidden",     0, 0},
    {"transformer.word_embeddings",     "Embedding",       "0",      "hidden",     0, 0},
    {"transformer.layers",              "ModuleList",      0,        0,            0, 0},
    {"transformer.layers.{layer}",      "GLMBlock",        "hidden", "hidden",     0, 0},
    {FIRST "input_layernorm",           "LayerNorm",       "hidden", "hidden",     0, 0},
    {FIRST "attention",                 "SelfAttention",   "hidden", "hidden",     0, 0},
    {FIRST "attention.rotary_emb",      "RotaryEmbedding", 0,        0,            0, 0},
    {FIRST "attention.query_key_value", "Linear",          "hidden", "3 * hidden", 0, 0},
    {FIRST "attention.dense",           "Linear",          "hidden", "hidden",     0, 0},
    {FIRST "post_attention_layernorm",  "LayerNorm",       "hidden", "hidden",     0, 0},
    {FIRST "mlp",                       "GLU",             "hidden", "hidden",     0, 0},
    {FIRST "mlp.dense_h_to_4h",         "Linear",          "hidden", "ffn",        0, 0},
    {FIRST "mlp.dense_4h_to_h",         "Linear",          "ffn",    "hidden",     0, 0},
    {"transformer.final_layernorm",     "LayerNorm",       "hidden", "hidden",     0, 0},
    {"lm_head",                         "Linear",          "hidden", "vocab",      0, 0},
};

/* ---- ChatGLM2, ChatGLM3 and GLM-4 ---- */

#define SECOND "transformer.encoder.layers.{layer}."

static const ldr_value second_values[] = {
    {"_grouped",       "$multi_query_attention"},
    {"_rms",           "$rmsnorm ?? true"},
    {"_bias",          "$add_bias_linear"},
    {"_qkv_bias",      "_bias || $add_qkv_bias"},
    {"_final_norm",    "$post_layer_norm ?? true"},
    {"layers",         "$num_layers"},
    {"hidden",         "$hidden_size"},
    {"heads",          "$num_attention_heads"},
    {"kv_heads",       "_grouped ? $multi_query_group_num ?? 1 : heads"},
    {"head_dim",       "$kv_channels ?? hidden / heads"},
    {"ffn",            "$ffn_hidden_size"},
    {"vocab",          "$padded_vocab_size"},
    {"tied",           "$tie_word_embeddings ?? false"},
    {"norm",           "_rms ? 'rms' : 'layer'"},
    {"norm_eps",       "$layernorm_epsilon ?? 1e-5"},
    {"residual",       "'sequential'"},
    {"residual_from",  "$apply_residual_connection_post_layernorm ? 'normed' : 'input'"},
    {"activation",     "'silu'"},
    {"rope_theta",     "10000 * ($rope_ratio ?? 1)"},
    {"rotary_dim",     "floor(head_dim / 2)"},
    {"rotary_pairing", "'adjacent'"},
    {"rope_scaling",   "null"},
    {"max_positions",  "$seq_length"},
};

static const ldr_part second_parts[] = {
    VOCABULARY("embedding", "transformer.embedding.word_embeddings", 0),
    NORM(FUSED "attn_norm", SECOND "input_layernorm", "!_rms", 0),
    PACKED_QKV(             SECOND "self_attention.query_key_value", "_grouped",  "_grouped && _qkv_bias",  0),
    PACKED_QKV(             SECOND "self_attention.query_key_value", "!_grouped", "!_grouped && _qkv_bias", PER_HEAD),
    NARROWS("attn.out",     SECOND "self_attention.dense", Q_WIDTH, "heads", "_bias"),
    NORM(FUSED "ffn_norm",  SECOND "post_attention_layernorm", "!_rms", 0),
    GATE_AND_UP(            SECOND "mlp.dense_h_to_4h", "_bias"),
    NARROWS("ffn.down",     SECOND "mlp.dense_4h_to_h", "ffn", 0, "_bias"),
    {"final_norm.weight",   "transformer.encoder.final_layernorm.weight", "hidden", 0, 0, "_final_norm",          LDR_SPLIT_NONE, LAST},
    {"final_norm.bias",     "transformer.encoder.final_layernorm.bias",   "hidden", 0, 0, "_final_norm && !_rms", LDR_SPLIT_NONE, LAST},
    VOCABULARY("lm_head",   "transformer.output_layer", LAST),
};

#define NORM_MODULE(name, when)                                     \
    {name, "RMSNorm",   "hidden", "hidden", when " && _rms",  0}, \
    {name, "LayerNorm", "hidden", "hidden", when " && !_rms", 0}

static const ldr_module second_modules[] = {
    {"transformer",                           "ChatGLMModel",    "0",      "hidden",  0, 0},
    {"transformer.embedding",                 "Embedding",       "0",      "hidden",  0, 0},
    {"transformer.embedding.word_embeddings", "Embedding",       "0",      "hidden",  0, 0},
    {"transformer.rotary_pos_emb",            "RotaryEmbedding", 0,        0,         0, 0},
    {"transformer.encoder",                   "GLMTransformer",  "hidden", "hidden",  0, 0},
    {"transformer.encoder.layers",            "ModuleList",      0,        0,         0, 0},
    {"transformer.encoder.layers.{layer}",    "GLMBlock",        "hidden", "hidden",  0, 0},
    NORM_MODULE(SECOND "input_layernorm", "true"),
    {SECOND "self_attention",                 "SelfAttention",   "hidden", "hidden",  0, 0},
    {SECOND "self_attention.query_key_value", "Linear",          "hidden", "(heads + 2 * kv_heads) * head_dim", 0, 0},
    {SECOND "self_attention.dense",           "Linear",          Q_WIDTH,  "hidden",  0, 0},
    NORM_MODULE(SECOND "post_attention_layernorm", "true"),
    {SECOND "mlp",                            "MLP",             "hidden", "hidden",  0, 0},
    {SECOND "mlp.dense_h_to_4h",              "Linear",          "hidden", "2 * ffn", 0, 0},
    {SECOND "mlp.dense_4h_to_h",              "Linear",          "ffn",    "hidden",  0, 0},
    NORM_MODULE("transformer.encoder.final_layernorm", "_final_norm"),
    {"transformer.output_layer",              "Linear",          "hidden", "vocab",   0, 0},
};

/* ---- transformers' glm ---- */

#define NATIVE "model.layers.{layer}."

static const ldr_value native_values[] = {
    {"_qkv_bias",      "$attention_bias ?? true"},
    {"layers",         "$num_hidden_layers"},
    {"hidden",         "$hidden_size"},
    {"heads",          "$num_attention_heads"},
    {"kv_heads",       "$num_key_value_heads ?? heads"},
    {"head_dim",       "$head_dim ?? hidden / heads"},
    {"ffn",            "$intermediate_size"},
    {"vocab",          "$vocab_size"},
    {"tied",           "$tie_word_embeddings ?? false"},
    {"norm",           "'rms'"},
    {"norm_eps",       "$rms_norm_eps ?? 1.5625e-7"},
    {"residual",       "'sequential'"},
    {"activation",     "$hidden_act ?? 'silu'"},
    {"rope_theta",     "$rope_parameters.rope_theta ?? $rope_theta ?? 10000"},
    {"rotary_dim",     "floor(head_dim * ($rope_parameters.partial_rotary_factor"
                       " ?? $partial_rotary_factor ?? 0.5))"},
    {"rotary_pairing", "'adjacent'"},
    {"rope_scaling",   "$rope_scaling ?? (($rope_parameters.rope_type ?? 'default') == 'default'"
                       " ? null : $rope_parameters)"},
    {"max_positions",  "$max_position_embeddings"},
};

static const ldr_part native_parts[] = {
    VOCABULARY("embedding", "model.embed_tokens", 0),
    NORM(FUSED "attn_norm", NATIVE "input_layernorm", "false", 0),
    QKV(                    NATIVE "self_attn.q_proj", NATIVE "self_attn.k_proj", NATIVE "self_attn.v_proj", 0, "_qkv_bias", 0),
    NARROWS("attn.out",     NATIVE "self_attn.o_proj", Q_WIDTH, "heads", "false"),
    NORM(FUSED "ffn_norm",  NATIVE "post_attention_layernorm", "false", 0),
    GATE_AND_UP(            NATIVE "mlp.gate_up_proj", "false"),
    NARROWS("ffn.down",     NATIVE "mlp.down_proj", "ffn", 0, "false"),
    NORM("final_norm",      "model.norm", "false", LAST),
    VOCABULARY("lm_head",   "lm_head", LAST),
};

static const ldr_module native_modules[] = {
    {"model",                           "GlmModel",           "0",      "hidden",  0, 0},
    {"model.embed_tokens",              "Embedding",          "0",      "hidden",  0, 0},
    {"model.layers",                    "ModuleList",         0,        0,         0, 0},
    {"model.layers.{layer}",            "GlmDecoderLayer",    "hidden", "hidden",  0, 0},
    {NATIVE "self_attn",                "GlmAttention",       "hidden", "hidden",  0, 0},
    {NATIVE "self_attn.q_proj",         "Linear",             "hidden", Q_WIDTH,   0, 0},
    {NATIVE "self_attn.k_proj",         "Linear",             "hidden", KV_WIDTH,  0, 0},
    {NATIVE "self_attn.v_proj",         "Linear",             "hidden", KV_WIDTH,  0, 0},
    {NATIVE "self_attn.o_proj",         "Linear",             Q_WIDTH,  "hidden",  0, 0},
    {NATIVE "mlp",                      "GlmMLP",             "hidden", "hidden",  0, 0},
    {NATIVE "mlp.gate_up_proj",         "Linear",             "hidden", "2 * ffn", 0, 0},
    {NATIVE "mlp.down_proj",            "Linear",             "ffn",    "hidden",  0, 0},
    {NATIVE "mlp.activation_fn",        "Activation",         "ffn",    "ffn",     0, 0},
    {NATIVE "input_layernorm",          "GlmRMSNorm",         "hidden", "hidden",  0, 0},
    {NATIVE "post_attention_layernorm", "GlmRMSNorm",         "hidden", "hidden",  0, 0},
    {"model.norm",                      "GlmRMSNorm",         "hidden", "hidden",  0, 0},
    {"model.rotary_emb",                "GlmRotaryEmbedding", 0,        0,         0, 0},
    {"lm_head",                         "Linear",             "hidden", "vocab",   0, 0},
};

static const ldr_buffer buffers[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"},
    {"rotary_pos_emb.inv_freq"},
};
/* clang-format on */

static const ldr_value vocabulary_key[] = {{"vocab_size", "vocab"}};
static const ldr_value padded_vocabulary_key[] = {{"padded_vocab_size", "vocab"}};

static const ldr_variant variants[] = {
    {
        .name = "chatglm-6b",
        .claims = "$model_type == 'chatglm' && $inner_hidden_size != null",
        .base_prefix = "transformer.",
        .flags = LDR_VARIANT_STORES_TIED_HEAD,
        .values = LDR_TABLE(first_values),
        .parts = LDR_TABLE(first_parts),
        .modules = LDR_TABLE(first_modules),
        .buffers = LDR_TABLE(buffers),
        .hf_config = LDR_TABLE(vocabulary_key),
    },
    {
        .name = "chatglm2",
        .claims = "$model_type == 'chatglm' && $padded_vocab_size != null",
        .base_prefix = "transformer.",
        .values = LDR_TABLE(second_values),
        .parts = LDR_TABLE(second_parts),
        .modules = LDR_TABLE(second_modules),
        .buffers = LDR_TABLE(buffers),
        .hf_config = LDR_TABLE(padded_vocabulary_key),
    },
    {
        .name = "transformers",
        .claims = "$model_type == 'glm'",
        .base_prefix = "model.",
        .values = LDR_TABLE(native_values),
        .parts = LDR_TABLE(native_parts),
        .modules = LDR_TABLE(native_modules),
        .buffers = LDR_TABLE(buffers),
        .hf_config = LDR_TABLE(vocabulary_key),
    },
};

LDR_PLUGIN("chatglm", "ChatGLM-6B, ChatGLM2, ChatGLM3 and GLM-4", variants);
