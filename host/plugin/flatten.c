/* Works a family's bases and blocks into flat tables. */
#include "host/base/text.h"
#include "host/plugin/spelling.h"
#include "host/plugin/tables.h"

#include <stddef.h>
#include <stdlib.h>

typedef struct placed_use {
    const ldr_use *use;
    size_t level; /* in the chain */
    bool last_stage;
} placed_use;

typedef struct flattener {
    ldr_arena *arena;
    const ldr_family *chain[LDR_MAX_BASES]; /* the family, its base, and so on */
    size_t levels;
    LDR_LIST(placed_use) uses;
    LDR_LIST(ldr_weight_row) rows;
    bool failed; /* for lack of memory */
} flattener;

static const char *kept(flattener *self, const char *text) {
    self->failed |= !text;
    return text ? text : "";
}

static const char *role_of(const ldr_use *use) {
    return use->as ? use->as : use->block ? use->block->role : "";
}

static bool is_layered(const ldr_use *use) {
    return use->path && strstr(use->path, "{layer}");
}

static void place_uses(flattener *self, size_t level) {
    ldr_table table = self->chain[level]->uses;
    bool past_layers = false;
    for (uint32_t i = 0; i < table.count; i++) {
        placed_use placed = {&LDR_ROWS(ldr_use, table)[i], level, past_layers};
        size_t remaining = 0;
        for (size_t j = 0; j < self->uses.count; j++) {
            const placed_use *earlier = &self->uses.items[j];
            if (earlier->level == level || !ldr_equal(role_of(earlier->use), role_of(placed.use)))
                self->uses.items[remaining++] = *earlier;
            else
                placed.last_stage = earlier->last_stage;
        }
        self->uses.count = remaining;
        past_layers |= is_layered(placed.use);
        if (placed.use->block)
            self->failed |= !LDR_PUSH(&self->uses, placed);
    }
}

/* A name of that level, as the families above it spell it. */
static const char *inherited_name(flattener *self, const char *name, size_t level) {
    while (level-- > 0)
        name = ldr_rename(self->arena, name, self->chain[level]->rename);
    return kept(self, name);
}

static const char *dotted(flattener *self, const char *first, const char *second) {
    const char *dot = *first && *second && !ldr_starts_with(second, "{}") ? "." : "";
    return kept(self, ldr_arena_format(self->arena, "%s%s%s", first, dot, second));
}

static const char *terms(flattener *self, const char *expression, const ldr_use *use) {
    return expression ? kept(self, ldr_rename_terms(self->arena, expression, use->with)) : NULL;
}

static const char *both(flattener *self, const char *first, const char *second) {
    if (!first || !second)
        return first ? first : second;
    return kept(self, ldr_arena_format(self->arena, "(%s) && (%s)", first, second));
}

/* False if there are too many axes. */
static bool split_shape(flattener *self, const char *shape, ldr_weight_row *row) {
    for (const char *at = shape + strspn(shape, " "); *at; at += strspn(at, ", ")) {
        const char *start = at;
        for (int depth = 0; *at && (*at != ',' || depth > 0); at++)
            depth += (*at == '(') - (*at == ')');
        if (row->ndim == LDR_MAX_WEIGHT_AXES)
            return false;
        row->axes[row->ndim++] =
            kept(self, ldr_arena_text(self->arena, start, (size_t)(at - start)));
    }
    return true;
}

/* In the fused layout a role has its own name, but for these. */
static ldr_naming fused_naming(flattener *self, const char *role, bool layered, bool bias) {
    static const char *const names[][2] = {{"attn.q", "attn.qkv"},
                                           {"attn.k", "attn.qkv"},
                                           {"attn.v", "attn.qkv"},
                                           {"embedding", "embedding{}"},
                                           {"head", "lm_head{}"}};
    ldr_naming naming = {.pattern = role};
    for (uint32_t i = 0; i < LDR_COUNT(names); i++)
        if (ldr_equal(role, names[i][0]))
            naming = (ldr_naming){names[i][1], 0, i};
    const char *name = dotted(self, layered ? "layers.{layer}" : "", naming.pattern);
    naming.pattern = kept(self, ldr_with_ending(self->arena, name, bias));
    return naming;
}

