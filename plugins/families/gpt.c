/* GPT-2, GPT-BigCode (the first StarCoder) and GPT-J. */
#include "common.h"

#define LAYER "transformer.h.{layer}."

/* clang-format off */
static const ldr_value values[] = {
    {"layers",            "$num_hidden_layers ?? $n_layer"},
    {"hidden",            "$hidden_size ?? $n_embd"},
    {"heads",             "$num_attention_heads ?? $n_head"},
    {"kv_heads",          "heads"},
    {"head_dim",          "hidden / heads"},
    {"ffn",               "$n_inner ?? 4 * hidden"},
    {"max_positions",     "$max_position_embeddings ?? $n_positions"},
    {"norm",              "'layer'"},
    {"norm_eps",          "$layer_norm_epsilon"},
    {"activation",        "$activation_function"},
    {"attention_scale",   "($scale_attn_weights ?? true) ? 1 / sqrt(head_dim) : 1"},
    {"position_encoding", "'learned'"},
    {"rope_theta",        "null"},
    {"rotary_dim",        "0"},
    {"_qkv_bias",         "true"},
    {"_out_bias",         "true"},
    {"_gated",            "false"},
    {"_ffn_bias",         "true"},
};
static const ldr_value layer_values[] = {
    {"attention_scale", "$scale_attn_by_inverse_layer_idx ? attention_scale / (layer + 1) : attention_scale"}};

#define BLOCKS(flags_of_attention, flags_of_mlp)                                                                  \
    {&ldr_attention, LAYER "attn", .rename = LDR_ONE_QKV("c_attn") "o_proj=c_proj", .flags = (flags_of_attention)}, \
    {&ldr_mlp,       LAYER "mlp",  .rename = "up_proj=c_fc down_proj=c_proj",       .flags = (flags_of_mlp)}

static const ldr_use uses[] = {
    {&ldr_embedding, "transformer.wte"},
    {&ldr_parameter, "transformer.wpe",  .as = "positions", .with = "shape=max_positions,hidden bias=false"},
    {&ldr_norm,      LAYER "ln_1",       .as = "attn_norm"},
    {&ldr_norm,      LAYER "ln_2",       .as = "ffn_norm"},
    BLOCKS(LDR_WEIGHT_TRANSPOSED, LDR_WEIGHT_TRANSPOSED),
    {&ldr_norm,      "transformer.ln_f", .as = "final_norm"},
    {&ldr_head,      "lm_head"},
};

/* Causal masks, which older checkpoints store. */
static const ldr_skip skipped[] = {{"attn.bias"}, {"attn.masked_bias"}, {"transformer.bias"}};

static const ldr_value bigcode_values[] = {{"kv_heads", "$multi_query ? 1 : heads"}};
static const ldr_use bigcode_uses[] = {BLOCKS(LDR_WEIGHT_INTERLEAVED, 0)};

static const ldr_value j_values[] = {
    {"residual",          "'parallel'"},
    {"position_encoding", "'rotary'"},
    {"rope_theta",        "10000"},
    {"rotary_dim",        "$rotary_dim ?? head_dim"},
    {"rotary_pairing",    "'adjacent'"},
    {"_head_bias",        "true"},
    NO_ATTENTION_BIAS,
};
static const ldr_use j_uses[] = {
    WITHOUT("positions"), WITHOUT("ffn_norm"),
    {&ldr_attention, LAYER "attn", .rename = "o_proj=out_proj"},
    {&ldr_mlp,       LAYER "mlp",  .rename = "up_proj=fc_in down_proj=fc_out"},
};

#define TINY_GPT "vocab_size: 37, n_embd: 48, n_layer: 4, n_head: 4, n_inner: 20, n_positions: 9, rotary_dim: 4"

static const ldr_family families[] = {
    {"gpt2", "$model_type == 'gpt2'", .base_prefix = "transformer.",
     .defaults = "vocab_size: 50257, n_embd: 768, n_layer: 12, n_head: 12, n_positions: 1024,"
                 "activation_function: 'gelu_new', layer_norm_epsilon: 1e-5, tie_word_embeddings: true",
     .example = TINY_GPT, .uses = LDR_TABLE(uses), .values = LDR_TABLE(values),
     .layer_values = LDR_TABLE(layer_values), .skipped = LDR_TABLE(skipped)},
    {"gpt_bigcode", "$model_type == 'gpt_bigcode'", &families[0],
     .defaults = "activation_function: 'gelu_pytorch_tanh', multi_query: true",
     .example = "[{" TINY_GPT "}, {multi_query: false}]",
     .uses = LDR_TABLE(bigcode_uses), .values = LDR_TABLE(bigcode_values)},
    {"gptj", "$model_type == 'gptj'", &families[0],
     .defaults = "vocab_size: 50400, n_embd: 4096, n_layer: 28, n_head: 16, n_positions: 2048, rotary_dim: 64,"
                 "tie_word_embeddings: false",
     .uses = LDR_TABLE(j_uses), .values = LDR_TABLE(j_values)},
};
/* clang-format on */

LDR_LINEAGE("gpt", "GPT-2, GPT-BigCode and GPT-J", families);
