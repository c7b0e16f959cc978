/* gpt-oss. Its experts are stacked as [in, out], with gate and up in alternate columns. */
#include "../gguf.h"
#include "common.h"

/* clang-format off */
static const ldr_value values[] = {
    {"experts",        "$num_experts ?? $num_local_experts"},
    {"sliding_window", "$sliding_window"},
    {"activation",     "'swiglu_oai'"},
    {"swiglu_alpha",   "$swiglu_alpha"},
    {"swiglu_limit",   "$swiglu_limit"},
    {"_router_bias",   "true"},
    {"_expert_bias",   "true"},
};
static const ldr_value layer_values[] = {{"_sliding", "layer % 2 == 0"}};

static const ldr_block_weight sink_weights[] = {{"", "sinks{}", "heads", LDR_SPLIT_ROWS}};
static const ldr_family_block sinks = {"attn.sinks", "Attention", LDR_TABLE(sink_weights)};

static const ldr_use uses[] = {
    WITHOUT("ffn"),
    {&sinks,               LDR_LAYER "self_attn"},
    {&ldr_router,          LDR_LAYER "mlp.router"},
    {&ldr_stacked_experts, LDR_LAYER "mlp.experts", .flags = LDR_WEIGHT_TRANSPOSED | LDR_WEIGHT_INTERLEAVED},
};

static const ldr_value layouts[] = {
    {"vllm", "tensors: [{name: '{parent}.w13{_weight,_bias}', roles: ['experts.gate', 'experts.up'], interleave: true}]"},
    {"gguf", "tensors: [{name: 'blk.{layer}.post_attention_norm', roles: ['ffn_norm']},"
             "          {name: 'blk.{layer}.attn_sinks', roles: ['attn.sinks']}]"}};

static const ldr_value oss_to_gguf[] = {
    TO_GGUF("gpt-oss"), GGUF_EXPERTS,
    {"expert_feed_forward_length", "expert_ffn"},
    {"attention.sliding_window",   "sliding_window"},
    {"rope.scaling.yarn_truncate", "rope_scaling.truncate"},
    {"_activation", "swiglu_alpha == 1.702 && swiglu_limit == 7 || refuse('llama.cpp has other constants in its activation')"},
    {"_window",     "!!window == (layer % 2 == 0) || refuse('llama.cpp has a window in every second layer')"},
    {"_yarn",       "(rope_scaling.truncate ?? true) ? null : 'llama.cpp may round the bounds of its YaRN scaling'"},
};
static const ldr_value oss_from_gguf[] = {
    FROM_GGUF(GGUF_IS("gpt-oss"), "gpt_oss", "GptOss"),
    {"sliding_window",         GGUF_WINDOW},
    {"rope_scaling.rope_type", "$rope.scaling.type ?? 'default'"},
    /* Early files lack the key, and every model has it so. */
    {"rope_scaling.truncate",  "$rope.scaling.type == 'yarn' ? $rope.scaling.yarn_truncate ?? false : null"},
};

static const ldr_family families[] = {
    {"gpt_oss", "$model_type == 'gpt_oss'", &ldr_decoder,
     .defaults = SIZES(201088, 2880, 2880, 36, 64, 131072) "num_key_value_heads: 8, head_dim: 64, rms_norm_eps: 1e-5,"
                 "attention_bias: true, sliding_window: 128, num_local_experts: 128, num_experts_per_tok: 4,"
                 "swiglu_alpha: 1.702, swiglu_limit: 7, rope_theta: 150000, rope_parameters: {rope_type: 'yarn',"
                 "factor: 32, beta_fast: 32, beta_slow: 1, truncate: false, original_max_position_embeddings: 4096}",
     .example = TINY "num_local_experts: 5", .uses = LDR_TABLE(uses), .values = LDR_TABLE(values),
     .layer_values = LDR_TABLE(layer_values), .layouts = LDR_TABLE(layouts), GGUF(oss)},
};
/* clang-format on */

LDR_LINEAGE("gpt-oss", "gpt-oss", families);
