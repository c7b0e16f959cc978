/* Turns a configuration's `loader` section and DeepSpeed's keys into statements. */
#include "host/options/option.h"

#include "host/base/text.h"
#include "host/json/info.h"
#include "host/json/scanner.h"
#include "host/options/configuration.h"

#include <stdlib.h>
#include <strings.h>

enum { MAX_INCLUDES = 8 };

typedef struct document {
    ldr_options *options;
    json_t *root;
    const char *name;
    int includes; /* how many configurations lead to this one */
    ldr_error *error;
} document;

static ldr_status configure(ldr_options *options, const char *argument, int includes,
                            ldr_error *error);

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcasecmp(json_string_value(value), text) == 0;
}

static bool is_unset(const json_t *value) {
    return !value || json_is_null(value) || is_text(value, "auto");
}

static bool is_count(const json_t *value, int count) {
    return json_is_integer(value) && json_integer_value(value) == count;
}

/* A string without NULs, or NULL. */
static const char *plain_text(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

static ldr_status wrong_type(const document *from, const char *path, const char *wanted,
                             const json_t *value) {
    char *found = ldr_json_write(value, 0);
    if (!found)
        return ldr_out_of_memory(from->error);
    ldr_error_set(from->error, LDR_ERROR_USAGE, "%s in %s must be %s, but is %.200s", path,
                  from->name, wanted, found);
    free(found);
    return LDR_ERROR_USAGE;
}

static ldr_status check_section(const document *from, const char *path) {
    const json_t *section = ldr_json_at(from->root, path);
    return is_unset(section) || json_is_object(section)
               ? LDR_OK
               : wrong_type(from, path, "an object", section);
}

/* A NULL note, as from a failed allocation, is out of memory. */
static ldr_status add_note(const document *from, const char *note) {
    return note && LDR_PUSH(&from->options->notes, note) ? LDR_OK : ldr_out_of_memory(from->error);
}

/* ---- Values, spelled as on the command line ---- */

static bool spell_scalar(const json_t *value, ldr_characters *text) {
    char *written = plain_text(value) ? NULL : ldr_json_write(value, 0);
    const char *spelling = written ? written : plain_text(value);
    bool fits = spelling && ldr_characters_add(text, spelling, strlen(spelling));
    free(written);
    return fits;
}

/* [1, 2048] is "1,2048", and {0: "24GiB"} is "0=24GiB". */
static bool spell(json_t *value, ldr_characters *text) {
    const char *key;
    json_t *item;
    size_t index;
    if (!json_is_array(value) && !json_is_object(value))
        return spell_scalar(value, text);
    bool fits = ldr_characters_add(text, "", 0);
    json_array_foreach(value, index, item) {
        fits = fits && ldr_characters_add(text, ",", index > 0) && spell_scalar(item, text);
    }
    json_object_foreach(value, key, item) {
        fits = fits && ldr_characters_add(text, ",", text->count > 0) &&
               ldr_characters_add(text, key, strlen(key)) && ldr_characters_add(text, "=", 1) &&
               spell_scalar(item, text);
    }
    return fits;
}

static const char *origin_of(const document *from, const char *path) {
    return ldr_arena_format(&from->options->arena, "%s in %s", path, from->name);
}

static ldr_status state_text(const document *from, const ldr_option *option, const char *path,
                             const char *text) {
    const char *origin = origin_of(from, path);
    if (!origin)
        return ldr_out_of_memory(from->error);
    ldr_status status = ldr_options_state(from->options, option, text, origin, from->error);
    if (status == LDR_ERROR_USAGE &&
        (strchr(text, '#') || strstr(text, " //") || ldr_ends_with(text, ",")))
        ldr_error_append(from->error, " (a string without quotes runs to the end of its line, "
                                      "commas and comments included)");
    return status;
}

static ldr_status state_value(const document *from, const ldr_option *option, const char *path,
                              json_t *value) {
    ldr_option_kind kind = option->kind;
    if (is_unset(value) || (option->lowest > 0 && (is_count(value, 0) || is_text(value, "0"))))
        return LDR_OK;
    if (kind == LDR_OPTION_PATHS && json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            LDR_TRY(state_value(from, option, path, json_array_get(value, i)));
        return LDR_OK;
    }
    bool textual = kind == LDR_OPTION_NAME || kind == LDR_OPTION_PATH || kind == LDR_OPTION_PATHS;
    if (textual && !plain_text(value))
        return wrong_type(from, path, "a string", value);
    bool compound = kind == LDR_OPTION_BUDGETS || kind == LDR_OPTION_SHAPE;
    if (!compound && (json_is_array(value) || json_is_object(value)))
        return wrong_type(from, path, "a single value", value);
    ldr_characters text = {0};
    ldr_status status = spell(value, &text) ? state_text(from, option, path, text.items)
                                            : ldr_out_of_memory(from->error);
    free(text.items);
    return status;
}

/* ---- DeepSpeed's keys ---- */

static ldr_status state_key(const document *from, const char *key, const char *path) {
    return state_value(from, ldr_option_find(key), path, ldr_json_at(from->root, path));
}

static ldr_status read_tensor_parallel(const document *from) {
    LDR_TRY(check_section(from, "tensor_parallel"));
    LDR_TRY(check_section(from, "tensor_parallel.tp"));
    LDR_TRY(state_key(from, "tp", "tensor_parallel.autotp_size"));
    LDR_TRY(state_key(from, "tp", "tensor_parallel.tp.tp_size"));
    return state_key(from, "dtype", "tensor_parallel.dtype");
}

static ldr_status read_precision(const document *from) {
    static const struct {
        const char *section, *path, *dtype;
    } switches[] = {{"bf16", "bf16.enabled", "bf16"},
                    {"bfloat16", "bfloat16.enabled", "bf16"},
                    {"fp16", "fp16.enabled", "fp16"}};
    const char *bf16_path = NULL;
    for (size_t i = 0; i < LDR_COUNT(switches); i++) {
        LDR_TRY(check_section(from, switches[i].section));
        const char *path = switches[i].path;
        const json_t *value = ldr_json_at(from->root, path);
        if (is_unset(value) || json_is_false(value) || is_text(value, "false") ||
            is_count(value, 0))
            continue;
        if (!json_is_true(value) && !is_text(value, "true") && !is_count(value, 1))
            return wrong_type(from, path, "true, false or \"auto\"", value);
        if (bf16_path && ldr_equal(switches[i].dtype, "fp16")) {
            return add_note(from, ldr_arena_format(&from->options->arena,
                                                   "%s and %s are both on in %s; using bf16",
                                                   bf16_path, path, from->name));
        }
        LDR_TRY(state_text(from, ldr_option_find("dtype"), path, switches[i].dtype));
        bf16_path = path;
    }
    return LDR_OK;
}

/* ---- The loader's own section ---- */

static ldr_status keep_serve_section(const document *from, const json_t *section) {
    ldr_options *options = from->options;
    LDR_TRY(check_section(from, "loader.serve"));
    if (is_unset(section))
        return LDR_OK;
    char *written = ldr_json_write(section, 0);
    const char *text = written ? ldr_arena_string(&options->arena, written) : NULL;
    const char *origin = origin_of(from, "loader.serve");
    free(written);
    if (!text || !origin)
        return ldr_out_of_memory(from->error);
    if (options->serve && !ldr_equal(options->serve, text))
        return ldr_fail(from->error, LDR_ERROR_USAGE, "%s conflicts with %s; remove one",
                        options->serve_origin, origin);
    options->serve = text;
    options->serve_origin = origin;
    return LDR_OK;
}

static ldr_status include(const document *from, const json_t *value) {
    if (is_unset(value))
        return LDR_OK;
    if (!plain_text(value))
        return wrong_type(from, "loader.config", "a string", value);
    if (from->includes == MAX_INCLUDES)
        return ldr_fail(from->error, LDR_ERROR_USAGE,
                        "loader.config in %s leads through more than %d configurations; "
                        "does one include itself?",
                        from->name, MAX_INCLUDES);
    return configure(from->options, plain_text(value), from->includes + 1, from->error);
}

static ldr_status read_setting(const document *from, const char *key, json_t *value) {
    if (ldr_equal(key, "serve"))
        return keep_serve_section(from, value);
    if (ldr_equal(key, "config"))
        return include(from, value);
    const ldr_option *option = ldr_option_find(key);
    if (!option) {
        ldr_error_set(from->error, LDR_ERROR_USAGE, "unknown setting loader.%.100s in %s", key,
                      from->name);
        ldr_option_suggest(key, from->error);
        return LDR_ERROR_USAGE;
    }
    const char *path = ldr_arena_format(&from->options->arena, "loader.%s", key);
    return path ? state_value(from, option, path, value) : ldr_out_of_memory(from->error);
}

/* Other programs' keys are ignored in silence, but not what was probably meant for this one. */
static ldr_status note_idle_keys(const document *from) {
    ldr_arena *arena = &from->options->arena;
    const char *key;
    json_t *value;
    if (json_object_size(from->root) == 0)
        return add_note(from,
                        ldr_arena_format(arena, "%s is empty, so it sets nothing", from->name));
    json_object_foreach(from->root, key, value) {
        if (ldr_option_find(key) && !is_unset(value))
            LDR_TRY(add_note(
                from, ldr_arena_format(arena, "%s in %s is ignored; to set it, put it under loader",
                                       key, from->name)));
    }
    return LDR_OK;
}

static ldr_status read_sections(const document *from) {
    const char *key;
    json_t *value, *section = json_object_get(from->root, "loader");
    LDR_TRY(read_tensor_parallel(from));
    LDR_TRY(read_precision(from));
    LDR_TRY(check_section(from, "loader"));
    json_object_foreach(section, key, value) {
        LDR_TRY(read_setting(from, key, value));
    }
    return note_idle_keys(from);
}

static ldr_status configure(ldr_options *options, const char *argument, int includes,
                            ldr_error *error) {
    document from = {.options = options, .includes = includes, .error = error};
    LDR_TRY(ldr_configuration_read(argument, &from.root, &from.name, error));
    ldr_status status = read_sections(&from);
    json_decref(from.root);
    return status;
}

ldr_status ldr_options_configure(ldr_options *options, const char *configuration,
                                 ldr_error *error) {
    return configure(options, configuration, 0, error);
}
