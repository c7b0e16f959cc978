/* DeepSeek's mixture of experts, which GLM-4.5 has too. */
#ifndef PLUGINS_DEEPSEEK_H
#define PLUGINS_DEEPSEEK_H

#include "common.h"

/* clang-format off */

/* Experts form groups, and a token chooses among the best groups' only. */
static const ldr_value deepseek_values[] = {
    {"experts",            "$num_local_experts ?? $num_experts ?? $n_routed_experts"},
    {"shared_ffn",         "expert_ffn * ($n_shared_experts ?? 0)"},
    {"router_scores",      "'sigmoid'"},
    {"router_normalises",  "!!$norm_topk_prob"},
    {"router_scale",       "$routed_scaling_factor"},
    {"router_groups",      "$n_group ?? 1"},
    {"router_top_groups",  "$topk_group ?? 1"},
    {"router_group_score", "'top2'"},
};
static const ldr_value deepseek_layer_values[] = {{"sparse", "layer >= $first_k_dense_replace"}};

static const ldr_use deepseek_uses[] = {
    {&ldr_mlp,     LDR_LAYER "mlp",         .when = "!sparse"},
    {&ldr_router,  LDR_LAYER "mlp.gate",    .when = "sparse", .flags = LDR_WEIGHT_KEEPS_FP32},
    ROUTING_CORRECTION("mlp.gate", "sparse && router_scores == 'sigmoid'"),
    {&ldr_experts, LDR_LAYER "mlp.experts", .when = "sparse"},
    SHARED_EXPERT("mlp.shared_experts", "sparse && shared_ffn"),
};
static const ldr_skip deepseek_skipped[] = {DRAFT_LAYERS};

static const ldr_family deepseek_moe = {
    "deepseek_moe", .base = &ldr_decoder,
    .defaults = "n_shared_experts: 1, num_experts_per_tok: 8, norm_topk_prob: true, routed_scaling_factor: 1",
    .uses = LDR_TABLE(deepseek_uses), .values = LDR_TABLE(deepseek_values),
    .layer_values = LDR_TABLE(deepseek_layer_values), .skipped = LDR_TABLE(deepseek_skipped)};

#define TINY_DEEPSEEK TINY "n_routed_experts: 6, moe_intermediate_size: 10, first_k_dense_replace: 1,"
/* clang-format on */

#endif
