/* An invented family that uses every flag, split, table, field and function of plugin.h. */
#include <loader/plugin.h>

#define FUSED "layers.{layer}."
#define BLOCK "net.blocks.{layer}."
#define Q_WIDTH "heads * head_dim"
#define KV_WIDTH "kv_heads * head_dim"
#define TO LDR_PART_TARGET_TRANSPOSED
#define FROM LDR_PART_SOURCE_TRANSPOSED
#define PER_GROUP LDR_PART_INTERLEAVED
#define LAST LDR_PART_LAST_STAGE
#define KEPT LDR_PART_NEVER_CAST

/* clang-format off */
static const ldr_value values[] = {
    {"_foreign",       "$model_type == null"},
    {"layers",         "$depth"},
    {"hidden",         "$sizes.width"},
    {"heads",          "$sizes.heads"},
    {"kv_heads",       "$sizes.groups ?? heads"},
    {"head_dim",       "sqrt(16)"},
    {"ffn",            "4 * ceil(floor(hidden * 1.75) / 4)"},
    {"vocab",          "$words ?? rows('tokens')"},
    {"tied",           "!_foreign"},
    {"norm",           "has('net.blocks.0.norm.bias') ? 'layer' : 'rms'"},
    {"_shifted",       "norm != 'rms'"},
    {"norm_eps",       "$epsilon ?? 1e-5"},
    {"taps.count",     "layers - 1"},
    {"taps.absent",    "$absent + 1"},
    {"taps.widths.0",  "hidden / 2"},
    {"taps.widths.1",  "layers >= 3 && heads <= 4 || false ? hidden % 4 : 0"},
};

static const ldr_value indices[] = {{"tap", "layers - 1"}};

static const ldr_part parts[] = {
    /* target                  source                     rows       columns   groups      when              split */
    {"embedding",              "net.words.weight",        "vocab",   "hidden", 0,          0,                LDR_SPLIT_PADDED,  0},
    {"word_classes",           "net.words.classes",       "vocab",   0,        0,          0,                LDR_SPLIT_PADDED,  KEPT},
    {FUSED "attn_norm.weight", BLOCK "norm.weight",       "hidden",  0,        0,          0,                LDR_SPLIT_NONE,    0},
    {FUSED "attn_norm.bias",   BLOCK "norm.bias",         "hidden",  0,        0,          "_shifted",       LDR_SPLIT_NONE,    0},
    {FUSED "attn.qkv.weight",  BLOCK "qkv.weight",        Q_WIDTH,   "hidden", "heads",    0,                LDR_SPLIT_ROWS,    TO | PER_GROUP},
    {FUSED "attn.qkv.weight",  BLOCK "qkv.weight",        KV_WIDTH,  "hidden", "kv_heads", 0,                LDR_SPLIT_SHARED,  TO | PER_GROUP},
    {FUSED "attn.qkv.weight",  BLOCK "qkv.weight",        KV_WIDTH,  "hidden", "kv_heads", 0,                LDR_SPLIT_SHARED,  TO | PER_GROUP},
    {FUSED "attn.qkv.bias",    BLOCK "qkv.q_bias",        Q_WIDTH,   0,        "heads",    0,                LDR_SPLIT_ROWS,    0},
    {FUSED "attn.qkv.bias",    0,                         KV_WIDTH,  0,        "kv_heads", 0,                LDR_SPLIT_SHARED,  0},
    {FUSED "attn.qkv.bias",    BLOCK "qkv.v_bias",        KV_WIDTH,  0,        "kv_heads", 0,                LDR_SPLIT_SHARED,  0},
    {FUSED "attn.out.weight",  BLOCK "out.weight",        "hidden",  Q_WIDTH,  "heads",    0,                LDR_SPLIT_COLUMNS, TO | FROM},
    {FUSED "attn.out.bias",    0,                         "hidden",  0,        0,          0,                LDR_SPLIT_NONE,    0},
    {FUSED "attn.sinks",       BLOCK "sinks",             "heads",   0,        0,          0,                LDR_SPLIT_ROWS,    KEPT},
    {FUSED "attn.probe",       BLOCK "probe.weight",      Q_WIDTH,   "hidden", "heads",    0,                LDR_SPLIT_ROWS,    0},
    {FUSED "mixer",            BLOCK "mixer.weight",      "ffn",     "2",      0,          "layer % 2 == 0", LDR_SPLIT_ROWS,    FROM},
    {FUSED "taps.{tap}",       BLOCK "taps.{tap}.weight", "tap + 2", "ffn",    0,          "tap < layer",    LDR_SPLIT_COLUMNS, 0},
    {FUSED "ffn.gate.weight",  BLOCK "wide.weight",       "ffn",     "hidden", 0,          0,                LDR_SPLIT_ROWS,    TO | FROM},
    {FUSED "ffn.up.weight",    BLOCK "wide.weight",       "ffn",     "hidden", 0,          0,                LDR_SPLIT_ROWS,    TO | FROM},
    {FUSED "ffn.down.weight",  BLOCK "narrow.weight",     "hidden",  "ffn",    0,          0,                LDR_SPLIT_COLUMNS, TO},
    {"final_norm.weight",      "net.norm.weight",         "hidden",  0,        0,          0,                LDR_SPLIT_NONE,    LAST},
    {"lm_head",                "head.weight",             "vocab",   "hidden", 0,          0,                LDR_SPLIT_PADDED,  LAST},
};

