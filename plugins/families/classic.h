/* Text models that several wrappers hold. */
#ifndef PLUGINS_CLASSIC_H
#define PLUGINS_CLASSIC_H

#include "common.h"

/* clang-format off */
static const ldr_value llama_values[] = {{"_ffn_bias", "$mlp_bias"}};
static const ldr_family llama = {
    "llama", .base = &ldr_decoder, .defaults = SIZES(32000, 4096, 11008, 32, 32, 2048),
    .values = LDR_TABLE(llama_values)};

static const ldr_value mistral_values[] = {{"sliding_window", "$sliding_window"}, NO_ATTENTION_BIAS};
static const ldr_family mistral = {
    "mistral", .base = &ldr_decoder,
    .defaults = SIZES(32000, 4096, 14336, 32, 32, 131072) "num_key_value_heads: 8, sliding_window: 4096",
    .values = LDR_TABLE(mistral_values)};

static const ldr_value qwen2_values[] = {
    {"sliding_window", "$use_sliding_window ? $sliding_window : null"},
    {"_first_sliding", "$max_window_layers"},
    {"_qkv_bias",      "true"},
    {"_out_bias",      "false"},
};
static const ldr_family qwen2 = {
    "qwen2", .base = &ldr_decoder,
    .defaults = SIZES(151936, 4096, 22016, 32, 32, 32768)
                "num_key_value_heads: 32, sliding_window: 4096, max_window_layers: 28",
    .values = LDR_TABLE(qwen2_values)};

static const ldr_value qwen3_values[] = {{"_qkv_bias", "$attention_bias"}, {"_out_bias", "$attention_bias"}};
static const ldr_use qwen3_uses[] = {{&ldr_head_norms, LDR_LAYER "self_attn"}};
static const ldr_family qwen3 = {
    "qwen3", .base = &qwen2, .defaults = "head_dim: 128",
    .uses = LDR_TABLE(qwen3_uses), .values = LDR_TABLE(qwen3_values)};
/* clang-format on */

#endif
