#include "host/layout/layout.h"

#include "host/base/text.h"
#include "host/layout/joins.h"
#include "host/layout/naming.h"
#include "host/plugin/spelling.h"

#include <stdlib.h>

typedef struct builder {
    const ldr_schema *schema;
    const ldr_layout_choice *choice;
    ldr_arena *arena;
    ldr_namer namer;
    ldr_map by_name;
    ldr_layout_tensors *layout;
} builder;

static const char *maker_of(const builder *self, const ldr_rule *rule) {
    const ldr_rules *own = self->namer.own;
    return rule ? rule->label : own && own->otherwise ? "`otherwise`" : "the plugin's tables";
}

static ldr_status refuse_twin(const builder *self, const ldr_layout_tensor *earlier,
                              const ldr_rule *rule, ldr_error *error) {
    const ldr_rule *named = rule ? rule : earlier->rule, *other = rule ? earlier->rule : NULL;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: two tensors have the name %s; the other is from %s", maker_of(self, named),
                    earlier->name, maker_of(self, other));
}

/* Finds the tensor that holds a weight, or starts it. *home is NULL if the layout has none. */
static ldr_status find_home(builder *self, const ldr_weight *weight, ldr_member *member,
                            ldr_layout_tensor **home, ldr_error *error) {
    ldr_naming naming;
    const ldr_rule *rule;
    const char *name;
    LDR_TRY(ldr_namer_name(&self->namer, weight, &naming, &rule, error));
    ldr_scope scope = ldr_weight_scope(self->schema, weight, 0);
    ldr_status status = ldr_name_of(naming.pattern, &scope, self->arena, &name, error);
    if (status == LDR_ERROR_MODEL && rule)
        ldr_error_prepend(error, "%s: for the role %s, ", rule->label, weight->role);
    if (status != LDR_OK || !name)
        return status;
    *member = (ldr_member){weight, naming.flags, naming.order, weight->rows / weight->groups};
    *home = ldr_map_get(&self->by_name, name, 0);
    if (*home)
        return (*home)->rule == rule ? LDR_OK : refuse_twin(self, *home, rule, error);
    bool apart = weight->stack >= 0 && ldr_pattern_uses(naming.pattern, weight->row->stack);
    *home = &self->layout->items[self->layout->count++];
    **home = (ldr_layout_tensor){.name = name,
                                 .pattern = naming.pattern,
                                 .sheet = apart ? 0 : -1,
                                 .transposed = naming.flags & LDR_NAMING_TRANSPOSED,
                                 .interleaved = naming.flags & LDR_NAMING_INTERLEAVED,
                                 .pad = rule ? rule->pad : 0,
                                 .rule = rule};
    return ldr_map_put(&self->by_name, name, 0, *home) ? LDR_OK : ldr_out_of_memory(error);
}

/* An insertion, which keeps the table's order among members of equal `order`. */
static void add_member(ldr_layout_tensor *tensor, ldr_member member) {
    size_t at = tensor->count++;
    for (; at > 0 && tensor->members[at - 1].order > member.order; at--)
        tensor->members[at] = tensor->members[at - 1];
    tensor->members[at] = member;
}

/* Gives one tensor for each name, with a stack that is held apart as its first sheet. */
static ldr_status group_weights(builder *self, ldr_arena *scratch, ldr_error *error) {
    size_t count = self->schema->weights.count;
    *self->layout = (ldr_layout_tensors){LDR_NEW(self->arena, ldr_layout_tensor, count), 0};
    ldr_member *room = LDR_NEW(self->arena, ldr_member, count);
    ldr_member *members = LDR_NEW(scratch, ldr_member, count);
    ldr_layout_tensor **homes = LDR_NEW(scratch, ldr_layout_tensor *, count);
    if (!self->layout->items || !room || !members || !homes)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++) {
        if (!self->choice->wanted || self->choice->wanted[i])
            LDR_TRY(
                find_home(self, &self->schema->weights.items[i], &members[i], &homes[i], error));
        if (homes[i])
            homes[i]->count++;
    }
    for (size_t i = 0; i < count; i++) {
        if (homes[i] && !homes[i]->members) {
            homes[i]->members = room;
            room += homes[i]->count;
            homes[i]->interleaved &= homes[i]->count > 1;
            homes[i]->count = 0;
        }
        if (homes[i])
            add_member(homes[i], members[i]);
    }
    return LDR_OK;
}

static int64_t copies_of(const ldr_layout_tensor *tensor) {
    return tensor->sheet < 0 ? 1 : ldr_first_weight(tensor)->sheets;
}

static ldr_status name_sheet(builder *self, ldr_layout_tensor *tensor, ldr_error *error) {
    ldr_scope scope = ldr_weight_scope(self->schema, ldr_first_weight(tensor), tensor->sheet);
    return ldr_name_of(tensor->pattern, &scope, self->arena, &tensor->name, error);
}

