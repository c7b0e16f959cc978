#include "host/layout/naming.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/plugin/spelling.h"

#include <stdlib.h>

#define PARENT "{parent}"

typedef struct ldr_builtin_layout {
    const char *name;
    /* What a role with no entry gets: its hf tensor, its hf name as [out, in], or its fused one. */
    enum { AS_STORED, AS_PLAIN, AS_FUSED } fallback;
    const char *rules;
} builtin_layout;

static const builtin_layout builtins[] = {
    {"hf", AS_STORED, NULL},
    {"fused", AS_FUSED, NULL},
    {"vllm", AS_PLAIN,
     "tensors: ["
     "{name: '{parent}.qkv_proj', roles: ['attn.q', 'attn.k', 'attn.v']},"
     "{name: '{parent}.gate_up_proj', roles: ['ffn.gate', 'ffn.up']},"
     "{name: '{parent}.gate_up_proj', roles: ['shared.gate', 'shared.up']},"
     "{name: '{parent}.w13{_weight,_bias}', roles: ['experts.gate', 'experts.up']},"
     "{name: '{parent}.w2{_weight,_bias}', roles: ['experts.down']},"
     "{roles: ['embedding'], pad: 64}, {roles: ['head'], pad: 64}]"},
    {"transformers", AS_STORED, NULL},
    {"gguf", AS_PLAIN,
     "tensors: ["
     "{name: 'token_embd', roles: ['embedding']},"
     "{name: 'output_norm', roles: ['final_norm']},"
     "{name: 'output', roles: ['head']},"
     "{name: 'blk.{layer}.attn_norm', roles: ['attn_norm']},"
     "{name: 'blk.{layer}.attn_q', roles: ['attn.q']},"
     "{name: 'blk.{layer}.attn_k', roles: ['attn.k']},"
     "{name: 'blk.{layer}.attn_v', roles: ['attn.v']},"
     "{name: 'blk.{layer}.attn_q_norm', roles: ['attn.norm.q']},"
     "{name: 'blk.{layer}.attn_k_norm', roles: ['attn.norm.k']},"
     "{name: 'blk.{layer}.attn_output', roles: ['attn.out']},"
     "{name: 'blk.{layer}.ffn_norm', roles: ['ffn_norm']},"
     "{name: 'blk.{layer}.ffn_gate', roles: ['ffn.gate']},"
     "{name: 'blk.{layer}.ffn_up', roles: ['ffn.up']},"
     "{name: 'blk.{layer}.ffn_down', roles: ['ffn.down']},"
     "{name: 'blk.{layer}.ffn_gate_inp', roles: ['router']},"
     "{name: 'blk.{layer}.ffn_gate_exps', roles: ['experts.gate']},"
     "{name: 'blk.{layer}.ffn_up_exps', roles: ['experts.up']},"
     "{name: 'blk.{layer}.ffn_down_exps', roles: ['experts.down']}]"},
};

/* A layout that only a family names. */
static const builtin_layout stored_form = {NULL, AS_STORED, NULL};

typedef struct ldr_namer_level {
    ldr_rules rules;
    bool is_hosts;
    /* For each entry, the first weight that it took in the present layer. Its hf name gives
     * {parent} for them all. */
    const ldr_weight **anchors;
} level;

static const builtin_layout *builtin_named(const char *name) {
    for (size_t i = 0; i < LDR_COUNT(builtins); i++)
        if (ldr_equal(name, builtins[i].name))
            return &builtins[i];
    return NULL;
}

bool ldr_stored_form(const ldr_tables *tables, size_t number, ldr_layout_choice *choice) {
    *choice = (ldr_layout_choice){.name = "hf", .alias = number + 1};
    if (number < tables->most_aliases)
        return true;
    const ldr_value *rows = LDR_ROWS(ldr_value, tables->layouts);
    for (uint32_t i = 0; i < tables->layouts.count; i++) {
        bool counts = !builtin_named(rows[i].name) || ldr_equal(rows[i].name, "transformers");
        for (uint32_t earlier = 0; earlier < i; earlier++)
            counts &= !ldr_equal(rows[earlier].name, rows[i].name);
        *choice = (ldr_layout_choice){.name = rows[i].name};
        if (counts && number-- == 0)
            return true;
    }
    return false;
}

