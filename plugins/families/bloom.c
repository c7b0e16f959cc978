/* BLOOM and Falcon. One tensor holds, for each key/value head, its queries, a key and a value. */
#include "common.h"

#define LAYER "transformer.h.{layer}."

/* clang-format off */
static const ldr_value values[] = {
    {"layers",            "$num_hidden_layers ?? $n_layer"},
    {"hidden",            "$n_embed ?? $hidden_size"},
    {"heads",             "$num_attention_heads ?? $n_head"},
    {"kv_heads",          "heads"},
    {"head_dim",          "hidden / heads"},
    {"ffn",               "4 * hidden"},
    {"norm",              "'layer'"},
    {"norm_eps",          "$layer_norm_epsilon"},
    {"residual_from",     "$apply_residual_connection_post_layernorm ? 'normed' : 'input'"},
    {"activation",        "'gelu_pytorch_tanh'"},
    {"position_encoding", "'alibi'"},
    {"rotary_dim",        "position_encoding == 'rotary' ? head_dim : 0"},
    {"_qkv_bias",         "true"},
    {"_out_bias",         "_qkv_bias"},
    {"_ffn_bias",         "_qkv_bias"},
    {"_gated",            "false"},
};
static const ldr_use uses[] = {
    {&ldr_embedding, "transformer.word_embeddings"},
    {&ldr_norm,      "transformer.word_embeddings_layernorm", .as = "embedding_norm"},
    {&ldr_norm,      LAYER "input_layernorm",          .as = "attn_norm"},
    {&ldr_attention, LAYER "self_attention",           .rename = LDR_ONE_QKV("query_key_value") "o_proj=dense",
     .flags = LDR_WEIGHT_INTERLEAVED},
    {&ldr_norm,      LAYER "post_attention_layernorm", .as = "ffn_norm"},
    {&ldr_mlp,       LAYER "mlp",                      .rename = "up_proj=dense_h_to_4h down_proj=dense_4h_to_h"},
    {&ldr_norm,      "transformer.ln_f",               .as = "final_norm"},
    {&ldr_head,      "lm_head"},
};

static const ldr_value falcon_values[] = {
    {"layers",            "$num_hidden_layers"},
    {"heads",             "$num_attention_heads"},
    {"kv_heads",          "$new_decoder_architecture ? $num_kv_heads ?? heads : $multi_query ? 1 : heads"},
    {"ffn",               "$ffn_hidden_size ?? 4 * hidden"},
    {"residual",          "$parallel_attn || $new_decoder_architecture ? 'parallel' : 'sequential'"},
    {"residual_from",     "'input'"},
    {"activation",        "$activation"},
    {"position_encoding", "$alibi ? 'alibi' : 'rotary'"},
    /* Falcon adds the slopes before it scales the scores. */
    {"alibi_scale",       "$alibi ? attention_scale : null"},
    {"_two_norms",        "$parallel_attn && ($num_ln_in_parallel_attn ?? ($new_decoder_architecture ? 2 : 1)) == 2"},
    {"_qkv_bias",         "$bias"},
};
static const ldr_use falcon_uses[] = {
    WITHOUT("embedding_norm"),
    {&ldr_norm, LAYER "input_layernorm",          .as = "attn_norm", .when = "!_two_norms"},
    {&ldr_norm, LAYER "ln_attn",                  .as = "attn_norm", .when = "_two_norms"},
    {&ldr_norm, LAYER "ln_mlp",                   .as = "ffn_norm",  .when = "_two_norms"},
    {&ldr_norm, LAYER "post_attention_layernorm", .as = "ffn_norm",  .when = "!$parallel_attn"},
};

#define TINY_BLOOM "vocab_size: 37, hidden_size: 48, num_hidden_layers: 4, num_attention_heads: 4"

static const ldr_family families[] = {
    {"bloom", "$model_type == 'bloom'", .base_prefix = "transformer.",
     .defaults = "vocab_size: 250880, hidden_size: 64, n_layer: 2, n_head: 8, layer_norm_epsilon: 1e-5,"
                 "tie_word_embeddings: true",
     .example = TINY_BLOOM, .uses = LDR_TABLE(uses), .values = LDR_TABLE(values)},
    {"falcon", "$model_type == 'falcon'", &families[0],
     .defaults = "vocab_size: 65024, hidden_size: 4544, num_hidden_layers: 32, num_attention_heads: 71,"
                 "max_position_embeddings: 2048, activation: 'gelu', multi_query: true, parallel_attn: true",
     .example = "[{" TINY_BLOOM "}, {new_decoder_architecture: true, num_kv_heads: 2},"
                "{multi_query: false, parallel_attn: false, alibi: true, bias: true}]",
     .uses = LDR_TABLE(falcon_uses), .values = LDR_TABLE(falcon_values)},
};
/* clang-format on */

LDR_LINEAGE("bloom", "BLOOM and Falcon", families);