static const ldr_module modules[] = {
    {"net",                "Net",        "0",      "hidden",  0,                0},
    {"net.words",          "Embedding",  "0",      "hidden",  0,                0},
    {"net.blocks",         "ModuleList", 0,        0,         0,                0},
    {"net.blocks.{layer}", "Block",      "hidden", "hidden",  0,                0},
    {BLOCK "mixer",        "Conv1D",     "2",      "ffn",     "layer % 2 == 0", 0},
    {BLOCK "taps.{tap}",   "Linear",     "ffn",    "tap + 2", "tap < layer",    0},
    {"net.norm",           "Norm",       "hidden", "hidden",  0,                0},
    {"live_head",          "Linear",     "hidden", "vocab",   0,                "head"},
};

static const ldr_alias aliases[] = {
    {"net.words.weight",        "tokens",                0},
    {BLOCK "probe.weight",      "paired.{layer}",        LDR_ALIAS_PAIRED_ROWS},
    {BLOCK "taps.{tap}.weight", "tap.{tap}.of.{layer}",  0},
};

static const ldr_value changed_config[] = {{"exported", "'yes'"}, {"unset", "null"}};

static const ldr_value whole_config[] = {
    {"architectures.0", "'EveryFlag'"},
    {"model_type",      "'every-flag'"},
    {"depth",           "layers"},
    {"words",           "vocab"},
    {"sizes.width",     "hidden"},
    {"sizes.heads",     "heads"},
    {"sizes.groups",    "kv_heads"},
};
/* clang-format on */

static const ldr_buffer buffers[] = {{"mask"}, {"rotary.table"}};

static const ldr_variant variants[] = {
    {
        .name = "native",
        .claims = "$model_type == 'every-flag'",
        .base_prefix = "net.",
        .flags = LDR_VARIANT_STORES_TIED_HEAD,
        .values = LDR_TABLE(values),
        .parts = LDR_TABLE(parts),
        .modules = LDR_TABLE(modules),
        .buffers = LDR_TABLE(buffers),
        .indices = LDR_TABLE(indices),
        .hf_config = LDR_TABLE(changed_config),
    },
    {
        .name = "foreign",
        .claims = "$depth != null && has('tokens')",
        .flags = LDR_VARIANT_FOREIGN_CONFIG,
        .values = LDR_TABLE(values),
        .parts = LDR_TABLE(parts),
        .modules = LDR_TABLE(modules),
        .buffers = LDR_TABLE(buffers),
        .aliases = LDR_TABLE(aliases),
        .indices = LDR_TABLE(indices),
        .hf_config = LDR_TABLE(whole_config),
    },
};

LDR_PLUGIN("every-flag", "Every flag, split and table of interface 1.0", variants);
