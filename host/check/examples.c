/* Invents configurations for a family, by reading which keys its expressions use, and how. */
#include "host/check/plugin.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/json/info.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

enum { OTHER_SIZE = 6, MAX_EXAMPLES = 64 };

/* No two are equal and the vocabulary is odd, so that a wrong size or axis shows. */
static const struct {
    const char *name;
    int size;
} dimensions[] = {{"layers", 4},   {"hidden", 48}, {"heads", 4}, {"kv_heads", 2},
                  {"head_dim", 8}, {"ffn", 72},    {"vocab", 37}};

/* What an expression reads: $key, has('pattern') or rows('pattern'), or a value's name. */
typedef struct term {
    enum { KEY, STORED, VALUE } kind;
    char name[LDR_MAX_NAME_BYTES];
    const char *start;
    const char *after;   /* the operator that follows it */
    const char *operand; /* the same, past an ==, != or ?? */
} term;

typedef struct inventor {
    const ldr_tables *tables;
    json_t *examples, *first;
    bool *visited; /* one per value, then per value of a layer */
    bool failed;   /* for lack of memory */
} inventor;

static const char *past_text(const char *opening_quote) {
    const char *closing = strchr(opening_quote + 1, '\'');
    return closing ? closing + 1 : opening_quote + strlen(opening_quote);
}

/* Finds the next term and moves the cursor past it. Faulty syntax is left to the evaluator. */
static bool next_term(const char **cursor, term *found) {
    const char *at = *cursor;
    while (at && *at && *at != '$' && *at != '_' && !isalpha((unsigned char)*at))
        at = *at == '\'' ? past_text(at) : at + 1;
    if (!at || !*at)
        return false;
    found->kind = *at == '$' ? KEY : VALUE;
    found->start = at;
    /* An invented configuration has no text_config, so $.key is $key. */
    const char *start = at + strspn(at, "$."), *end = start;
    while (isalnum((unsigned char)*end) || *end == '_' || *end == '.')
        end++;
    const char *argument = end + strspn(end, " (");
    *cursor = end;
    if (found->kind == VALUE && *argument == '\'') {
        found->kind = STORED;
        *cursor = past_text(argument);
        start = argument + 1;
        end = start + strcspn(start, "'");
    }
    snprintf(found->name, sizeof found->name, "%.*s", (int)(end - start), start);
    found->after = *cursor + strspn(*cursor, " )");
    found->operand = found->after + strspn(found->after, "=!? ");
    return true;
}

/* The expression of the value that a term names, the first time that it is asked for. */
static const char *follow(inventor *invent, const term *found) {
    ldr_table values = invent->tables->values, of_layer = invent->tables->layer_values;
    for (uint32_t i = 0; found->kind == VALUE && i < values.count + of_layer.count; i++) {
        const ldr_value *value = i < values.count
                                     ? &LDR_ROWS(ldr_value, values)[i]
                                     : &LDR_ROWS(ldr_value, of_layer)[i - values.count];
        if (!invent->visited[i] && ldr_equal(value->name, found->name)) {
            invent->visited[i] = true;
            return value->expression;
        }
    }
    return NULL;
}

static bool is_stated(const json_t *example, const term *found) {
    return found->kind == KEY
               ? ldr_json_at(json_object_get(example, "config"), found->name) != NULL
               : json_object_get(json_object_get(example, "stored"), found->name) != NULL;
}

/* Takes over `value`. */
static void state(inventor *invent, json_t *example, const term *found, json_t *value) {
    json_t *object = json_object_get(example, found->kind == KEY ? "config" : "stored");
    const char *name = found->name;
    for (const char *dot; found->kind == KEY && (dot = strchr(name, '.')); name = dot + 1) {
        size_t length = (size_t)(dot - name);
        if (!json_is_object(json_object_getn(object, name, length)))
            invent->failed |= json_object_setn_new(object, name, length, json_object()) != 0;
        object = json_object_getn(object, name, length);
    }
    invent->failed |= json_object_set_new_nocheck(object, name, value) != 0;
}

/* Gives a number to each term that a size cannot do without: one that is neither tested nor has a
 * default. With `overrule`, the first one that has a default gets it too. */
