/* The blocks that most models are made of, under transformers' usual names and keys. They are
 * compiled into the plugin that uses them. family.h describes every field. */
#ifndef LOADER_BLOCKS_H
#define LOADER_BLOCKS_H

#include "family.h"

/* Rows leave out the fields that they do not need. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#define LDR_LAYER "model.layers.{layer}."

/* clang-format off */

/* ---- The two ends ---- */

static const ldr_value ldr_embedding_values[] = {
    {"layers",          "$num_hidden_layers"},
    {"hidden",          "$hidden_size"},
    {"vocab",           "$vocab_size"},
    {"tied",            "$tie_word_embeddings"},
    {"embedding_scale", "1"},
};
static const ldr_block_weight ldr_embedding_weights[] = {{"", "", "vocab, hidden", LDR_SPLIT_PADDED}};
static const ldr_family_block ldr_embedding = {
    "embedding", "Embedding", LDR_TABLE(ldr_embedding_weights), LDR_TABLE(ldr_embedding_values)};

static const ldr_value ldr_head_values[] = {
    {"logit_scale",   "1"},
    {"logit_softcap", "null"},
    {"_head_bias",    "false"},
};
static const ldr_block_weight ldr_head_weights[] = {
    {"", "", "vocab, hidden", LDR_SPLIT_PADDED, .bias = "_head_bias"}};
static const ldr_family_block ldr_head = {
    "head", "Linear", LDR_TABLE(ldr_head_weights), LDR_TABLE(ldr_head_values)};

/* ---- Single weights, which every rank holds. A use gives the role, and `with` the sizes ---- */

static const ldr_value ldr_norm_values[] = {
    {"norm",        "'rms'"},
    {"norm_eps",    "$rms_norm_eps ?? 1e-6"},
    {"norm_offset", "0"},
    {"residual",    "'sequential'"},
    {"block_scale", "1"},
    {"_norm_bias",  "norm == 'layer'"},
};
static const ldr_block_weight ldr_norm_weights[] = {{"", "", "hidden", .bias = "_norm_bias"}};
static const ldr_family_block ldr_norm = {
    "norm", "Norm", LDR_TABLE(ldr_norm_weights), LDR_TABLE(ldr_norm_values)};

/* .with = "outputs=... inputs=... bias=..." */
static const ldr_block_weight ldr_linear_weights[] = {
    {"", "", "outputs, inputs", LDR_SPLIT_NONE, LDR_WEIGHT_LINEAR, .bias = "bias"}};
static const ldr_family_block ldr_linear = {"linear", "Linear", LDR_TABLE(ldr_linear_weights)};

/* .with = "shape=...,... bias=..." */
static const ldr_block_weight ldr_parameter_weights[] = {{"", "", "shape", .bias = "bias"}};
static const ldr_family_block ldr_parameter = {"parameter", "Module", LDR_TABLE(ldr_parameter_weights)};

/* ---- Attention ---- */

