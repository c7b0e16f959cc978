/* A recursive-descent parser that evaluates as it reads. */
#include "host/model/expression.h"

#include "host/base/text.h"

#include <math.h>

enum { MAX_DEPTH = 64 };

typedef struct reader {
    const char *expression, *at;
    const ldr_scope *scope;
    ldr_error *error;
    int depth;
    bool skipping; /* in a branch that is not taken, where only the syntax is checked */
} reader;

/* Longer signs come before their prefixes. */
static const struct operation {
    const char *sign;
    int precedence;
} operations[] = {
    {"??", 1}, {"||", 2}, {"&&", 3}, {"==", 4}, {"!=", 4}, {"<=", 5}, {">=", 5},
    {"<", 5},  {">", 5},  {"+", 6},  {"-", 6},  {"*", 7},  {"/", 7},  {"%", 7},
};

static ldr_status read_expression(reader *in, ldr_result *result);

static ldr_status mistake(const reader *in, const char *what) {
    return ldr_fail(in->error, LDR_ERROR_MODEL, "%s at column %d of the expression \"%s\"", what,
                    (int)(in->at - in->expression) + 1, in->expression);
}

static ldr_result boolean(bool holds) {
    return (ldr_result){.kind = LDR_BOOLEAN, .number = holds};
}

static ldr_result number(double value) {
    return (ldr_result){.kind = LDR_NUMBER, .number = value};
}

static void skip_spaces(reader *in) {
    in->at += strspn(in->at, " \t\n");
}

static bool accept(reader *in, char sign) {
    skip_spaces(in);
    bool found = *in->at == sign;
    in->at += found;
    return found;
}

static bool is_digit(char letter) {
    return letter >= '0' && letter <= '9';
}

static size_t word_length(const char *text) {
    size_t length = 0;
    while (is_digit(text[length]) || text[length] == '_' ||
           ((text[length] | 0x20) >= 'a' && (text[length] | 0x20) <= 'z'))
        length++;
    return length;
}

static bool is_word(const char *word, size_t length, const char *name) {
    return strncmp(word, name, length) == 0 && name[length] == '\0';
}

static ldr_status condition(const reader *in, const ldr_result *value, bool *holds) {
    *holds = false;
    return in->skipping ? LDR_OK : ldr_result_condition(value, holds, in->error);
}

static ldr_status require_number(const reader *in, const ldr_result *value) {
    if (in->skipping || value->kind == LDR_NUMBER || value->kind == LDR_NULL)
        return LDR_OK;
    if (value->key)
        return ldr_fail(in->error, LDR_ERROR_MODEL, "%.*s in the configuration is not a number",
                        value->key_length, value->key);
    return mistake(in, "a number is expected");
}

static ldr_status read_key(reader *in, ldr_result *result) {
    const char *key = in->at;
    const json_t *value = in->scope->config;
    for (bool more = true; more; in->at += more) {
        size_t length = word_length(in->at);
        if (length == 0)
            return mistake(in, "a key is expected");
        value = json_object_getn(value, in->at, length);
        in->at += length;
        more = *in->at == '.';
    }
    *result = ldr_result_of(value);
    result->key = key;
    result->key_length = (int)(in->at - key);
    return LDR_OK;
}

static ldr_status probe(reader *in, bool wants_rows, ldr_result *value) {
    if (value->kind != LDR_TEXT)
        return mistake(in, "a tensor's name is expected");
    char name[LDR_MAX_NAME_BYTES];
    int64_t rows = -1;
    LDR_TRY(ldr_expand_pattern(value->text, value->length, in->scope, name, in->error));
    if (in->scope->probe)
        LDR_TRY(in->scope->probe(in->scope->probe_context, name, &rows, in->error));
    if (wants_rows)
        *value = rows < 0 ? ldr_result_of(NULL) : number((double)rows);
    else
        *value = boolean(rows >= 0);
    return LDR_OK;
}

