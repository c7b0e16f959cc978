#include "host/model/expression.h"
#include "tests/support/support.h"

#include <string.h>

static ldr_status probe(void *context, const char *name, bool last, int64_t *rows,
                        ldr_error *error) {
    (void)context, (void)error;
    *rows = strcmp(name, "layers.3.weight") != 0 ? -1 : last ? 7 : 50;
    return LDR_OK;
}

static ldr_status evaluate(const char *expression, double *number) {
    json_t *config = json_loads("{\"a\": 6, \"t\": \"x\", \"o\": {\"b\": 0.5}, \"n\": null,"
                                "\"l\": [4, \"x\"], \"m\": {\"3\": {\"d\": 9}}}",
                                0, NULL);
    json_t *values = json_pack("{s:i}", "heads", 4);
    ldr_scope scope = {.file = values,
                       .config = config,
                       .values = values,
                       .index_names = {"layer"},
                       .indices = {3},
                       .index_count = 1,
                       .probe = probe};
    ldr_result result;
    ldr_status status = ldr_evaluate(expression, &scope, &result, &test_error);
    if (status == LDR_OK)
        *number = result.kind == LDR_NULL ? -99 : result.number;
    json_decref(config);
    json_decref(values);
    return status;
}

START_TEST(expressions_have_their_values) {
    static const struct {
        const char *expression;
        double value;
    } cases[] = {
        {"1 + 2 * 3 - 8 / 4 / 2", 6},
        {"-(1 + 2) * heads % 5", -2},
        {"$a / heads", 1.5},
        {"floor(7 / 2) + ceil(7 / 2) + sqrt(9)", 10},
        {"$o.b", 0.5},
        {"$a.b ?? $n ?? 1e3", 1000},
        {"0 ?? 5", 0},
        {"$absent * 2", -99},
        {"$t == 'x' && $t != 'xy' && !$absent && $o", 1},
        {"$n == null || $t", 1},
        {"layer >= 3 && layer <= 3 && !(layer < 3 || layer > 3)", 1},
        {"false ? $t * 2 : true ? 2 : 3", 2},
        {"$n ?? 0 ? 1 : 2", 2},
        {"has('layers.{layer}.weight') ? rows('layers.3.weight') : 0", 50},
        {"rows('other')", -99},
        {"columns('layers.3.weight') + $.heads", 11},
        {"$l[layer - 3] + $m[layer].d + $o['b']", 13.5},
        {"$l[2] ?? $l[-1] ?? $l[0.5] ?? $a[0] ?? $absent[0].x", -99},
        {"length($l) * 100 + length($o) * 10 + length($n)", 210},
        {"find($l, 'x') * 10 + find($l, heads)", 10},
        {"find($l, 5) ?? find($n, 5) ?? min(1, $n)", -99},
        {"min(heads, 9) * max(2, -3)", 8},
        {"$n ? refuse('never') : 1", 1},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        double number = 0;
        assert_ok(evaluate(cases[i].expression, &number));
        ck_assert_msg(number == cases[i].value, "%s gave %g", cases[i].expression, number);
    }
}
END_TEST

START_TEST(mistakes_are_named_even_where_they_are_not_reached) {
    static const char *const cases[][2] = {
        {"", "a value is expected"},
        {"true ? 1 : head", "an unknown name at column 12"},
        {"false && round(1)", "an unknown function"},
        {"(1", "a ) is expected"},
        {"1 ? 2", "a : is expected"},
        {"'open", "a closing quote"},
        {"1 2", "an operator is expected"},
        {"$t + 1", "t in the configuration is not a number"},
        {"$t ? 1 : 2", "true or false is expected"},
        {"has('{expert}')", "unknown index"},
    };
    double number;
    for (size_t i = 0; i < LDR_COUNT(cases); i++)
        assert_fails(evaluate(cases[i][0], &number), LDR_ERROR_MODEL, cases[i][1]);
    char deep[1000] = {0};
    memset(deep, '(', sizeof deep - 1);
    assert_fails(evaluate(deep, &number), LDR_ERROR_MODEL, "too much nesting");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, expressions_have_their_values);
    tcase_add_test(tests, mistakes_are_named_even_where_they_are_not_reached);
}
