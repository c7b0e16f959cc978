#include "host/placement/placement.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/placement/balance.h"
#include "host/placement/cache.h"

#include <inttypes.h>

/* What moves as one: a rank; else a layer, or all that lies outside the layers; in raw, a tensor.
 */
typedef struct units {
    const ldr_outputs *outputs;
    size_t count;
    ldr_unit_total *totals;
    uint64_t *limits; /* one per device */
    size_t *ends;     /* one per device */
} units;

static size_t unit_of(const ldr_outputs *outputs, size_t output) {
    if (ldr_is_split(outputs))
        return outputs->rank < 0 ? (size_t)outputs->items[output].rank : 0;
    return outputs->layout == LDR_LAYOUT_RAW ? output : (size_t)(outputs->items[output].layer + 1);
}

static size_t count_units(const ldr_bound_outputs *bound) {
    const ldr_outputs *outputs = &bound->outputs;
    if (ldr_is_split(outputs))
        return outputs->rank < 0 ? (size_t)outputs->tp * (size_t)outputs->pp : 1;
    return outputs->layout == LDR_LAYOUT_RAW ? outputs->count
                                             : (size_t)bound->binding->schema.layers + 1;
}

static uint64_t room_for(const ldr_output *output) {
    return output->alias_of == LDR_NO_ALIAS ? ldr_round_up(output->bytes, LDR_TENSOR_ALIGNMENT) : 0;
}

/* `cache` has the bytes of each layer. In raw no unit is a layer, and the first takes them all. */
static void total_units(units *all, const uint64_t *cache, int64_t layers) {
    const ldr_output *outputs = all->outputs->items;
    for (size_t i = 0; i < all->outputs->count; i++) {
        ldr_unit_total *unit = &all->totals[unit_of(all->outputs, i) + 1];
        unit->bytes += room_for(&outputs[i]);
        if (outputs[i].layer >= 0 && (i == 0 || outputs[i].layer != outputs[i - 1].layer ||
                                      outputs[i].rank != outputs[i - 1].rank))
            unit->reserve += cache[outputs[i].layer];
    }
    for (int64_t layer = 0; all->outputs->layout == LDR_LAYOUT_RAW && all->count && layer < layers;
         layer++)
        all->totals[1].reserve += cache[layer];
    for (size_t unit = 1; unit <= all->count; unit++) {
        all->totals[unit].bytes += all->totals[unit - 1].bytes;
        all->totals[unit].reserve += all->totals[unit - 1].reserve;
    }
}

static void append_need(ldr_error *error, ldr_unit_total from, ldr_unit_total to) {
    uint64_t bytes = to.bytes - from.bytes;
    ldr_error_append(error, "needs %s (%" PRIu64 " bytes)", ldr_size_text(bytes).text, bytes);
    if (to.reserve > from.reserve)
        ldr_error_append(error, " and %s for its key/value cache",
                         ldr_size_text(to.reserve - from.reserve).text);
}

static ldr_status does_not_fit(const units *all, const ldr_placement *placement, ldr_error *error) {
    ldr_unit_total whole = all->totals[all->count];
    uint64_t limit = 0;
    for (size_t i = 0; i < placement->budget_count; i++)
        limit += LDR_MIN(placement->budgets[i].available, LDR_MAX_BYTES / LDR_MAX_DEVICES);
    ldr_error_set(error, LDR_ERROR_MEMORY, "the model does not fit: it ");
    append_need(error, all->totals[0], whole);
    ldr_error_append(error,
                     ", and there is room for %s (%" PRIu64 " bytes): ", ldr_size_text(limit).text,
                     limit);
    for (size_t i = 0; i < placement->budget_count; i++)
        ldr_error_append(error, "%s%s on %s", i ? ", " : "",
                         ldr_size_text(placement->budgets[i].available).text,
                         ldr_device_text(placement->budgets[i].device).text);
    if (whole.bytes + whole.reserve <= limit)
        ldr_error_append(error, ". A layer, or the embedding with the head, cannot span devices");
    bool has_host = placement->budgets[placement->budget_count - 1].device == LDR_HOST;
    ldr_error_append(error, ". Free some memory, lower --reserve or choose a smaller --dtype%s",
                     has_host ? "" : ", or allow host memory with --max-memory cpu=SIZE");
    return LDR_ERROR_MEMORY;
}