static ldr_status read_call(reader *in, const char *word, size_t length, ldr_result *result) {
    static const struct {
        const char *name;
        double (*apply)(double);
    } functions[] = {{"floor", floor}, {"ceil", ceil}, {"sqrt", sqrt}};
    LDR_TRY(read_expression(in, result));
    if (!accept(in, ')'))
        return mistake(in, "a ) is expected");
    if (is_word(word, length, "has") || is_word(word, length, "rows"))
        return in->skipping ? LDR_OK : probe(in, word[0] == 'r', result);
    for (size_t i = 0; i < LDR_COUNT(functions); i++) {
        if (is_word(word, length, functions[i].name)) {
            result->number = functions[i].apply(result->number);
            return require_number(in, result);
        }
    }
    in->at = word;
    return mistake(in, "an unknown function");
}

static ldr_status read_name(reader *in, ldr_result *result) {
    const char *word = in->at;
    size_t length = word_length(word);
    if (length == 0)
        return mistake(in, "a value is expected");
    in->at += length;
    if (accept(in, '('))
        return read_call(in, word, length, result);
    const json_t *value = json_object_getn(in->scope->values, word, length);
    *result = ldr_result_of(value);
    if (value || is_word(word, length, "null"))
        return LDR_OK;
    if (is_word(word, length, "true") || is_word(word, length, "false")) {
        *result = boolean(word[0] == 't');
        return LDR_OK;
    }
    for (size_t i = 0; i < in->scope->index_count; i++) {
        if (is_word(word, length, in->scope->index_names[i]) && in->scope->indices[i] >= 0) {
            *result = number((double)in->scope->indices[i]);
            return LDR_OK;
        }
    }
    in->at = word;
    return mistake(in, "an unknown name");
}

static ldr_status read_primary(reader *in, ldr_result *result) {
    if (accept(in, '$'))
        return read_key(in, result);
    if (accept(in, '(')) {
        LDR_TRY(read_expression(in, result));
        return accept(in, ')') ? LDR_OK : mistake(in, "a ) is expected");
    }
    if (accept(in, '\'')) {
        *result = (ldr_result){.kind = LDR_TEXT, .text = in->at, .length = strcspn(in->at, "'")};
        in->at += result->length;
        return accept(in, '\'') ? LDR_OK : mistake(in, "a closing quote is expected");
    }
    if (!is_digit(*in->at))
        return read_name(in, result);
    char *end;
    *result = number(ldr_parse_real(in->at, &end));
    in->at = end;
    return LDR_OK;
}

static ldr_status read_unary(reader *in, ldr_result *result) {
    if (++in->depth > MAX_DEPTH)
        return mistake(in, "too much nesting");
    if (accept(in, '!')) {
        bool holds;
        LDR_TRY(read_unary(in, result));
        LDR_TRY(condition(in, result, &holds));
        *result = boolean(!holds);
    } else if (accept(in, '-')) {
        LDR_TRY(read_unary(in, result));
        LDR_TRY(require_number(in, result));
        result->number = -result->number;
    } else {
        LDR_TRY(read_primary(in, result));
    }
    in->depth--;
    return LDR_OK;
}

static bool are_equal(const ldr_result *a, const ldr_result *b) {
    if (a->kind != b->kind)
        return false;
    if (a->kind == LDR_TEXT)
        return a->length == b->length && memcmp(a->text, b->text, a->length) == 0;
    return a->kind == LDR_TREE ? json_equal(a->tree, b->tree) : a->number == b->number;
}

static ldr_result calculate(const char *sign, double a, double b) {
    switch (sign[0]) {
    case '<':
        return boolean(sign[1] ? a <= b : a < b);
    case '>':
        return boolean(sign[1] ? a >= b : a > b);
    case '+':
        return number(a + b);
    case '-':
        return number(a - b);
    case '*':
        return number(a * b);
    case '/':
        return number(a / b);
    default:
        return number(fmod(a, b));
    }
}

