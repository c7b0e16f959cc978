/* Every option. This table drives parsing, configurations, conflicts and the report, and decides
 * what enters a request to a server, the server's key and an export's fingerprint. */
#include "host/options/table.h"

#include "host/base/checked.h"

#include <stddef.h>
#include <string.h>

static const ldr_choice layouts[] = {{"auto", LDR_LAYOUT_UNSET},
                                     {"fused", LDR_LAYOUT_FUSED},
                                     {"hf", LDR_LAYOUT_HF},
                                     {"vllm", LDR_LAYOUT_VLLM},
                                     {"transformers", LDR_LAYOUT_TRANSFORMERS},
                                     {"gguf", LDR_LAYOUT_GGUF},
                                     {"raw", LDR_LAYOUT_RAW},
                                     {0}};

static const ldr_choice dtypes[] = {{"auto", LDR_DTYPE_NONE}, {"fp32", LDR_F32},
                                    {"f32", LDR_F32},         {"float32", LDR_F32},
                                    {"float", LDR_F32},       {"single", LDR_F32},
                                    {"fp16", LDR_F16},        {"f16", LDR_F16},
                                    {"float16", LDR_F16},     {"half", LDR_F16},
                                    {"bf16", LDR_BF16},       {"bfloat16", LDR_BF16},
                                    {"bfloat", LDR_BF16},     {0}};

static const ldr_choice encoders[] = {{"none", LDR_ENCODER_NONE},
                                      {"fp8", LDR_ENCODER_FP8_ROWS},
                                      {"fp8-block", LDR_ENCODER_FP8_BLOCKS},
                                      {"q8_0", LDR_ENCODER_Q8_0},
                                      {"q4_0", LDR_ENCODER_Q4_0},
                                      {0}};

static const ldr_choice io_modes[] = {
    {"auto", LDR_IO_AUTO}, {"direct", LDR_IO_DIRECT}, {"buffered", LDR_IO_BUFFERED}, {0}};

static const ldr_choice checksum_modes[] = {
    {"auto", LDR_CHECKSUMS_AUTO}, {"all", LDR_CHECKSUMS_ALL}, {"none", LDR_CHECKSUMS_NONE}, {0}};

static const ldr_choice formats[] = {{"safetensors", LDR_FORMAT_SAFETENSORS},
                                     {"paddle", LDR_FORMAT_PADDLE},
                                     {"gguf", LDR_FORMAT_GGUF},
                                     {0}};

#define FIELD(field) \
    .offset = offsetof(ldr_settings, field), .size = sizeof(((ldr_settings *)0)->field)
#define OPTION(field, of_kind, of_effect) \
    .key = #field, .kind = LDR_OPTION_##of_kind, .effect = LDR_EFFECT_##of_effect, FIELD(field)
#define OR_FILE(field) .file_offset = offsetof(ldr_settings, field)
#define RANGE(low, high) .lowest = (low), .highest = (high)
#define PATHS(items, count)                                            \
    .kind = LDR_OPTION_PATHS, .offset = offsetof(ldr_settings, items), \
    .count_offset = offsetof(ldr_settings, count)

