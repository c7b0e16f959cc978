/* The vision tower of Qwen3-VL and Qwen3.5. */
#ifndef PLUGINS_QWEN_TOWER_H
#define PLUGINS_QWEN_TOWER_H

#include "qwen.h"

/* clang-format off */
#define QWEN_TOWER_SIZES(hidden, ffn, patch)                                                     \
    {"_tower",     "$.vision_config.hidden_size ?? " #hidden},                                   \
    {"_tower_ffn", "$.vision_config.intermediate_size ?? " #ffn},                                \
    {"_patch",     "$.vision_config.patch_size ?? " #patch},                                     \
    {"_side",      "$.vision_config.spatial_merge_size ?? 2"},                                   \
    {"_merged",    "_tower * _side * _side"},                                                    \
    {"_tower_out", "$.vision_config.out_hidden_size ?? 3584"},                                   \
    {"mrope_section", "_rope.mrope_section"}
#define QWEN_PATCHES \
    "_tower, $.vision_config.in_channels ?? 3, $.vision_config.temporal_patch_size ?? 2, _patch, _patch"
#define QWEN_TOWER_ATTENTION                                          \
    TOWER_LINEAR("attn.qkv", "attn.qkv", "3 * _tower, _tower", BIASED), \
    TOWER_LINEAR("attn.out", "attn.proj", "_tower, _tower", BIASED)

static const ldr_value tower_values[] = {QWEN_TOWER_SIZES(1152, 4304, 16)};
static const ldr_value tower_indices[] = {{"block", "$.vision_config.depth ?? 27"}};
static const ldr_block_weight tower_weights[] = {
    {"patches",   "patch_embed.proj", QWEN_PATCHES, BIASED},
    {"positions", "pos_embed",        "$.vision_config.num_position_embeddings ?? 2304, _tower"},
};
static const ldr_block_weight tower_layer_weights[] = {
    TOWER_NORM("attn_norm", "norm1", BIASED),
    QWEN_TOWER_ATTENTION,
    TOWER_NORM("ffn_norm", "norm2", BIASED),
    TOWER_LINEAR("ffn.up", "mlp.linear_fc1", "_tower_ffn, _tower", BIASED),
    TOWER_LINEAR("ffn.down", "mlp.linear_fc2", "_tower, _tower_ffn", BIASED),
};
static const ldr_block_weight merger_weights[] = {
    TOWER_NORM("norm", "norm", BIASED),
    TOWER_LINEAR("up", "linear_fc1", "_merged, _merged", BIASED),
    TOWER_LINEAR("down", "linear_fc2", "_tower_out, _merged", BIASED),
};
static const ldr_family_block tower = {
    "vision", "Module", LDR_TABLE(tower_weights), LDR_TABLE(tower_values), .indices = LDR_TABLE(tower_indices)};
static const ldr_family_block tower_layer = {TOWER_LAYER, "Module", LDR_TABLE(tower_layer_weights)};
static const ldr_family_block merger = {"projector", "Projector", LDR_TABLE(merger_weights)};

#define QWEN_TOWER                                 \
    {&tower,       "model.visual"},                \
    {&tower_layer, "model.visual.blocks.{block}"}, \
    {&merger,      "model.visual.merger"}

#define TINY_TOWER                                                                                  \
    "vision_config: {hidden_size: 6, intermediate_size: 10, depth: 2, patch_size: 2, out_hidden_size: 48," \
    "num_position_embeddings: 9, deepstack_visual_indexes: [0]}"
/* clang-format on */

#endif
