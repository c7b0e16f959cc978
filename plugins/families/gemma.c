/* Gemma 1, 2 and 3, the last also with its SigLIP tower. */
#include "gemma.h"
#include "../gguf.h"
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
    {"causal",            "!$use_bidirectional_attention && $is_causal != false"},
    {"sliding_window",    "$use_bidirectional_attention ? floor($sliding_window / 2) : $sliding_window"},
    FULL_ROPE,
};
static const ldr_value third_layer_values[] = {
    {"_sliding", "(layer + 1) % ($sliding_window_pattern ?? 6) != 0"},
    SLIDING_ROPE("$rope_local_base_freq ?? 10000"),
};
static const ldr_use third_uses[] = {{&ldr_head_norms, LDR_LAYER "self_attn"}};

/* llama.cpp's norms multiply by the weight itself. */
#define PLUS_ONE(name, role) "{name: '" name "', roles: ['" role ":plus_one']},"
static const ldr_value layouts[] = {
    {"gguf", "tensors: [" PLUS_ONE("output_norm", "final_norm")
             PLUS_ONE("blk.{layer}.attn_norm", "attn_norm") PLUS_ONE("blk.{layer}.post_attention_norm", "attn_out_norm")
             PLUS_ONE("blk.{layer}.ffn_norm", "ffn_norm") PLUS_ONE("blk.{layer}.post_ffw_norm", "ffn_out_norm")
             PLUS_ONE("blk.{layer}.attn_q_norm", "attn.norm.q") PLUS_ONE("blk.{layer}.attn_k_norm", "attn.norm.k") "]"}};

/* No key has the attention's scale. llama.cpp knows the one model that differs by its layers. */
#define SHARED_TO_GGUF(layers_of_27b)                                                                   \
    GGUF_NO_BIAS,                                                                                       \
    {"attention.sliding_window", "sliding_window"},                                                     \
    {"_activation", "activation == 'gelu_pytorch_tanh' || refuse('its activation is not gelu_pytorch_tanh')"}, \
    {"_scale", "$query_pre_attn_scalar == (layers == " layers_of_27b " ? hidden / heads : head_dim)"    \
               " || refuse('GGUF has no key for its query_pre_attn_scalar')"}
#define SHARED_FROM_GGUF(layers_of_27b)                                                                 \
    {"query_pre_attn_scalar", "($block_count == " layers_of_27b " ? null : $attention.key_length)"      \
                              " ?? $embedding_length / $attention.head_count"}
#define NEEDS_CAP(value) value " ?? refuse('llama.cpp always caps its logits')"

static const ldr_value second_to_gguf[] = {
    TO_GGUF("gemma2"), SHARED_TO_GGUF("46"),
    {"attn_logit_softcapping:f32",  NEEDS_CAP("attention_softcap")},
    {"final_logit_softcapping:f32", NEEDS_CAP("logit_softcap")},
    {"_window", "!!window == (layer % 2 == 0) || refuse('llama.cpp has a window in every second layer')"},
    {"_tied",   "tied || refuse('it has a head of its own, and llama.cpp always ties it')"},
};
static const ldr_value second_from_gguf[] = {
    FROM_GGUF(GGUF_IS("gemma2"), "gemma2", "Gemma2"), SHARED_FROM_GGUF("46"),
    {"sliding_window",              GGUF_WINDOW},
    {"attn_logit_softcapping:f32",  "$attn_logit_softcapping"},
    {"final_logit_softcapping:f32", "$final_logit_softcapping"},
};

#define PERIOD "(find($layer_types, 'full_attention') + 1 ?? $sliding_window_pattern ?? 6)"
static const ldr_value third_to_gguf[] = {
    TO_GGUF("gemma3"), SHARED_TO_GGUF("62"),
    {"attention.sliding_window_pattern", PERIOD},
    {"rope.freq_base_swa:f32",      "$rope_parameters.sliding_attention.rope_theta ?? $rope_local_base_freq ?? 10000"},
    {"final_logit_softcapping:f32", "logit_softcap"},
    {"_window", "!!window == ((layer + 1) % " PERIOD " != 0) || refuse('its sliding layers follow no period')"},
    {"_local",  "!window || !rope_scaling || refuse('llama.cpp does not scale the rope of sliding layers')"},
};
static const ldr_value third_from_gguf[] = {
    FROM_GGUF(GGUF_IS("gemma3"), "gemma3_text", "Gemma3"), SHARED_FROM_GGUF("62"),
    {"sliding_window",              GGUF_WINDOW},
    {"sliding_window_pattern",      "$attention.sliding_window ? $attention.sliding_window_pattern ?? 6 : 1"},
    {"rope_local_base_freq:f32",    "$rope.freq_base_swa ?? 10000"},
    {"final_logit_softcapping:f32", "$final_logit_softcapping ? $final_logit_softcapping : null"},
};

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
     .defaults = "attn_logit_softcapping: 50, final_logit_softcapping: 30",
     .layouts = LDR_TABLE(layouts), GGUF(second)},
    {"gemma3_text", "$model_type == 'gemma3_text'", &gemma2,
     .defaults = "vocab_size: 262208, max_position_embeddings: 131072, rope_theta: 1e6",
     .uses = LDR_TABLE(third_uses), .values = LDR_TABLE(third_values), .layer_values = LDR_TABLE(third_layer_values),
     .layouts = LDR_TABLE(layouts), GGUF(third)},
    {"gemma3", "$model_type == 'gemma3'", &families[2], UNDER_LANGUAGE_MODEL, .text_config = "text_config",
     .example = "text_config: {" TINY "}, vision_config: {vision_use_head: false," TINY_CLIP "}",
     .uses = LDR_TABLE(wrapper_uses), .values = LDR_TABLE(wrapper_values), .skipped = LDR_TABLE(clip_buffers),
     .layouts = LDR_TABLE(clip_layouts), .to_gguf = LDR_TABLE(third_to_gguf)},
};
/* clang-format on */

LDR_LINEAGE("gemma", "Gemma 1, 2 and 3", families);
