/* GPT-2. Its matrices are stored [in, out], one of them holds q, k and v side by side, and it has
 * a position embedding, which the fused layout gains as a tensor of this plugin's own. */
#include <loader/plugin.h>

#include <stddef.h>

static const ldr_value values[] = {
    {"layers", "$n_layer"},
    {"hidden", "$n_embd"},
    {"heads", "$n_head"},
    {"kv_heads", "heads"},
    {"head_dim", "hidden / heads"},
    {"ffn", "$n_inner ?? 4 * hidden"},
    {"vocab", "$vocab_size"},
    {"positions", "$n_positions ?? 1024"},
    {"tied", "$tie_word_embeddings ?? true"},
    {"norm", "'layer'"},
    {"norm_eps", "$layer_norm_epsilon ?? 1e-5"},
    {"residual", "'sequential'"},
    {"activation", "$activation_function ?? 'gelu_new'"},
    {"rotary_dim", "0"},
};

#define FUSED(name) "layers.{layer}." name
#define STORED(name) "transformer.h.{layer}." name

/* Both the checkpoint and the fused layout hold a matrix as [in, out]. */
#define IN_OUT (LDR_PART_SOURCE_TRANSPOSED | LDR_PART_TARGET_TRANSPOSED)

/* clang-format off */
#define VECTOR(fused, stored, ...) {.target = fused, .source = stored, .rows = "hidden", __VA_ARGS__}
#define NORM(fused, stored, ...) \
    VECTOR(fused ".weight", stored ".weight", __VA_ARGS__), \
    VECTOR(fused ".bias", stored ".bias", __VA_ARGS__)

/* Each of q, k and v is a part of its own, so that each is split by heads. */
#define QKV_WEIGHT \
    VECTOR(FUSED("attn.qkv.weight"), STORED("attn.c_attn.weight"), .columns = "hidden", \
           .groups = "heads", .split = LDR_SPLIT_ROWS, .flags = IN_OUT)
#define QKV_BIAS \
    VECTOR(FUSED("attn.qkv.bias"), STORED("attn.c_attn.bias"), \
           .groups = "heads", .split = LDR_SPLIT_ROWS)

static const ldr_part parts[] = {
    {.target = "embedding", .source = "transformer.wte.weight",
     .rows = "vocab", .columns = "hidden", .split = LDR_SPLIT_PADDED},
    {.target = "position_embedding", .source = "transformer.wpe.weight",
     .rows = "positions", .columns = "hidden"},

    NORM(FUSED("attn_norm"), STORED("ln_1")),
    QKV_WEIGHT, QKV_WEIGHT, QKV_WEIGHT,
    QKV_BIAS, QKV_BIAS, QKV_BIAS,
    {.target = FUSED("attn.out.weight"), .source = STORED("attn.c_proj.weight"),
     .rows = "hidden", .columns = "hidden", .groups = "heads",
     .split = LDR_SPLIT_COLUMNS, .flags = IN_OUT},
    VECTOR(FUSED("attn.out.bias"), STORED("attn.c_proj.bias")),

    NORM(FUSED("ffn_norm"), STORED("ln_2")),
    {.target = FUSED("ffn.up.weight"), .source = STORED("mlp.c_fc.weight"),
     .rows = "ffn", .columns = "hidden", .split = LDR_SPLIT_ROWS, .flags = IN_OUT},
    {.target = FUSED("ffn.up.bias"), .source = STORED("mlp.c_fc.bias"),
     .rows = "ffn", .split = LDR_SPLIT_ROWS},
    {.target = FUSED("ffn.down.weight"), .source = STORED("mlp.c_proj.weight"),
     .rows = "hidden", .columns = "ffn", .split = LDR_SPLIT_COLUMNS, .flags = IN_OUT},
    VECTOR(FUSED("ffn.down.bias"), STORED("mlp.c_proj.bias")),

    NORM("final_norm", "transformer.ln_f", .flags = LDR_PART_LAST_STAGE),
    {.target = "lm_head", .source = "lm_head.weight", .rows = "vocab", .columns = "hidden",
     .split = LDR_SPLIT_PADDED, .flags = LDR_PART_LAST_STAGE},
};

#define MODULE(path, class, in, out) \
    {.name = (path), .type = (class), .width_in = (in), .width_out = (out)}
/* clang-format on */

static const ldr_module modules[] = {
    MODULE("transformer", "GPT2Model", "0", "hidden"),
    MODULE("transformer.wte", "Embedding", "0", "hidden"),
    MODULE("transformer.wpe", "Embedding", "0", "hidden"),
    MODULE("transformer.h", "ModuleList", NULL, NULL),
    MODULE("transformer.h.{layer}", "GPT2Block", "hidden", "hidden"),
    MODULE(STORED("ln_1"), "LayerNorm", "hidden", "hidden"),
    MODULE(STORED("attn"), "GPT2Attention", "hidden", "hidden"),
    MODULE(STORED("attn.c_attn"), "Conv1D", "hidden", "3 * hidden"),
    MODULE(STORED("attn.c_proj"), "Conv1D", "hidden", "hidden"),
    MODULE(STORED("ln_2"), "LayerNorm", "hidden", "hidden"),
    MODULE(STORED("mlp"), "GPT2MLP", "hidden", "hidden"),
    MODULE(STORED("mlp.c_fc"), "Conv1D", "hidden", "ffn"),
    MODULE(STORED("mlp.c_proj"), "Conv1D", "ffn", "hidden"),
    MODULE("transformer.ln_f", "LayerNorm", "hidden", "hidden"),
    MODULE("lm_head", "Linear", "hidden", "vocab"),
};

/* The causal mask, which older checkpoints store. */
static const ldr_buffer buffers[] = {{"attn.bias"}, {"attn.masked_bias"}};

static const ldr_variant variants[] = {{
    .name = "gpt2",
    .claims = "$model_type == 'gpt2'",
    .base_prefix = "transformer.",
    .values = LDR_TABLE(values),
    .parts = LDR_TABLE(parts),
    .modules = LDR_TABLE(modules),
    .buffers = LDR_TABLE(buffers),
}};

LDR_PLUGIN("gpt2", "GPT-2 and DistilGPT2", variants);
