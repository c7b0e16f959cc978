#include "host/layout/record.h"

#include "host/base/text.h"
#include "host/layout/rules.h"

#include <stdlib.h>
#include <xxhash.h>

/* The tensors that one entry describes: they differ only in their indices. */
typedef struct entry {
    const ldr_layout_tensor *first;
    LDR_LIST(int64_t) layers;
    bool shares_a_role; /* with another entry, so that it must state its layers */
} entry;

typedef struct recorder {
    ldr_arena arena;
    LDR_LIST(entry *) entries;
    ldr_map by_pattern, by_role;
} recorder;

static int32_t digest_of(const ldr_layout_tensor *tensor) {
    uint64_t hash = (uint64_t)tensor->pad;
    for (size_t i = 0; i < tensor->count; i++) {
        const char *role = tensor->members[i].weight->role;
        hash = XXH3_64bits_withSeed(role, strlen(role), hash + tensor->members[i].flags);
    }
    return (int32_t)(hash >> 33);
}

static entry *add_entry(recorder *self, const ldr_layout_tensor *tensor, int32_t digest) {
    entry *added = LDR_NEW(&self->arena, entry, 1);
    if (!added || !LDR_PUSH(&self->entries, added) ||
        !ldr_map_put(&self->by_pattern, tensor->pattern, digest, added))
        return NULL;
    added->first = tensor;
    for (size_t i = 0; i < tensor->count; i++) {
        const char *role = tensor->members[i].weight->role;
        entry *other = ldr_map_get(&self->by_role, role, 0);
        if (other)
            other->shares_a_role = added->shares_a_role = true;
        if (!ldr_map_put(&self->by_role, role, 0, added))
            return NULL;
    }
    return added;
}

static bool collect(recorder *self, const ldr_layout_tensors *layout) {
    for (size_t i = 0; i < layout->count; i++) {
        const ldr_layout_tensor *tensor = &layout->items[i];
        if (tensor->sheet > 0)
            continue;
        int32_t digest = digest_of(tensor);
        entry *found = ldr_map_get(&self->by_pattern, tensor->pattern, digest);
        if (!found && !(found = add_entry(self, tensor, digest)))
            return false;
        int64_t layer = ldr_weight_layer(ldr_first_weight(tensor));
        bool noted = found->layers.count && found->layers.items[found->layers.count - 1] == layer;
        if (!noted && !LDR_PUSH(&found->layers, layer))
            return false;
    }
    return true;
}

static json_t *entry_json(const entry *described) {
    const ldr_layout_tensor *tensor = described->first;
    bool bias = ldr_ends_with(ldr_first_weight(tensor)->role, LDR_BIAS);
    const char *usual = bias ? LDR_BIAS : ".weight";
    bool is_usual = ldr_ends_with(tensor->pattern, usual);
    int stem = (int)(strlen(tensor->pattern) - (is_usual ? strlen(usual) : 0));
    json_t *name = json_sprintf("%.*s%s", stem, tensor->pattern, is_usual ? "" : "{,}");
    json_t *roles = json_array(), *layers = described->shares_a_role ? json_array() : NULL;
    int failed = described->shares_a_role && !layers;
    for (size_t i = 0; i < tensor->count; i++)
        failed |=
            json_array_append_new(roles, json_sprintf("%s%s", tensor->members[i].weight->role,
                                                      ldr_role_modifier(tensor->members[i].flags)));
    for (size_t i = 0; layers && i < described->layers.count; i++)
        failed |= json_array_append_new(layers, json_integer(described->layers.items[i]));
    json_t *object = json_object();
    failed |=
        json_object_set_new(object, "name", name) | json_object_set_new(object, "roles", roles);
    failed |= layers && json_object_set_new(object, "layers", layers);
    failed |= tensor->transposed && json_object_set_new(object, "transpose", json_true());
    failed |= tensor->interleaved && json_object_set_new(object, "interleave", json_true());
    failed |= tensor->pad && json_object_set_new(object, "pad", json_integer(tensor->pad));
    if (failed)
        json_decref(object);
    return failed ? NULL : object;
}

json_t *ldr_layout_json(const ldr_layout_tensors *layout) {
    recorder self = {0};
    json_t *tensors = json_array(), *object = json_object();
    bool done = json_object_set_new(object, "tensors", tensors) == 0 && collect(&self, layout);
    for (size_t i = 0; i < self.entries.count; i++) {
        done = done && json_array_append_new(tensors, entry_json(self.entries.items[i])) == 0;
        free(self.entries.items[i]->layers.items);
    }
    free(self.entries.items);
    ldr_map_free(&self.by_pattern);
    ldr_map_free(&self.by_role);
    ldr_arena_free(&self.arena);
    if (!done)
        json_decref(object);
    return done ? object : NULL;
}

json_t *ldr_layout_record(unsigned interface, const ldr_layout_tensors *layout,
                          const ldr_layout_tensors *hf) {
    json_t *record = json_object();
    if (json_object_set_new(record, "interface", json_integer(interface)) == 0 &&
        json_object_set_new(record, "layout", ldr_layout_json(layout)) == 0 &&
        json_object_set_new(record, "hf", ldr_layout_json(hf)) == 0)
        return record;
    json_decref(record);
    return NULL;
}

/* The first entry of `entries` that `others` lacks; NULL if there is none. */
static const json_t *first_lacking(const json_t *entries, const json_t *others) {
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *wanted = json_array_get(entries, i);
        bool found = json_equal(wanted, json_array_get(others, i));
        for (size_t j = 0; !found && j < json_array_size(others); j++)
            found = json_equal(wanted, json_array_get(others, j));
        if (!found)
            return wanted;
    }
    return NULL;
}

ldr_status ldr_check_recorded_roles(const json_t *record, const ldr_layout_tensors *hf,
                                    ldr_error *error) {
    const json_t *recorded = json_object_get(json_object_get(record, "hf"), "tensors");
    if (!json_is_array(recorded) || !json_is_object(json_object_get(record, "layout")))
        return ldr_fail(error, LDR_ERROR_MODEL, "its record of the layout's rules is damaged");
    json_t *own = ldr_layout_json(hf);
    if (!own)
        return ldr_out_of_memory(error);
    const json_t *lacking = first_lacking(recorded, json_object_get(own, "tensors"));
    json_decref(own);
    if (!lacking)
        return LDR_OK;
    char *text = json_dumps(lacking, JSON_ENCODE_ANY);
    ldr_status status = text ? ldr_fail(error, LDR_ERROR_MODEL,
                                        "it records %.600s, and this plugin says otherwise", text)
                             : ldr_out_of_memory(error);
    free(text);
    return status;
}
