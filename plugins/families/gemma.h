/* What the Gemmas share from the second on. */
#ifndef PLUGINS_GEMMA_H
#define PLUGINS_GEMMA_H

#include "common.h"

/* clang-format off */
#define GEMMA_DEFAULTS "head_dim: 256, tie_word_embeddings: true,"

static const ldr_value gemma2_values[] = {
    {"norm_offset",       "1"},
    {"embedding_scale",   "sqrt(hidden)"},
    {"activation",        "$hidden_activation ?? 'gelu_pytorch_tanh'"},
    {"attention_scale",   "1 / sqrt($query_pre_attn_scalar)"},
    {"attention_softcap", "$attn_logit_softcapping"},
    {"logit_softcap",     "$final_logit_softcapping"},
    {"sliding_window",    "$sliding_window"},
};
static const ldr_value gemma2_layer_values[] = {{"_sliding", "layer % 2 == 0"}};

/* Here post_attention_layernorm acts on attention's output, and does not feed the MLP. */
static const ldr_use gemma2_uses[] = {
    {&ldr_norm, LDR_LAYER "pre_feedforward_layernorm", .as = "ffn_norm"},
    OUTPUT_NORMS("post_attention_layernorm", "post_feedforward_layernorm"),
};

static const ldr_family gemma2 = {
    "gemma2", .base = &ldr_decoder,
    .defaults = SIZES(256000, 2304, 9216, 26, 8, 8192) GEMMA_DEFAULTS "num_key_value_heads: 4,"
                "query_pre_attn_scalar: 256, sliding_window: 4096",
    .example = TINY, .uses = LDR_TABLE(gemma2_uses), .values = LDR_TABLE(gemma2_values),
    .layer_values = LDR_TABLE(gemma2_layer_values)};
/* clang-format on */

#endif