const ldr_option ldr_option_table[] = {
    {OPTION(plugin, NAME, CONTENT)},
    {"plugin_dir", PATHS(plugin_dirs, plugin_dir_count), .effect = LDR_EFFECT_CONFINEMENT},
    {OPTION(layout, CHOICE, CONTENT), .choices = layouts, OR_FILE(layout_file)},
    {OPTION(dtype, CHOICE, CONTENT), .choices = dtypes},
    {OPTION(dequantize, SWITCH, CONTENT)},
    {OPTION(quantize, CHOICE, CONTENT), .choices = encoders},
    {OPTION(lora, PATH, CONTENT)},
    {OPTION(allow_unused, SWITCH, METHOD)},
    {OPTION(allow_overflow, SWITCH, METHOD)},
    {"root", PATHS(roots, root_count), .effect = LDR_EFFECT_CONFINEMENT},

    {OPTION(tp, COUNT, CONTENT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(pp, COUNT, CONTENT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(ep, COUNT, CONTENT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(dp, COUNT, METHOD), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(rank, COUNT, PART), RANGE(0, LDR_MAX_RANKS - 1)},

    {OPTION(device, DEVICE, PLACEMENT)},
    {"max_memory", .kind = LDR_OPTION_BUDGETS, .effect = LDR_EFFECT_PLACEMENT},
    {OPTION(reserve, SIZE, PLACEMENT), RANGE(0, LDR_MAX_BYTES), .server_default = true},
    {OPTION(context, COUNT, PLACEMENT), RANGE(1, INT32_MAX)},
    {OPTION(batch, COUNT, PLACEMENT), RANGE(1, INT32_MAX)},
    {OPTION(shareable, SWITCH, METHOD)},
    {OPTION(server, PATH, CALLER)},
    {OPTION(name, NAME, CALLER)},

    {OPTION(io, CHOICE, METHOD), .choices = io_modes, .server_default = true},
    {OPTION(cache, SWITCH, METHOD), .server_default = true},
    {OPTION(checksums, CHOICE, CHECKING), .choices = checksum_modes, .server_default = true},
    {OPTION(threads, COUNT, METHOD), RANGE(1, 1024), .server_default = true},

    {OPTION(format, CHOICE, CONTENT), .choices = formats},
    {OPTION(max_shard_size, SIZE, CALLER), RANGE(1, LDR_MAX_BYTES)},
    {OPTION(force, SWITCH, CALLER)},

    {OPTION(peft, SWITCH, PLACEMENT)},
    {OPTION(depth, COUNT, CALLER), RANGE(-1, INT32_MAX)},
    {OPTION(zero3, COUNT, CALLER), RANGE(1, INT32_MAX)},
    {OPTION(input_shape, SHAPE, CALLER)},
};

const size_t ldr_option_count = LDR_COUNT(ldr_option_table);

const ldr_settings ldr_default_settings = {
    .tp = 1,
    .pp = 1,
    .ep = 1,
    .dp = 1,
    .rank = -1,
    .local_rank = -1,
    .reserve = -1,
    .batch = 1,
    .max_shard_size = 5000000000,
    .depth = 3,
};

const char *ldr_layout_name(ldr_layout layout) {
    for (const ldr_choice *choice = layouts; choice->name; choice++)
        if (choice->value == (int)layout)
            return choice->name;
    return layout == LDR_LAYOUT_PARTS ? "parts" : "custom";
}

ldr_layout ldr_layout_named(const char *name) {
    for (ldr_layout layout = LDR_LAYOUT_FUSED; layout <= LDR_LAYOUT_CUSTOM; layout++)
        if (strcmp(name, ldr_layout_name(layout)) == 0)
            return layout;
    return LDR_LAYOUT_UNSET;
}

const char *ldr_option_path(const ldr_option *option, const ldr_settings *settings) {
    if (option->kind != LDR_OPTION_PATH && !option->file_offset)
        return NULL;
    size_t offset = option->file_offset ? option->file_offset : option->offset;
    return *(const char *const *)((const char *)settings + offset);
}

static bool same_letter(char a, char b) {
    return (a == '-' ? '_' : a) == (b == '-' ? '_' : b);
}

bool ldr_same_key(const char *a, const char *b) {
    while (*a && same_letter(*a, *b))
        a++, b++;
    return *a == *b;
}

const ldr_option *ldr_option_find(const char *key) {
    for (size_t i = 0; i < ldr_option_count; i++)
        if (ldr_same_key(key, ldr_option_table[i].key))
            return &ldr_option_table[i];
    return NULL;
}

/* True if one letter was added, dropped or changed, or two were swapped. */
static bool one_slip_apart(const char *a, const char *b) {
    while (*a && same_letter(*a, *b))
        a++, b++;
    if (!*a || !*b)
        return strlen(a) + strlen(b) <= 1;
    return ldr_same_key(a + 1, b) || ldr_same_key(a, b + 1) || ldr_same_key(a + 1, b + 1) ||
           (a[0] == b[1] && a[1] == b[0] && ldr_same_key(a + 2, b + 2));
}

void ldr_option_suggest(const char *key, ldr_error *error) {
    for (size_t i = 0; i < ldr_option_count; i++) {
        if (one_slip_apart(key, ldr_option_table[i].key)) {
            ldr_error_append(error, "; did you mean %s?", ldr_option_table[i].key);
            return;
        }
    }
    ldr_error_append(error, "; the settings are config");
    for (size_t i = 0; i < ldr_option_count; i++)
        ldr_error_append(error, ", %s", ldr_option_table[i].key);
}
