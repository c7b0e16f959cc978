/* Llama 4, with and without its tower. */
#include "common.h"

/* clang-format off */
static const ldr_value values[] = {
    {"ffn",                 "$intermediate_size_mlp"},
    {"expert_ffn",          "$intermediate_size"},
    {"shared_ffn",          "expert_ffn"},
    {"rotary_pairing",      "'adjacent'"},
    {"qk_norm",             "$use_qk_norm ? 'weightless' : null"},
    {"router_scores",       "'sigmoid'"},
    {"router_normalises",   "false"},
    {"router_weighs_input", "true"},
    {"temperature_scale",   "$attn_temperature_tuning ? $attn_scale : null"},
    {"temperature_floor",   "$attn_temperature_tuning ? $floor_scale : null"},
    /* Under compressed-tensors, transformers makes a module of each expert. */
    {"_fp8_experts_apart",  "true"},
};
static const ldr_value layer_values[] = {
    {"sparse",     "$moe_layers ? find($moe_layers, layer) != null : (layer + 1) % $interleave_moe_layer_step == 0"},
    {"_rotates",   "$no_rope_layers[layer] ?? (layer + 1) % $no_rope_layer_interval"},
    {"rotary_dim", "_rotates ? rotary_dim : 0"},
    {"qk_norm",    "_rotates ? qk_norm : null"},
    {"temperature_scale", "_rotates ? null : temperature_scale"},
    {"chunk",      "($layer_types ? $layer_types[layer] == 'chunked_attention' : _rotates) ? $attention_chunk_size : null"},
};
static const ldr_use uses[] = {
    {&ldr_mlp,             LDR_LAYER "feed_forward",         .when = "!sparse"},
    {&ldr_router,          LDR_LAYER "feed_forward.router",  .when = "sparse"},
    {&ldr_stacked_experts, LDR_LAYER "feed_forward.experts", .when = "sparse", .flags = LDR_WEIGHT_TRANSPOSED},
    SHARED_EXPERT("feed_forward.shared_expert", "sparse"),
};

/* vLLM rotates halves. */
static const ldr_value layouts[] = {
    {"vllm", "tensors: [{name: '{parent}.qkv_proj', roles: ['attn.q:unpaired', 'attn.k:unpaired', 'attn.v']}]"}};

static const ldr_value tower_values[] = {
    {"_tower",     "$.vision_config.hidden_size ?? 768"},
    {"_tower_ffn", "$.vision_config.intermediate_size ?? 5632"},
    {"_patch",     "$.vision_config.patch_size ?? 14"},
    {"_across",    "floor(($.vision_config.image_size ?? 448) / _patch)"},
    {"_adapted",   "$.vision_config.projector_output_dim ?? 4096"},
};
static const ldr_value tower_indices[] = {{"block", "$.vision_config.num_hidden_layers ?? 34"}};
static const ldr_block_weight tower_weights[] = {
    {"class",     "class_embedding{}",          "_tower"},
    {"positions", "positional_embedding_vlm{}", "_across * _across + 1, _tower"},
    TOWER_LINEAR("patches", "patch_embedding.linear", "_tower, ($.vision_config.num_channels ?? 3) * _patch * _patch"),
    TOWER_NORM("first_norm", "layernorm_pre", BIASED),
    TOWER_NORM("final_norm", "layernorm_post", BIASED),
    TOWER_LINEAR("adapter.up", "vision_adapter.mlp.fc1", "$.vision_config.projector_input_dim ?? 4096, _tower_ffn"),
    TOWER_LINEAR("adapter.down", "vision_adapter.mlp.fc2", "_adapted, _adapted"),
};
static const ldr_block_weight tower_layer_weights[] = {
    TOWER_NORM("attn_norm", "input_layernorm", BIASED),
    TOWER_LINEAR("attn.q", "self_attn.q_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.k", "self_attn.k_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.v", "self_attn.v_proj", "_tower, _tower", BIASED),
    TOWER_LINEAR("attn.out", "self_attn.o_proj", "_tower, _tower", BIASED),
    TOWER_NORM("ffn_norm", "post_attention_layernorm", BIASED),
    TOWER_LINEAR("ffn.up", "mlp.fc1", "_tower_ffn, _tower", BIASED),
    TOWER_LINEAR("ffn.down", "mlp.fc2", "_tower, _tower_ffn", BIASED),
};
static const ldr_family_block tower = {
    "vision", "Module", LDR_TABLE(tower_weights), LDR_TABLE(tower_values), .indices = LDR_TABLE(tower_indices)};
static const ldr_family_block tower_layer = {TOWER_LAYER, "Module", LDR_TABLE(tower_layer_weights)};

static const ldr_use wrapper_uses[] = {
    {&tower,       "vision_model"},
    {&tower_layer, "vision_model.model.layers.{block}"},
    {&ldr_linear,  "multi_modal_projector.linear_1", .as = "projector",
     .with = "outputs=hidden inputs=$.vision_config.vision_output_dim??7680 bias=false"},
};

#define TINY_TEXT TINY "intermediate_size_mlp: 28, num_local_experts: 5, interleave_moe_layer_step: 2"

static const ldr_family families[] = {
    {"llama4_text", "$model_type == 'llama4_text'", &ldr_decoder,
     .defaults = SIZES(202048, 5120, 8192, 48, 40, 131072) "num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5,"
                 "rope_theta: 5e5, intermediate_size_mlp: 16384, num_local_experts: 16, num_experts_per_tok: 1,"
                 "interleave_moe_layer_step: 1, use_qk_norm: true, no_rope_layer_interval: 4,"
                 "attention_chunk_size: 8192, attn_temperature_tuning: true, floor_scale: 8192, attn_scale: 0.1",
     .example = TINY_TEXT, .uses = LDR_TABLE(uses), .values = LDR_TABLE(values),
     .layer_values = LDR_TABLE(layer_values), .layouts = LDR_TABLE(layouts)},
    {"llama4", "$model_type == 'llama4'", &families[0], UNDER_LANGUAGE_MODEL, .text_config = "text_config",
     .example = "text_config: {" TINY_TEXT "}, vision_config: {hidden_size: 6, intermediate_size: 24, image_size: 8,"
                "patch_size: 2, num_hidden_layers: 2, projector_input_dim: 10, projector_output_dim: 10, vision_output_dim: 10}",
     .uses = LDR_TABLE(wrapper_uses)},
};
/* clang-format on */

LDR_LINEAGE("llama4", "Llama 4", families);