static ldr_status combine(const reader *in, const char *sign, ldr_result *left,
                          const ldr_result *right) {
    if (sign[0] == '=' || sign[0] == '!') {
        *left = boolean(are_equal(left, right) == (sign[0] == '='));
        return LDR_OK;
    }
    LDR_TRY(require_number(in, left));
    LDR_TRY(require_number(in, right));
    if (left->kind != LDR_NULL)
        *left = right->kind == LDR_NULL ? *right : calculate(sign, left->number, right->number);
    return LDR_OK;
}

static ldr_status read_binary(reader *in, int precedence, ldr_result *left);

/* Reads the right side of ??, || or &&, which counts only if the left does not decide. */
static ldr_status read_lazy(reader *in, const struct operation *operation, ldr_result *left) {
    bool fallback = operation->sign[0] == '?', holds = false, was_skipping = in->skipping;
    if (!fallback)
        LDR_TRY(condition(in, left, &holds));
    bool decided = fallback ? left->kind != LDR_NULL : holds == (operation->sign[0] == '|');
    ldr_result right;
    in->skipping |= decided;
    LDR_TRY(read_binary(in, operation->precedence + 1, &right));
    in->skipping = was_skipping;
    if (!fallback && !decided)
        LDR_TRY(condition(in, &right, &holds));
    if (!fallback)
        *left = boolean(holds);
    else if (!decided && (right.kind != LDR_NULL || !left->key))
        *left = right; /* If both are missing, the first key is the one to ask for. */
    return LDR_OK;
}

static ldr_status read_binary(reader *in, int precedence, ldr_result *left) {
    enum { LAST_LAZY = 3 };
    const struct operation *end = operations + LDR_COUNT(operations);
    LDR_TRY(read_unary(in, left));
    for (;;) {
        skip_spaces(in);
        const struct operation *operation = *in->at ? operations : end;
        while (operation < end && !ldr_starts_with(in->at, operation->sign))
            operation++;
        if (operation == end || operation->precedence < precedence)
            return LDR_OK;
        in->at += strlen(operation->sign);
        if (operation->precedence <= LAST_LAZY) {
            LDR_TRY(read_lazy(in, operation, left));
        } else {
            ldr_result right;
            LDR_TRY(read_binary(in, operation->precedence + 1, &right));
            LDR_TRY(combine(in, operation->sign, left, &right));
        }
    }
}

static ldr_status read_expression(reader *in, ldr_result *result) {
    LDR_TRY(read_binary(in, 0, result));
    if (!accept(in, '?'))
        return LDR_OK;
    bool holds, was_skipping = in->skipping;
    ldr_result otherwise;
    LDR_TRY(condition(in, result, &holds));
    in->depth++;
    in->skipping = was_skipping || !holds;
    LDR_TRY(read_expression(in, result));
    if (!accept(in, ':'))
        return mistake(in, "a : is expected");
    in->skipping = was_skipping || holds;
    LDR_TRY(read_expression(in, &otherwise));
    in->skipping = was_skipping;
    in->depth--;
    if (!holds)
        *result = otherwise;
    return LDR_OK;
}

ldr_status ldr_evaluate(const char *expression, const ldr_scope *scope, ldr_result *result,
                        ldr_error *error) {
    reader in = {.expression = expression, .at = expression, .scope = scope, .error = error};
    LDR_TRY(read_expression(&in, result));
    return *in.at ? mistake(&in, "an operator is expected") : LDR_OK;
}

ldr_status ldr_evaluate_condition(const char *expression, const ldr_scope *scope, bool *holds,
                                  ldr_error *error) {
    ldr_result result = boolean(true);
    if (expression)
        LDR_TRY(ldr_evaluate(expression, scope, &result, error));
    return ldr_result_condition(&result, holds, error);
}

ldr_status ldr_evaluate_size(const char *expression, const ldr_scope *scope, int64_t least,
                             int64_t *size, ldr_error *error) {
    ldr_result result;
    LDR_TRY(ldr_evaluate(expression, scope, &result, error));
    ldr_status status = ldr_result_size(&result, least, size, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "%s: ", expression);
    return status;
}