static void supply_size(inventor *invent, const char *expression, int size, bool overrule) {
    for (term found; next_term(&expression, &found);) {
        bool has_default = ldr_starts_with(found.after, "??");
        if (has_default ? !overrule : *found.after && strchr("?&|=!<>", *found.after))
            continue;
        if (found.kind == VALUE) {
            supply_size(invent, follow(invent, &found), size, false);
            continue;
        }
        if (!is_stated(invent->first, &found))
            state(invent, invent->first, &found, json_integer(size));
        overrule = false;
    }
}

static void supply_sizes(inventor *invent) {
    const ldr_tables *tables = invent->tables;
    for (size_t i = 0; i < LDR_COUNT(dimensions); i++) {
        term name = {.kind = VALUE};
        snprintf(name.name, sizeof name.name, "%s", dimensions[i].name);
        supply_size(invent, follow(invent, &name), dimensions[i].size, true);
    }
    for (uint32_t i = 0; i < tables->indices.count; i++)
        supply_size(invent, LDR_ROWS(ldr_value, tables->indices)[i].expression, OTHER_SIZE, true);
    for (uint32_t i = 0; i < tables->rows.count; i++) {
        const ldr_weight_row *row = &LDR_ROWS(ldr_weight_row, tables->rows)[i];
        for (int axis = 0; axis < row->ndim; axis++)
            supply_size(invent, row->axes[axis], OTHER_SIZE, true);
        supply_size(invent, row->groups, OTHER_SIZE, false);
    }
}

/* Takes over `value`. */
static void add_example(inventor *invent, const term *found, json_t *value, const char *shown) {
    json_t *example = json_deep_copy(invent->first);
    ldr_error change;
    ldr_error_set(&change, LDR_OK, "%s %s", found->name, shown);
    state(invent, example, found, value);
    invent->failed |= json_object_set_new(example, "change", json_string(change.message)) != 0;
    bool wanted = json_array_size(invent->examples) < MAX_EXAMPLES;
    for (size_t i = 0; wanted && i < json_array_size(invent->examples); i++)
        wanted = !json_equal(example, json_array_get(invent->examples, i));
    invent->failed |= wanted && json_array_append(invent->examples, example) != 0;
    json_decref(example);
}

typedef enum usage { AS_CONDITION, AS_NUMBER, AS_LIST } usage;

static bool follows(const char *expression, const char *end, const char *text) {
    return (size_t)(end - expression) >= strlen(text) && ldr_starts_with(end - strlen(text), text);
}

/* What the operators around a term take it for. `whole` is that of the expression. */
static usage usage_of(const char *expression, const term *found, usage whole) {
    static const char *const numeric[] = {"<", ">", "<=",  ">=",  "+",   "-",    "*",    "/",
                                          "%", ",", "min", "max", "log", "sqrt", "ceil", "floor"};
    const char *end = found->start;
    while (end > expression && strchr(" (", end[-1]))
        end--;
    if (follows(expression, end, "find") || follows(expression, end, "length"))
        return AS_LIST;
    for (size_t i = 0; i < LDR_COUNT(numeric); i++)
        if (follows(expression, end, numeric[i]))
            return AS_NUMBER;
    if (*found->operand && strchr("<>+-*/%0123456789", *found->operand))
        return AS_NUMBER;
    bool is_result = !*found->after || *found->after == ':' || ldr_starts_with(found->after, "??");
    return is_result ? whole : AS_CONDITION;
}

static void vary_expression(inventor *invent, const char *expression, usage whole) {
    const char *cursor = expression;
    for (term found; next_term(&cursor, &found);) {
        const char *operand = found.operand;
        usage used = usage_of(expression, &found, whole);
        if (found.kind == VALUE) {
            vary_expression(invent, follow(invent, &found), used);
        } else if (is_stated(invent->first, &found)) {
            continue;
        } else if (found.kind == STORED) {
            add_example(invent, &found, json_integer(OTHER_SIZE), "is stored");
        } else if (*operand == '\'') {
            ldr_error text;
            ldr_error_set(&text, LDR_OK, "is %.*s", (int)strcspn(operand + 1, "'"), operand + 1);
            add_example(invent, &found, json_string(text.message + strlen("is ")), text.message);
        } else if (used == AS_NUMBER) {
            add_example(invent, &found, json_integer(2), "is 2");
        } else if (used == AS_LIST) {
            add_example(invent, &found, json_pack("[i]", 1), "is [1]");
        } else {
            add_example(invent, &found, json_true(), "is true");
            add_example(invent, &found, json_false(), "is false");
        }
    }
}

