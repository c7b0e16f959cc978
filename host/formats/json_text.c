#include "host/formats/json_text.h"

#include "host/formats/identify.h"
#include "host/formats/limits.h"

#include <stdlib.h>
#include <string.h>

static const char *string_end(const char *quote, const char *end) {
    for (const char *at = quote + 1; at < end; at++) {
        if (*at == '"')
            return at + 1;
        at += *at == '\\' && at + 1 < end;
    }
    return end;
}

const char *ldr_json_value_end(const char *text, const char *end, size_t *values) {
    size_t depth = 0;
    *values = 1;
    while (text < end) {
        char mark = *text;
        bool opens = mark == '{' || mark == '[', closes = mark == '}' || mark == ']';
        if (depth == 0 && (closes || mark == ','))
            break;
        text = mark == '"' ? string_end(text, end) : text + 1;
        depth = depth + opens - closes;
        /* An object costs about as much as three plain values. */
        *values += mark == '{' ? 3 : opens || mark == ',';
        if (depth == 0 && (closes || mark == '"'))
            break;
    }
    return text;
}

static ldr_status parse_object(const ldr_source *source, const char *text, json_t **object,
                               ldr_error *error) {
    size_t values;
    ldr_json_value_end(text, text + source->size, &values);
    if (values > LDR_MAX_JSON_VALUES)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s holds too many values; the limit is %d",
                        source->path, LDR_MAX_JSON_VALUES);
    LDR_TRY(ldr_hjson_parse(text, source->size, LDR_SYNTAX_JSON, source->path, object, error));
    if (json_is_object(*object))
        return LDR_OK;
    json_decref(*object);
    *object = NULL;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s: expected a JSON object, in braces", source->path);
}

ldr_status ldr_json_read_object(ldr_files *files, const char *path, json_t **object,
                                ldr_error *error) {
    ldr_source *source;
    char *text;
    *object = NULL;
    LDR_TRY(ldr_files_open(files, path, &source, error));
    LDR_TRY(ldr_check_download(source, error));
    LDR_TRY(ldr_source_read_all(source, LDR_MAX_HEADER_BYTES, &text, error));
    ldr_status status = parse_object(source, text, object, error);
    free(text);
    return status;
}

const char *ldr_json_plain_string(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}
