/* A plugin of release 1.0, in which every table and every field has an effect that the test sees.
 * Like the headers that it is built against, it is never edited. */
#include <loader/plugin.h>

static const ldr_value values[] = {
    {"layers", "$depth"}, {"hidden", "$width"}, {"heads", "2"},      {"kv_heads", "heads"},
    {"head_dim", "4"},    {"ffn", "2"},         {"vocab", "$words"}, {"tied", "true"},
};

#define HEADS .rows = "heads * head_dim", .columns = "hidden", .groups = "heads"

static const ldr_part parts[] = {
    {"embedding", "net.words.weight", "vocab", "hidden", .split = LDR_SPLIT_PADDED},
    {"layers.{layer}.pair", "net.{layer}.first.weight", HEADS, .split = LDR_SPLIT_ROWS,
     .flags = LDR_PART_TARGET_TRANSPOSED},
    {"layers.{layer}.pair", "net.{layer}.second.weight", HEADS, .split = LDR_SPLIT_ROWS,
     .flags = LDR_PART_TARGET_TRANSPOSED},
    {"layers.{layer}.gains.{gain}", "net.{layer}.gains.{gain}", "hidden", .when = "gain > 0"},
#ifdef USES_LATER_FIELD
    {"extra", "net.extra", "hidden", .later = {0, 0, 1}},
#endif
    {"lm_head", "head.weight", "vocab", "hidden", .split = LDR_SPLIT_PADDED,
     .flags = LDR_PART_LAST_STAGE},
};

static const ldr_module modules[] = {
    {"net.words", "Words", "0", "hidden", .when = "true"},
    {"net.{layer}", "Block", "hidden", "hidden", .when = "true"},
    {"absent", "Absent", .when = "false"},
    {"live_head", "Head", "hidden", "vocab", .stored = "head"},
};

static const ldr_buffer buffers[] = {{"cache"}, {"mask"}};
static const ldr_alias aliases[] = {
    {"net.words.weight", "tokens", 0},
    {"net.{layer}.second.weight", "paired.{layer}", LDR_ALIAS_PAIRED_ROWS},
};
static const ldr_value indices[] = {{"gain", "2"}};
static const ldr_value hf_config[] = {{"exported", "'yes'"}};

static const ldr_variant variants[] = {
    {"other", "false", .values = LDR_TABLE(values), .parts = LDR_TABLE(parts),
     .indices = LDR_TABLE(indices)},
    {"first", "$model_type == 'frozen'", "net.", 0, LDR_TABLE(values), LDR_TABLE(parts),
     LDR_TABLE(modules), LDR_TABLE(buffers), LDR_TABLE(aliases), LDR_TABLE(indices),
     LDR_TABLE(hf_config)},
};

LDR_PLUGIN("frozen", "The interface as first released", variants);
