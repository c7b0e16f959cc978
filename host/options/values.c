/* Each kind of option, from text to its field and back. */
#include "host/options/option.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/info.h"
#include "host/json/scanner.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define expected(error, ...) ldr_fail((error), LDR_ERROR_USAGE, "expected " __VA_ARGS__)

static const char digits[] = "0123456789";

static const struct {
    const char *name;
    uint64_t bytes;
} units[] = {{"TiB", LDR_GIB << 10}, {"TB", 1000000000000}, {"GiB", LDR_GIB},
             {"GB", 1000000000},     {"MiB", LDR_MIB},      {"MB", 1000000},
             {"KiB", LDR_KIB},       {"KB", 1000},          {"B", 1}};

/* ---- Fields, which are bool, int, an enumeration or 64 bits wide ---- */

static void store(const ldr_option *option, int64_t value, ldr_settings *settings) {
    char *field = (char *)settings + option->offset;
    if (option->size == sizeof(bool))
        *(bool *)field = value != 0;
    else if (option->size == sizeof(int))
        *(int *)field = (int)value;
    else
        *(int64_t *)field = value;
}

static int64_t fetch(const ldr_option *option, const ldr_settings *settings) {
    const char *field = (const char *)settings + option->offset;
    if (option->size == sizeof(bool))
        return *(const bool *)field;
    return option->size == sizeof(int) ? *(const int *)field : *(const int64_t *)field;
}

/* ---- Words. Each `take` passes blanks and then what it names, or is false. ---- */

static bool at_end(const char *text) {
    return text[strspn(text, " \t")] == '\0';
}

static bool take_word(const char **text, const char *word) {
    *text += strspn(*text, " \t");
    if (strncasecmp(*text, word, strlen(word)) != 0)
        return false;
    *text += strlen(word);
    return true;
}

static bool is_word(const char *text, const char *word) {
    return take_word(&text, word) && at_end(text);
}

static bool take_count(const char **text, int64_t lowest, int64_t highest, int64_t *count) {
    bool negative = take_word(text, "-");
    size_t length = strspn(*text, digits);
    if (length == 0 || length > 18)
        return false;
    *count = strtoll(*text, NULL, 10) * (negative ? -1 : 1);
    *text += length;
    return *count >= lowest && *count <= highest;
}

static bool take_size(const char **text, uint64_t *bytes) {
    char *end = NULL;
    *text += strspn(*text, " \t");
    double number = ldr_parse_real(*text, &end);
    size_t length = (size_t)(end - *text);
    if (length == 0 || **text == '+' || strspn(*text, "0123456789.eE+") < length)
        return false;
    *text = end;
    uint64_t unit = 1;
    for (size_t i = 0; i < LDR_COUNT(units) && unit == 1; i++)
        unit = take_word(text, units[i].name) ? units[i].bytes : 1;
    double scaled = number * (double)unit;
    if (scaled > (double)LDR_MAX_BYTES)
        return false;
    *bytes = (uint64_t)((long double)scaled + 0.5L);
    return unit > 1 || (double)*bytes == scaled; /* "1.5" has lost its unit */
}

/* ---- Parsing ---- */

static ldr_status parse_choice(const ldr_option *option, const char *text, int64_t *value,
                               ldr_error *error) {
    take_word(&text, "torch.");
    for (const ldr_choice *choice = option->choices; choice->name; choice++) {
        *value = choice->value;
        if (is_word(text, choice->name))
            return LDR_OK;
    }
    ldr_error_set(error, LDR_ERROR_USAGE, "expected one of %s", option->choices->name);
    for (const ldr_choice *choice = option->choices + 1; choice->name; choice++)
        if (choice->value != choice[-1].value)
            ldr_error_append(error, ", %s", choice->name);
    if (option->file_offset)
        ldr_error_append(error, ", or a file, such as ./mine");
    return LDR_ERROR_USAGE;
}

static ldr_status parse_number(const ldr_option *option, const char *text, int64_t *value,
                               ldr_error *error) {
    if (option->kind == LDR_OPTION_CHOICE)
        return parse_choice(option, text, value, error);
    if (option->kind == LDR_OPTION_SWITCH) {
        *value = is_word(text, "true") || is_word(text, "1");
        bool off = is_word(text, "false") || is_word(text, "0");
        return *value || off ? LDR_OK : expected(error, "true or false");
    }
    if (option->kind == LDR_OPTION_COUNT) {
        if (take_count(&text, option->lowest, option->highest, value) && at_end(text))
            return LDR_OK;
        return expected(error, "a whole number from %" PRId64 " to %" PRId64, option->lowest,
                        option->highest);
    }
    uint64_t bytes = 0;
    if (!take_size(&text, &bytes) || !at_end(text) || (int64_t)bytes < option->lowest)
        return expected(error, "a size%s such as 2GiB, 1.5GB or 512MiB, or a number of bytes",
                        option->lowest > 0 ? " above 0," : "");
    *value = (int64_t)bytes;
    return LDR_OK;
}