static const ldr_value ldr_attention_values[] = {
    {"heads",              "$num_attention_heads"},
    {"kv_heads",           "$num_key_value_heads ?? heads"},
    {"head_dim",           "$head_dim ?? hidden / heads"},
    {"attention_scale",    "1 / sqrt(head_dim)"},
    {"attention_softcap",  "null"},
    {"causal",             "$is_causal != false"},
    {"position_encoding",  "'rotary'"},
    /* transformers 5 writes rope_parameters, and still gives the older rope_scaling precedence. */
    {"_rope",              "length($rope_scaling) ? $rope_scaling : $rope_parameters"},
    {"rope_theta",         "_rope.rope_theta ?? $rope_theta ?? 10000"},
    {"rope_scaling",       "(_rope.rope_type ?? _rope.type ?? 'default') == 'default' ? null : _rope"},
    /* A trained length outside the scaling comes before the one inside it. */
    {"rope_scaling.original_max_position_embeddings", "rope_scaling ? $original_max_position_embeddings : null"},
    {"_warning_rope",      "(_rope.full_attention ?? _rope.sliding_attention) == null ? null"
                           " : 'rope parameters that are nested by layer type are ignored: transformers does"
                           " not read them for this family either. State one set for all layers'"},
    {"_warning_layers",    "length($per_layer_config) ? 'per_layer_config is ignored:"
                           " this family does not take settings for single layers' : null"},
    {"_rotary_share",      "_rope.partial_rotary_factor ?? $partial_rotary_factor ?? 1"},
    {"rotary_dim",         "head_dim"},
    {"rotary_pairing",     "'halves'"},
    {"max_positions",      "$max_position_embeddings"},
    {"sliding_window",     "null"},
    {"_first_sliding",     "0"},
    {"_layer_types",       "!$layer_types || length($layer_types) >= layers ? $layer_types"
                           " : refuse('layer_types lists fewer layers than the model has')"},
    {"sliding_from_layer", "!sliding_window ? null : _layer_types ? find(_layer_types, 'sliding_attention')"
                           " : _first_sliding"},
    {"_qkv_bias",          "$attention_bias"},
    {"_out_bias",          "$attention_bias"},
};
static const ldr_value ldr_attention_layer_values[] = {
    {"_sliding", "layer >= _first_sliding"},
    {"_slides",  "_layer_types ? _layer_types[layer] == 'sliding_attention' : _sliding"},
    /* A mask that looks both ways includes its bound. */
    {"window",   "sliding_window && _slides ? sliding_window + (causal ? 0 : 1) : null"},
};
static const ldr_block_weight ldr_attention_weights[] = {
    {"q",   "q_proj", "heads * head_dim, hidden",    LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, "heads",    "_qkv_bias"},
    {"k",   "k_proj", "kv_heads * head_dim, hidden", LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias"},
    {"v",   "v_proj", "kv_heads * head_dim, hidden", LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias"},
    {"out", "o_proj", "hidden, heads * head_dim",    LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "heads",    "_out_bias"},
};
static const ldr_family_block ldr_attention = {
    "attn", "Attention", LDR_TABLE(ldr_attention_weights), LDR_TABLE(ldr_attention_values),
    LDR_TABLE(ldr_attention_layer_values)};

/* For a use's `rename`, where one stored tensor holds q, k and v. */
#define LDR_ONE_QKV(name) "q_proj=" name " k_proj=" name " v_proj=" name " "

/* One norm for every query head and one for every key head, before they rotate. */
static const ldr_value ldr_head_norm_values[] = {{"qk_norm", "'head'"}};
static const ldr_block_weight ldr_head_norm_weights[] = {
    {"q", "q_norm", "head_dim", .groups = "1", .bias = "_norm_bias"},
    {"k", "k_norm", "head_dim", .groups = "1", .bias = "_norm_bias"},
};
static const ldr_family_block ldr_head_norms = {
    "attn.norm", "Attention", LDR_TABLE(ldr_head_norm_weights), LDR_TABLE(ldr_head_norm_values)};

/* ---- Feed-forward blocks ---- */

static const ldr_value ldr_mlp_values[] = {
    {"ffn",        "$intermediate_size"},
    {"activation", "$hidden_act ?? 'silu'"},
    {"_gated",     "true"},
    {"_ffn_bias",  "false"},
};
static const ldr_block_weight ldr_mlp_weights[] = {
    {"gate", "gate_proj", "ffn, hidden", LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, .bias = "_ffn_bias", .when = "_gated"},
    {"up",   "up_proj",   "ffn, hidden", LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, .bias = "_ffn_bias"},
    {"down", "down_proj", "hidden, ffn", LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, .bias = "_ffn_bias"},
};
static const ldr_family_block ldr_mlp = {"ffn", "MLP", LDR_TABLE(ldr_mlp_weights), LDR_TABLE(ldr_mlp_values)};

/* For a use's `rename`, where one stored tensor holds gate and up. */
#define LDR_ONE_GATE_UP(name) "gate_proj=" name " up_proj=" name " "

/* ---- Mixtures of experts ---- */

static const ldr_value ldr_router_values[] = {
    {"experts_per_token", "$num_experts_per_tok"},
    {"router_scores",     "'softmax'"},
    {"router_normalises", "true"},
    {"router_scale",      "1"},
    {"_router_bias",      "false"},
};
static const ldr_block_weight ldr_router_weights[] = {
    {"", "", "experts, hidden", LDR_SPLIT_NONE, LDR_WEIGHT_LINEAR, .bias = "_router_bias"}};
static const ldr_family_block ldr_router = {
    "router", "Router", LDR_TABLE(ldr_router_weights), LDR_TABLE(ldr_router_values)};

static const ldr_value ldr_expert_values[] = {
    {"experts",      "$num_local_experts"},
    {"expert_ffn",   "$moe_intermediate_size ?? $intermediate_size"},
    {"ffn",          "$intermediate_size ?? expert_ffn"},
    {"activation",   "$hidden_act ?? 'silu'"},
    {"_expert_bias", "false"},
};
static const ldr_value ldr_expert_indices[] = {{"expert", "experts"}};

#define LDR_EXPERT_WEIGHTS(gate, up, down) {                                                                           \
    {"gate", gate, "expert_ffn, hidden", LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, .bias = "_expert_bias", .stack = "expert"}, \
    {"up",   up,   "expert_ffn, hidden", LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, .bias = "_expert_bias", .stack = "expert"}, \
    {"down", down, "hidden, expert_ffn", LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, .bias = "_expert_bias", .stack = "expert"}}

/* Published with tensors for each expert. transformers stacks them in memory, and may save that. */
static const ldr_block_weight ldr_expert_weights[] =
    LDR_EXPERT_WEIGHTS("{expert}.gate_proj", "{expert}.up_proj", "{expert}.down_proj");
static const ldr_value ldr_expert_layouts[] = {
    {"transformers", "tensors: [{name: '{parent}.gate_up_proj{,_bias}', roles: ['experts.gate', 'experts.up']},"
                     "          {name: '{parent}.down_proj{,_bias}', roles: ['experts.down']}]"}};
static const ldr_family_block ldr_experts = {
    "experts", "Experts", LDR_TABLE(ldr_expert_weights), LDR_TABLE(ldr_expert_values),
    .indices = LDR_TABLE(ldr_expert_indices), .layouts = LDR_TABLE(ldr_expert_layouts)};

/* Published stacked. transformers may save them apart. */
static const ldr_block_weight ldr_stacked_expert_weights[] =
    LDR_EXPERT_WEIGHTS("gate_up_proj{,_bias}", "gate_up_proj{,_bias}", "down_proj{,_bias}");
static const ldr_value ldr_stacked_expert_layouts[] = {
    {"apart", "tensors: [{name: '{parent}.{expert}.gate_proj', roles: ['experts.gate']},"
              "          {name: '{parent}.{expert}.up_proj', roles: ['experts.up']},"
              "          {name: '{parent}.{expert}.down_proj', roles: ['experts.down']}]"}};
static const ldr_family_block ldr_stacked_experts = {
    "experts", "Experts", LDR_TABLE(ldr_stacked_expert_weights), LDR_TABLE(ldr_expert_values),
    .indices = LDR_TABLE(ldr_expert_indices), .layouts = LDR_TABLE(ldr_stacked_expert_layouts)};
#undef LDR_EXPERT_WEIGHTS

/* ---- The usual decoder, as a base for families that differ little ---- */

static const ldr_use ldr_decoder_uses[] = {
    {&ldr_embedding, "model.embed_tokens"},
    {&ldr_norm,      LDR_LAYER "input_layernorm",          .as = "attn_norm"},
    {&ldr_attention, LDR_LAYER "self_attn"},
    {&ldr_norm,      LDR_LAYER "post_attention_layernorm", .as = "ffn_norm"},
    {&ldr_mlp,       LDR_LAYER "mlp"},
    {&ldr_norm,      "model.norm",                         .as = "final_norm"},
    {&ldr_head,      "lm_head"},
};
static const ldr_skip ldr_rotary_buffers[] = {
    {"rotary_emb.inv_freq"}, {"rotary_emb.cos_cached"}, {"rotary_emb.sin_cached"},
};
static const ldr_family ldr_decoder = {
    "decoder", .base_prefix = "model.", .uses = LDR_TABLE(ldr_decoder_uses),
    .skipped = LDR_TABLE(ldr_rotary_buffers)};

/* clang-format on */

#endif