static ldr_status share_ranks(units *all, const ldr_placement *placement, size_t gpus,
                              ldr_error *error) {
    if (gpus < all->count)
        return ldr_fail(error, LDR_ERROR_MEMORY,
                        "tp %d and pp %d need %zu GPUs, one per rank, and %zu are available. Load "
                        "one rank with --rank, or all into host memory with --device cpu",
                        all->outputs->tp, all->outputs->pp, all->count, gpus);
    for (size_t i = 0; i < placement->budget_count; i++)
        all->ends[i] = LDR_MIN(i + 1, all->count);
    for (size_t i = 0; i < all->count; i++) {
        if (ldr_units_that_fit(&all->totals[i], 1, &all->limits[i], 1) == 1)
            continue;
        ldr_error_set(error, LDR_ERROR_MEMORY, "rank %d does not fit: it ",
                      all->outputs->rank < 0 ? (int)i : all->outputs->rank);
        append_need(error, all->totals[i], all->totals[i + 1]);
        ldr_error_append(error, ", and the budget of %s is %s (%" PRIu64 " bytes)",
                         ldr_device_text(placement->budgets[i].device).text,
                         ldr_size_text(all->limits[i]).text, all->limits[i]);
        return LDR_ERROR_MEMORY;
    }
    return LDR_OK;
}

/* Nothing says how to run a raw model across devices, so it stays on one if it can. */
static bool keep_together(units *all, size_t gpus, size_t budgets) {
    size_t largest = 0;
    for (size_t i = 1; i < gpus; i++)
        if (all->limits[i] > all->limits[largest])
            largest = i;
    for (size_t i = 0; i < budgets; i++)
        all->ends[i] = i < largest ? 0 : all->count;
    return ldr_units_that_fit(all->totals, all->count, &all->limits[largest], 1) == all->count;
}

static ldr_status share_units(units *all, const ldr_placement *placement, ldr_error *error) {
    size_t budgets = placement->budget_count;
    size_t gpus = budgets - (placement->budgets[budgets - 1].device == LDR_HOST);
    for (size_t i = 0; i < budgets; i++)
        all->limits[i] = placement->budgets[i].available;
    if (gpus > 0 && ldr_is_split(all->outputs))
        return share_ranks(all, placement, gpus, error);
    if (all->outputs->layout == LDR_LAYOUT_RAW && keep_together(all, gpus, budgets))
        return LDR_OK;
    if (ldr_units_that_fit(all->totals, all->count, all->limits, budgets) < all->count)
        return does_not_fit(all, placement, error);
    all->ends[budgets - 1] = all->count;
    ldr_balance(all->totals, ldr_units_that_fit(all->totals, all->count, all->limits, gpus),
                all->limits, gpus, all->ends);
    return LDR_OK;
}

static void assign_locations(const units *all, ldr_placement *placement) {
    for (size_t i = 0; i < placement->budget_count; i++) {
        uint64_t cache =
            all->totals[all->ends[i]].reserve - all->totals[i ? all->ends[i - 1] : 0].reserve;
        placement->budgets[i].reserve += cache;
        placement->budgets[i].available -= cache;
    }
    for (size_t i = 0, home = 0; i < all->outputs->count; i++) {
        const ldr_output *output = &all->outputs->items[i];
        if (output->alias_of != LDR_NO_ALIAS) {
            placement->locations[i] = placement->locations[output->alias_of];
            continue;
        }
        size_t unit = unit_of(all->outputs, i);
        if (unit == 0)
            home = 0;
        while (unit >= all->ends[home])
            home++;
        ldr_budget *budget = &placement->budgets[home];
        placement->locations[i] = (ldr_location){home, budget->allocated};
        budget->bytes += output->bytes;
        budget->allocated += room_for(output);
    }
}

ldr_status ldr_place(const ldr_bound_outputs *bound, const ldr_settings *settings,
                     ldr_placement *placement, ldr_error *error) {
    ldr_arena scratch = {0};
    int64_t layers = bound->binding->complete ? bound->binding->schema.layers : 0;
    uint64_t *cache = LDR_NEW(&scratch, uint64_t, (size_t)layers);
    units all = {.outputs = &bound->outputs, .count = count_units(bound)};
    all.totals = LDR_NEW(&scratch, ldr_unit_total, all.count + 1);
    all.limits = LDR_NEW(&scratch, uint64_t, placement->budget_count);
    all.ends = LDR_NEW(&scratch, size_t, placement->budget_count);
    ldr_status status = cache && all.totals && all.limits && all.ends
                            ? ldr_cache_bytes(bound, settings, cache, error)
                            : ldr_out_of_memory(error);
    if (status == LDR_OK) {
        total_units(&all, cache, layers);
        status = share_units(&all, placement, error);
    }
    if (status == LDR_OK)
        assign_locations(&all, placement);
    ldr_arena_free(&scratch);
    return status;
}
