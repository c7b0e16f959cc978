/* What the Qwens with experts share. */
#ifndef PLUGINS_QWEN_H
#define PLUGINS_QWEN_H

#include "classic.h"

/* clang-format off */
#define QWEN_ROUTING                                                  \
    {"experts",           "$num_local_experts ?? $num_experts"}, \
    {"router_normalises", "!!$norm_topk_prob"}
#define QWEN_SPARSE \
    {"sparse", "experts > 0 && find($mlp_only_layers, layer) == null && (layer + 1) % ($decoder_sparse_step ?? 1) == 0"}

#define QWEN_ROUTER                                      \
    {&ldr_mlp,    LDR_LAYER "mlp",      .when = "!sparse"}, \
    {&ldr_router, LDR_LAYER "mlp.gate", .when = "sparse"}
#define QWEN_EXPERTS(block) QWEN_ROUTER, {&(block), LDR_LAYER "mlp.experts", .when = "sparse"}

/* The sigmoid of the gate's one output weighs the shared expert. */
#define QWEN_SHARED_EXPERT                                                             \
    SHARED_EXPERT("mlp.shared_expert", "sparse"),                                      \
    {&ldr_linear, LDR_LAYER "mlp.shared_expert_gate", .as = "shared_gate", .when = "sparse", \
     .with = "outputs=1 inputs=hidden bias=false"}

#define TINY_EXPERTS "num_experts: 5, moe_intermediate_size: 10, shared_expert_intermediate_size: 14,"
/* clang-format on */

#endif
