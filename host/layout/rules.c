#include "host/layout/rules.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/plugin/spelling.h"

enum { EVERY_LAYER = -2, MAX_PAD = 1 << 20 };

typedef struct reader {
    ldr_rules *rules;
    ldr_arena *arena;
    const char *place; /* for messages */
    ldr_error *error;
} reader;

#define wrong(in, format, ...) \
    ldr_fail((in)->error, LDR_ERROR_MODEL, "%s: " format, (in)->place, __VA_ARGS__)

const char *ldr_role_modifier(uint32_t flags) {
    return flags & LDR_NAMING_PAIRED     ? ":paired"
           : flags & LDR_NAMING_UNPAIRED ? ":unpaired"
           : flags & LDR_NAMING_PLUS_ONE ? ":plus_one"
                                         : "";
}

/* `known` is the keys, each between two spaces. */
static ldr_status check_keys(const reader *in, const json_t *object, const char *known) {
    const char *key;
    json_t *value;
    if (!json_is_object(object))
        return wrong(in, "expected an object with the keys%s", known);
    json_object_foreach((json_t *)object, key, value) {
        const char *spaced = ldr_arena_format(in->arena, " %s ", key);
        if (!spaced)
            return ldr_out_of_memory(in->error);
        if (strchr(key, ' ') || !strstr(known, spaced))
            return wrong(in, "unknown key \"%s\"; the keys are%.*s", key, (int)strlen(known) - 1,
                         known);
    }
    return LDR_OK;
}

/* Leaves *text NULL for an absent value. */
static ldr_status read_text(const reader *in, const json_t *value, const char *what,
                            const char **text) {
    const char *found = json_string_value(value);
    *text = NULL;
    if (!value)
        return LDR_OK;
    if (!found || !*found || strlen(found) != json_string_length(value))
        return wrong(in, "%s should be text, and not empty", what);
    *text = ldr_arena_string(in->arena, found);
    return *text ? LDR_OK : ldr_out_of_memory(in->error);
}

static ldr_status read_switch(const reader *in, const json_t *entry, const char *key, uint32_t flag,
                              ldr_rule *rule) {
    const json_t *value = json_object_get(entry, key);
    if (value && !json_is_boolean(value))
        return wrong(in, "%s should be true or false", key);
    rule->flags |= json_is_true(value) ? flag : 0;
    return LDR_OK;
}

static ldr_status enter_role(const reader *in, const char *role, int32_t layer,
                             const ldr_rule_role *place) {
    const ldr_rule_role *earlier = ldr_map_get(&in->rules->by_role, role, layer);
    if (earlier)
        return wrong(in, "the role %s is used twice; it is also in tensors[%zu]", role,
                     (size_t)(earlier->rule - in->rules->items));
    return ldr_map_put(&in->rules->by_role, role, layer, place) ? LDR_OK
                                                                : ldr_out_of_memory(in->error);
}

static ldr_status read_role(const reader *in, const json_t *value, const json_t *layers,
                            ldr_rule_role *place) {
    const char *role;
    LDR_TRY(read_text(in, value, "a role", &role));
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a list has no absent values
    char *colon = strchr(role, ':');
    for (uint32_t flag = LDR_NAMING_PAIRED; colon && flag <= LDR_NAMING_PLUS_ONE; flag *= 2)
        place->flags |= ldr_equal(colon, ldr_role_modifier(flag)) ? flag : 0;
    if (colon && !place->flags)
        return wrong(in, "in %s, expected :paired, :unpaired or :plus_one", role);
    if (colon)
        *colon = '\0';
    for (size_t i = 0; i < json_array_size(layers); i++) {
        int64_t layer;
        if (!ldr_json_whole(json_array_get(layers, i), &layer) || layer < -1 ||
            layer >= LDR_MAX_LAYERS)
            return wrong(in, "%s should be a list of layers' numbers", "layers");
        LDR_TRY(enter_role(in, role, (int32_t)layer, place));
    }
    return layers ? LDR_OK : enter_role(in, role, EVERY_LAYER, place);
}

