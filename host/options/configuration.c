#include "host/options/configuration.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/scanner.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_FILE_BYTES (16 * LDR_MIB)

static bool starts_object(const char *text) {
    text += ldr_starts_with(text, "\xEF\xBB\xBF") ? 3 : 0;
    return text[strspn(text, " \t\r\n")] == '{';
}

/* Takes both alphabets, and the line breaks that base64(1) adds. `bytes` is zeroed and at least as
 * long as the text. */
static bool decode_base64(const char *text, char *bytes, size_t *length) {
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    uint32_t bits = 0, bit_count = 0;
    for (*length = 0; *text && *text != '='; text++) {
        const char *digit = strchr(alphabet, *text == '+' ? '-' : *text == '/' ? '_' : *text);
        if (!digit && *text != '\n' && *text != '\r')
            return false;
        if (!digit)
            continue;
        bits = (bits & 0xFF) << 6 | (uint32_t)(digit - alphabet);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            bytes[(*length)++] = (char)(bits >> bit_count);
        }
    }
    return text[strspn(text, "=\r\n")] == '\0';
}

static ldr_status unreadable(const char *path, int number, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_USAGE, "cannot read the configuration %s: %s", path,
                    ldr_errno_text(number));
}

static ldr_status read_base64(const char *argument, json_t **value, const char *name,
                              ldr_error *error) {
    size_t length = 0;
    char *text = calloc(strlen(argument) + 1, 1);
    if (!text)
        return ldr_out_of_memory(error);
    ldr_status status =
        decode_base64(argument, text, &length) && starts_object(text)
            ? ldr_hjson_parse(text, length, LDR_SYNTAX_HJSON, name, value, error)
            : ldr_fail(error, LDR_ERROR_USAGE,
                       "the configuration \"%.300s\" is missing: there is no such file, and it is "
                       "neither text that starts with { nor base64 of such text",
                       argument);
    free(text);
    return status;
}

/* Reads to the end and not by size, so that a pipe works too. */
static ldr_status read_stream(FILE *file, const char *path, json_t **value, ldr_error *error) {
    ldr_characters text = {0};
    ldr_status status = LDR_OK;
    while (status == LDR_OK && !feof(file)) {
        char chunk[4096];
        size_t length = fread(chunk, 1, sizeof chunk, file);
        if (ferror(file))
            status = unreadable(path, errno, error);
        else if (text.count > MAX_FILE_BYTES)
            status =
                ldr_fail(error, LDR_ERROR_USAGE, "%s is too large to be a configuration", path);
        else if (!ldr_characters_add(&text, chunk, length))
            status = ldr_out_of_memory(error);
    }
    if (status == LDR_OK)
        status = ldr_hjson_parse(text.items, text.count, LDR_SYNTAX_HJSON, path, value, error);
    free(text.items);
    return status;
}

static ldr_status read_value(const char *argument, json_t **value, const char **name,
                             ldr_error *error) {
    *name = "the --config text";
    if (starts_object(argument))
        return ldr_hjson_parse(argument, strlen(argument), LDR_SYNTAX_HJSON, *name, value, error);
    FILE *file = fopen(argument, "rbe");
    if (!file && errno == ENOMEM)
        return ldr_out_of_memory(error);
    if (!file && (errno == ENOENT || errno == ENAMETOOLONG))
        return read_base64(argument, value, *name, error);
    if (!file)
        return unreadable(argument, errno, error);
    *name = argument;
    ldr_status status = read_stream(file, argument, value, error);
    fclose(file);
    return status;
}

ldr_status ldr_configuration_read(const char *argument, json_t **object, const char **name,
                                  ldr_error *error) {
    *object = NULL;
    ldr_status status = read_value(argument, object, name, error);
    if (status == LDR_OK && !json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s is no configuration: expected an object of keys and values", *name);
    }
    if (status != LDR_ERROR_MODEL)
        return status;
    if (error)
        error->status = LDR_ERROR_USAGE;
    return LDR_ERROR_USAGE;
}
