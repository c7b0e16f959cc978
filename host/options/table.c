/* Every option: this table drives parsing, configurations, conflicts and the report. */
#include "host/options/option.h"

#include "host/base/checked.h"

#include <stddef.h>
#include <string.h>

static const ldr_choice layouts[] = {{"auto", LDR_LAYOUT_UNSET},
                                     {"fused", LDR_LAYOUT_FUSED},
                                     {"hf", LDR_LAYOUT_HF},
                                     {"raw", LDR_LAYOUT_RAW},
                                     {0}};

static const ldr_choice dtypes[] = {{"auto", LDR_DTYPE_NONE}, {"fp32", LDR_F32},
                                    {"f32", LDR_F32},         {"float32", LDR_F32},
                                    {"float", LDR_F32},       {"single", LDR_F32},
                                    {"fp16", LDR_F16},        {"f16", LDR_F16},
                                    {"float16", LDR_F16},     {"half", LDR_F16},
                                    {"bf16", LDR_BF16},       {"bfloat16", LDR_BF16},
                                    {"bfloat", LDR_BF16},     {0}};

static const ldr_choice io_modes[] = {
    {"auto", LDR_IO_AUTO}, {"direct", LDR_IO_DIRECT}, {"buffered", LDR_IO_BUFFERED}, {0}};

static const ldr_choice formats[] = {
    {"safetensors", LDR_FORMAT_SAFETENSORS}, {"paddle", LDR_FORMAT_PADDLE}, {0}};

#define FIELD(field) \
    .offset = offsetof(ldr_settings, field), .size = sizeof(((ldr_settings *)0)->field)
#define OPTION(field, of_kind) .key = #field, .kind = LDR_OPTION_##of_kind, FIELD(field)
#define RANGE(low, high) .lowest = (low), .highest = (high)
#define PATHS(items, count)                                            \
    .kind = LDR_OPTION_PATHS, .offset = offsetof(ldr_settings, items), \
    .count_offset = offsetof(ldr_settings, count)

const ldr_option ldr_option_table[] = {
    {OPTION(plugin, NAME)},
    {"plugin_dir", PATHS(plugin_dirs, plugin_dir_count)},
    {OPTION(layout, CHOICE), .choices = layouts},
    {OPTION(dtype, CHOICE), .choices = dtypes},
    {OPTION(lora, PATH)},
    {OPTION(allow_unused, SWITCH)},
    {OPTION(allow_overflow, SWITCH)},
    {"root", PATHS(roots, root_count)},

    {OPTION(tp, COUNT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(pp, COUNT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(dp, COUNT), RANGE(1, LDR_MAX_RANKS)},
    {OPTION(rank, COUNT), RANGE(0, LDR_MAX_RANKS - 1)},

    {OPTION(device, DEVICE)},
    {"max_memory", .kind = LDR_OPTION_BUDGETS},
    {OPTION(reserve, SIZE), RANGE(0, LDR_MAX_BYTES)},
    {OPTION(context, COUNT), RANGE(1, INT32_MAX)},
    {OPTION(batch, COUNT), RANGE(1, INT32_MAX)},
    {OPTION(shareable, SWITCH)},
    {OPTION(server, PATH)},

    {OPTION(io, CHOICE), .choices = io_modes},
    {OPTION(threads, COUNT), RANGE(1, 1024)},

    {OPTION(format, CHOICE), .choices = formats},
    {OPTION(max_shard_size, SIZE), RANGE(1, LDR_MAX_BYTES)},
    {OPTION(force, SWITCH)},

    {OPTION(peft, SWITCH)},
    {OPTION(depth, COUNT), RANGE(-1, INT32_MAX)},
    {OPTION(zero3, COUNT), RANGE(1, INT32_MAX)},
    {OPTION(input_shape, SHAPE)},
};

const size_t ldr_option_count = LDR_COUNT(ldr_option_table);

const ldr_settings ldr_default_settings = {
    .tp = 1,
    .pp = 1,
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
    return "parts";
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
