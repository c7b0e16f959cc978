/* The vision towers CLIP and SigLIP, at `vision_tower`. */
#ifndef PLUGINS_CLIP_H
#define PLUGINS_CLIP_H

#include "common.h"

/* clang-format off */
static const ldr_value clip_values[] = {
    {"_clip",      "($.vision_config.model_type ?? 'clip_vision_model') == 'clip_vision_model'"},
    {"_tower",     "$.vision_config.hidden_size ?? 768"},
    {"_tower_ffn", "$.vision_config.intermediate_size ?? 3072"},
    {"_patch",     "$.vision_config.patch_size ?? (_clip ? 32 : 16)"},
    {"_across",    "floor(($.vision_config.image_size ?? 224) / _patch)"},
    {"_pools",     "!_clip && ($.vision_config.vision_use_head ?? true)"},
};
static const ldr_value clip_indices[] = {{"block", "$.vision_config.num_hidden_layers ?? 12"}};
static const ldr_block_weight clip_weights[] = {
    {"class",     "embeddings.class_embedding{}",  "_tower", .when = "_clip"},
    {"patches",   "embeddings.patch_embedding",    "_tower, $.vision_config.num_channels ?? 3, _patch, _patch", .bias = "!_clip"},
    {"positions", "embeddings.position_embedding", "_across * _across + (_clip ? 1 : 0), _tower"},
    TOWER_NORM("first_norm", "pre_layrnorm", BIASED, .when = "_clip"),
    TOWER_NORM("final_norm", "post_layernorm", BIASED),
    {"pool.probe", "head.probe{}", "1, 1, _tower", .when = "_pools"},
    TOWER_LINEAR("pool.qkv", "head.attention.in_proj{_weight,_bias}", "3 * _tower, _tower", BIASED, .when = "_pools"),
    TOWER_LINEAR("pool.out", "head.attention.out_proj", "_tower, _tower", BIASED, .when = "_pools"),
    TOWER_NORM("pool.norm", "head.layernorm", BIASED, .when = "_pools"),
    TOWER_LINEAR("pool.up", "head.mlp.fc1", "_tower_ffn, _tower", BIASED, .when = "_pools"),
    TOWER_LINEAR("pool.down", "head.mlp.fc2", "_tower, _tower_ffn", BIASED, .when = "_pools"),
};
static const ldr_family_block clip = {
    "vision", "Module", LDR_TABLE(clip_weights), LDR_TABLE(clip_values), .indices = LDR_TABLE(clip_indices)};

static const ldr_block_weight clip_layer_weights[] = {
    TOWER_NORM("attn_norm", "layer_norm1", BIASED),
    TOWER_LINEAR("attn.q", "self_attn.q_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.k", "self_attn.k_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.v", "self_attn.v_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.out", "self_attn.out_proj", "_tower, _tower", BIASED),
    TOWER_NORM("ffn_norm", "layer_norm2", BIASED),
    TOWER_LINEAR("ffn.up", "mlp.fc1", "_tower_ffn, _tower", BIASED),
    TOWER_LINEAR("ffn.down", "mlp.fc2", "_tower, _tower_ffn", BIASED),
};
static const ldr_family_block clip_layer = {TOWER_LAYER, "Module", LDR_TABLE(clip_layer_weights)};

#define CLIP_TOWER                          \
    {&clip,       "vision_tower.vision_model"}, \
    {&clip_layer, "vision_tower.vision_model.encoder.layers.{block}"}

#define TINY_CLIP "hidden_size: 6, intermediate_size: 10, num_hidden_layers: 2, image_size: 8, patch_size: 2"

/* transformers has moved these names twice, and saves a tower that it built without the middle. */
#define LIVE_WRAPPER                                                                   \
    "language_model.model=model.language_model language_model.lm_head=lm_head"        \
    " multi_modal_projector=model.multi_modal_projector"
static const ldr_value clip_layouts[] = {
    {"transformers",   "rename: '" LIVE_WRAPPER " vision_tower.vision_model=model.vision_tower'"},
    {"transformers 4", "rename: '" LIVE_WRAPPER " vision_tower=model.vision_tower'"},
    {"built afresh",   "rename: 'vision_tower.vision_model=vision_tower'"},
};
static const ldr_skip clip_buffers[] = {{"embeddings.position_ids"}};
/* clang-format on */

#endif
