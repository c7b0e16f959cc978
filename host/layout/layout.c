#include "host/layout/layout.h"

#include "host/base/checked.h"
#include "host/base/map.h"

#include <inttypes.h>

enum { MAX_MEMBERS = 4096 };

static const char *name_in(const ldr_weight *weight, ldr_layout layout) {
    return layout == LDR_LAYOUT_HF ? weight->source : weight->target;
}

static uint32_t packing_flags(const ldr_weight *weight, ldr_layout layout) {
    uint32_t relevant = layout == LDR_LAYOUT_HF ? LDR_PART_SOURCE_TRANSPOSED | LDR_PART_INTERLEAVED
                                                : LDR_PART_TARGET_TRANSPOSED;
    return weight->part->flags & (relevant | LDR_PART_LAST_STAGE | LDR_PART_NEVER_CAST);
}

static int64_t fewest_groups(const ldr_layout_tensor *pack) {
    int64_t fewest = INT64_MAX;
    for (size_t i = 0; i < pack->count; i++)
        fewest = LDR_MIN(fewest, pack->members[i]->groups);
    return fewest;
}

static const char *pack_problem(const ldr_schema *schema, const ldr_layout_tensor *pack,
                                ldr_layout layout) {
    const ldr_weight *first = pack->members[0];
    int64_t groups = fewest_groups(pack);
    if (pack->count > MAX_MEMBERS)
        return "are too many";
    for (size_t i = 0; pack->count > 1 && i < pack->count; i++) {
        const ldr_weight *weight = pack->members[i];
        if (weight->columns != first->columns || !weight->part->columns != !first->part->columns)
            return "differ in their columns";
        if (packing_flags(weight, layout) != packing_flags(first, layout))
            return "differ in their flags";
        if (ldr_weight_layer(weight) != ldr_weight_layer(first))
            return "belong to different layers. Does its name lack {layer}?";
        if ((weight->split == LDR_SPLIT_COLUMNS) != (first->split == LDR_SPLIT_COLUMNS))
            return "are split along different axes";
        if (pack->interleaved &&
            (weight->groups % groups != 0 || weight->split == LDR_SPLIT_COLUMNS ||
             !weight->split != !first->split))
            return "cannot be interleaved: their groups or their splits do not match";
        if (schema->tied && (weight == schema->embedding || weight == schema->head))
            return "include a tied matrix, which must stand alone";
    }
    return NULL;
}

/* Finds each weight's pack, and counts the members. */
static bool group_weights(const ldr_schema *schema, ldr_layout layout, ldr_packing *packing,
                          ldr_layout_tensor **homes) {
    ldr_map by_name = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        const char *name = name_in(weight, layout);
        if (!name)
            continue;
        homes[i] = ldr_map_get(&by_name, name, 0);
        if (!homes[i]) {
            uint32_t flags = packing_flags(weight, layout);
            homes[i] = &packing->packs[packing->count++];
            homes[i]->name = name;
            homes[i]->interleaved = flags & LDR_PART_INTERLEAVED;
            homes[i]->transposed =
                flags & (LDR_PART_SOURCE_TRANSPOSED | LDR_PART_TARGET_TRANSPOSED);
            ok = ldr_map_put(&by_name, name, 0, homes[i]);
        }
        homes[i]->count++;
    }
    ldr_map_free(&by_name);
    return ok;
}

/* Turns fused packs into one pack per weight. */
static ldr_status separate(const ldr_schema *schema, bool tied, ldr_arena *arena,
                           ldr_packing *packing, ldr_error *error) {
    ldr_packing parts = {LDR_NEW(arena, ldr_layout_tensor, schema->weights.count), 0};
    if (!parts.packs)
        return ldr_out_of_memory(error);
    for (const ldr_layout_tensor *pack = packing->packs; pack < packing->packs + packing->count;
         pack++) {
        for (size_t i = 0; i < pack->count; i++) {
            ldr_layout_tensor *part = &parts.packs[parts.count++];
            bool linear_head = pack->members[i] == schema->head && !tied;
            *part = (ldr_layout_tensor){pack->name, &pack->members[i], 1,
                                        pack->transposed || linear_head, false};
            if (pack->count > 1)
                part->name = ldr_arena_format(arena, "%s#%zu", pack->name, i);
            if (!part->name)
                return ldr_out_of_memory(error);
        }
    }
    *packing = parts;
    return LDR_OK;
}

