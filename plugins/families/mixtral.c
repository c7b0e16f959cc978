/* Mixtral. */
#include <loader/blocks.h>

/* clang-format off */
static const ldr_value values[] = {
    {"experts",        "$num_experts ?? $num_local_experts"},
    {"sliding_window", "$sliding_window"},
    {"_qkv_bias",      "false"},
    {"_out_bias",      "false"},
};

static const ldr_use uses[] = {
    {0, .as = "ffn"},
    {&ldr_router,  LDR_LAYER "block_sparse_moe.gate"},
    {&ldr_experts, LDR_LAYER "block_sparse_moe.experts", .rename = "gate_proj=w1 up_proj=w3 down_proj=w2"},
};

static const ldr_value layouts[] = {{"transformers", "rename: 'block_sparse_moe=mlp'"}};

static const ldr_family families[] = {
    {"mixtral", "$model_type == 'mixtral'", &ldr_decoder,
     .defaults = "vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32,"
                 "num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072,"
                 "rms_norm_eps: 1e-5, rope_theta: 1e6, num_local_experts: 8, num_experts_per_tok: 2",
     .example = "vocab_size: 37, hidden_size: 24, intermediate_size: 20, num_hidden_layers: 2,"
                "num_attention_heads: 4, num_key_value_heads: 2, head_dim: 8, num_local_experts: 5",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .layouts = LDR_TABLE(layouts)},
};
/* clang-format on */

LDR_LINEAGE("mixtral", "Mixtral", families);
