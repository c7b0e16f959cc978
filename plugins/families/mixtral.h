/* Mixtral, whose experts are w1, w3 and w2, as a base for the families that copied it. */
#ifndef PLUGINS_MIXTRAL_H
#define PLUGINS_MIXTRAL_H

#include "common.h"

/* clang-format off */
static const ldr_value mixtral_values[] = {
    {"experts",        "$num_experts ?? $num_local_experts"},
    {"sliding_window", "$sliding_window"},
    ALL_LAYERS_ALIKE, NO_ATTENTION_BIAS,
};

static const ldr_use mixtral_uses[] = {
    {NULL, .as = "ffn"},
    {&ldr_router,  LDR_LAYER "block_sparse_moe.gate"},
    {&ldr_experts, LDR_LAYER "block_sparse_moe.experts", .rename = "gate_proj=w1 up_proj=w3 down_proj=w2"},
};

static const ldr_value mixtral_layouts[] = {{"transformers", "rename: 'block_sparse_moe=mlp'"}};

static const ldr_family mixtral = {
    "mixtral", .base = &ldr_decoder,
    .defaults = SIZES(32000, 4096, 14336, 32, 32, 131072) "num_key_value_heads: 8, rms_norm_eps: 1e-5,"
                "rope_theta: 1e6, num_local_experts: 8, num_experts_per_tok: 2",
    .example = TINY "num_local_experts: 5",
    .uses = LDR_TABLE(mixtral_uses), .values = LDR_TABLE(mixtral_values), .layouts = LDR_TABLE(mixtral_layouts)};
/* clang-format on */

#endif
