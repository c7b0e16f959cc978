/* StarCoder2. The first StarCoder is gpt_bigcode, in the plugin gpt. */
#include "common.h"

/* clang-format off */
static const ldr_value values[] = {
    {"norm",           "'layer'"},
    {"norm_eps",       "$norm_epsilon"},
    {"sliding_window", "$sliding_window"},
    {"_gated",         "false"},
    {"_qkv_bias",      "$use_bias"},
    {"_out_bias",      "$use_bias"},
    {"_ffn_bias",      "$use_bias"},
    ALL_LAYERS_ALIKE,
};
static const ldr_use uses[] = {{&ldr_mlp, LDR_LAYER "mlp", .rename = "up_proj=c_fc down_proj=c_proj"}};

static const ldr_family families[] = {
    {"starcoder2", "$model_type == 'starcoder2'", &ldr_decoder,
     .defaults = SIZES(49152, 3072, 12288, 30, 24, 4096) "num_key_value_heads: 2, norm_epsilon: 1e-5,"
                 "hidden_act: 'gelu_pytorch_tanh', use_bias: true, tie_word_embeddings: true",
     .example = "[{" TINY "}, {use_bias: false}]", .uses = LDR_TABLE(uses), .values = LDR_TABLE(values)},
};
/* clang-format on */

LDR_LINEAGE("starcoder2", "StarCoder2", families);