static size_t list_length(const char *text) {
    size_t count = 1;
    for (; *text; text++)
        count += *text == ',';
    return count;
}

static ldr_status repeated_device(int device, ldr_error *error) {
    return expected(error, "each device once, but %s is repeated", ldr_device_text(device).text);
}

static ldr_status parse_gpus(const char *text, ldr_arena *arena, ldr_settings *settings,
                             ldr_error *error) {
    int *gpus = LDR_NEW(arena, int, list_length(text));
    if (!gpus)
        return ldr_out_of_memory(error);
    settings->gpus = gpus;
    settings->gpu_count = 0;
    int64_t ordinal = 0;
    bool named = take_word(&text, "cuda:");
    while (named && take_count(&text, 0, LDR_MAX_DEVICES - 1, &ordinal)) {
        for (size_t i = 0; i < settings->gpu_count; i++)
            if (gpus[i] == ordinal)
                return repeated_device(gpus[i], error);
        gpus[settings->gpu_count++] = (int)ordinal;
        if (at_end(text))
            return LDR_OK;
        if (!take_word(&text, ","))
            break;
        take_word(&text, "cuda:");
    }
    return expected(
        error, "auto, cpu, cuda, local or a list such as cuda:0,2, but found an unknown device");
}

static ldr_status parse_device(const char *text, ldr_arena *arena, ldr_settings *settings,
                               ldr_error *error) {
    settings->device = is_word(text, "cpu") ? LDR_DEVICE_CPU : LDR_DEVICE_CUDA;
    settings->local_gpu = is_word(text, "local");
    if (is_word(text, "cpu") || is_word(text, "cuda") || settings->local_gpu)
        return LDR_OK;
    return parse_gpus(text, arena, settings, error);
}

static ldr_status take_budget(const char **text, ldr_memory_limit *budget, ldr_error *error) {
    const char *start = *text;
    int64_t device = LDR_HOST;
    bool known = take_word(text, "cpu");
    if (!known) {
        take_word(text, "cuda:");
        known = take_count(text, 0, LDR_MAX_DEVICES - 1, &device);
    }
    int length = (int)strcspn(start, "=,");
    if (start[length] != '=')
        return expected(error, "DEVICE=SIZE for each device, as in 0=24GiB,1=8GiB,cpu=64GiB");
    if (!known || !take_word(text, "="))
        return expected(error, "a GPU's number or cpu, but found the unknown device \"%.*s\"",
                        length, start);
    budget->device = (int)device;
    if (!take_size(text, &budget->bytes) || !(at_end(*text) || take_word(text, ",")))
        return expected(error, "a size such as 24GiB, 1.5GB or 512MiB for %s",
                        ldr_device_text(budget->device).text);
    return LDR_OK;
}

static ldr_status parse_budgets(const char *text, ldr_arena *arena, ldr_settings *settings,
                                ldr_error *error) {
    ldr_memory_limit *budgets = LDR_NEW(arena, ldr_memory_limit, list_length(text));
    if (!budgets)
        return ldr_out_of_memory(error);
    size_t count = 0;
    do {
        LDR_TRY(take_budget(&text, &budgets[count], error));
        for (size_t i = 0; i < count; i++)
            if (budgets[i].device == budgets[count].device)
                return repeated_device(budgets[i].device, error);
        count++;
    } while (!at_end(text));
    settings->max_memory = budgets;
    settings->max_memory_count = count;
    return LDR_OK;
}

static ldr_status parse_shape(const char *text, int64_t shape[2], ldr_error *error) {
    if (take_count(&text, 1, INT32_MAX, &shape[0]) &&
        (take_word(&text, ",") || take_word(&text, "x")) &&
        take_count(&text, 1, INT32_MAX, &shape[1]) && at_end(text))
        return LDR_OK;
    return expected(error, "a batch size and a number of tokens, as in 1,2048");
}

static ldr_status parse_path(const ldr_option *option, const char *text, ldr_arena *arena,
                             ldr_settings *settings, ldr_error *error) {
    char *field = (char *)settings + (option->file_offset ? option->file_offset : option->offset);
    if (!*text)
        return expected(error, "%s", option->kind == LDR_OPTION_NAME ? "a name" : "a path");
    const char *copy = ldr_arena_string(arena, text);
    if (!copy)
        return ldr_out_of_memory(error);
    if (option->kind != LDR_OPTION_PATHS) {
        *(const char **)field = copy;
        return LDR_OK;
    }
    const char *const **paths = (const char *const **)field;
    size_t *count = (size_t *)((char *)settings + option->count_offset);
    const char **longer = LDR_NEW(arena, const char *, *count + 1);
    if (!longer)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < *count; i++)
        longer[i] = (*paths)[i];
    longer[(*count)++] = copy;
    *paths = longer;
    return LDR_OK;
}

