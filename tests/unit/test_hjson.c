#include "host/json/hjson.h"
#include "tests/support/support.h"

#include <math.h>
#include <stdlib.h>

static ldr_status parse(const char *text, ldr_syntax syntax, json_t **value) {
    return ldr_hjson_parse(text, strlen(text), syntax, "sample", value, &test_error);
}

static const char *written(json_t *value, int indent) {
    char *text = ldr_json_write(value, indent);
    const char *kept = text_of("%s", text);
    free(text);
    json_decref(value);
    return kept;
}

static const struct {
    const char *text, *json;
} hjson_documents[] = {
    {"", "{}"},
    {"# one\n// two\n/* three */", "{}"},
    {"a: 1\nb: two words  \n", "{\"a\": 1, \"b\": \"two words\"}"},
    {"{a: 1, b: [1, 2,],}", "{\"a\": 1, \"b\": [1, 2]}"},
    {"a: x, y # kept\nb: 3 # dropped", "{\"a\": \"x, y # kept\", \"b\": 3}"},
    {"a: 8 GiB\nb: true story\nc: 007",
     "{\"a\": \"8 GiB\", \"b\": \"true story\", \"c\": \"007\"}"},
    {"a: 5e8\nb: 2.0\nc: 1e-5", "{\"a\": 500000000, \"b\": 2, \"c\": 1e-05}"},
    {"'a b' : 'it\\'s \"so\"'", "{\"a b\": \"it's \\\"so\\\"\"}"},
    {"a:\r\n  '''\r\n  x\r\n   'y'\r\n  '''\r\n", "{\"a\": \"x\\n 'y'\"}"},
    {"a: ''''''\nb: '''x'''", "{\"a\": \"\", \"b\": \"x\"}"},
    {"\xEF\xBB\xBF{\"a\": NaN, \"b\": null/**/}", "{\"a\": NaN, \"b\": null}"},
    {"# caf\xE9\ra: 1\rb: 2", "{\"a\": 1, \"b\": 2}"},
    {"just words", "\"just words\""},
};

START_TEST(reads_hjson) {
    json_t *value = NULL;
    assert_ok(parse(hjson_documents[_i].text, LDR_SYNTAX_HJSON, &value));
    const char *json = written(value, 0);
    ck_assert_str_eq(json, hjson_documents[_i].json);
}
END_TEST

static const char *const python_documents[] = {
    "[NaN, Infinity, -Infinity, 1000000000000000019884624838656, 1e999]",
    "[9223372036854775807, -9223372036854775808, 9223372036854775808]",
    "[10000.0, 1e-05, 0.0001, 0.1, -0.0, 1e+16, 1234.5, 5e-324, 1.7976931348623157e+308]",
    "{\"\": {}, \"a\": [], \"\\u00e9\": \"\\ud83d\\ude00\\n\\u007f x\\u0000\"}",
};

START_TEST(keeps_what_python_wrote) {
    json_t *value = NULL;
    assert_ok(parse(python_documents[_i], LDR_SYNTAX_JSON, &value));
    const char *json = written(value, 0);
    ck_assert_str_eq(json, python_documents[_i]);
}
END_TEST

static const struct {
    ldr_syntax syntax;
    const char *text, *words;
} faults[] = {
    {LDR_SYNTAX_HJSON, "a: {\n  b: 1\n  'b': 2\n}", "line 3, column 3: duplicate key \"b\""},
    {LDR_SYNTAX_HJSON, "a: [{b: 1, b: 2}]", "duplicate key"},
    {LDR_SYNTAX_HJSON, "{dtype: fp16}", "put it in quotes"},
    {LDR_SYNTAX_HJSON, "two words: 1", "expected a colon"},
    {LDR_SYNTAX_HJSON, "a: 1 /* open", "never closed"},
    {LDR_SYNTAX_HJSON, "a: '''open", "never closed"},
    {LDR_SYNTAX_HJSON, "a: \"C:\\models\"", "an escape"},
    {LDR_SYNTAX_HJSON, "a: caf\xE9", "UTF-8"},
    {LDR_SYNTAX_HJSON, "{a: }", "expected a value"},
    {LDR_SYNTAX_HJSON, "{} {}", "nothing more"},
    {LDR_SYNTAX_JSON, "", "truncated"},
    {LDR_SYNTAX_JSON, "{\"a\": \"b", "truncated"},
    {LDR_SYNTAX_JSON, "{\"a\": 1,}", "a key in double quotes"},
    {LDR_SYNTAX_JSON, "[1,]", "expected a value"},
    {LDR_SYNTAX_JSON, "[1 2]", "a comma"},
    {LDR_SYNTAX_JSON, "[01]", "a comma"},
    {LDR_SYNTAX_JSON, "{} # no", "nothing more"},
    {LDR_SYNTAX_JSON, "[\"\\u00001\"]", "may not start"},
    {LDR_SYNTAX_JSON, "{\"a\\u0000\": 1}", "may not hold"},
};

