/* Invents configurations for a variant, by reading which keys its expressions use, and how. */
#include "host/check/plugin.h"

#include "host/base/text.h"
#include "host/json/info.h"

#include <ctype.h>
#include <stdio.h>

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
    const char *after; /* the operator that follows it */
} term;

typedef struct inventor {
    const ldr_variant *variant;
    json_t *examples, *first;
    bool *visited; /* one per value */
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
    const char *start = at + (found->kind == KEY), *end = start;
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
    return true;
}

/* The expression of the value that a term names, the first time that it is asked for. */
static const char *follow(inventor *invent, const term *found) {
    ldr_table values = invent->variant->values;
    for (uint32_t i = 0; found->kind == VALUE && i < values.count; i++) {
        const ldr_value *value = &LDR_ROWS(ldr_value, values)[i];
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
    const ldr_variant *variant = invent->variant;
    for (size_t i = 0; i < LDR_COUNT(dimensions); i++) {
        term name = {.kind = VALUE};
        snprintf(name.name, sizeof name.name, "%s", dimensions[i].name);
        supply_size(invent, follow(invent, &name), dimensions[i].size, true);
    }
    for (uint32_t i = 0; i < variant->indices.count; i++)
        supply_size(invent, LDR_ROWS(ldr_value, variant->indices)[i].expression, OTHER_SIZE, true);
    for (uint32_t i = 0; i < variant->parts.count; i++) {
        const ldr_part *part = &LDR_ROWS(ldr_part, variant->parts)[i];
        supply_size(invent, part->rows, OTHER_SIZE, true);
        supply_size(invent, part->columns, OTHER_SIZE, true);
        supply_size(invent, part->groups, OTHER_SIZE, false);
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

static void vary_condition(inventor *invent, const char *expression) {
    for (term found; next_term(&expression, &found);) {
        const char *operand = found.after + strspn(found.after, "=!? ");
        if (found.kind == VALUE) {
            vary_condition(invent, follow(invent, &found));
        } else if (is_stated(invent->first, &found)) {
            continue;
        } else if (found.kind == STORED) {
            add_example(invent, &found, json_integer(OTHER_SIZE), "is stored");
        } else if (*operand == '\'') {
            ldr_error text;
            ldr_error_set(&text, LDR_OK, "is %.*s", (int)strcspn(operand + 1, "'"), operand + 1);
            add_example(invent, &found, json_string(text.message + strlen("is ")), text.message);
        } else if (*operand && strchr("<>+-*/%0123456789", *operand)) {
            add_example(invent, &found, json_integer(2), "is 2");
        } else {
            add_example(invent, &found, json_true(), "is true");
            add_example(invent, &found, json_false(), "is false");
        }
    }
}

ldr_status ldr_examples_of(const ldr_variant *variant, json_t **examples, ldr_error *error) {
    ldr_arena arena = {0};
    inventor invent = {variant, json_pack("[{s{}s{}}]", "config", "stored"), NULL, NULL, false};
    invent.first = json_array_get(invent.examples, 0);
    invent.visited = LDR_NEW(&arena, bool, variant->values.count);
    invent.failed = !invent.first || !invent.visited;
    if (!invent.failed) {
        supply_sizes(&invent);
        vary_condition(&invent, "tied");
        for (uint32_t i = 0; i < variant->parts.count; i++)
            vary_condition(&invent, LDR_ROWS(ldr_part, variant->parts)[i].when);
        for (uint32_t i = 0; i < variant->modules.count; i++)
            vary_condition(&invent, LDR_ROWS(ldr_module, variant->modules)[i].when);
    }
    ldr_arena_free(&arena);
    if (invent.failed)
        json_decref(invent.examples);
    *examples = invent.failed ? NULL : invent.examples;
    return invent.failed ? ldr_out_of_memory(error) : LDR_OK;
}

static bool matches(const char *pattern, const char *name) {
    while (*pattern && *name) {
        if (*pattern == '{' && strchr(pattern, '}')) {
            pattern = strchr(pattern, '}') + 1;
            name += strspn(name, "0123456789");
        } else if (*pattern++ != *name++) {
            return false;
        }
    }
    return !*pattern && !*name;
}

static ldr_status answer_probe(void *context, const char *name, int64_t *rows, ldr_error *error) {
    const ldr_example *example = context;
    const char *pattern;
    json_t *size;
    *rows = -1;
    json_object_foreach((json_t *)example->stored, pattern, size) {
        if (matches(pattern, name))
            *rows = json_integer_value(size);
    }
    json_t *answers = json_object_get(example->answers, "rows");
    return json_object_set_new_nocheck(answers, name, json_integer(*rows)) == 0
               ? LDR_OK
               : ldr_out_of_memory(error);
}

ldr_status ldr_example_build(const ldr_known_plugin *plugin, const ldr_variant *variant,
                             const json_t *description, ldr_example *example, ldr_error *error) {
    *example = (ldr_example){.plugin = plugin,
                             .stored = json_object_get(description, "stored"),
                             .answers = json_pack("{s{}}", "rows")};
    if (!example->answers)
        return ldr_out_of_memory(error);
    ldr_scope scope = {.config = json_object_get(description, "config"),
                       .probe = answer_probe,
                       .probe_context = example};
    ldr_schema *schema = &example->schema;
    bool claims;
    LDR_TRY(ldr_evaluate_condition(variant->claims, &scope, &claims, error));
    LDR_TRY(ldr_schema_build(variant, &scope, NULL, schema, error));
    LDR_TRY(ldr_packing_build(schema, LDR_LAYOUT_HF, false, &schema->arena, &example->hf, error));
    return ldr_packing_build(schema, LDR_LAYOUT_FUSED, schema->tied, &schema->arena,
                             &example->fused, error);
}

void ldr_example_free(ldr_example *example) {
    ldr_schema_free(&example->schema);
    json_decref(example->answers);
}