/* `row` has all but its names. `stored` has no ending yet, and is NULL for zeros. */
static void add_row(flattener *self, const placed_use *placed, ldr_weight_row row, const char *role,
                    const char *stored, bool bias) {
    row.role = bias ? dotted(self, role, "bias") : role;
    row.fused = fused_naming(self, role, is_layered(placed->use), bias);
    if (stored)
        row.hf.pattern =
            inherited_name(self, ldr_with_ending(self->arena, stored, bias), placed->level);
    if (row.flags & LDR_WEIGHT_INTERLEAVED)
        row.hf.flags |= LDR_NAMING_INTERLEAVED;
    if (row.flags & LDR_WEIGHT_LINEAR) {
        row.fused.flags |= LDR_NAMING_TRANSPOSED;
        row.hf.flags |= row.flags & LDR_WEIGHT_TRANSPOSED ? LDR_NAMING_TRANSPOSED : 0;
    }
    row.indexed = row.fused.pattern;
    self->failed |= !LDR_PUSH(&self->rows, row);
}

static ldr_status add_weight(flattener *self, const placed_use *placed,
                             const ldr_block_weight *weight, ldr_error *error) {
    const ldr_use *use = placed->use;
    const char *role = dotted(self, role_of(use), weight->role), *stored = NULL;
    if (weight->stored)
        stored = dotted(self, use->path,
                        kept(self, ldr_rename(self->arena, weight->stored, use->rename)));
    ldr_weight_row row = {.groups = terms(self, weight->groups, use),
                          .when = both(self, use->when, terms(self, weight->when, use)),
                          .stack = weight->stack,
                          .split = weight->split,
                          .flags = weight->flags | (uint32_t)use->flags,
                          .last_stage = placed->last_stage && !is_layered(use),
                          .block_type = use->block->type,
                          .is_whole_block = !weight->stored || !weight->stored[0]};
    if (!split_shape(self, terms(self, weight->shape, use), &row))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s has more than %d axes", role,
                        LDR_MAX_WEIGHT_AXES);
    /* A role may be a bias alone. */
    bool is_bias = ldr_ends_with(role, LDR_BIAS);
    if (is_bias)
        role = kept(self, ldr_arena_text(self->arena, role, strlen(role) - strlen(LDR_BIAS)));
    add_row(self, placed, row, role, stored, is_bias);
    if (!weight->bias || is_bias)
        return LDR_OK;
    row.when = both(self, row.when, terms(self, weight->bias, use));
    row.ndim = row.ndim > 0;
    row.flags &= ~(uint32_t)LDR_WEIGHT_LINEAR;
    if (row.split == LDR_SPLIT_COLUMNS) {
        row.split = LDR_SPLIT_NONE;
        row.groups = NULL;
    }
    add_row(self, placed, row, role, stored, true);
    return LDR_OK;
}

/* Where one table of ldr_value lies in a family, and in a block. */
typedef struct table_field {
    size_t in_family, in_block;
} table_field;

#define TABLE_FIELD(name) \
    ((table_field){offsetof(ldr_family, name), offsetof(ldr_family_block, name)})

/* That table of each family and then of each block: in order of precedence. */
static ldr_table table_at(const flattener *self, table_field field, size_t place) {
    const char *address =
        place < self->levels
            ? (const char *)self->chain[place] + field.in_family
            : (const char *)self->uses.items[place - self->levels].use->block + field.in_block;
    return *(const ldr_table *)address;
}

/* A value is replaced together with its dotted keys. */
static bool is_replaced(const flattener *self, table_field field, size_t place, const char *name) {
    for (size_t earlier = 0; earlier < place; earlier++) {
        ldr_table table = table_at(self, field, earlier);
        for (uint32_t i = 0; i < table.count; i++) {
            const char *other = LDR_ROWS(ldr_value, table)[i].name;
            if (ldr_starts_with(name, other) && strchr(".", name[strlen(other)]))
                return true;
        }
    }
    return false;
}

/* With `replacing`, the blocks' rows come first and the family's own last, so that dotted names
 * can add to what they inherit. Otherwise all rows are kept, in order of precedence. */
static ldr_table gather(flattener *self, table_field field, bool replacing) {
    size_t places = self->levels + self->uses.count, most = 0;
    for (size_t place = 0; place < places; place++)
        most += table_at(self, field, place).count;
    ldr_value *rows = LDR_NEW(self->arena, ldr_value, most);
    ldr_table gathered = {rows, 0, sizeof *rows};
    self->failed |= !rows;
    for (size_t step = 0; rows && step < places; step++) {
        size_t place = !replacing                ? step
                       : step < self->uses.count ? self->levels + step
                                                 : places - 1 - step;
        ldr_table table = table_at(self, field, place);
        for (uint32_t i = 0; i < table.count; i++)
            if (!replacing || !is_replaced(self, field, place, LDR_ROWS(ldr_value, table)[i].name))
                rows[gathered.count++] = LDR_ROWS(ldr_value, table)[i];
    }
    return gathered;
}

