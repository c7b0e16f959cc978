/* GPT-2. Its matrices are stored [in, out], one of them holds q, k and v side by side, and it has
 * a position embedding, which is a role of this plugin's own. */
#include <loader/blocks.h>

#define LAYER "transformer.h.{layer}."

/* clang-format off */
static const ldr_value values[] = {
    {"layers",         "$n_layer"},
    {"hidden",         "$n_embd"},
    {"heads",          "$n_head"},
    {"ffn",            "$n_inner ?? 4 * hidden"},
    {"positions",      "$n_positions ?? 1024"},
    {"tied",           "$tie_word_embeddings ?? true"},
    {"norm",           "'layer'"},
    {"norm_eps",       "$layer_norm_epsilon ?? 1e-5"},
    {"activation",     "$activation_function ?? 'gelu_new'"},
    {"rotary_dim",     "0"},
    {"_qkv_bias",      "true"},
    {"_out_bias",      "true"},
    {"_gated",         "false"},
    {"_ffn_bias",      "true"},
};

static const ldr_use uses[] = {
    {&ldr_embedding, "transformer.wte"},
    {&ldr_parameter, "transformer.wpe",  .as = "position_embedding", .with = "shape=positions,hidden bias=false"},
    {&ldr_norm,      LAYER "ln_1",       .as = "attn_norm"},
    {&ldr_attention, LAYER "attn",       .rename = LDR_ONE_QKV("c_attn") "o_proj=c_proj", .flags = LDR_WEIGHT_TRANSPOSED},
    {&ldr_norm,      LAYER "ln_2",       .as = "ffn_norm"},
    {&ldr_mlp,       LAYER "mlp",        .rename = "up_proj=c_fc down_proj=c_proj",       .flags = LDR_WEIGHT_TRANSPOSED},
    {&ldr_norm,      "transformer.ln_f", .as = "final_norm"},
    {&ldr_head,      "lm_head"},
};

/* The causal mask, which older checkpoints store. */
static const ldr_skip skipped[] = {{"attn.bias"}, {"attn.masked_bias"}};

/* Like the embedding, the positions have no ".weight" in the fused layout. */
static const ldr_value layouts[] = {
    {"fused", "tensors: [{name: 'position_embedding{}', roles: ['position_embedding']}]"}};

static const ldr_family families[] = {
    {"gpt2", "$model_type == 'gpt2'", .base_prefix = "transformer.", .flags = LDR_FAMILY_REPLACES_1_0,
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .skipped = LDR_TABLE(skipped),
     .layouts = LDR_TABLE(layouts)},
};
/* clang-format on */

LDR_LINEAGE("gpt2", "GPT-2 and DistilGPT2", families);