static bool add_stated(json_t *examples, const json_t *first, json_t *changes) {
    json_t *config = json_deep_copy(first);
    char *text = changes == first ? NULL : json_dumps(changes, JSON_ENCODE_ANY);
    bool done = json_object_update_recursive(config, changes) == 0 &&
                json_array_append_new(examples, json_pack("{sOs{}ss*}", "config", config, "stored",
                                                          "change", text)) == 0;
    free(text);
    json_decref(config);
    return done;
}

static ldr_status read_examples(const char *text, json_t **examples, ldr_error *error) {
    json_t *stated;
    LDR_TRY(ldr_hjson_parse(text, strlen(text), LDR_SYNTAX_HJSON, "its example", &stated, error));
    json_t *first = json_is_array(stated) ? json_array_get(stated, 0) : stated;
    *examples = json_array();
    ldr_status status = LDR_OK;
    for (size_t i = 0; status == LDR_OK && (i == 0 || i < json_array_size(stated)); i++) {
        json_t *changes = i ? json_array_get(stated, i) : first;
        if (!json_is_object(changes))
            status = ldr_fail(error, LDR_ERROR_MODEL, "its example is not keys and values");
        else if (!add_stated(*examples, first, changes))
            status = ldr_out_of_memory(error);
    }
    json_decref(stated);
    return status;
}

ldr_status ldr_examples_of(const ldr_tables *tables, json_t **examples, ldr_error *error) {
    *examples = NULL;
    if (tables->example)
        return read_examples(tables->example, examples, error);
    ldr_arena arena = {0};
    inventor invent = {tables, json_pack("[{s{}s{}}]", "config", "stored"), NULL, NULL, false};
    invent.first = json_array_get(invent.examples, 0);
    invent.visited = LDR_NEW(&arena, bool, tables->values.count + tables->layer_values.count);
    invent.failed = !invent.first || !invent.visited;
    if (!invent.failed) {
        supply_sizes(&invent);
        vary_expression(&invent, "tied", AS_CONDITION);
        for (uint32_t i = 0; i < tables->rows.count; i++)
            vary_expression(&invent, LDR_ROWS(ldr_weight_row, tables->rows)[i].when, AS_CONDITION);
        for (uint32_t i = 0; i < tables->modules.count; i++)
            vary_expression(&invent, LDR_ROWS(ldr_module, tables->modules)[i].when, AS_CONDITION);
    }
    ldr_arena_free(&arena);
    if (invent.failed)
        json_decref(invent.examples);
    *examples = invent.failed ? NULL : invent.examples;
    return invent.failed ? ldr_out_of_memory(error) : LDR_OK;
}

static ldr_status answer_probe(void *context, const char *name, bool last, int64_t *size,
                               ldr_error *error) {
    const ldr_example *example = context;
    const char *pattern;
    json_t *stated;
    int64_t layer;
    *size = -1;
    json_object_foreach((json_t *)example->stored, pattern, stated) {
        if (ldr_pattern_matches(pattern, name, &layer))
            *size = json_integer_value(stated);
    }
    json_t *answers = json_object_get(example->answers, last ? "columns" : "rows");
    return json_object_set_new_nocheck(answers, name, json_integer(*size)) == 0
               ? LDR_OK
               : ldr_out_of_memory(error);
}

ldr_status ldr_example_build(const ldr_known_plugin *plugin, const ldr_tables *tables,
                             const json_t *description, ldr_example *example, ldr_error *error) {
    *example = (ldr_example){.plugin = plugin,
                             .stored = json_object_get(description, "stored"),
                             .answers = json_pack("{s{}s{}}", "rows", "columns")};
    if (!example->answers)
        return ldr_out_of_memory(error);
    const json_t *config = json_object_get(description, "config");
    ldr_scope scope = {
        .file = config, .config = config, .probe = answer_probe, .probe_context = example};
    ldr_schema *schema = &example->schema;
    bool claims;
    LDR_TRY(ldr_evaluate_condition(tables->family->claims, &scope, &claims, error));
    LDR_TRY(ldr_schema_build(tables, &scope, NULL, schema, error));
    return ldr_layout_build(schema, &(ldr_layout_choice){.name = "hf"}, &schema->arena,
                            &example->hf, error);
}

void ldr_example_free(ldr_example *example) {
    ldr_schema_free(&example->schema);
    json_decref(example->answers);
}
