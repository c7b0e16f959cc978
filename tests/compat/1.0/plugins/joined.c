/* An invented family in which one side of a part has an index that the other lacks. The parts then
 * follow each other along their rows in one matrix, and each is split on its own. */
#include <loader/plugin.h>

#define FUSED "layers.{layer}."
#define EXPERT "blocks.{layer}.experts.{expert}."
#define LINEAR LDR_PART_TARGET_TRANSPOSED

/* clang-format off */
static const ldr_value values[] = {
    {"layers", "$depth"}, {"hidden", "$width"}, {"heads", "4"},      {"kv_heads", "heads"},
    {"head_dim", "2"},    {"ffn", "$inner"},    {"vocab", "$words"},
};

static const ldr_value indices[] = {{"expert", "$experts"}};

static const ldr_part parts[] = {
    {"embedding",             "words.weight",         "vocab",  "hidden", 0, 0, LDR_SPLIT_PADDED,  0},
    /* These two alternate: the first expert's gate and up, then the second's. */
    {FUSED "experts.gate_up", EXPERT "gate.weight",   "ffn",    "hidden", 0, 0, LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "experts.gate_up", EXPERT "up.weight",     "ffn",    "hidden", 0, 0, LDR_SPLIT_ROWS,    LINEAR},
    {FUSED "experts.down",    EXPERT "down.weight",   "hidden", "ffn",    0, 0, LDR_SPLIT_COLUMNS, 0},
    {FUSED "experts.bias",    EXPERT "down.bias",     "hidden", 0,        0, 0, LDR_SPLIT_NONE,    0},
    {FUSED "router.{expert}", "blocks.{layer}.router", "1",     "hidden", 0, 0, LDR_SPLIT_NONE,    0},
    {"lm_head",               "head.weight",          "vocab",  "hidden", 0, 0, LDR_SPLIT_PADDED,  LDR_PART_LAST_STAGE},
};
/* clang-format on */

static const ldr_variant variants[] = {{
    .name = "joined",
    .claims = "$model_type == 'joined'",
    .values = LDR_TABLE(values),
    .parts = LDR_TABLE(parts),
    .indices = LDR_TABLE(indices),
}};

LDR_PLUGIN("joined", "Experts that are joined along their rows", variants);
