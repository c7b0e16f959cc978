/* Text: the first byte picks JSON and Hjson, a configuration, options, or an expression. */
#include "host/json/hjson.h"
#include "host/model/expression.h"
#include "host/options/option.h"
#include "tests/fuzz/harness.h"

#include <stdlib.h>
#include <string.h>

/* What parses must write as JSON that parses to the same text again. */
static void parse_and_write(const char *text, size_t length, ldr_syntax syntax) {
    json_t *value, *again;
    if (ldr_hjson_parse(text, length, syntax, "input", &value, NULL) != LDR_OK)
        return;
    char *written = ldr_json_write(value, 0);
    REQUIRE(written);
    REQUIRE(ldr_hjson_parse(written, strlen(written), LDR_SYNTAX_JSON, "output", &again, NULL) ==
            LDR_OK);
    char *rewritten = ldr_json_write(again, 0);
    REQUIRE(rewritten && strcmp(written, rewritten) == 0);
    free(written);
    free(rewritten);
    json_decref(value);
    json_decref(again);
}

static void resolve_and_free(ldr_options *options) {
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_info *report = NULL;
    if (ldr_settings_resolve(options, NULL, &arena, &settings, NULL) == LDR_OK)
        REQUIRE(settings.tp >= 1 && settings.pp >= 1 && settings.dp >= 1);
    ldr_options_report(options, &report, NULL);
    ldr_info_free(report);
    ldr_arena_free(&arena);
    ldr_options_free(options);
}

static void read_configuration(const char *text) {
    ldr_options *options;
    ldr_error error;
    /* Anything but braces or their base64 would be taken for a path on this machine. */
    if (text[0] != '{' && (text[0] != 'e' || strchr(text, '/')))
        return;
    REQUIRE(ldr_options_new(&options, NULL) == LDR_OK);
    ldr_options_set(options, "config", text, &error);
    resolve_and_free(options);
}

/* A line is a letter for an option's row in the table, and its value. */
static void read_options(char *text) {
    ldr_options *options;
    ldr_error error;
    REQUIRE(ldr_options_new(&options, NULL) == LDR_OK);
    for (char *line; (line = strsep(&text, "\n")) && line[0];) {
        size_t row = (unsigned char)(line[0] - 'A') % ldr_option_count;
        ldr_options_set(options, ldr_option_table[row].key, line + 1, &error);
    }
    resolve_and_free(options);
}

static ldr_status probe(void *context, const char *name, bool last, int64_t *rows,
                        ldr_error *error) {
    (void)context, (void)last, (void)error;
    *rows = name[0] == 'a' ? 7 : -1;
    return LDR_OK;
}

/* As an expression and as a name pattern. */
static void evaluate(const char *text) {
    static const char known[] = "{\"a\": 3, \"b\": {\"c\": 0.5, \"d\": [1]}, \"t\": \"text\", "
                                "\"f\": false, \"n\": NaN, \"h\": 1e308, \"z\": null}";
    static json_t *values;
    if (!values)
        REQUIRE(ldr_hjson_parse(known, strlen(known), LDR_SYNTAX_JSON, "", &values, NULL) ==
                LDR_OK);
    ldr_scope scope = {.file = values,
                       .config = values,
                       .values = values,
                       .index_names = {"layer", "expert"},
                       .indices = {2, -1},
                       .index_count = 2,
                       .probe = probe};
    ldr_result result;
    ldr_error error;
    int64_t size;
    bool holds;
    char name[LDR_MAX_NAME_BYTES];
    if (ldr_evaluate(text, &scope, &result, &error) == LDR_OK) {
        json_decref(ldr_result_json(&result));
        ldr_result_condition(&result, &holds, &error);
        if (ldr_result_size(&result, 1, &size, &error) == LDR_OK)
            REQUIRE(size >= 1 && size <= INT32_MAX);
    }
    if (ldr_expand_pattern(text, strlen(text), &scope, name, &error) == LDR_OK)
        REQUIRE(strlen(name) < sizeof name);
    ldr_pattern_matches("a.{layer}.*.b", text, &size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0)
        return 0;
    char *text = file_from_input(data + 1, size - 1);
    switch (data[0] % 4) {
    case 0:
        /* In libFuzzer's own buffer, where a read past the end is seen. */
        parse_and_write((const char *)data + 1, size - 1, LDR_SYNTAX_JSON);
        parse_and_write((const char *)data + 1, size - 1, LDR_SYNTAX_HJSON);
        break;
    case 1:
        read_configuration(text);
        break;
    case 2:
        read_options(text);
        break;
    default:
        evaluate(text);
    }
    free(text);
    return 0;
}
