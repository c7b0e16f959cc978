/* Finds slips that a plugin's names give away: a misspelt role, or two that are swapped. */
#include "host/check/plugin.h"

#include "host/base/text.h"
#include "host/check/meanings.h"

#include <ctype.h>
#include <stdio.h>

/* One letter is added, dropped or changed, or two neighbours change places. */
static bool is_slip(const char *typed, const char *meant) {
    while (*typed && *typed == *meant)
        typed++, meant++;
    if (isdigit((unsigned char)*typed) || (!*typed && !*meant))
        return false;
    if (!*typed || !*meant)
        return strlen(typed) + strlen(meant) == 1;
    bool crossed = typed[0] == meant[1] && typed[1] == meant[0] && ldr_equal(typed + 2, meant + 2);
    return crossed || ldr_equal(typed + 1, meant) || ldr_equal(typed, meant + 1) ||
           ldr_equal(typed + 1, meant + 1);
}

static size_t last_word_length(const char *role) {
    return strlen(strrchr(role, '.') ? strrchr(role, '.') + 1 : role);
}

static bool misspells(const ldr_weight *weight, const char *role, bool bias) {
    /* Short words differ by a letter on purpose, as attn.g and attn.kv do from attn.q and qkv. */
    if (last_word_length(role) == 1 ||
        (last_word_length(weight->row->role) < 3 && strlen(weight->row->role) != strlen(role)))
        return false;
    char name[LDR_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", role, bias ? LDR_BIAS : "");
    if (is_slip(weight->row->role, name))
        return true;
    /* A 1.0 plugin spells out the whole fused name. */
    snprintf(name, sizeof name, "%s%s%s", ldr_weight_layer(weight) < 0 ? "" : "layers.{layer}.",
             role, bias ? LDR_BIAS : ".weight");
    return is_slip(weight->row->fused.pattern, ldr_equal(name, "head.weight") ? "lm_head" : name);
}

typedef struct layer_weights {
    const ldr_weight *first, *end;
} layer_weights;

static bool has_role(layer_weights layer, const char *role, bool bias) {
    for (const ldr_weight *weight = layer.first; weight < layer.end; weight++)
        if (ldr_starts_with(weight->role, role) &&
            ldr_equal(weight->role + strlen(role), bias ? LDR_BIAS : ""))
            return true;
    return false;
}

static ldr_status check_spelling(ldr_schema *schema, layer_weights layer, const ldr_weight *weight,
                                 ldr_error *error) {
    for (const ldr_meaning *known = ldr_meanings; known->role; known++)
        for (int bias = 0; bias <= 1 && known->axes[0] && ldr_meaning_binds(known, schema); bias++)
            if (misspells(weight, known->role, bias) && !has_role(layer, known->role, bias))
                return ldr_fail(error, LDR_ERROR_MODEL,
                                "%s looks misspelt: no engine knows it, and the role %s%s is "
                                "missing. If it is the plugin's own, give it a more distinct name",
                                ldr_fused_name(schema, weight), known->role, bias ? LDR_BIAS : "");
    return LDR_OK;
}

static bool is_stored_as(const ldr_weight *weight, const ldr_meaning *meaning) {
    for (const char *at = weight->name; at && (at = strchr(at, '.')); at++) {
        char word[LDR_MAX_NAME_BYTES];
        snprintf(word, sizeof word, "%.*s.", (int)strcspn(at + 1, ".") + 1, at);
        if (meaning->stored && strstr(meaning->stored, word))
            return true;
    }
    return false;
}

static ldr_status check_swaps(ldr_example *example, layer_weights layer, const ldr_weight *weight,
                              const ldr_meaning *meaning, ldr_error *error) {
    if (!meaning->stored || is_stored_as(weight, meaning))
        return LDR_OK;
    for (const ldr_weight *other = weight + 1; other < layer.end; other++) {
        const ldr_meaning *its = NULL;
        if (is_stored_as(other, meaning))
            LDR_TRY(ldr_meaning_of(&example->schema, other, &its, error));
        if (!its || !is_stored_as(weight, its))
            continue;
        bool may_be_right = meaning->flags & its->flags & LDR_MEANS_MISNAMED;
        ldr_error_set(may_be_right ? &example->doubt : error, LDR_ERROR_MODEL,
                      "%s and %s look swapped: the first is read from %s, and the second from %s",
                      weight->role, other->role, weight->name, other->name);
        return may_be_right ? LDR_OK : LDR_ERROR_MODEL;
    }
    return LDR_OK;
}

ldr_status ldr_check_slips(ldr_example *example, ldr_error *error) {
    ldr_schema *schema = &example->schema;
    const ldr_weight *first = schema->weights.items, *end = first + schema->weights.count;
    layer_weights layer = {first, first};
    for (const ldr_weight *weight = first; weight < end; weight++) {
        if (weight == layer.end)
            layer.first = weight;
        while (layer.end < end && ldr_weight_layer(layer.end) == ldr_weight_layer(weight))
            layer.end++;
        const ldr_meaning *meaning;
        LDR_TRY(ldr_meaning_of(schema, weight, &meaning, error));
        LDR_TRY(meaning ? check_swaps(example, layer, weight, meaning, error)
                        : check_spelling(schema, layer, weight, error));
    }
    return LDR_OK;
}
