/* LLaMA, Mistral and Qwen2 as transformers writes them, and Meta's own LLaMA files. */
#include "gguf.h"

#include <loader/blocks.h>

/* clang-format off */
static const ldr_value llama_values[] = {
    {"_mistral",  "false"},
    {"_qwen2",    "false"},
    {"_ffn_bias", "$mlp_bias"},
    /* These types have always loaded with a list that is too short. */
    {"_layer_types", "$layer_types"},
};

static const ldr_value mistral_values[] = {
    {"_mistral",       "true"},
    {"sliding_window", "$sliding_window"},
};

static const ldr_value qwen2_values[] = {
    {"_qwen2",         "true"},
    {"sliding_window", "$use_sliding_window ? $sliding_window : null"},
    {"_first_sliding", "$max_window_layers ?? 28"},
    {"_qkv_bias",      "true"},
    {"_out_bias",      "false"},
};

/* Meta's and Mistral's params.json. */
static const ldr_value meta_values[] = {
    {"_dense",         "($moe ?? $moe_args) == null || refuse('it has experts, which are not supported"
                       " in this form. Use the model as released for transformers')"},
    /* With weights, those of the other part are unused, and --allow-unused gives the text model. */
    {"_text_only",     "($vision_encoder ?? $vision_args ?? $multimodal) == null && ($vision_chunk_size ?? 0) <= 0"
                       " || has('tok_embeddings.weight') || has('model.embed_tokens.weight') || has('embedding')"
                       " || refuse('it has a vision or audio part, which is not supported in this form."
                       " Use the model as released for transformers')"},
    {"layers",         "$n_layers"},
    {"hidden",         "$dim"},
    {"heads",          "$n_heads"},
    {"kv_heads",       "$n_kv_heads ?? heads"},
    {"head_dim",       "$head_dim ?? hidden / heads"},
    {"_multiple",      "$multiple_of ?? 256"},
    {"ffn",            "$hidden_dim ?? _multiple * ceil("
                       "floor(($ffn_dim_multiplier ?? 1) * floor(8 * hidden / 3)) / _multiple)"},
    {"vocab",          "($vocab_size ?? -1) > 0 ? $vocab_size : rows('output.weight')"},
    {"tied",           "$tied_embeddings ?? false"},
    {"norm_eps",       "$norm_eps ?? 1e-5"},
    {"activation",     "'silu'"},
    {"rope_theta",     "$rope_theta ?? 10000"},
    /* params.json only says that the frequencies are scaled. These are the published figures:
     * a factor of 32 for Llama 3.2's 1B and 3B models, and of 8 for the larger ones. */
    {"_scaled",        "$use_scaled_rope"},
    {"rope_scaling",   "null"},
    {"rope_scaling.rope_type",        "_scaled ? 'llama3' : $yarn != null ? 'yarn' : null"},
    {"rope_scaling.factor",           "_scaled ? $rope_scale_factor ?? (hidden < 4096 ? 32 : 8) : $yarn.factor"},
    {"rope_scaling.low_freq_factor",  "_scaled ? 1 : null"},
    {"rope_scaling.high_freq_factor", "_scaled ? 4 : null"},
    {"rope_scaling.original_max_position_embeddings", "_scaled ? 8192 : $yarn.original_max_position_embeddings"},
    {"rope_scaling.beta_fast",        "$yarn.beta"},
    {"rope_scaling.beta_slow",        "$yarn.alpha"},
    {"rope_scaling.attention_factor", "($yarn.apply_scale ?? true) ? null : 1"},
    {"rope_scaling.llama_4_scaling_beta", "$llama_4_scaling.beta"},
    /* Meta states neither the context nor the tokens. Llama 3 is known by its vocabulary. */
    {"_llama3",        "vocab == 128256"},
    {"max_positions",  "$max_position_embeddings ?? $max_seq_len ?? (_scaled ? 131072 : _llama3 ? 8192 : null)"},
    /* One window, or a list of windows and nulls that repeats over the layers. */
    {"_listed",        "$sliding_window[0] ?? $sliding_window[1] ?? $sliding_window[2] ?? $sliding_window[3]"},
    {"_period",        "_listed ? length($sliding_window) : 0"},
    {"sliding_window", "_listed ?? $sliding_window"},
    {"_first_sliding", "_period ? find($sliding_window, sliding_window) : 0"},
    {"_mistral",       "!!sliding_window"},
    {"_qkv_bias",      "false"},
    {"_out_bias",      "false"},
    {"_ffn_bias",      "false"},
};

static const ldr_value meta_layer_values[] = {
    {"window", "_period ? $sliding_window[layer % _period] : sliding_window"},
};

static const ldr_value meta_layouts[] = {
    {"meta", "rename: 'model.embed_tokens=tok_embeddings model= lm_head=output"
             " input_layernorm=attention_norm post_attention_layernorm=ffn_norm"
             " self_attn=attention q_proj=wq k_proj=wk v_proj=wv o_proj=wo"
             " mlp=feed_forward gate_proj=w1 up_proj=w3 down_proj=w2',"
             "tensors: [{roles: ['attn.q:paired', 'attn.k:paired']}]"},
};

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
    /* A config.json has one size of window. transformers refuses a type that it does not know. */
    {"layer_types.{layer}",     "!_period ? null : !window ? 'full_attention'"
                                " : window == sliding_window ? 'sliding_attention' : 'another_window'"},
    /* Llama 3 stops at the end of the text, of a message to a tool (from 3.1 on) or of a turn. */
    {"bos_token_id",            "_llama3 ? 128000 : null"},
    {"eos_token_id.0",          "_llama3 ? 128001 : null"},
    {"eos_token_id.1",          "_llama3 && _scaled ? 128008 : null"},
    {"eos_token_id.2",          "_llama3 ? 128009 : null"},
};

