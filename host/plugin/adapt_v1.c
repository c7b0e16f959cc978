/* Turns a 1.0 plugin's variant into flat tables. Such a plugin states fused names and no roles, so
 * the roles are read off those names. */
#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/plugin/tables.h"

#define FUSED_LAYER "layers.{layer}."

/* "layers.{layer}.ffn.up.weight" gives "ffn.up". Parts that share a target share the role, until
 * the schema numbers those that a model has. NULL when memory runs out. */
static const char *role_of(const char *target, ldr_arena *arena, ldr_map *targets) {
    const char *role = target + (ldr_starts_with(target, FUSED_LAYER) ? strlen(FUSED_LAYER) : 0);
    if (ldr_equal(target, "lm_head") || ldr_equal(target, "lm_head" LDR_BIAS))
        role = ldr_ends_with(target, LDR_BIAS) ? "head" LDR_BIAS : "head";
    else if (ldr_ends_with(role, ".weight"))
        role = ldr_arena_text(arena, role, strlen(role) - strlen(".weight"));
    if (!role)
        return NULL;
    /* Two targets never have one role, and only the documented two can be tied. */
    const char *owner = ldr_equal(role, "head")        ? "lm_head"
                        : ldr_equal(role, "embedding") ? "embedding"
                                                       : ldr_map_get(targets, role, 0);
    if (owner && !ldr_equal(owner, target))
        return ldr_arena_format(arena, "fused/%s", target);
    return ldr_map_put(targets, role, 0, target) ? role : NULL;
}

static bool add_aliases(const ldr_variant *variant, ldr_arena *arena, ldr_weight_row *row) {
    const ldr_alias *aliases = LDR_ROWS(ldr_alias, variant->aliases);
    size_t count = 0;
    for (uint32_t i = 0; row->hf.pattern && i < variant->aliases.count; i++)
        count += ldr_equal(aliases[i].source, row->hf.pattern);
    ldr_naming *namings = LDR_NEW(arena, ldr_naming, count);
    row->aliases = namings;
    for (uint32_t i = 0; namings && row->alias_count < count; i++) {
        uint32_t paired = aliases[i].flags & LDR_ALIAS_PAIRED_ROWS ? LDR_NAMING_PAIRED : 0;
        if (ldr_equal(aliases[i].source, row->hf.pattern))
            namings[row->alias_count++] =
                (ldr_naming){aliases[i].stored, row->hf.flags | paired, 0};
    }
    return namings != NULL;
}

static ldr_weight_row row_of(const ldr_part *part) {
    bool linear = part->flags & LDR_PART_TARGET_TRANSPOSED;
    return (ldr_weight_row){
        .axes = {part->rows, part->columns},
        .ndim = part->columns ? 2 : 1,
        .groups = part->groups,
        .when = part->when,
        .split = part->split,
        .flags = (linear ? LDR_WEIGHT_LINEAR : 0) |
                 (part->flags & LDR_PART_NEVER_CAST ? LDR_WEIGHT_NEVER_CAST : 0),
        .last_stage = part->flags & LDR_PART_LAST_STAGE,
        .hf = {part->source,
               (part->flags & LDR_PART_SOURCE_TRANSPOSED ? LDR_NAMING_TRANSPOSED : 0) |
                   (part->flags & LDR_PART_INTERLEAVED ? LDR_NAMING_INTERLEAVED : 0),
               0},
        .fused = {part->target, linear ? LDR_NAMING_TRANSPOSED : 0, 0},
    };
}

static bool adapt_parts(const ldr_variant *variant, ldr_arena *arena, ldr_tables *tables) {
    ldr_weight_row *rows = LDR_NEW(arena, ldr_weight_row, variant->parts.count);
    tables->rows = (ldr_table){rows, variant->parts.count, sizeof *rows};
    ldr_map targets = {0};
    bool done = rows != NULL;
    for (uint32_t i = 0; done && i < variant->parts.count; i++) {
        const ldr_part *part = &LDR_ROWS(ldr_part, variant->parts)[i];
        rows[i] = row_of(part);
        rows[i].role = role_of(part->target, arena, &targets);
        /* A source may have an index that its target lacks. Those parts are joined along rows. */
        rows[i].indexed =
            ldr_arena_format(arena, "%s %s", part->target, part->source ? part->source : "");
        done = rows[i].role && rows[i].indexed && add_aliases(variant, arena, &rows[i]);
        tables->most_aliases = LDR_MAX(tables->most_aliases, rows[i].alias_count);
    }
    ldr_map_free(&targets);
    return done;
}

ldr_status ldr_adapt_variant(const ldr_variant *variant, ldr_arena *arena, ldr_tables *tables,
                             ldr_error *error) {
    ldr_skip *skipped = LDR_NEW(arena, ldr_skip, variant->buffers.count);
    if (!skipped || !adapt_parts(variant, arena, tables))
        return ldr_out_of_memory(error);
    for (uint32_t i = 0; i < variant->buffers.count; i++)
        skipped[i].pattern = LDR_ROWS(ldr_buffer, variant->buffers)[i].suffix;
    tables->skipped = (ldr_table){skipped, variant->buffers.count, sizeof *skipped};
    tables->values = variant->values;
    tables->indices = variant->indices;
    tables->modules = variant->modules;
    tables->hf_config = variant->hf_config;
    tables->stores_tied_head = variant->flags & LDR_VARIANT_STORES_TIED_HEAD;
    tables->foreign_config = variant->flags & LDR_VARIANT_FOREIGN_CONFIG;
    return LDR_OK;
}
