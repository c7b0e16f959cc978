/* ldr_options: statements, each checked against those before it. */
#include "host/options/option.h"

#include "host/base/text.h"
#include "host/json/hjson.h"

#include <stdlib.h>
#include <strings.h>

ldr_status ldr_options_new(ldr_options **options, ldr_error *error) {
    if (!options)
        return ldr_fail(error, LDR_ERROR_USAGE, "ldr_options_new needs a place for its result");
    *options = calloc(1, sizeof **options);
    return *options ? LDR_OK : ldr_out_of_memory(error);
}

void ldr_options_free(ldr_options *options) {
    if (!options)
        return;
    ldr_arena_free(&options->arena);
    free(options->statements.items);
    free(options->notes.items);
    free(options);
}

void ldr_options_on_warning(ldr_options *options, ldr_warning_fn warn, void *context) {
    if (options)
        options->warnings = (ldr_warnings){warn, context};
}

ldr_warnings ldr_options_warnings(const ldr_options *options) {
    return options ? options->warnings : (ldr_warnings){0};
}

const char *ldr_options_origin(const ldr_options *options, const char *key) {
    for (size_t i = 0; options && i < options->statements.count; i++)
        if (ldr_equal(options->statements.items[i].option->key, key))
            return options->statements.items[i].origin;
    return NULL;
}

static bool takes_path(const ldr_option *option) {
    return option->kind == LDR_OPTION_PATH || option->kind == LDR_OPTION_PATHS;
}

/* One spelling per value: "BFloat16" becomes "bf16", and "1024MiB" becomes "1GiB". */
static ldr_status normalise(const ldr_option *option, const char *text, ldr_arena *arena,
                            const char **value, ldr_error *error) {
    ldr_settings settings = ldr_default_settings;
    LDR_TRY(ldr_option_parse(option, text, arena, &settings, error));
    if (takes_path(option) || option->kind == LDR_OPTION_NAME ||
        ldr_option_path(option, &settings)) {
        *value = ldr_arena_string(arena, text);
    } else {
        json_t *shown = ldr_option_show(option, &settings);
        char *written = json_is_string(shown) ? NULL : ldr_json_write(shown, 0);
        const char *spelling = written ? written : json_string_value(shown);
        *value = spelling ? ldr_arena_string(arena, spelling) : NULL;
        free(written);
        json_decref(shown);
    }
    return *value ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_options_state(ldr_options *options, const ldr_option *option, const char *text,
                             const char *origin, ldr_error *error) {
    if ((!takes_path(option) || option->file_offset) && strcasecmp(text, "auto") == 0)
        return LDR_OK;
    ldr_statement statement = {option, NULL, origin};
    ldr_status status = normalise(option, text, &options->arena, &statement.value, error);
    if (status == LDR_ERROR_USAGE)
        ldr_error_prepend(error, "invalid value \"%.300s\" for %s: ", text, origin);
    LDR_TRY(status);
    for (size_t i = 0; i < options->statements.count; i++) {
        const ldr_statement *earlier = &options->statements.items[i];
        if (earlier->option == option && ldr_equal(earlier->value, statement.value))
            return LDR_OK;
        if (earlier->option == option && option->kind != LDR_OPTION_PATHS)
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "conflicting settings of %s: %s says %s, but %s says %s; "
                            "remove one or make them agree",
                            option->key, earlier->origin, earlier->value, origin, statement.value);
    }
    return LDR_PUSH(&options->statements, statement) ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status state_flag(ldr_options *options, const char *key, const char *value,
                             ldr_error *error) {
    const ldr_option *option = ldr_option_find(key);
    if (!option) {
        ldr_error_set(error, LDR_ERROR_USAGE, "unknown option \"%.100s\"", key);
        ldr_option_suggest(key, error);
        return LDR_ERROR_USAGE;
    }
    char *flag = ldr_arena_format(&options->arena, "--%s", option->key);
    if (!flag)
        return ldr_out_of_memory(error);
    for (char *underscore; (underscore = strchr(flag, '_'));)
        *underscore = '-';
    return ldr_options_state(options, option, value, flag, error);
}

ldr_status ldr_options_set(ldr_options *options, const char *key, const char *value,
                           ldr_error *error) {
    if (!options || !key || !value)
        return ldr_fail(error, LDR_ERROR_USAGE, "ldr_options_set needs options, a key and a value");
    if (!ldr_equal(key, "config"))
        return state_flag(options, key, value, error);

    /* A configuration counts whole or not at all. */
    ldr_options before = *options;
    ldr_status status = ldr_options_configure(options, value, error);
    if (status != LDR_OK) {
        options->statements.count = before.statements.count;
        options->notes.count = before.notes.count;
        options->serve = before.serve;
        options->serve_origin = before.serve_origin;
    }
    return status;
}

static bool add_stated(json_t *stated, const ldr_statement *statement) {
    const char *key = statement->option->key;
    if (statement->option->kind != LDR_OPTION_PATHS)
        return json_object_set_new(stated, key, json_string_nocheck(statement->value)) == 0;
    if (!json_object_get(stated, key) && json_object_set_new(stated, key, json_array()) != 0)
        return false;
    return json_array_append_new(json_object_get(stated, key),
                                 json_string_nocheck(statement->value)) == 0;
}

json_t *ldr_options_stated(const ldr_options *options) {
    json_t *stated = json_object();
    for (size_t i = 0; stated && options && i < options->statements.count; i++) {
        if (!add_stated(stated, &options->statements.items[i])) {
            json_decref(stated);
            return NULL;
        }
    }
    return stated;
}