static ldr_table gather_skipped(flattener *self) {
    size_t count = 0;
    for (size_t level = 0; level < self->levels; level++)
        count += self->chain[level]->skipped.count;
    ldr_skip *rows = LDR_NEW(self->arena, ldr_skip, count);
    ldr_table gathered = {rows, 0, sizeof *rows};
    self->failed |= !rows;
    for (size_t level = 0; rows && level < self->levels; level++) {
        for (uint32_t i = 0; i < self->chain[level]->skipped.count; i++) {
            ldr_skip skip = LDR_ROWS(ldr_skip, self->chain[level]->skipped)[i];
            skip.pattern = inherited_name(self, skip.pattern, level);
            rows[gathered.count++] = skip;
        }
    }
    return gathered;
}

static void inherit_settings(const flattener *self, ldr_tables *tables) {
    static const ldr_value vocabulary[] = {{"vocab_size", "vocab"}};
    size_t defaults = 0;
    bool same_modules = true;
    for (size_t level = 0; level < self->levels; level++) {
        const ldr_family *family = self->chain[level];
        tables->text_config = tables->text_config ? tables->text_config : family->text_config;
        tables->example = tables->example ? tables->example : family->example;
        if (family->defaults)
            tables->defaults[defaults++] = family->defaults;
        if (tables->hf_config.count == 0)
            tables->hf_config = family->hf_config;
        if (tables->modules.count == 0 && same_modules)
            tables->modules = family->modules;
        same_modules &= !family->rename && family->uses.count == 0;
    }
    if (tables->hf_config.count == 0)
        tables->hf_config = (ldr_table)LDR_TABLE(vocabulary);
    tables->to_gguf = self->chain[0]->to_gguf;
    tables->stores_tied_head = self->chain[0]->flags & LDR_FAMILY_STORES_TIED_HEAD;
    tables->foreign_config = self->chain[0]->flags & LDR_FAMILY_FOREIGN_CONFIG;
}

static ldr_status flatten(flattener *self, ldr_tables *tables, ldr_error *error) {
    for (size_t level = self->levels; level-- > 0;)
        place_uses(self, level);
    for (size_t i = 0; i < self->uses.count; i++) {
        const placed_use *placed = &self->uses.items[i];
        ldr_table weights = placed->use->block->weights;
        if (!placed->use->path)
            return ldr_fail(error, LDR_ERROR_MODEL, "the use of %s has no path",
                            role_of(placed->use));
        for (uint32_t j = 0; j < weights.count; j++)
            LDR_TRY(add_weight(self, placed, &LDR_ROWS(ldr_block_weight, weights)[j], error));
    }
    inherit_settings(self, tables);
    tables->values = gather(self, TABLE_FIELD(values), true);
    tables->layer_values = gather(self, TABLE_FIELD(layer_values), true);
    tables->indices = gather(self, TABLE_FIELD(indices), true);
    tables->layouts = gather(self, TABLE_FIELD(layouts), false);
    tables->skipped = gather_skipped(self);
    size_t size = sizeof(ldr_weight_row);
    tables->rows =
        (ldr_table){ldr_arena_copy(self->arena, self->rows.items, self->rows.count, size),
                    (uint32_t)self->rows.count, (uint32_t)size};
    return self->failed || !tables->rows.rows ? ldr_out_of_memory(error) : LDR_OK;
}

ldr_status ldr_tables_of(const ldr_known_family *family, ldr_arena *arena, ldr_tables *tables,
                         ldr_error *error) {
    *tables = (ldr_tables){.family = family};
    if (family->variant)
        return ldr_adapt_variant(family->variant, arena, tables, error);
    flattener self = {.arena = arena, .chain = {family->family}, .levels = 1};
    for (const ldr_family *base = family->family->base; base; base = base->base) {
        if (self.levels == LDR_MAX_BASES)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s has too many bases", family->name);
        self.chain[self.levels++] = base;
    }
    ldr_status status = flatten(&self, tables, error);
    free(self.uses.items);
    free(self.rows.items);
    return status;
}