static ldr_status add_level(ldr_namer *namer, const json_t *layout, const char *source,
                            ldr_error *error) {
    if (!LDR_PUSH(&namer->levels, (level){0}))
        return ldr_out_of_memory(error);
    level *added = &namer->levels.items[namer->levels.count - 1];
    LDR_TRY(ldr_rules_read(layout, source, namer->arena, &added->rules, error));
    added->anchors = LDR_NEW(namer->arena, const ldr_weight *, added->rules.count);
    return added->anchors ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status add_text(ldr_namer *namer, const char *text, const char *name, bool is_hosts,
                           ldr_error *error) {
    const char *source = ldr_arena_format(namer->arena, "the %slayout %s",
                                          is_hosts ? "" : "plugin's rules for the ", name);
    json_t *layout;
    if (!source)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_hjson_parse(text, strlen(text), LDR_SYNTAX_HJSON, source, &layout, error));
    ldr_status status = add_level(namer, layout, source, error);
    json_decref(layout);
    LDR_TRY(status);
    level *added = &namer->levels.items[namer->levels.count - 1];
    added->is_hosts = is_hosts;
    if (added->rules.otherwise)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: only a layout file has `otherwise`", source);
    return LDR_OK;
}

static ldr_status add_named(ldr_namer *namer, const char *name, ldr_error *error) {
    ldr_table layouts = namer->schema->tables->layouts;
    /* Its row order and its values differ by architecture, so no default would be safe. */
    if (ldr_equal(name, "gguf") && namer->schema->tables->to_gguf.count == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the plugin does not say how llama.cpp holds the family %s, so it has no "
                        "gguf layout and cannot be written as GGUF",
                        namer->schema->tables->family->name);
    for (uint32_t i = 0; i < layouts.count && !ldr_equal(name, "hf"); i++)
        if (ldr_equal(LDR_ROWS(ldr_value, layouts)[i].name, name))
            LDR_TRY(
                add_text(namer, LDR_ROWS(ldr_value, layouts)[i].expression, name, false, error));
    return namer->builtin->rules ? add_text(namer, namer->builtin->rules, name, true, error)
                                 : LDR_OK;
}

static ldr_status unknown_otherwise(const ldr_rules *rules, ldr_error *error) {
    ldr_error_set(error, LDR_ERROR_MODEL, "%s: otherwise is \"%s\"; expected one of", rules->source,
                  rules->otherwise);
    for (size_t i = 0; i < LDR_COUNT(builtins); i++)
        ldr_error_append(error, "%s %s", i ? "," : "", builtins[i].name);
    return LDR_ERROR_MODEL;
}

ldr_status ldr_namer_start(ldr_namer *namer, const ldr_schema *schema,
                           const ldr_layout_choice *choice, ldr_arena *arena, ldr_error *error) {
    *namer = (ldr_namer){.schema = schema, .arena = arena, .alias = choice->alias};
    if (!choice->rules) {
        namer->builtin = builtin_named(choice->name) ? builtin_named(choice->name) : &stored_form;
        return add_named(namer, choice->name, error);
    }
    LDR_TRY(add_level(namer, choice->rules, choice->name, error));
    const char *otherwise = namer->levels.items[0].rules.otherwise;
    if (otherwise && !(namer->builtin = builtin_named(otherwise)))
        return unknown_otherwise(&namer->levels.items[0].rules, error);
    if (otherwise)
        LDR_TRY(add_named(namer, otherwise, error));
    namer->own = &namer->levels.items[0].rules;
    return LDR_OK;
}

void ldr_namer_free(ldr_namer *namer) {
    for (size_t i = 0; i < namer->levels.count; i++)
        ldr_rules_free(&namer->levels.items[i].rules);
    free(namer->levels.items);
}

/* How much of an hf name is the module around the weight's own:
 * "mlp" in "mlp.up_proj.weight", and "experts" in "experts.{expert}.w1.weight". */
static int parent_length(const ldr_weight *weight) {
    const char *pattern = weight->row->hf.pattern, *end = pattern + strlen(pattern);
    int cuts = 1 + (ldr_ends_with(pattern, ".weight") || ldr_ends_with(pattern, LDR_BIAS)) +
               (weight->stack >= 0 && ldr_pattern_uses(pattern, weight->row->stack));
    while (end && cuts-- > 0)
        end = memrchr(pattern, '.', (size_t)(end - pattern));
    return end ? (int)(end - pattern) : 0;
}

