/* Gemma 4, whose layers differ in their heads, may reuse an earlier layer's keys and values, and
 * may have experts beside the MLP and an embedding of their own. */
#include "gemma.h"

/* clang-format off */
static const ldr_value values[] = {
    {"norm_offset",       "0"},
    {"attention_scale",   "1"},
    {"attention_softcap", "null"},
    {"_both_ways",        "$use_bidirectional_attention == 'all'"},
    {"causal",            "!_both_ways && $is_causal != false"},
    {"sliding_window",    "_both_ways ? floor($sliding_window / 2) + 1 : $sliding_window"},
    {"qk_norm",           "'head'"},
    {"value_norm",        "true"},
    {"layer_input",       "$hidden_size_per_layer_input"},
    {"experts",           "$enable_moe_block ? $num_experts : 0"},
    {"experts_per_token", "$top_k_experts"},
    {"_first_reuser",     "layers - $num_kv_shared_layers"},
    {"_warning_layers",   "null"},
    {"_warning_scaling",  "length($rope_scaling) ? 'rope_scaling is used here for the full layers, but transformers"
                          " takes it in place of all rope_parameters. State those alone' : null"},
    FULL_ROPE,
};
static const ldr_value layer_values[] = {
    {"_slides",        "layer < layers - 1 && ($layer_types ? $layer_types[layer] == 'sliding_attention' : (layer + 1) % 6)"},
    {"_own",           "$per_layer_config[layer]"},
    {"_older_full",    "!$per_layer_config && !_slides"},
    {"head_dim",       "_own.head_dim ?? (_older_full ? $global_head_dim ?? 512 : head_dim)"},
    {"kv_heads",       "_own.num_key_value_heads ?? (_older_full && $attention_k_eq_v ? $num_global_key_value_heads : null)"
                       " ?? kv_heads"},
    {"rotary_dim",     "head_dim"},
    {"reuses_cache",   "layer >= _first_reuser"},
    {"values_are_keys", "$attention_k_eq_v && !_slides"},
    {"ffn",            "reuses_cache && $use_double_wide_mlp ? 2 * ffn : ffn"},
    {"_cache_heads",   "reuses_cache ? 0 : kv_heads"},
    SLIDING_ROPE("10000"),
};

