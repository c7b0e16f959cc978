/* Shorthands for the built-in families. */
#ifndef PLUGINS_COMMON_H
#define PLUGINS_COMMON_H

#include <loader/blocks.h>

/* clang-format off */

/* The start of `defaults`: the sizes that transformers' configuration class has. */
#define SIZES(vocab, hidden, ffn, layers, heads, positions)                        \
    "vocab_size: " #vocab ", hidden_size: " #hidden ", intermediate_size: " #ffn   \
    ", num_hidden_layers: " #layers ", num_attention_heads: " #heads               \
    ", max_position_embeddings: " #positions ","

/* The start of an `example`. No two sizes are equal, so that a wrong axis shows. */
#define TINY                                                                           \
    "vocab_size: 37, hidden_size: 48, intermediate_size: 20, num_hidden_layers: 4,"    \
    "num_attention_heads: 4, num_key_value_heads: 2, head_dim: 8,"

#define NO_ATTENTION_BIAS {"_qkv_bias", "false"}, {"_out_bias", "false"}
#define PARTIAL_ROTARY {"rotary_dim", "floor(head_dim * _rotary_share)"}
/* transformers gives all its layers the window, whatever layer_types says. */
#define ALL_LAYERS_ALIKE {"_layer_types", "null"}
#define WITHOUT(role) {0, .as = (role)}

/* Norms that act on a block's output, before it joins the residual. */
#define OUTPUT_NORMS(after_attention, after_ffn)                    \
    {&ldr_norm, LDR_LAYER after_attention, .as = "attn_out_norm"}, \
    {&ldr_norm, LDR_LAYER after_ffn,       .as = "ffn_out_norm"}

/* Sliding layers rotate by parameters of their own. The first belongs among the values, and the
 * second among the layer's. */
#define FULL_ROPE                                                                               \
    {"_rope",      "length($rope_scaling) ? $rope_scaling : $rope_parameters.full_attention"}, \
    {"_warning_rope", "!length($rope_parameters)"                                               \
                   " || ($rope_parameters.full_attention ?? $rope_parameters.sliding_attention) != null ? null" \
                   " : 'rope_parameters is ignored, as in transformers: this family takes it"   \
                   " nested under full_attention and sliding_attention'"},                      \
    {"rope_theta", "_rope.rope_theta ?? $rope_parameters.full_attention.rope_theta ?? $rope_theta"}
#define SLIDING_ROPE(theta)                                                                         \
    {"_local",       "$rope_parameters.sliding_attention"},                                         \
    {"rope_theta",   "_slides ? _local.rope_theta ?? " theta " : rope_theta"},                      \
    {"rope_scaling", "!_slides ? rope_scaling : (_local.rope_type ?? _local.type ?? 'default') == 'default' ? null : _local"}

/* A feed-forward block that every token of a layer with experts passes through too. */
#define SHARED_EXPERT(path, condition) \
    {&ldr_mlp, LDR_LAYER path, .as = "shared", .when = (condition), .with = "ffn=shared_ffn"}

/* What is added to the router's scores to choose the experts, but not to weigh them. */
#define ROUTING_CORRECTION(path, condition)                                                      \
    {&ldr_parameter, LDR_LAYER path ".e_score_correction_bias{}", .as = "router.correction",     \
     .when = (condition), .with = "shape=experts bias=false", .flags = LDR_WEIGHT_BUFFER | LDR_WEIGHT_KEEPS_FP32}

#define DRAFT_LAYERS \
    {LDR_LAYER "*", "layer >= layers && layer < layers + max($num_nextn_predict_layers ?? 1, 1)", "draft layers"}

/* Rows of a tower, which every rank holds whole. */
#define TOWER_LINEAR(role, stored, shape, ...) {role, stored, shape, LDR_SPLIT_NONE, LDR_WEIGHT_LINEAR, __VA_ARGS__}
#define TOWER_NORM(role, stored, ...) {role, stored, "_tower", __VA_ARGS__}
#define BIASED .bias = "true"
#define TOWER_LAYER "vision.layers.{block}"

/* A text model inside a wrapper, as published. */
#define UNDER_LANGUAGE_MODEL "model=language_model.model lm_head=language_model.lm_head"

/* clang-format on */

#endif
