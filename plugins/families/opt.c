/* OPT. In the 350M model the norms come after the residual, and the embedding is narrower. */
#include "common.h"

#define DECODER "model.decoder."
#define LAYER DECODER "layers.{layer}"

/* clang-format off */
static const ldr_value values[] = {
    {"kv_heads",          "heads"},
    {"head_dim",          "hidden / heads"},
    {"ffn",               "$ffn_dim"},
    {"embedding_dim",     "$word_embed_proj_dim ?? hidden"},
    {"norm",              "'layer'"},
    {"norm_eps",          "1e-5"},
    {"residual",          "$do_layer_norm_before ? 'sequential' : 'normed_after'"},
    {"activation",        "$activation_function"},
    {"position_encoding", "'learned'"},
    {"position_offset",   "2"},
    {"rope_theta",        "null"},
    {"rotary_dim",        "0"},
    {"_affine",           "$layer_norm_elementwise_affine ? true : refuse('its norms have no weights')"},
    {"_qkv_bias",         "$enable_bias"},
    {"_out_bias",         "$enable_bias"},
    {"_ffn_bias",         "$enable_bias"},
    {"_gated",            "false"},
};

static const ldr_use uses[] = {
    {&ldr_embedding, DECODER "embed_tokens",        .with = "hidden=embedding_dim"},
    {&ldr_linear,    DECODER "project_in",          .as = "embedding_up", .when = "embedding_dim != hidden",
     .with = "outputs=hidden inputs=embedding_dim bias=false"},
    {&ldr_parameter, DECODER "embed_positions",     .as = "positions",
     .with = "shape=max_positions+position_offset,hidden bias=false"},
    {&ldr_norm,      LAYER ".self_attn_layer_norm", .as = "attn_norm"},
    {&ldr_attention, LAYER ".self_attn",            .rename = "o_proj=out_proj"},
    {&ldr_norm,      LAYER ".final_layer_norm",     .as = "ffn_norm"},
    {&ldr_mlp,       LAYER,                         .rename = "up_proj=fc1 down_proj=fc2"},
    {&ldr_norm,      DECODER "final_layer_norm",    .as = "final_norm",
     .when = "$do_layer_norm_before && !$_remove_final_layer_norm"},
    {&ldr_linear,    DECODER "project_out",         .as = "head_down", .when = "embedding_dim != hidden",
     .with = "outputs=embedding_dim inputs=hidden bias=false"},
    {&ldr_head,      "lm_head",                     .with = "hidden=embedding_dim"},
};

static const ldr_skip skipped[] = {{"decoder.version"}};

static const ldr_family families[] = {
    {"opt", "$model_type == 'opt'", .base_prefix = "model.",
     .defaults = "vocab_size: 50272, hidden_size: 768, num_hidden_layers: 12, num_attention_heads: 12, ffn_dim: 3072,"
                 "max_position_embeddings: 2048, do_layer_norm_before: true, activation_function: 'relu',"
                 "enable_bias: true, layer_norm_elementwise_affine: true, tie_word_embeddings: true",
     .example = "[{" TINY "ffn_dim: 20, max_position_embeddings: 9}, {do_layer_norm_before: false, word_embed_proj_dim: 10}]",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .skipped = LDR_TABLE(skipped)},
};
/* clang-format on */

LDR_LINEAGE("opt", "OPT", families);
