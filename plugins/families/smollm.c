/* SmolLM3, some of whose layers do not rotate. Earlier SmolLMs are LLaMAs. */
#include "classic.h"

/* clang-format off */
static const ldr_value values[] = {
    {"sliding_window", "$use_sliding_window || find($layer_types, 'sliding_attention') != null ? $sliding_window : null"},
    {"_first_sliding", "$no_rope_layers ? find($no_rope_layers, 0) : $no_rope_layer_interval - 1"},
};
static const ldr_value layer_values[] = {
    {"_rotates",   "$no_rope_layers[layer] ?? (layer + 1) % $no_rope_layer_interval"},
    {"_sliding",   "!_rotates"},
    {"rotary_dim", "_rotates ? rotary_dim : 0"},
};

static const ldr_family families[] = {
    {"smollm3", "$model_type == 'smollm3'", &llama,
     .defaults = SIZES(128256, 2048, 11008, 36, 16, 32768) "num_key_value_heads: 4, rope_theta: 2e6,"
                 "no_rope_layer_interval: 4, tie_word_embeddings: true",
     .example = TINY, .values = LDR_TABLE(values), .layer_values = LDR_TABLE(layer_values)},
};
/* clang-format on */

LDR_LINEAGE("smollm", "SmolLM3", families);
