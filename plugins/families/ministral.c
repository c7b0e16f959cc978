/* Ministral, Ministral 3, and Mistral 3: one of those or Mistral, with a Pixtral tower. */
#include "classic.h"

/* clang-format off */
#define YARN                                                                                        \
    "rope_parameters: {rope_type: 'yarn', rope_theta: 1e6, factor: 16, beta_fast: 32, beta_slow: 1," \
    "original_max_position_embeddings: 16384, mscale: 1, mscale_all_dim: 1, llama_4_scaling_beta: 0.1}"

static const ldr_value third_values[] = {ALL_LAYERS_ALIKE};

static const ldr_value tower_values[] = {
    {"_tower",     "$.vision_config.hidden_size ?? 1024"},
    {"_tower_ffn", "$.vision_config.intermediate_size ?? 4096"},
    {"_patch",     "$.vision_config.patch_size ?? 16"},
    {"_merged",    "_tower * ($.spatial_merge_size ?? 2) * ($.spatial_merge_size ?? 2)"},
    {"_features",  "$.vision_feature_layer[0] == null ? 1 : length($.vision_feature_layer)"},
};
static const ldr_value tower_indices[] = {{"block", "$.vision_config.num_hidden_layers ?? 24"}};
static const ldr_block_weight tower_weights[] = {
    {"patches", "patch_conv", "_tower, $.vision_config.num_channels ?? 3, _patch, _patch"},
    TOWER_NORM("first_norm", "ln_pre"),
};
static const ldr_block_weight layer_weights[] = {
    TOWER_NORM("attn_norm", "attention_norm"),
    TOWER_LINEAR("attn.q", "attention.q_proj", "_tower, _tower"),
    TOWER_LINEAR("attn.k", "attention.k_proj", "_tower, _tower"),
    TOWER_LINEAR("attn.v", "attention.v_proj", "_tower, _tower"),
    TOWER_LINEAR("attn.out", "attention.o_proj", "_tower, _tower"),
    TOWER_NORM("ffn_norm", "ffn_norm"),
    TOWER_LINEAR("ffn.gate", "feed_forward.gate_proj", "_tower_ffn, _tower"),
    TOWER_LINEAR("ffn.up", "feed_forward.up_proj", "_tower_ffn, _tower"),
    TOWER_LINEAR("ffn.down", "feed_forward.down_proj", "_tower, _tower_ffn"),
};
static const ldr_block_weight projector_weights[] = {
    TOWER_NORM("norm", "norm"),
    TOWER_LINEAR("merge", "patch_merger.merging_layer", "_tower, _merged"),
    TOWER_LINEAR("up", "linear_1", "hidden, _tower * _features", .bias = "$.multimodal_projector_bias"),
    TOWER_LINEAR("down", "linear_2", "hidden, hidden", .bias = "$.multimodal_projector_bias"),
};
static const ldr_family_block tower = {
    "vision", "Tower", LDR_TABLE(tower_weights), LDR_TABLE(tower_values), .indices = LDR_TABLE(tower_indices)};
static const ldr_family_block tower_layer = {TOWER_LAYER, "Module", LDR_TABLE(layer_weights)};
static const ldr_family_block projector = {"projector", "Projector", LDR_TABLE(projector_weights)};

static const ldr_use wrapper_uses[] = {
    {&tower,       "vision_tower"},
    {&tower_layer, "vision_tower.transformer.layers.{block}"},
    {&projector,   "multi_modal_projector"},
};
static const ldr_value wrapper_values[] = {{"tied", "$.tie_word_embeddings ?? true"}};
static const ldr_value wrapper_layouts[] = {
    {"transformers", "rename: 'language_model.model=model.language_model language_model.lm_head=lm_head"
                     " vision_tower=model.vision_tower multi_modal_projector=model.multi_modal_projector'"}};

#define MISTRAL3(condition, text)                                                                      \
    {"mistral3", "$model_type == 'mistral3' && " condition, text, UNDER_LANGUAGE_MODEL,                \
     .text_config = "text_config",                                                                     \
     .example = "text_config: {" TINY "}, vision_config: {hidden_size: 6, intermediate_size: 10,"      \
                "num_hidden_layers: 2, patch_size: 2}",                                                \
     .uses = LDR_TABLE(wrapper_uses), .values = LDR_TABLE(wrapper_values), .layouts = LDR_TABLE(wrapper_layouts)}

static const ldr_family families[] = {
    {"ministral", "$model_type == 'ministral'", &mistral, .example = TINY},
    {"ministral3", "$model_type == 'ministral3'", &mistral,
     .defaults = SIZES(131072, 4096, 14336, 34, 32, 262144) "head_dim: 128, rms_norm_eps: 1e-5,"
                 "sliding_window: null," YARN,
     .example = TINY, .values = LDR_TABLE(third_values)},
    MISTRAL3("$text_config.model_type == 'ministral3'", &families[1]),
    MISTRAL3("(($text_config.model_type ?? 'mistral') == 'mistral' || $text_config.model_type == 'ministral')", &mistral),
};
/* clang-format on */

LDR_LINEAGE("ministral", "Ministral, Ministral 3 and Mistral 3", families);