/* Whether its rule takes no other role in its layer, as in an MLP without a gate. */
static bool is_alone(const ldr_namer *namer, const level *at, const ldr_rule_role *place,
                     const ldr_weight *weight) {
    const ldr_weight *first = namer->schema->weights.items;
    const ldr_weight *end = first + namer->schema->weights.count, *other = weight;
    while (other > first && ldr_weight_layer(other - 1) == ldr_weight_layer(weight))
        other--;
    for (; other < end && ldr_weight_layer(other) == ldr_weight_layer(weight); other++) {
        const ldr_rule_role *taken = ldr_rules_find(&at->rules, other);
        if (taken && taken != place && taken->rule == place->rule)
            return false;
    }
    return true;
}

static ldr_status follow_rule(const ldr_namer *namer, const level *at, const ldr_rule_role *place,
                              const ldr_weight *weight, ldr_naming *naming, ldr_error *error) {
    const ldr_rule *rule = place->rule;
    const ldr_weight **anchor = &at->anchors[rule - at->rules.items];
    if (*anchor && memcmp((*anchor)->indices, weight->indices, sizeof weight->indices) != 0)
        *anchor = NULL;
    if (!*anchor && weight->name)
        *anchor = weight;
    *naming = (ldr_naming){weight->row->hf.pattern, rule->flags | place->flags, place->order};
    if (weight->row->ndim < 2)
        naming->flags &= ~(uint32_t)LDR_NAMING_TRANSPOSED;
    /* An engine that builds on the hf names keeps that of a matrix that is published joined, or
     * has nothing to join. */
    if (!rule->name ||
        (at->is_hosts && ldr_starts_with(rule->name, PARENT) && *anchor && weight->stack < 0 &&
         ((*anchor)->joined || is_alone(namer, at, place, weight))))
        return LDR_OK;
    const char *name = rule->name;
    if (ldr_starts_with(name, PARENT)) {
        if (!*anchor)
            return LDR_OK;
        int length = parent_length(*anchor);
        name += strlen(PARENT);
        name = ldr_arena_format(namer->arena, "%.*s%s", length, (*anchor)->row->hf.pattern,
                                name + (length == 0 && *name == '.'));
    }
    naming->pattern = ldr_with_ending(namer->arena, name, ldr_ends_with(weight->role, LDR_BIAS));
    return naming->pattern ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status fall_back(const ldr_namer *namer, const ldr_weight *weight, ldr_naming *naming,
                            ldr_error *error) {
    const ldr_weight_row *row = weight->row;
    *naming = row->hf;
    if (namer->alias)
        *naming =
            namer->alias <= row->alias_count ? row->aliases[namer->alias - 1] : (ldr_naming){0};
    else if (!namer->builtin && weight->name)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has no entry for the role %s (%s). Add one, or name a layout for such "
                        "roles: otherwise: \"hf\"",
                        namer->own->source, weight->role, weight->name);
    else if (namer->builtin && namer->builtin->fallback == AS_FUSED)
        *naming = row->fused;
    else if (namer->builtin && namer->builtin->fallback == AS_PLAIN)
        naming->flags &= ~(uint32_t)LDR_NAMING_TRANSPOSED;
    return LDR_OK;
}

ldr_status ldr_namer_name(ldr_namer *namer, const ldr_weight *weight, ldr_naming *naming,
                          const ldr_rule **rule, ldr_error *error) {
    const ldr_rule_role *place = NULL;
    size_t passed = 0;
    while (!place && passed < namer->levels.count)
        place = ldr_rules_find(&namer->levels.items[passed++].rules, weight);
    *rule = place ? place->rule : NULL;
    LDR_TRY(place
                ? follow_rule(namer, &namer->levels.items[passed - 1], place, weight, naming, error)
                : fall_back(namer, weight, naming, error));
    while (naming->pattern && passed-- > (namer->own ? 1 : 0)) {
        naming->pattern =
            ldr_rename(namer->arena, naming->pattern, namer->levels.items[passed].rules.rename);
        if (!naming->pattern)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}
