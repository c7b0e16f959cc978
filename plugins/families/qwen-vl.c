/* Qwen2.5-VL and Qwen3-VL, dense and with experts. */
#include "qwen_tower.h"

/* clang-format off */

/* ---- Qwen2.5-VL ---- */

static const ldr_value older_values[] = {
    {"tied",         "$.tie_word_embeddings || $tie_word_embeddings"},
    {"_rope_type",   "_rope.rope_type ?? _rope.type ?? 'default'"},
    {"rope_scaling", "_rope_type == 'default' || _rope_type == 'mrope' ? null : _rope"},
    QWEN_TOWER_SIZES(3584, 3420, 14),
};
static const ldr_value older_indices[] = {{"block", "$.vision_config.depth ?? 32"}};
static const ldr_block_weight older_layer_weights[] = {
    TOWER_NORM("attn_norm", "norm1"),
    QWEN_TOWER_ATTENTION,
    TOWER_NORM("ffn_norm", "norm2"),
    TOWER_LINEAR("ffn.gate", "mlp.gate_proj", "_tower_ffn, _tower", BIASED),
    TOWER_LINEAR("ffn.up", "mlp.up_proj", "_tower_ffn, _tower", BIASED),
    TOWER_LINEAR("ffn.down", "mlp.down_proj", "_tower, _tower_ffn", BIASED),
};
static const ldr_block_weight older_end_weights[] = {
    {"vision.patches", "patch_embed.proj", QWEN_PATCHES},
    TOWER_NORM("projector.norm", "merger.ln_q"),
    TOWER_LINEAR("projector.up", "merger.mlp.0", "_merged, _merged", BIASED),
    TOWER_LINEAR("projector.down", "merger.mlp.2", "_tower_out, _merged", BIASED),
};
static const ldr_family_block older_layer = {TOWER_LAYER, "Module", LDR_TABLE(older_layer_weights)};
static const ldr_family_block older_ends = {"", "Module", LDR_TABLE(older_end_weights)};
static const ldr_use older_uses[] = {{&older_ends, "visual"}, {&older_layer, "visual.blocks.{block}"}};
static const ldr_value older_layouts[] = {{"transformers", "rename: 'model=model.language_model visual=model.visual'"}};

/* ---- Qwen3-VL ---- */

static const ldr_value values[] = {{"tied", "$.tie_word_embeddings"}, {"sliding_window", "null"}};
static const ldr_value indices[] = {
    {"merger", "$.vision_config.deepstack_visual_indexes ? length($.vision_config.deepstack_visual_indexes) : 3"}};
static const ldr_use uses[] = {
    QWEN_TOWER,
    {&merger, "model.visual.deepstack_merger_list.{merger}", .as = "projector.deep.{merger}", .with = "_tower=_merged"},
};

#define EXPERTS "model.language_model.layers.{layer}.mlp.experts"

/* Experts are published [in, out], and transformers 5 saves them [out, in] under the same names.
 * Of their two tensors, one is never square. */
static const ldr_value moe_layer_values[] = {
    {"_in_out", "hidden == 2 * expert_ffn ? (columns('" EXPERTS ".down_proj') ?? hidden) == hidden"
                " : columns('" EXPERTS ".gate_up_proj') != hidden"},
    QWEN_SPARSE,
};
static const ldr_value moe_values[] = {{"experts", "$num_local_experts ?? $num_experts"}};
static const ldr_use moe_uses[] = {
    {&ldr_mlp,             "model.language_model.layers.{layer}.mlp",      .when = "!sparse"},
    {&ldr_router,          "model.language_model.layers.{layer}.mlp.gate", .when = "sparse"},
    {&ldr_stacked_experts, EXPERTS, .when = "sparse && _in_out", .flags = LDR_WEIGHT_TRANSPOSED},
    {&ldr_stacked_experts, EXPERTS, .when = "sparse && !_in_out"},
};
static const ldr_value moe_layouts[] = {
    {"transformers", "tensors: [{roles: ['experts.gate', 'experts.up']}, {roles: ['experts.down']}]"}};

static const ldr_family families[] = {
    {"qwen2_5_vl", "$model_type == 'qwen2_5_vl'", &qwen2, .text_config = "text_config",
     .defaults = SIZES(152064, 8192, 29568, 80, 64, 32768) "num_key_value_heads: 8, rms_norm_eps: 1e-5,"
                 "rope_theta: 1e6, max_window_layers: 80",
     .example = TINY TINY_TOWER,
     .uses = LDR_TABLE(older_uses), .values = LDR_TABLE(older_values), .indices = LDR_TABLE(older_indices),
     .layouts = LDR_TABLE(older_layouts)},
    {"qwen3_vl", "$model_type == 'qwen3_vl'", &qwen3, "model=model.language_model", .text_config = "text_config",
     .defaults = "max_position_embeddings: 128000, rope_theta: 5e5",
     .example = "text_config: {" TINY "}," TINY_TOWER,
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .indices = LDR_TABLE(indices)},
    {"qwen3_vl_moe", "$model_type == 'qwen3_vl_moe'", &families[1],
     .defaults = SIZES(151936, 2048, 5632, 24, 16, 128000) "num_key_value_heads: 16, head_dim: null,"
                 "num_experts: 60, num_experts_per_tok: 4, moe_intermediate_size: 1408",
     .example = "text_config: {" TINY TINY_EXPERTS "}," TINY_TOWER,
     .uses = LDR_TABLE(moe_uses), .values = LDR_TABLE(moe_values), .layer_values = LDR_TABLE(moe_layer_values),
     .layouts = LDR_TABLE(moe_layouts)},
};
/* clang-format on */

LDR_LINEAGE("qwen-vl", "Qwen2.5-VL and Qwen3-VL", families);