static ldr_status read_entry(reader *in, const json_t *entry, ldr_rule *rule) {
    const char *name = json_string_value(json_object_get(entry, "name"));
    in->place = rule->label = ldr_arena_format(in->arena, "%s: tensors[%zu]%s%s%s",
                                               in->rules->source, (size_t)(rule - in->rules->items),
                                               name ? " (" : "", name ? name : "", name ? ")" : "");
    if (!rule->label)
        return ldr_out_of_memory(in->error);
    LDR_TRY(check_keys(in, entry, " name roles transpose interleave pad layers "));
    LDR_TRY(read_text(in, json_object_get(entry, "name"), "name", &rule->name));
    LDR_TRY(read_switch(in, entry, "transpose", LDR_NAMING_TRANSPOSED, rule));
    LDR_TRY(read_switch(in, entry, "interleave", LDR_NAMING_INTERLEAVED, rule));
    const json_t *pad = json_object_get(entry, "pad"), *roles = json_object_get(entry, "roles");
    const json_t *layers = json_object_get(entry, "layers");
    if (pad && (!ldr_json_whole(pad, &rule->pad) || rule->pad < 1 || rule->pad > MAX_PAD))
        return wrong(in, "pad should be a whole number from 1 to %d", MAX_PAD);
    if (json_array_size(roles) == 0 || (layers && json_array_size(layers) == 0))
        return wrong(in, "%s should be a list, and not empty",
                     json_array_size(roles) ? "layers" : "roles");
    ldr_rule_role *places = LDR_NEW(in->arena, ldr_rule_role, json_array_size(roles));
    if (!places)
        return ldr_out_of_memory(in->error);
    for (size_t i = 0; i < json_array_size(roles); i++) {
        places[i] = (ldr_rule_role){rule, (uint32_t)i, 0};
        LDR_TRY(read_role(in, json_array_get(roles, i), layers, &places[i]));
    }
    return LDR_OK;
}

ldr_status ldr_rules_read(const json_t *layout, const char *source, ldr_arena *arena,
                          ldr_rules *rules, ldr_error *error) {
    *rules = (ldr_rules){.source = source};
    reader in = {rules, arena, source, error};
    LDR_TRY(check_keys(&in, layout, " tensors otherwise rename "));
    LDR_TRY(read_text(&in, json_object_get(layout, "otherwise"), "otherwise", &rules->otherwise));
    LDR_TRY(read_text(&in, json_object_get(layout, "rename"), "rename", &rules->rename));
    if (!ldr_is_rename(rules->rename))
        return wrong(&in, "rename should be pairs old=new; found \"%s\"", rules->rename);
    const json_t *tensors = json_object_get(layout, "tensors");
    if (tensors && !json_is_array(tensors))
        return wrong(&in, "%s should be a list", "tensors");
    rules->items = LDR_NEW(arena, ldr_rule, json_array_size(tensors));
    if (!rules->items)
        return ldr_out_of_memory(error);
    for (; rules->count < json_array_size(tensors); rules->count++)
        LDR_TRY(
            read_entry(&in, json_array_get(tensors, rules->count), &rules->items[rules->count]));
    return LDR_OK;
}

void ldr_rules_free(ldr_rules *rules) {
    ldr_map_free(&rules->by_role);
}

static const ldr_rule_role *find_role(const ldr_rules *rules, const char *role, int64_t layer) {
    const ldr_rule_role *place = ldr_map_get(&rules->by_role, role, (int32_t)layer);
    return place ? place : ldr_map_get(&rules->by_role, role, EVERY_LAYER);
}

const ldr_rule_role *ldr_rules_find(const ldr_rules *rules, const ldr_weight *weight) {
    const ldr_rule_role *place = find_role(rules, weight->role, ldr_weight_layer(weight));
    char role[LDR_MAX_NAME_BYTES];
    size_t length = strlen(weight->role) - strlen(LDR_BIAS);
    if (place || !ldr_ends_with(weight->role, LDR_BIAS) || length >= sizeof role)
        return place;
    *(char *)mempcpy(role, weight->role, length) = '\0';
    return find_role(rules, role, ldr_weight_layer(weight));
}
