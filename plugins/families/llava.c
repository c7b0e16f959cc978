/* LLaVA: a CLIP or SigLIP tower, and the text model that its configuration names. */
#include "classic.h"
#include "clip.h"

/* clang-format off */
static const ldr_value values[] = {
    {"tied",            "$.tie_word_embeddings || $tie_word_embeddings"},
    {"_features",       "$.vision_feature_layer[0] == null ? 1 : length($.vision_feature_layer)"},
    {"_projector_bias", "$.multimodal_projector_bias ?? true"},
};

static const ldr_block_weight projector_weights[] = {
    TOWER_LINEAR("up", "linear_1", "hidden, _tower * _features", .bias = "_projector_bias"),
    TOWER_LINEAR("down", "linear_2", "hidden, hidden", .bias = "_projector_bias"),
};
static const ldr_family_block projector = {"projector", "Projector", LDR_TABLE(projector_weights)};

static const ldr_use uses[] = {CLIP_TOWER, {&projector, "multi_modal_projector"}};

#define LLAVA(text)                                                                                   \
    {"llava", "$model_type == 'llava' && ($text_config.model_type ?? 'llama') == '" #text "'", &(text), \
     UNDER_LANGUAGE_MODEL, .text_config = "text_config",                                              \
     .example = "[{text_config: {" TINY "}, vision_config: {" TINY_CLIP "}},"                         \
                "{vision_config: {model_type: 'siglip_vision_model'}, vision_feature_layer: [1, 2]}]", \
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .skipped = LDR_TABLE(clip_buffers),        \
     .layouts = LDR_TABLE(clip_layouts)}

static const ldr_family families[] = {LLAVA(llama), LLAVA(mistral), LLAVA(qwen2), LLAVA(qwen3)};
/* clang-format on */

LDR_LINEAGE("llava", "LLaVA, with a LLaMA, Mistral, Qwen2 or Qwen3 text model", families);