ldr_status ldr_option_parse(const ldr_option *option, const char *text, ldr_arena *arena,
                            ldr_settings *settings, ldr_error *error) {
    int64_t value = 0;
    /* A bare word is a choice, so that a slip is not reported as a missing file. */
    if (option->file_offset && strpbrk(text, "./"))
        return parse_path(option, text, arena, settings, error);
    switch (option->kind) {
    case LDR_OPTION_NAME:
    case LDR_OPTION_PATH:
    case LDR_OPTION_PATHS:
        return parse_path(option, text, arena, settings, error);
    case LDR_OPTION_DEVICE:
        return parse_device(text, arena, settings, error);
    case LDR_OPTION_BUDGETS:
        return parse_budgets(text, arena, settings, error);
    case LDR_OPTION_SHAPE:
        return parse_shape(text, settings->input_shape, error);
    default:
        LDR_TRY(parse_number(option, text, &value, error));
        store(option, value, settings);
        return LDR_OK;
    }
}

/* ---- Showing ---- */

/* Exact, in the largest unit that divides it. */
static ldr_text exact_size(uint64_t bytes) {
    ldr_text result = {"0"};
    size_t unit = 0;
    while (bytes % units[unit].bytes != 0)
        unit++;
    if (bytes > 0)
        snprintf(result.text, sizeof result.text, "%" PRIu64 "%s", bytes / units[unit].bytes,
                 units[unit].name);
    return result;
}

static json_t *show_devices(const ldr_settings *settings, bool budgets) {
    size_t count = budgets ? settings->max_memory_count : settings->gpu_count;
    ldr_characters list = {0};
    bool fits = true;
    for (size_t i = 0; fits && i < count; i++) {
        char item[256];
        const char *separator = i > 0 ? "," : budgets ? "" : "cuda:";
        int device = budgets ? settings->max_memory[i].device : settings->gpus[i];
        int used = device == LDR_HOST ? snprintf(item, 32, "%scpu", separator)
                                      : snprintf(item, 32, "%s%d", separator, device);
        if (budgets)
            snprintf(item + used, sizeof item - 32, "=%s",
                     exact_size(settings->max_memory[i].bytes).text);
        fits = ldr_characters_add(&list, item, strlen(item));
    }
    json_t *shown = fits ? ldr_json_text(list.items) : NULL;
    free(list.items);
    return shown;
}

static json_t *show_paths(const char *const *paths, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(list, ldr_json_text(paths[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *show_number(const ldr_option *option, int64_t value) {
    if (option->kind == LDR_OPTION_SWITCH)
        return json_boolean(value);
    for (const ldr_choice *choice = option->choices; choice && choice->name; choice++)
        if (choice->value == value)
            return json_string(choice->name);
    if (value < option->lowest)
        return json_null();
    return option->kind == LDR_OPTION_SIZE ? json_string(exact_size((uint64_t)value).text)
                                           : json_integer(value);
}

json_t *ldr_option_show(const ldr_option *option, const ldr_settings *settings) {
    static const char *const device_kinds[] = {"auto", "cpu", "cuda"};
    const char *field = (const char *)settings + option->offset;
    const int64_t *shape = settings->input_shape;
    const char *path = ldr_option_path(option, settings);
    if (path)
        return ldr_json_text(path);
    switch (option->kind) {
    case LDR_OPTION_NAME:
    case LDR_OPTION_PATH:
        return ldr_json_text(*(const char *const *)field);
    case LDR_OPTION_PATHS:
        return show_paths(*(const char *const *const *)field,
                          *(const size_t *)((const char *)settings + option->count_offset));
    case LDR_OPTION_DEVICE:
        if (settings->local_gpu)
            return json_string("local");
        return settings->gpu_count ? show_devices(settings, false)
                                   : json_string(device_kinds[settings->device]);
    case LDR_OPTION_BUDGETS:
        return show_devices(settings, true);
    case LDR_OPTION_SHAPE:
        return shape[0] ? json_sprintf("%" PRId64 ",%" PRId64, shape[0], shape[1]) : json_null();
    default:
        return show_number(option, fetch(option, settings));
    }
}

/* Adds nothing for a default, so that a new option changes no earlier key or fingerprint. */
static bool add_content(json_t *content, const ldr_option *option, const ldr_settings *settings) {
    json_t *value =
        ldr_option_path(option, settings) ? json_true() : ldr_option_show(option, settings);
    json_t *unset = ldr_option_show(option, &ldr_default_settings);
    bool fits = value && unset &&
                (json_equal(value, unset) || json_object_set(content, option->key, value) == 0);
    json_decref(value);
    json_decref(unset);
    return fits;
}

json_t *ldr_settings_content(const ldr_settings *settings) {
    json_t *content = json_object();
    for (size_t i = 0; content && i < ldr_option_count; i++) {
        const ldr_option *option = &ldr_option_table[i];
        if (option->effect == LDR_EFFECT_CONTENT && !add_content(content, option, settings)) {
            json_decref(content);
            return NULL;
        }
    }
    return content;
}