ldr_status ldr_packing_build(const ldr_schema *schema, ldr_layout layout, bool tied,
                             ldr_arena *arena, ldr_packing *packing, ldr_error *error) {
    size_t count = schema->weights.count;
    *packing = (ldr_packing){LDR_NEW(arena, ldr_layout_tensor, count), 0};
    ldr_layout_tensor **homes = LDR_NEW(arena, ldr_layout_tensor *, count);
    const ldr_weight **members = LDR_NEW(arena, const ldr_weight *, count);
    if (!packing->packs || !homes || !members || !group_weights(schema, layout, packing, homes))
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++) {
        ldr_layout_tensor *pack = homes[i];
        if (pack && !pack->members) {
            pack->members = members;
            members += pack->count;
            pack->count = 0;
        }
        if (pack)
            pack->members[pack->count++] = &schema->weights.items[i];
    }
    for (size_t i = 0; i < packing->count; i++) {
        const char *problem = pack_problem(schema, &packing->packs[i], layout);
        if (problem)
            return ldr_fail(error, LDR_ERROR_MODEL, "the plugin's parts of %s %s",
                            packing->packs[i].name, problem);
    }
    return layout == LDR_LAYOUT_PARTS ? separate(schema, tied, arena, packing, error) : LDR_OK;
}

bool ldr_weight_splits(const ldr_weight *weight, int tp) {
    return weight->split == LDR_SPLIT_NONE || weight->split == LDR_SPLIT_PADDED ||
           weight->groups % tp == 0 ||
           (weight->split == LDR_SPLIT_SHARED && tp % weight->groups == 0);
}

ldr_status ldr_check_split(const ldr_schema *schema, int tp, int pp, ldr_error *error) {
    if (pp > schema->layers)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "pp %d needs a layer for each stage, and the model has %" PRId64 " layers",
                        pp, schema->layers);
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        const ldr_part *part = weight->part;
        if (ldr_weight_splits(weight, tp))
            continue;
        const char *axis = weight->split == LDR_SPLIT_COLUMNS ? part->columns : part->rows;
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "tp %d does not divide %s (%" PRId64 ")%s, so %s cannot be split", tp,
                        part->groups ? part->groups : axis, weight->groups,
                        weight->split == LDR_SPLIT_SHARED ? ", nor is it a multiple of that" : "",
                        weight->target);
    }
    return LDR_OK;
}

/* The weight's rectangle at a position, as one run. */
static ldr_slice share_of(const ldr_weight *weight, ldr_position position) {
    ldr_slice seat = {.columns = weight->columns, .runs = 1};
    int64_t blocks = position.count, block = position.index;
    if (weight->split == LDR_SPLIT_COLUMNS) {
        seat.columns /= blocks;
        seat.column = block * seat.columns;
    }
    if (weight->split == LDR_SPLIT_NONE || weight->split == LDR_SPLIT_COLUMNS) {
        blocks = 1;
        block = 0;
    } else if (weight->split == LDR_SPLIT_SHARED && weight->groups < blocks) {
        block /= blocks / weight->groups;
        blocks = weight->groups;
    }
    seat.run_rows = (weight->rows + blocks - 1) / blocks;
    seat.row = LDR_MIN(block * seat.run_rows, weight->rows);
    seat.rows = LDR_MIN(seat.run_rows, weight->rows - seat.row);
    return seat;
}

ldr_slice ldr_slice_of(const ldr_layout_tensor *pack, size_t member, ldr_position position) {
    ldr_slice seat = share_of(pack->members[member], position);
    if (pack->interleaved && pack->count > 1) {
        int64_t ranks = pack->members[0]->split == LDR_SPLIT_NONE ? 1 : position.count;
        seat.runs = LDR_MAX(fewest_groups(pack) / ranks, 1);
        seat.run_rows /= seat.runs;
    }
    for (size_t i = 0; i < pack->count; i++) {
        if (i == member)
            seat.first_row = seat.step;
        seat.step += share_of(pack->members[i], position).run_rows / seat.runs;
    }
    return seat;
}

ldr_extent ldr_pack_extent(const ldr_layout_tensor *pack, int tp) {
    ldr_slice seat = ldr_slice_of(pack, 0, (ldr_position){0, tp});
    return (ldr_extent){seat.runs * seat.step, seat.columns};
}

int ldr_pack_shape(const ldr_layout_tensor *pack, int tp, int64_t shape[2]) {
    ldr_extent extent = ldr_pack_extent(pack, tp);
    shape[pack->transposed] = extent.rows;
    shape[!pack->transposed] = extent.columns;
    return pack->members[0]->part->columns ? 2 : 1;
}
