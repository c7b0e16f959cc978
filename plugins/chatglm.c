/* The three ways in which GLM models are stored: ChatGLM-6B; ChatGLM2, ChatGLM3 and GLM-4 as their
 * authors write them; and transformers' `glm`. */
#include <loader/blocks.h>

#define ATTENTION_NAMES LDR_ONE_QKV("query_key_value") "o_proj=dense"
#define MLP_NAMES LDR_ONE_GATE_UP("dense_h_to_4h") "down_proj=dense_4h_to_h"

/* clang-format off */

/* ---- ChatGLM-6B ---- */

#define FIRST "transformer.layers.{layer}."

static const ldr_value first_values[] = {
    {"layers",         "$num_layers"},
    {"kv_heads",       "heads"},
    {"head_dim",       "hidden / heads"},
    {"ffn",            "$inner_hidden_size"},
    {"tied",           "$tie_word_embeddings ?? true"},
    {"norm",           "'layer'"},
    {"norm_eps",       "$layernorm_epsilon ?? 1e-5"},
    {"residual_from",  "'normed'"},
    {"residual_scale", "sqrt(2 * layers)"},
    {"activation",     "'gelu_new'"},
    {"rope_theta",     "10000"},
    {"rotary_pairing", "($position_encoding_2d ?? true) ? 'halves_2d' : 'halves'"},
    {"rope_scaling",   "null"},
    {"max_positions",  "$max_sequence_length"},
    {"_qkv_bias",      "true"},
    {"_out_bias",      "true"},
    {"_gated",         "false"},
    {"_ffn_bias",      "true"},
};

static const ldr_use first_uses[] = {
    {&ldr_embedding, "transformer.word_embeddings"},
    {&ldr_norm,      FIRST "input_layernorm",          .as = "attn_norm"},
    {&ldr_attention, FIRST "attention",                .rename = ATTENTION_NAMES, .flags = LDR_WEIGHT_INTERLEAVED},
    {&ldr_norm,      FIRST "post_attention_layernorm", .as = "ffn_norm"},
    {&ldr_mlp,       FIRST "mlp",                      .rename = MLP_NAMES},
    {&ldr_norm,      "transformer.final_layernorm",    .as = "final_norm"},
    {&ldr_head,      "lm_head"},
};

static const ldr_module first_modules[] = {
    {"transformer",                     "ChatGLMModel",    "0",      "hidden"},
    {"transformer.word_embeddings",     "Embedding",       "0",      "hidden"},
    {"transformer.layers",              "ModuleList",      0,        0},
    {"transformer.layers.{layer}",      "GLMBlock",        "hidden", "hidden"},
    {FIRST "input_layernorm",           "LayerNorm",       "hidden", "hidden"},
    {FIRST "attention",                 "SelfAttention",   "hidden", "hidden"},
    {FIRST "attention.rotary_emb",      "RotaryEmbedding", 0,        0},
    {FIRST "attention.query_key_value", "Linear",          "hidden", "3 * hidden"},
    {FIRST "attention.dense",           "Linear",          "hidden", "hidden"},
    {FIRST "post_attention_layernorm",  "LayerNorm",       "hidden", "hidden"},
    {FIRST "mlp",                       "GLU",             "hidden", "hidden"},
    {FIRST "mlp.dense_h_to_4h",         "Linear",          "hidden", "ffn"},
    {FIRST "mlp.dense_4h_to_h",         "Linear",          "ffn",    "hidden"},
    {"transformer.final_layernorm",     "LayerNorm",       "hidden", "hidden"},
    {"lm_head",                         "Linear",          "hidden", "vocab"},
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
    {"kv_heads",       "_grouped ? $multi_query_group_num ?? 1 : heads"},
    {"head_dim",       "$kv_channels ?? hidden / heads"},
    {"ffn",            "$ffn_hidden_size"},
    {"vocab",          "$padded_vocab_size"},
    {"norm",           "_rms ? 'rms' : 'layer'"},
    {"norm_eps",       "$layernorm_epsilon ?? 1e-5"},
    {"residual_from",  "$apply_residual_connection_post_layernorm ? 'normed' : 'input'"},
    {"activation",     "'silu'"},
    /* ChatGLM2-6B-32K divides positions by rope_ratio, and later releases multiply the base. Only
     * their code says which, so that release is known by its figures. */
    {"_interpolates",  "$rope_ratio == 16 && $seq_length == 32768"},
    {"rope_theta",     "_interpolates ? 10000 : 10000 * ($rope_ratio ?? 1)"},
    {"rotary_dim",     "floor(head_dim / 2)"},
    {"rotary_pairing", "'adjacent'"},
    {"rope_scaling",   "null"},
    {"rope_scaling.rope_type", "_interpolates ? 'linear' : null"},
    {"rope_scaling.factor",    "_interpolates ? $rope_ratio : null"},
    {"max_positions",  "$seq_length"},
    {"_out_bias",      "_bias"},
    {"_ffn_bias",      "_bias"},
};

