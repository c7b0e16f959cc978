#include "host/model/roles.h"

#include "host/base/map.h"
#include "host/base/text.h"

typedef struct sharers {
    size_t count, numbered;
} sharers;

static const char *own_role(ldr_arena *arena, const char *role, size_t number, size_t count) {
    bool bias = ldr_ends_with(role, LDR_BIAS);
    int stem = (int)(strlen(role) - (bias ? strlen(LDR_BIAS) : 0));
    if (count == 3 && ldr_equal(role, bias ? "attn.qkv" LDR_BIAS : "attn.qkv"))
        return ldr_arena_format(arena, "attn.%c%s", "qkv"[number], role + stem);
    return ldr_arena_format(arena, "%.*s#%zu%s", stem, role, number, role + stem);
}

/* Finds, for each weight, the count of those with its role and fused name. */
static ldr_status count_sharers(const ldr_schema *schema, ldr_arena *scratch, ldr_map *by_name,
                                sharers **counts, ldr_error *error) {
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        ldr_scope scope = ldr_weight_scope(schema, weight, 0);
        const char *name;
        LDR_TRY(ldr_name_of(weight->row->fused.pattern, &scope, scratch, &name, error));
        int32_t place = (int32_t)weight->row->fused.order;
        counts[i] = ldr_map_get(by_name, name, place);
        if (!counts[i])
            counts[i] = LDR_NEW(scratch, sharers, 1);
        if (!counts[i] || !ldr_map_put(by_name, name, place, counts[i]))
            return ldr_out_of_memory(error);
        if (counts[i]->count++ > 0 && !schema->tables->family->variant)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "two weights have the role %s, one of them %s. Give its use another "
                            "`as`",
                            weight->role, ldr_weight_label(weight));
    }
    return LDR_OK;
}

static bool mark_joined(ldr_weight *weight, ldr_map *by_name) {
    enum { STORED = -1 };
    ldr_weight *first = weight->name ? ldr_map_get(by_name, weight->name, STORED) : NULL;
    if (first)
        first->joined = weight->joined = true;
    return first || !weight->name || ldr_map_put(by_name, weight->name, STORED, weight);
}

ldr_status ldr_settle_roles(ldr_schema *schema, ldr_error *error) {
    ldr_arena scratch = {0};
    ldr_map by_name = {0};
    sharers **counts = LDR_NEW(&scratch, sharers *, schema->weights.count);
    ldr_status status = counts ? count_sharers(schema, &scratch, &by_name, counts, error)
                               : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < schema->weights.count; i++) {
        ldr_weight *weight = &schema->weights.items[i];
        if (counts[i]->count > 1)
            weight->role =
                own_role(&schema->arena, weight->role, counts[i]->numbered++, counts[i]->count);
        if (!weight->role || !mark_joined(weight, &by_name))
            status = ldr_out_of_memory(error);
    }
    ldr_map_free(&by_name);
    ldr_arena_free(&scratch);
    return status;
}