/* Repeats each tensor that holds one sheet for the other sheets. */
static ldr_status spread_sheets(builder *self, ldr_error *error) {
    const ldr_layout_tensors first = *self->layout;
    size_t count = 0;
    for (size_t i = 0; i < first.count; i++)
        count += (size_t)copies_of(&first.items[i]);
    if (count == first.count)
        return LDR_OK;
    ldr_layout_tensor *next = LDR_NEW(self->arena, ldr_layout_tensor, count);
    if (!next)
        return ldr_out_of_memory(error);
    *self->layout = (ldr_layout_tensors){next, count};
    for (size_t i = 0; i < first.count; i++) {
        for (int64_t sheet = 0; sheet < copies_of(&first.items[i]); sheet++, next++) {
            *next = first.items[i];
            next->sheet += sheet;
            if (sheet > 0)
                LDR_TRY(name_sheet(self, next, error));
        }
    }
    return LDR_OK;
}

/* Applies a layout file's renames, and checks the names as they will be seen. */
static ldr_status settle_names(builder *self, const ldr_rules *own, ldr_error *error) {
    ldr_map_free(&self->by_name);
    for (size_t i = 0; i < self->layout->count; i++) {
        ldr_layout_tensor *tensor = &self->layout->items[i];
        const char *before = tensor->name, *role = ldr_first_weight(tensor)->role;
        if (own->rename) {
            if (!(tensor->pattern = ldr_rename(self->arena, tensor->pattern, own->rename)))
                return ldr_out_of_memory(error);
            LDR_TRY(name_sheet(self, tensor, error));
        }
        const ldr_layout_tensor *twin = ldr_map_get(&self->by_name, tensor->name, 0);
        if (!*tensor->name)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s: the role %s is left with an empty name",
                            *before || !tensor->rule ? own->source : tensor->rule->label, role);
        if (twin && own->rename)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s: after rename, two tensors have the name %s: those of %s and %s",
                            own->source, tensor->name, ldr_first_weight(twin)->role, role);
        if (twin)
            return refuse_twin(self, twin, tensor->rule, error);
        if (!ldr_map_put(&self->by_name, tensor->name, 0, tensor))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status build(builder *self, ldr_arena *scratch, ldr_error *error) {
    LDR_TRY(ldr_namer_start(&self->namer, self->schema, self->choice, self->arena, error));
    const ldr_rules *own = self->namer.own;
    if (own && own->otherwise) {
        ldr_layout_tensors otherwise;
        ldr_layout_choice choice = {.name = own->otherwise};
        LDR_TRY(ldr_layout_build(self->schema, &choice, scratch, &otherwise, error));
        LDR_TRY(ldr_check_whole_takings(own, &otherwise, error));
    }
    LDR_TRY(group_weights(self, scratch, error));
    LDR_TRY(ldr_check_joins(self->schema, self->layout, error));
    LDR_TRY(spread_sheets(self, error));
    return own ? settle_names(self, own, error) : LDR_OK;
}

ldr_status ldr_layout_build(const ldr_schema *schema, const ldr_layout_choice *choice,
                            ldr_arena *arena, ldr_layout_tensors *layout, ldr_error *error) {
    builder self = {.schema = schema, .choice = choice, .arena = arena, .layout = layout};
    ldr_arena scratch = {0};
    ldr_status status = build(&self, &scratch, error);
    if (status != LDR_OK)
        *layout = (ldr_layout_tensors){0};
    ldr_arena_free(&scratch);
    ldr_map_free(&self.by_name);
    ldr_namer_free(&self.namer);
    return status;
}

ldr_status ldr_layout_separate(const ldr_schema *schema, bool tied, ldr_arena *arena,
                               ldr_layout_tensors *layout, ldr_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < layout->count; i++)
        count += layout->items[i].count;
    ldr_layout_tensors parts = {LDR_NEW(arena, ldr_layout_tensor, count), 0};
    if (!parts.items)
        return ldr_out_of_memory(error);
    for (const ldr_layout_tensor *whole = layout->items; whole < layout->items + layout->count;
         whole++) {
        for (size_t i = 0; i < whole->count; i++) {
            ldr_layout_tensor *part = &parts.items[parts.count++];
            *part = *whole;
            part->members += i;
            part->count = 1;
            part->interleaved = false;
            part->transposed |= ldr_first_weight(part) == schema->head && !tied;
            if (whole->count > 1)
                part->name = ldr_arena_format(arena, "%s#%zu", whole->name, i);
            if (!part->name)
                return ldr_out_of_memory(error);
        }
    }
    *layout = parts;
    return LDR_OK;
}