static const ldr_value llama_layouts[] = {GGUF_PAIRED};
static const ldr_value qwen2_layouts[] = {GGUF_Q_AND_K("")};

/* llama.cpp runs Mistral as llama. It does not read the window, by which the two are told apart. */
#define DENSE_LLAMA GGUF_IS("llama") " && !$expert_count"
static const ldr_value llama_to_gguf[] = {
    TO_GGUF("llama"), GGUF_ANY_ROPE, {"attention.sliding_window", "sliding_window"}};
static const ldr_value llama_from_gguf[] = {FROM_GGUF(DENSE_LLAMA " && !$attention.sliding_window", "llama", "Llama")};
static const ldr_value mistral_from_gguf[] = {FROM_GGUF(DENSE_LLAMA, "mistral", "Mistral"), {"sliding_window", GGUF_WINDOW}};
static const ldr_value qwen2_to_gguf[] = {TO_GGUF("qwen2")};
static const ldr_value qwen2_from_gguf[] = {FROM_GGUF(GGUF_IS("qwen2"), "qwen2", "Qwen2")};

static const ldr_skip skipped[] = {{"rope.freqs"}};

/* A module whose class carries the family's name. */
#define NAMED(name, class, in, out)                             \
    {name, "Llama" class,   in, out, "!_mistral && !_qwen2", 0}, \
    {name, "Mistral" class, in, out, "_mistral",             0}, \
    {name, "Qwen2" class,   in, out, "_qwen2",               0}

static const ldr_module modules[] = {
    NAMED("model",                          "Model",           "0",      "hidden"),
    {"model.embed_tokens",                  "Embedding",       "0",      "hidden"},
    {"model.layers",                        "ModuleList",      0,        0},
    NAMED("model.layers.{layer}",           "DecoderLayer",    "hidden", "hidden"),
    NAMED(LDR_LAYER "self_attn",                "Attention",       "hidden", "hidden"),
    {LDR_LAYER "self_attn.q_proj",              "Linear",          "hidden", "heads * head_dim"},
    {LDR_LAYER "self_attn.k_proj",              "Linear",          "hidden", "kv_heads * head_dim"},
    {LDR_LAYER "self_attn.v_proj",              "Linear",          "hidden", "kv_heads * head_dim"},
    {LDR_LAYER "self_attn.o_proj",              "Linear",          "heads * head_dim", "hidden"},
    NAMED(LDR_LAYER "mlp",                      "MLP",             "hidden", "hidden"),
    {LDR_LAYER "mlp.gate_proj",                 "Linear",          "hidden", "ffn"},
    {LDR_LAYER "mlp.up_proj",                   "Linear",          "hidden", "ffn"},
    {LDR_LAYER "mlp.down_proj",                 "Linear",          "ffn",    "hidden"},
    {LDR_LAYER "mlp.act_fn",                    "Activation",      "ffn",    "ffn"},
    NAMED(LDR_LAYER "input_layernorm",          "RMSNorm",         "hidden", "hidden"),
    NAMED(LDR_LAYER "post_attention_layernorm", "RMSNorm",         "hidden", "hidden"),
    NAMED("model.norm",                     "RMSNorm",         "hidden", "hidden"),
    NAMED("model.rotary_emb",               "RotaryEmbedding", 0,        0),
    {"lm_head",                             "Linear",          "hidden", "vocab"},
};


static const ldr_family families[] = {
    {"transformers", "$model_type == 'llama'", &ldr_decoder,
     .defaults = "hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32,"
                 "num_attention_heads: 32, vocab_size: 32000, max_position_embeddings: 2048",
     .flags = LDR_FAMILY_REPLACES_1_0,
     .values = LDR_TABLE(llama_values), .skipped = LDR_TABLE(skipped), .modules = LDR_TABLE(modules),
     .layouts = LDR_TABLE(llama_layouts), GGUF(llama)},
    {"transformers", "$model_type == 'mistral'", &families[0],
     .defaults = "intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072,"
                 "sliding_window: 4096",
     .flags = LDR_FAMILY_REPLACES_1_0, .values = LDR_TABLE(mistral_values),
     .to_gguf = LDR_TABLE(llama_to_gguf), .from_gguf = LDR_TABLE(mistral_from_gguf)},
    {"transformers", "$model_type == 'qwen2'", &families[0],
     .defaults = "intermediate_size: 22016, num_key_value_heads: 32, vocab_size: 151936,"
                 "max_position_embeddings: 32768, sliding_window: 4096",
     .flags = LDR_FAMILY_REPLACES_1_0, .values = LDR_TABLE(qwen2_values),
     .layouts = LDR_TABLE(qwen2_layouts), GGUF(qwen2)},
    {"meta", "$model_type == null && $dim != null && $n_layers != null && $n_heads != null", &families[0],
     .defaults = "vocab_size: null, max_position_embeddings: null",
     .example = "[{dim: 48, n_layers: 4, n_heads: 4, n_kv_heads: 2, hidden_dim: 72, vocab_size: 37},"
                "{tied_embeddings: true}, {sliding_window: 3}, {sliding_window: [null, 3]}]",
     .flags = LDR_FAMILY_REPLACES_1_0 | LDR_FAMILY_FOREIGN_CONFIG,
     .values = LDR_TABLE(meta_values), .layer_values = LDR_TABLE(meta_layer_values),
     .layouts = LDR_TABLE(meta_layouts), .hf_config = LDR_TABLE(meta_hf_config), .to_gguf = LDR_TABLE(llama_to_gguf)},
};
/* clang-format on */

LDR_LINEAGE("llama", "LLaMA, Mistral and Qwen2", families);
