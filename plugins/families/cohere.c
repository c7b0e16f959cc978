/* Cohere's Command R7B and Command A. Only their sliding layers rotate. */
#include "common.h"

/* clang-format off */
static const ldr_value values[] = {
    {"head_dim",       "hidden / heads"},
    {"norm",           "'layer'"},
    {"norm_eps",       "$layer_norm_eps"},
    {"residual",       "'parallel'"},
    {"rotary_pairing", "'adjacent'"},
    {"sliding_window", "$sliding_window"},
    {"logit_scale",    "$logit_scale"},
    {"_norm_bias",     "false"},
};
static const ldr_value layer_values[] = {
    {"_sliding",   "(layer + 1) % ($sliding_window_pattern ?? 4) != 0"},
    {"rotary_dim", "window ? rotary_dim : 0"},
};
static const ldr_use uses[] = {WITHOUT("ffn_norm")};

static const ldr_family families[] = {
    {"cohere2", "$model_type == 'cohere2'", &ldr_decoder,
     .defaults = SIZES(256000, 8192, 22528, 40, 64, 8192) "layer_norm_eps: 1e-5, logit_scale: 0.0625,"
                 "sliding_window: 4096, tie_word_embeddings: true",
     .example = TINY, .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .layer_values = LDR_TABLE(layer_values)},
};
/* clang-format on */

LDR_LINEAGE("cohere", "Command R7B and Command A", families);
