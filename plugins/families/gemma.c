/* Gemma 1, 2 and 3, the last also with its SigLIP tower. */
#include "gemma.h"
#include "clip.h"

/* clang-format off */
static const ldr_value first_values[] = {
    {"norm_offset",     "1"},
    {"embedding_scale", "sqrt(hidden)"},
    /* The first files say gelu, and mean its approximation. */
    {"activation",      "($hidden_act ?? 'gelu') == 'gelu' ? 'gelu_pytorch_tanh' : $hidden_act"},
};

static const ldr_value third_values[] = {
    {"attention_softcap", "null"},
    {"causal",            "!$use_bidirectional_attention"},
    {"sliding_window",    "causal ? $sliding_window : floor($sliding_window / 2)"},
    FULL_ROPE,
};
static const ldr_value third_layer_values[] = {
    {"_sliding", "(layer + 1) % ($sliding_window_pattern ?? 6) != 0"},
    SLIDING_ROPE("$rope_local_base_freq ?? 10000"),
};
static const ldr_use third_uses[] = {{&ldr_head_norms, LDR_LAYER "self_attn"}};

static const ldr_value wrapper_values[] = {{"tied", "$.tie_word_embeddings ?? true"}, {"_clip", "false"}};
static const ldr_block_weight projector_weights[] = {
    TOWER_NORM("norm", "mm_soft_emb_norm"),
    {"matrix", "mm_input_projection_weight{}", "_tower, hidden"},
};
static const ldr_family_block projector = {"projector", "Projector", LDR_TABLE(projector_weights)};
static const ldr_use wrapper_uses[] = {CLIP_TOWER, {&projector, "multi_modal_projector"}};

static const ldr_family families[] = {
    {"gemma", "$model_type == 'gemma'", &ldr_decoder,
     .defaults = SIZES(256000, 3072, 24576, 28, 16, 8192) GEMMA_DEFAULTS "num_key_value_heads: 16",
     .example = TINY, .values = LDR_TABLE(first_values)},
    {"gemma2", "$model_type == 'gemma2'", &gemma2,
     .defaults = "attn_logit_softcapping: 50, final_logit_softcapping: 30"},
    {"gemma3_text", "$model_type == 'gemma3_text'", &gemma2,
     .defaults = "vocab_size: 262208, max_position_embeddings: 131072, rope_theta: 1e6",
     .uses = LDR_TABLE(third_uses), .values = LDR_TABLE(third_values), .layer_values = LDR_TABLE(third_layer_values)},
    {"gemma3", "$model_type == 'gemma3'", &families[2], UNDER_LANGUAGE_MODEL, .text_config = "text_config",
     .example = "text_config: {" TINY "}, vision_config: {vision_use_head: false," TINY_CLIP "}",
     .uses = LDR_TABLE(wrapper_uses), .values = LDR_TABLE(wrapper_values), .skipped = LDR_TABLE(clip_buffers),
     .layouts = LDR_TABLE(clip_layouts)},
};
/* clang-format on */

LDR_LINEAGE("gemma", "Gemma 1, 2 and 3", families);
