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

static ldr_status read_field(reader *in, const json_t *object, ldr_result *result) {
    size_t length = word_length(in->at);
    if (length == 0)
        return mistake(in, "a key is expected");
    *result = ldr_result_of(json_object_getn(object, in->at, length));
    in->at += length;
    return LDR_OK;
}

/* Reads any .key and [item] after a value. */
static ldr_status read_items(reader *in, ldr_result *result) {
    while (*in->at == '.' || *in->at == '[') {
        const json_t *tree = result->kind == LDR_TREE ? result->tree : NULL;
        if (*in->at++ == '.') {
            LDR_TRY(read_field(in, tree, result));
            continue;
        }
        ldr_result item;
        LDR_TRY(read_expression(in, &item));
        if (!accept(in, ']'))
            return mistake(in, "a ] is expected");
        *result = ldr_result_item(tree, &item);
    }
    return LDR_OK;
}

static ldr_status read_key(reader *in, ldr_result *result) {
    bool from_top = *in->at == '.';
    const char *key = in->at += from_top;
    LDR_TRY(read_field(in, from_top ? in->scope->file : in->scope->config, result));
    LDR_TRY(read_items(in, result));
    result->key = key;
    result->key_length = (int)(in->at - key);
    return LDR_OK;
}

typedef enum function {
    HAS,
    ROWS,
    COLUMNS,
    FLOOR,
    CEIL,
    SQRT,
    LOG,
    REFUSE,
    LENGTH,
    FIND, /* from here on, they take two arguments */
    MIN,
    MAX,
    FUNCTION_COUNT
} function;

static const char *const function_names[] = {"has", "rows",   "columns", "floor", "ceil", "sqrt",
                                             "log", "refuse", "length",  "find",  "min",  "max"};
_Static_assert(LDR_COUNT(function_names) == FUNCTION_COUNT, "each function has a name");

static ldr_status probe(reader *in, function called, ldr_result *value) {
    if (value->kind != LDR_TEXT)
        return mistake(in, "a tensor's name is expected");
    char name[LDR_MAX_NAME_BYTES];
    int64_t size = -1;
    const ldr_scope *scope = in->scope;
    LDR_TRY(ldr_expand_pattern(value->text, value->length, scope, name, in->error));
    if (scope->probe)
        LDR_TRY(scope->probe(scope->probe_context, name, called == COLUMNS, &size, in->error));
    if (called == HAS)
        *value = boolean(size >= 0);
    else
        *value = size < 0 ? ldr_result_of(NULL) : number((double)size);
    return LDR_OK;
}

static ldr_status search(const reader *in, function called, ldr_result *list,
                         const ldr_result *wanted) {
    if (list->kind != LDR_TREE && list->kind != LDR_NULL && list->key)
        return ldr_fail(in->error, LDR_ERROR_MODEL,
                        "%.*s in the configuration is not a list or an object", list->key_length,
                        list->key);
    const json_t *tree = list->kind == LDR_TREE ? list->tree : NULL;
    size_t count = json_array_size(tree);
    *list =
        called == LENGTH ? number((double)(count + json_object_size(tree))) : ldr_result_of(NULL);
    for (size_t i = 0; i < count && list->kind == LDR_NULL; i++) {
        ldr_result item = ldr_result_of(json_array_get(tree, i));
        if (ldr_results_equal(&item, wanted))
            *list = number((double)i);
    }
    return LDR_OK;
}

static ldr_status apply(reader *in, function called, ldr_result *first, const ldr_result *second) {
    if (called <= COLUMNS)
        return probe(in, called, first);
    if (called == REFUSE)
        return ldr_fail(in->error, LDR_ERROR_MODEL, "%.*s", (int)first->length,
                        first->kind == LDR_TEXT ? first->text : "");
    if (called == LENGTH || called == FIND)
        return search(in, called, first, second);
    LDR_TRY(require_number(in, first));
    LDR_TRY(require_number(in, second));
    double x = first->number, y = second->number;
    first->number = called == FLOOR  ? floor(x)
                    : called == CEIL ? ceil(x)
                    : called == SQRT ? sqrt(x)
                    : called == LOG  ? log(x)
                    : called == MIN  ? fmin(x, y)
                                     : fmax(x, y);
    if (first->kind == LDR_NULL || second->kind == LDR_NULL)
        *first = (ldr_result){.kind = LDR_NULL, .key = first->key, .key_length = first->key_length};
    return LDR_OK;
}

static ldr_status read_call(reader *in, const char *word, size_t length, ldr_result *result) {
    function called = 0;
    while (called < FUNCTION_COUNT && !is_word(word, length, function_names[called]))
        called++;
    if (called == FUNCTION_COUNT) {
        in->at = word;
        return mistake(in, "an unknown function");
    }
    ldr_result second = number(0);
    LDR_TRY(read_expression(in, result));
    if (called >= FIND)
        LDR_TRY(accept(in, ',') ? read_expression(in, &second) : mistake(in, "a , is expected"));
    if (!accept(in, ')'))
        return mistake(in, "a ) is expected");
    return in->skipping ? LDR_OK : apply(in, called, result, &second);
}

static ldr_status read_name(reader *in, ldr_result *result) {
    const ldr_scope *scope = in->scope;
    const char *word = in->at;
    size_t length = word_length(word);
    if (length == 0)
        return mistake(in, "a value is expected");
    in->at += length;
    if (accept(in, '('))
        return read_call(in, word, length, result);
    bool declared = false;
    if (scope->demand)
        LDR_TRY(scope->demand(scope->demand_context, word, length, !in->skipping, &declared,
                              in->error));
    const json_t *value = json_object_getn(scope->layer_values, word, length);
    if (!value)
        value = json_object_getn(scope->values, word, length);
    *result = ldr_result_of(value);
    if (value || (declared && in->skipping))
        return read_items(in, result);
    if (is_word(word, length, "null"))
        return LDR_OK;
    if (is_word(word, length, "true") || is_word(word, length, "false")) {
        *result = boolean(word[0] == 't');
        return LDR_OK;
    }
    for (size_t i = 0; i < scope->index_count; i++) {
        if (is_word(word, length, scope->index_names[i]) && scope->indices[i] >= 0) {
            *result = number((double)scope->indices[i]);
            return LDR_OK;
        }
    }
    in->at = word;
    return mistake(in, declared ? "a value that depends on itself" : "an unknown name");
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
        *left = boolean(ldr_results_equal(left, right) == (sign[0] == '='));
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