static const ldr_use second_uses[] = {
    {&ldr_embedding, "transformer.embedding.word_embeddings"},
    {&ldr_norm,      SECOND "input_layernorm",              .as = "attn_norm"},
    {&ldr_attention, SECOND "self_attention",               .when = "_grouped", .rename = ATTENTION_NAMES},
    {&ldr_attention, SECOND "self_attention",               .when = "!_grouped", .rename = ATTENTION_NAMES,
     .flags = LDR_WEIGHT_INTERLEAVED},
    {&ldr_norm,      SECOND "post_attention_layernorm",     .as = "ffn_norm"},
    {&ldr_mlp,       SECOND "mlp",                          .rename = MLP_NAMES},
    {&ldr_norm,      "transformer.encoder.final_layernorm", .as = "final_norm", .when = "_final_norm"},
    {&ldr_head,      "transformer.output_layer"},
};

static const ldr_value second_hf_config[] = {{"padded_vocab_size", "vocab"}};

#define NORM_MODULE(name, when)                                     \
    {name, "RMSNorm",   "hidden", "hidden", when " && _rms",  0}, \
    {name, "LayerNorm", "hidden", "hidden", when " && !_rms", 0}

static const ldr_module second_modules[] = {
    {"transformer",                           "ChatGLMModel",    "0",      "hidden"},
    {"transformer.embedding",                 "Embedding",       "0",      "hidden"},
    {"transformer.embedding.word_embeddings", "Embedding",       "0",      "hidden"},
    {"transformer.rotary_pos_emb",            "RotaryEmbedding", 0,        0},
    {"transformer.encoder",                   "GLMTransformer",  "hidden", "hidden"},
    {"transformer.encoder.layers",            "ModuleList",      0,        0},
    {"transformer.encoder.layers.{layer}",    "GLMBlock",        "hidden", "hidden"},
    NORM_MODULE(SECOND "input_layernorm", "true"),
    {SECOND "self_attention",                 "SelfAttention",   "hidden", "hidden"},
    {SECOND "self_attention.query_key_value", "Linear",          "hidden", "(heads + 2 * kv_heads) * head_dim"},
    {SECOND "self_attention.dense",           "Linear",          "heads * head_dim",  "hidden"},
    NORM_MODULE(SECOND "post_attention_layernorm", "true"),
    {SECOND "mlp",                            "MLP",             "hidden", "hidden"},
    {SECOND "mlp.dense_h_to_4h",              "Linear",          "hidden", "2 * ffn"},
    {SECOND "mlp.dense_4h_to_h",              "Linear",          "ffn",    "hidden"},
    NORM_MODULE("transformer.encoder.final_layernorm", "_final_norm"),
    {"transformer.output_layer",              "Linear",          "hidden", "vocab"},
};

/* ---- transformers' glm ---- */

static const ldr_value native_values[] = {
    {"norm_eps",       "$rms_norm_eps ?? 1.5625e-7"},
    {"rotary_dim",     "floor(head_dim * _rotary_share)"},
    {"rotary_pairing", "'adjacent'"},
    {"_qkv_bias",      "$attention_bias ?? true"},
    {"_out_bias",      "false"},
};

