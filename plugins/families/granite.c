/* Granite and its mixture of experts. Without their four multipliers they give nonsense. */
#include "../gguf.h"
#include "classic.h"

/* clang-format off */
static const ldr_value values[] = {
    {"embedding_scale", "$embedding_multiplier ?? 1"},
    {"block_scale",     "$residual_multiplier ?? 1"},
    {"attention_scale", "$attention_multiplier ?? 1"},
    {"logit_scale",     "1 / ($logits_scaling ?? 1)"},
};

static const ldr_use moe_uses[] = {
    WITHOUT("ffn"),
    {&ldr_router,          LDR_LAYER "block_sparse_moe.router.layer"},
    {&ldr_stacked_experts, LDR_LAYER "block_sparse_moe",
     .rename = "gate_up_proj{,_bias}=input_linear down_proj{,_bias}=output_linear"},
};
static const ldr_value moe_layouts[] = {
    {"transformers", "rename: 'input_linear.weight=experts.gate_up_proj"
                     " output_linear.weight=experts.down_proj router.layer=router'"},
    {"vllm",         "rename: 'w13_weight=experts.w13_weight w2_weight=experts.w2_weight'"},
};

static const ldr_value layouts[] = {GGUF_PAIRED};
#define SCALES_TO_GGUF                                 \
    {"embedding_scale:f32", "embedding_scale"},        \
    {"residual_scale:f32",  "block_scale"},            \
    {"attention.scale:f32", "attention_scale"},        \
    {"logit_scale:f32",     "$logits_scaling ?? 1"}
/* To llama.cpp, a scale of 0 is none. */
#define SCALES_FROM_GGUF                                                                                   \
    {"embedding_multiplier:f32", "$embedding_scale ? $embedding_scale : 1"},                               \
    {"residual_multiplier:f32",  "$residual_scale ? $residual_scale : 1"},                                 \
    {"attention_multiplier:f32", "$attention.scale ? $attention.scale"                                     \
                                 " : 1 / sqrt($attention.key_length ?? $embedding_length / $attention.head_count)"}, \
    {"logits_scaling:f32",       "$logit_scale ? $logit_scale : 1"}
static const ldr_value granite_to_gguf[] = {TO_GGUF("granite"), GGUF_ANY_ROPE, SCALES_TO_GGUF};
static const ldr_value granite_from_gguf[] = {FROM_GGUF(GGUF_IS("granite"), "granite", "Granite"), SCALES_FROM_GGUF};
static const ldr_value moe_to_gguf[] = {TO_GGUF("granitemoe"), GGUF_ANY_ROPE, SCALES_TO_GGUF, GGUF_EXPERTS};
static const ldr_value moe_from_gguf[] = {FROM_GGUF(GGUF_IS("granitemoe"), "granitemoe", "GraniteMoe"), SCALES_FROM_GGUF};

static const ldr_family families[] = {
    {"granite", "$model_type == 'granite'", &llama,
     .example = "[{" TINY "}, {attention_bias: true, mlp_bias: true, tie_word_embeddings: true}]",
     .values = LDR_TABLE(values), .layouts = LDR_TABLE(layouts), GGUF(granite)},
    {"granitemoe", "$model_type == 'granitemoe'", &families[0],
     .defaults = "num_local_experts: 8, num_experts_per_tok: 2", .example = TINY "num_local_experts: 5",
     .uses = LDR_TABLE(moe_uses), .layouts = LDR_TABLE(moe_layouts), GGUF(moe)},
};
/* clang-format on */

LDR_LINEAGE("granite", "Granite, dense and with experts", families);