START_TEST(names_the_fault) {
    json_t *value = NULL;
    assert_fails(parse(faults[_i].text, faults[_i].syntax, &value), LDR_ERROR_MODEL,
                 faults[_i].words);
    assert_contains(test_error.message, "sample");
    ck_assert_ptr_null(value);
}
END_TEST

START_TEST(refuses_deep_nesting) {
    static char text[100000];
    json_t *value = NULL;
    memset(text, '[', sizeof text - 1);
    assert_fails(parse(text, LDR_SYNTAX_JSON, &value), LDR_ERROR_MODEL, "too deeply");
}
END_TEST

START_TEST(reads_utf16) {
    static const char *const orders[] = {"\xFF\xFE\"\0\x3D\xD8\x00\xDE\"\0",
                                         "\xFE\xFF\0\"\xD8\x3D\xDE\x00\0\""};
    json_t *value = NULL;
    assert_ok(ldr_hjson_parse(orders[_i], 10, LDR_SYNTAX_JSON, "sample", &value, &test_error));
    ck_assert_str_eq(json_string_value(value), "\xF0\x9F\x98\x80");
    json_decref(value);
}
END_TEST

START_TEST(indents_as_python_does) {
    json_t *value = NULL;
    assert_ok(parse("{a: [1, {}], b: []}", LDR_SYNTAX_HJSON, &value));
    const char *json = written(value, 2);
    ck_assert_str_eq(json, "{\n  \"a\": [\n    1,\n    {}\n  ],\n  \"b\": []\n}");
}
END_TEST

START_TEST(gives_numbers_however_spelled) {
    json_t *list = NULL;
    int64_t whole = 0;
    double real = 0;
    assert_ok(parse("[3.2e1, 0.5, 1e19, -Infinity, \"1\", \"\"]", LDR_SYNTAX_JSON, &list));
    ck_assert(ldr_json_whole(json_array_get(list, 0), &whole) && whole == 32);
    for (size_t i = 1; i <= json_array_size(list); i++)
        ck_assert(!ldr_json_whole(json_array_get(list, i), &whole));
    ck_assert(ldr_json_number(json_array_get(list, 3), &real) && real == -INFINITY);
    ck_assert(!ldr_json_number(json_array_get(list, 4), &real));
    ck_assert(!ldr_json_number(json_array_get(list, 5), &real));
    json_decref(list);
}
END_TEST

static int allocations_left;

static void *scarce_malloc(size_t size) {
    return allocations_left-- == 0 ? NULL : malloc(size);
}

START_TEST(survives_each_failed_allocation) {
    json_t *value = NULL;
    json_set_alloc_funcs(scarce_malloc, free);
    for (int allowed = 0; !value; allowed++) {
        allocations_left = allowed;
        ldr_status status = parse("a: [1, 2.5, NaN, {b: 'c'}]", LDR_SYNTAX_HJSON, &value);
        ck_assert_int_eq(status, allocations_left < 0 ? LDR_ERROR_MEMORY : LDR_OK);
    }
    const char *json = written(value, 0);
    ck_assert_str_eq(json, "{\"a\": [1, 2.5, NaN, {\"b\": \"c\"}]}");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, reads_hjson, 0, LDR_COUNT(hjson_documents));
    tcase_add_loop_test(tests, keeps_what_python_wrote, 0, LDR_COUNT(python_documents));
    tcase_add_loop_test(tests, names_the_fault, 0, LDR_COUNT(faults));
    tcase_add_test(tests, refuses_deep_nesting);
    tcase_add_loop_test(tests, reads_utf16, 0, 2);
    tcase_add_test(tests, indents_as_python_does);
    tcase_add_test(tests, gives_numbers_however_spelled);
    tcase_add_test(tests, survives_each_failed_allocation);
}
