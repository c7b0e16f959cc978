/* Values of expressions: to and from JSON, and as conditions and sizes. */
#include "host/json/hjson.h"
#include "host/model/expression.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

ldr_result ldr_result_of(const json_t *value) {
    ldr_result result = {.kind = LDR_NULL};
    if (!value || json_is_null(value))
        return result;
    if (json_is_boolean(value))
        return (ldr_result){.kind = LDR_BOOLEAN, .number = json_is_true(value)};
    if (ldr_json_number(value, &result.number))
        return (ldr_result){.kind = LDR_NUMBER, .number = result.number};
    if (json_is_string(value))
        return (ldr_result){.kind = LDR_TEXT,
                            .text = json_string_value(value),
                            .length = json_string_length(value)};
    return (ldr_result){.kind = LDR_TREE, .tree = value};
}

bool ldr_results_equal(const ldr_result *a, const ldr_result *b) {
    if (a->kind != b->kind)
        return false;
    if (a->kind == LDR_TEXT)
        return a->length == b->length && memcmp(a->text, b->text, a->length) == 0;
    return a->kind == LDR_TREE ? json_equal(a->tree, b->tree) : a->number == b->number;
}

ldr_result ldr_result_item(const json_t *tree, const ldr_result *item) {
    int64_t position;
    if (item->kind == LDR_TEXT)
        return ldr_result_of(json_object_getn(tree, item->text, item->length));
    if (ldr_result_size(item, 0, &position, NULL) != LDR_OK)
        return ldr_result_of(NULL);
    if (json_is_array(tree))
        return ldr_result_of(json_array_get(tree, (size_t)position));
    /* Keys that are numbers may be padded with zeros. */
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)tree, key, value) {
        char *end;
        if (*key && strtoll(key, &end, 10) == position && !*end)
            return ldr_result_of(value);
    }
    return ldr_result_of(NULL);
}

json_t *ldr_result_json(const ldr_result *result) {
    switch (result->kind) {
    case LDR_BOOLEAN:
        return json_boolean(result->number != 0);
    case LDR_NUMBER:
        if (result->number == floor(result->number) && fabs(result->number) < 0x1p53)
            return json_integer((json_int_t)result->number);
        return json_real(result->number);
    case LDR_TEXT:
        return json_stringn(result->text, result->length);
    case LDR_TREE:
        return json_deep_copy(result->tree);
    default:
        return json_null();
    }
}

static ldr_status unexpected(const ldr_result *result, ldr_error *error) {
    if (result->key)
        ldr_error_set(error, LDR_ERROR_MODEL, "%.*s in the configuration", result->key_length,
                      result->key);
    else
        ldr_error_set(error, LDR_ERROR_MODEL, "it");
    if (result->kind == LDR_NULL)
        ldr_error_append(error, " is missing");
    else if (result->kind == LDR_NUMBER)
        ldr_error_append(error, " is %.15g", result->number);
    else if (result->kind == LDR_TEXT)
        ldr_error_append(error, " is the text \"%.*s\"", (int)result->length, result->text);
    else
        ldr_error_append(error, result->kind == LDR_TREE ? " is a list or an object"
                                                         : " is true or false");
    return LDR_ERROR_MODEL;
}

/* Text is refused, or "false" in quotes would count as true. */
ldr_status ldr_result_condition(const ldr_result *result, bool *holds, ldr_error *error) {
    *holds = result->kind == LDR_TREE || result->number != 0;
    if (result->kind != LDR_TEXT)
        return LDR_OK;
    ldr_status status = unexpected(result, error);
    ldr_error_append(error, ", where true or false is expected");
    return status;
}

ldr_status ldr_result_size(const ldr_result *result, int64_t least, int64_t *size,
                           ldr_error *error) {
    double number = result->number;
    if (result->kind == LDR_NUMBER && number == floor(number) && number >= (double)least &&
        number <= INT32_MAX) {
        *size = (int64_t)number;
        return LDR_OK;
    }
    ldr_status status = unexpected(result, error);
    ldr_error_append(error, ", where a whole number from %" PRId64 " to %d is expected", least,
                     INT32_MAX);
    return status;
}
