/* A plugin for loader. Work through the four steps, and run `loader plugins check` after each. */
#include <loader/plugin.h>

#include <stddef.h>

/* 1. The model's dimensions. $key reads config.json, and a ?? b gives a default. */
static const ldr_value values[] = {
    {"layers", "$num_hidden_layers"},
    {"hidden", "$hidden_size"},
    {"heads", "$num_attention_heads"},
    {"kv_heads", "$num_key_value_heads ?? heads"},
    {"head_dim", "$head_dim ?? hidden / heads"},
    {"ffn", "$intermediate_size"},
    {"vocab", "$vocab_size"},
    {"tied", "$tie_word_embeddings ?? false"},
    {"norm", "'rms'"},
    {"norm_eps", "$rms_norm_eps ?? 1e-6"},
    {"residual", "'sequential'"},
    {"activation", "$hidden_act ?? 'silu'"},
    {"rope_theta", "$rope_parameters.rope_theta ?? $rope_theta ?? 10000"},
    {"rotary_dim", "head_dim"},
    {"rotary_pairing", "'halves'"},
};

#define FUSED(name) "layers.{layer}." name
#define STORED(name) "model.layers.{layer}." name

/* The checkpoint holds a linear layer as [out, in], and the fused layout as [in, out]. */
#define LINEAR LDR_PART_TARGET_TRANSPOSED

/* 2. One row for each matrix or vector: its fused name, its stored name, its shape as [out, in],
 * and how tensor-parallel ranks divide it. Rows that name the same tensor are joined in order. */
/* clang-format off */
static const ldr_part parts[] = {
    {.target = "embedding", .source = "model.embed_tokens.weight",
     .rows = "vocab", .columns = "hidden", .split = LDR_SPLIT_PADDED},

    {.target = FUSED("attn_norm.weight"), .source = STORED("input_layernorm.weight"),
     .rows = "hidden"},
    {.target = FUSED("attn.qkv.weight"), .source = STORED("self_attn.q_proj.weight"),
     .rows = "heads * head_dim", .columns = "hidden", .groups = "heads",
     .split = LDR_SPLIT_ROWS, .flags = LINEAR},
    {.target = FUSED("attn.qkv.weight"), .source = STORED("self_attn.k_proj.weight"),
     .rows = "kv_heads * head_dim", .columns = "hidden", .groups = "kv_heads",
     .split = LDR_SPLIT_SHARED, .flags = LINEAR},
    {.target = FUSED("attn.qkv.weight"), .source = STORED("self_attn.v_proj.weight"),
     .rows = "kv_heads * head_dim", .columns = "hidden", .groups = "kv_heads",
     .split = LDR_SPLIT_SHARED, .flags = LINEAR},
    {.target = FUSED("attn.out.weight"), .source = STORED("self_attn.o_proj.weight"),
     .rows = "hidden", .columns = "heads * head_dim", .groups = "heads",
     .split = LDR_SPLIT_COLUMNS, .flags = LINEAR},

    {.target = FUSED("ffn_norm.weight"), .source = STORED("post_attention_layernorm.weight"),
     .rows = "hidden"},
    {.target = FUSED("ffn.gate.weight"), .source = STORED("mlp.gate_proj.weight"),
     .rows = "ffn", .columns = "hidden", .split = LDR_SPLIT_ROWS, .flags = LINEAR},
    {.target = FUSED("ffn.up.weight"), .source = STORED("mlp.up_proj.weight"),
     .rows = "ffn", .columns = "hidden", .split = LDR_SPLIT_ROWS, .flags = LINEAR},
    {.target = FUSED("ffn.down.weight"), .source = STORED("mlp.down_proj.weight"),
     .rows = "hidden", .columns = "ffn", .split = LDR_SPLIT_COLUMNS, .flags = LINEAR},

    {.target = "final_norm.weight", .source = "model.norm.weight",
     .rows = "hidden", .flags = LDR_PART_LAST_STAGE},
    {.target = "lm_head", .source = "lm_head.weight", .rows = "vocab", .columns = "hidden",
     .split = LDR_SPLIT_PADDED, .flags = LDR_PART_LAST_STAGE},
};

#define MODULE(path, class, in, out) \
    {.name = (path), .type = (class), .width_in = (in), .width_out = (out)}
/* clang-format on */

/* 3. The live model's modules, parents first, for `loader summary` and device maps. */
static const ldr_module modules[] = {
    MODULE("model", "Model", "0", "hidden"),
    MODULE("model.embed_tokens", "Embedding", "0", "hidden"),
    MODULE("model.layers", "ModuleList", NULL, NULL),
    MODULE("model.layers.{layer}", "DecoderLayer", "hidden", "hidden"),
    MODULE("model.norm", "RMSNorm", "hidden", "hidden"),
    MODULE("model.rotary_emb", "RotaryEmbedding", NULL, NULL),
    MODULE("lm_head", "Linear", "hidden", "vocab"),
};

/* Stored tensors that are no weights. Any other that no part uses is an error. */
static const ldr_buffer buffers[] = {{"rotary_emb.inv_freq"}};

/* 4. Which models are this plugin's. */
static const ldr_variant variants[] = {{
    .name = "acme",
    .claims = "$model_type == 'acme'",
    .base_prefix = "model.",
    .values = LDR_TABLE(values),
    .parts = LDR_TABLE(parts),
    .modules = LDR_TABLE(modules),
    .buffers = LDR_TABLE(buffers),
}};

LDR_PLUGIN("acme", "The acme model family", variants);