static const ldr_block_weight attention_weights[] = {
    {"q",      "q_proj", "heads * head_dim, hidden",    LDR_SPLIT_ROWS,    LDR_WEIGHT_LINEAR, "heads",    "_qkv_bias"},
    {"k",      "k_proj", "kv_heads * head_dim, hidden", LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias", "!reuses_cache"},
    {"v",      "v_proj", "kv_heads * head_dim, hidden", LDR_SPLIT_SHARED,  LDR_WEIGHT_LINEAR, "kv_heads", "_qkv_bias",
     "!reuses_cache && !values_are_keys"},
    {"out",    "o_proj", "hidden, heads * head_dim",    LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "heads",    "_out_bias"},
    {"norm.q", "q_norm", "head_dim", .groups = "1"},
    {"norm.k", "k_norm", "head_dim", .groups = "1", .when = "!reuses_cache"},
};
static const ldr_family_block attention = {
    "attn", "Attention", LDR_TABLE(attention_weights), LDR_TABLE(ldr_attention_values),
    LDR_TABLE(ldr_attention_layer_values)};

static const ldr_block_weight layer_input_weights[] = {
    {"gate", "per_layer_input_gate",      "layer_input, hidden", .flags = LDR_WEIGHT_LINEAR},
    {"out",  "per_layer_projection",      "hidden, layer_input", .flags = LDR_WEIGHT_LINEAR},
    {"norm", "post_per_layer_input_norm", "hidden"},
};
static const ldr_block_weight layer_embedding_weights[] = {
    {"table",      "embed_tokens_per_layer",     "$vocab_size_per_layer_input, layers * layer_input", LDR_SPLIT_PADDED},
    {"projection", "per_layer_model_projection", "layers * layer_input, hidden", .flags = LDR_WEIGHT_LINEAR},
    {"norm",       "per_layer_projection_norm",  "layer_input"},
};
static const ldr_block_weight expert_norm_weights[] = {
    {"router.input_scale",  "router.scale{}",               "hidden"},
    {"router.expert_scale", "router.per_expert_scale{}",    "experts"},
    {"dense_out_norm",      "post_feedforward_layernorm_1", "hidden"},
    {"experts_norm",        "pre_feedforward_layernorm_2",  "hidden"},
    {"experts_out_norm",    "post_feedforward_layernorm_2", "hidden"},
};
static const ldr_family_block layer_input = {"layer_input", "Layer", LDR_TABLE(layer_input_weights)};
static const ldr_family_block layer_embedding = {"layer_embedding", "Module", LDR_TABLE(layer_embedding_weights)};
static const ldr_family_block expert_norms = {"", "Router", LDR_TABLE(expert_norm_weights)};

static const ldr_use uses[] = {
    {&layer_embedding,     "model",                    .when = "layer_input"},
    {&attention,           LDR_LAYER "self_attn"},
    {&ldr_router,          LDR_LAYER "router.proj",    .when = "experts"},
    {&ldr_stacked_experts, LDR_LAYER "experts",        .when = "experts"},
    {&expert_norms,        "model.layers.{layer}",     .when = "experts"},
    {&layer_input,         "model.layers.{layer}",     .when = "layer_input"},
    {&ldr_parameter,       LDR_LAYER "layer_scalar{}", .as = "layer_scale", .with = "shape=1 bias=false", .flags = LDR_WEIGHT_BUFFER},
};

#define REUSED(name) {"layers.{layer}.self_attn." name ".weight", "layer >= _first_reuser"}
static const ldr_skip skipped[] = {REUSED("k_proj"), REUSED("v_proj"), REUSED("k_norm"), REUSED("v_norm")};

static const ldr_value layouts[] = {{"vllm", "tensors: [{roles: ['layer_embedding.table'], pad: 64}]"}};

/* ---- The vision tower ---- */

static const ldr_value tower_values[] = {
    {"_tower",      "$.vision_config.hidden_size ?? 768"},
    {"_tower_ffn",  "$.vision_config.intermediate_size ?? 3072"},
    {"_tower_head", "$.vision_config.head_dim ?? 64"},
    {"_tower_q",    "_tower_head * ($.vision_config.num_attention_heads ?? 12)"},
    {"_tower_kv",   "_tower_head * ($.vision_config.num_key_value_heads ?? 12)"},
    {"_patch",      "$.vision_config.patch_size ?? 16"},
    {"_clipped",    "$.vision_config.use_clipped_linears"},
};
static const ldr_value tower_indices[] = {{"block", "$.vision_config.num_hidden_layers ?? 16"}};
static const ldr_block_weight tower_weights[] = {
    TOWER_LINEAR("patches", "patch_embedder.input_proj", "_tower, 3 * _patch * _patch"),
    {"positions", "patch_embedder.position_embedding_table{}", "2, $.vision_config.position_embedding_size ?? 10240, _tower"},
    {"shift", "std_bias{}",  "_tower", .flags = LDR_WEIGHT_BUFFER, .when = "$.vision_config.standardize"},
    {"scale", "std_scale{}", "_tower", .flags = LDR_WEIGHT_BUFFER, .when = "$.vision_config.standardize"},
};

#define LIMIT(role, stored, name) {role "." name, stored "." name "{}", "", .flags = LDR_WEIGHT_BUFFER, .when = "_clipped"}
#define CLIPPED(role, stored, shape)                                          \
    TOWER_LINEAR(role, stored ".linear", shape),                              \
    LIMIT(role, stored, "input_min"),  LIMIT(role, stored, "input_max"),      \
    LIMIT(role, stored, "output_min"), LIMIT(role, stored, "output_max")

static const ldr_block_weight tower_layer_weights[] = {
    TOWER_NORM("attn_norm", "input_layernorm"),
    CLIPPED("attn.q", "self_attn.q_proj", "_tower_q, _tower"),
    CLIPPED("attn.k", "self_attn.k_proj", "_tower_kv, _tower"),
    CLIPPED("attn.v", "self_attn.v_proj", "_tower_kv, _tower"),
    CLIPPED("attn.out", "self_attn.o_proj", "_tower, _tower_q"),
    {"attn.norm.q", "self_attn.q_norm", "_tower_head"},
    {"attn.norm.k", "self_attn.k_norm", "_tower_head"},
    TOWER_NORM("attn_out_norm", "post_attention_layernorm"),
    TOWER_NORM("ffn_norm", "pre_feedforward_layernorm"),
    CLIPPED("ffn.gate", "mlp.gate_proj", "_tower_ffn, _tower"),
    CLIPPED("ffn.up", "mlp.up_proj", "_tower_ffn, _tower"),
    CLIPPED("ffn.down", "mlp.down_proj", "_tower, _tower_ffn"),
    TOWER_NORM("ffn_out_norm", "post_feedforward_layernorm"),
};
static const ldr_family_block tower = {
    "vision", "Module", LDR_TABLE(tower_weights), LDR_TABLE(tower_values), .indices = LDR_TABLE(tower_indices)};
static const ldr_family_block tower_layer = {TOWER_LAYER, "Module", LDR_TABLE(tower_layer_weights)};

/* ---- The audio tower ---- */

static const ldr_value audio_values[] = {
    {"_audio",         "$.audio_config.hidden_size ?? 1024"},
    {"_audio_out",     "$.audio_config.output_proj_dims ?? 1536"},
    {"_first_filters", "$.audio_config.subsampling_conv_channels[0] ?? 128"},
    {"_last_filters",  "$.audio_config.subsampling_conv_channels[1] ?? 32"},
    {"_audio_clipped", "$.audio_config.use_clipped_linears ?? true"},
};
static const ldr_value audio_indices[] = {{"audio_block", "$.audio_config.num_hidden_layers ?? 12"}};

#define SUBSAMPLE "subsample_conv_projection."
static const ldr_block_weight audio_weights[] = {
    {"first_conv", SUBSAMPLE "layer0.conv", "_first_filters, 1, 3, 3"},
    {"first_norm", SUBSAMPLE "layer0.norm", "_first_filters"},
    {"last_conv",  SUBSAMPLE "layer1.conv", "_last_filters, _first_filters, 3, 3"},
    {"last_norm",  SUBSAMPLE "layer1.norm", "_last_filters"},
    TOWER_LINEAR("in", SUBSAMPLE "input_proj_linear", "_audio, floor(_first_filters / 4) * _last_filters"),
    TOWER_LINEAR("out", "output_proj", "_audio_out, _audio", BIASED),
};

#define AUDIO_FFN(role, stored)                                            \
    {role "_norm", stored ".pre_layer_norm", "_audio"},                    \
    CLIPPED(role ".up", stored ".ffw_layer_1", "4 * _audio, _audio"),      \
    CLIPPED(role ".down", stored ".ffw_layer_2", "_audio, 4 * _audio"),    \
    {role "_out_norm", stored ".post_layer_norm", "_audio"}

static const ldr_block_weight audio_layer_weights[] = {
    AUDIO_FFN("first_ffn", "feed_forward1"),
    {"attn_norm", "norm_pre_attn", "_audio"},
    CLIPPED("attn.q", "self_attn.q_proj", "_audio, _audio"),
    CLIPPED("attn.k", "self_attn.k_proj", "_audio, _audio"),
    CLIPPED("attn.v", "self_attn.v_proj", "_audio, _audio"),
    CLIPPED("attn.out", "self_attn.post", "_audio, _audio"),
    TOWER_LINEAR("attn.positions", "self_attn.relative_k_proj", "_audio, _audio"),
    {"attn.scale", "self_attn.per_dim_scale{}", "_audio / ($.audio_config.num_attention_heads ?? 8)"},
    {"attn_out_norm", "norm_post_attn", "_audio"},
    {"conv_norm", "lconv1d.pre_layer_norm", "_audio"},
    CLIPPED("conv.in", "lconv1d.linear_start", "2 * _audio, _audio"),
    {"conv.kernel", "lconv1d.depthwise_conv1d", "_audio, 1, $.audio_config.conv_kernel_size ?? 5"},
    {"conv.norm", "lconv1d.conv_norm", "_audio"},
    CLIPPED("conv.out", "lconv1d.linear_end", "_audio, _audio"),
    AUDIO_FFN("last_ffn", "feed_forward2"),
    {"out_norm", "norm_out", "_audio"},
};
static const ldr_family_block audio = {
    "audio", "Module", LDR_TABLE(audio_weights), LDR_TABLE(audio_values), .indices = LDR_TABLE(audio_indices)};
static const ldr_family_block audio_layer = {"audio.layers.{audio_block}", "Module", LDR_TABLE(audio_layer_weights)};

static const ldr_use wrapper_uses[] = {
    {&tower,       "model.vision_tower",                        .when = "$.vision_config"},
    {&tower_layer, "model.vision_tower.encoder.layers.{block}", .when = "$.vision_config"},
    {&ldr_linear,  "model.embed_vision.embedding_projection",   .when = "$.vision_config", .as = "projector",
     .with = "outputs=hidden inputs=_tower bias=false"},
    {&audio,       "model.audio_tower",                         .when = "$.audio_config"},
    {&audio_layer, "model.audio_tower.layers.{audio_block}",    .when = "$.audio_config", .with = "_clipped=_audio_clipped"},
    {&ldr_linear,  "model.embed_audio.embedding_projection",    .when = "$.audio_config", .as = "audio.projector",
     .with = "outputs=hidden inputs=_audio_out bias=false"},
};
static const ldr_value wrapper_values[] = {{"tied", "$.tie_word_embeddings ?? true"}};

#define TINY_TEXT TINY "global_head_dim: 12, hidden_size_per_layer_input: 6, vocab_size_per_layer_input: 31"

static const ldr_family families[] = {
    {"gemma4_text", "$model_type == 'gemma4_text'", &gemma2,
     .defaults = SIZES(262144, 2304, 9216, 30, 8, 131072) "sliding_window: 512, num_kv_shared_layers: 0,"
                 "hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, rope_theta: 1e6,"
                 "rope_parameters: {full_attention: {rope_type: 'proportional', partial_rotary_factor: 0.25, rope_theta: 1e6}}",
     .example = "[{" TINY_TEXT "}, {num_kv_shared_layers: 1, use_double_wide_mlp: true},"
                "{attention_k_eq_v: true, num_global_key_value_heads: 1, enable_moe_block: true, num_experts: 5,"
                " moe_intermediate_size: 10, hidden_size_per_layer_input: 0}]",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values), .layer_values = LDR_TABLE(layer_values),
     .skipped = LDR_TABLE(skipped), .layouts = LDR_TABLE(layouts)},
    {"gemma4", "$model_type == 'gemma4'", &families[0], "model=model.language_model", .text_config = "text_config",
     .example = "text_config: {" TINY_TEXT "}, vision_config: {hidden_size: 6, intermediate_size: 10, head_dim: 2,"
                "num_hidden_layers: 2, patch_size: 2, position_embedding_size: 3, use_clipped_linears: true},"
                "audio_config: {hidden_size: 8, num_hidden_layers: 1, subsampling_conv_channels: [4, 2], output_proj_dims: 10}",
     .uses = LDR_TABLE(wrapper_uses), .values = LDR_TABLE(wrapper_values)},
};
/* clang-format on */

LDR_LINEAGE("gemma4", "Gemma 4", families);