static const ldr_use native_uses[] = {
    {&ldr_mlp, LDR_LAYER "mlp", .rename = LDR_ONE_GATE_UP("gate_up_proj")},
};

static const ldr_module native_modules[] = {
    {"model",                           "GlmModel",           "0",      "hidden"},
    {"model.embed_tokens",              "Embedding",          "0",      "hidden"},
    {"model.layers",                    "ModuleList",         0,        0},
    {"model.layers.{layer}",            "GlmDecoderLayer",    "hidden", "hidden"},
    {LDR_LAYER "self_attn",                "GlmAttention",       "hidden", "hidden"},
    {LDR_LAYER "self_attn.q_proj",         "Linear",             "hidden", "heads * head_dim"},
    {LDR_LAYER "self_attn.k_proj",         "Linear",             "hidden", "kv_heads * head_dim"},
    {LDR_LAYER "self_attn.v_proj",         "Linear",             "hidden", "kv_heads * head_dim"},
    {LDR_LAYER "self_attn.o_proj",         "Linear",             "heads * head_dim",  "hidden"},
    {LDR_LAYER "mlp",                      "GlmMLP",             "hidden", "hidden"},
    {LDR_LAYER "mlp.gate_up_proj",         "Linear",             "hidden", "2 * ffn"},
    {LDR_LAYER "mlp.down_proj",            "Linear",             "ffn",    "hidden"},
    {LDR_LAYER "mlp.activation_fn",        "Activation",         "ffn",    "ffn"},
    {LDR_LAYER "input_layernorm",          "GlmRMSNorm",         "hidden", "hidden"},
    {LDR_LAYER "post_attention_layernorm", "GlmRMSNorm",         "hidden", "hidden"},
    {"model.norm",                      "GlmRMSNorm",         "hidden", "hidden"},
    {"model.rotary_emb",                "GlmRotaryEmbedding", 0,        0},
    {"lm_head",                         "Linear",             "hidden", "vocab"},
};

static const ldr_skip skipped[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"},
    {"rotary_pos_emb.inv_freq"},
};

/* Early configurations leave the type to the class that auto_map names. */
#define IS_CHATGLM "($model_type == 'chatglm' || $model_type == null" \
                   " && $auto_map.AutoConfig == 'configuration_chatglm.ChatGLMConfig')"

static const ldr_family families[] = {
    {"chatglm-6b", IS_CHATGLM " && $inner_hidden_size != null", .base_prefix = "transformer.",
     .flags = LDR_FAMILY_REPLACES_1_0 | LDR_FAMILY_STORES_TIED_HEAD,
     .uses = LDR_TABLE(first_uses), .values = LDR_TABLE(first_values), .skipped = LDR_TABLE(skipped),
     .modules = LDR_TABLE(first_modules)},
    {"chatglm2", IS_CHATGLM " && $padded_vocab_size != null", .base_prefix = "transformer.",
     .flags = LDR_FAMILY_REPLACES_1_0,
     .uses = LDR_TABLE(second_uses), .values = LDR_TABLE(second_values), .skipped = LDR_TABLE(skipped),
     .modules = LDR_TABLE(second_modules), .hf_config = LDR_TABLE(second_hf_config)},
    {"transformers", "$model_type == 'glm'", &ldr_decoder,
     .defaults = "hidden_size: 4096, intermediate_size: 13696, num_hidden_layers: 40,"
                 "num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128, vocab_size: 151552,"
                 "max_position_embeddings: 131072, partial_rotary_factor: 0.5",
     .flags = LDR_FAMILY_REPLACES_1_0,
     .uses = LDR_TABLE(native_uses), .values = LDR_TABLE(native_values), .skipped = LDR_TABLE(skipped),
     .modules = LDR_TABLE(native_modules)},
};
/* clang-format on */

LDR_LINEAGE("chatglm", "ChatGLM-6B, ChatGLM2, ChatGLM3 and GLM-4", families);
