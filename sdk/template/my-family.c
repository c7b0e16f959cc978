/* A plugin for loader. Run `loader plugins check` after each change. */
#include <loader/blocks.h>

/* 1. Where the model's description differs from that of the blocks in blocks.h.
 * $key reads config.json, and a ?? b gives a default. */
static const ldr_value values[] = {
    {"norm_eps", "$rms_norm_eps ?? 1e-6"},
    {"_ffn_bias", "$mlp_bias"},
};

/* 2. The blocks, in the model's order, under their names in the checkpoint. */
static const ldr_use uses[] = {
    {&ldr_embedding, "model.embed_tokens"},
    {&ldr_norm, "model.layers.{layer}.input_layernorm", .as = "attn_norm"},
    {&ldr_attention, "model.layers.{layer}.self_attn"},
    {&ldr_norm, "model.layers.{layer}.post_attention_layernorm", .as = "ffn_norm"},
    {&ldr_mlp, "model.layers.{layer}.mlp"},
    {&ldr_norm, "model.norm", .as = "final_norm"},
    {&ldr_head, "lm_head"},
};

/* 3. Which models are this plugin's. A stored tensor must be a weight, or be skipped. */
static const ldr_family families[] = {{
    .name = "my-family",
    .claims = "$model_type == 'my-family'",
    .base_prefix = "model.",
    .uses = LDR_TABLE(uses),
    .values = LDR_TABLE(values),
    .skipped = LDR_TABLE(ldr_rotary_buffers),
}};

LDR_LINEAGE("my-family", "The my-family model family", families);
