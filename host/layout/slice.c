#include "host/layout/slice.h"

#include "host/base/checked.h"

#include <inttypes.h>

/* Rows that alternate singly are one run with a step, up to this one: the proof of coverage takes
 * time in proportion to it. */
enum { MAX_STEP = 4 };

static bool divides_stack(const ldr_weight *weight) {
    return weight->stack >= 0 && !weight->experts;
}

/* What a split divides: how many there are, and among how many positions. */
static int64_t units_of(const ldr_weight *weight) {
    return divides_stack(weight) ? weight->sheets : weight->groups;
}

static int ways_of(const ldr_weight *weight, int tp, int ep) {
    return weight->experts ? tp / ep : tp;
}

bool ldr_weight_splits(const ldr_weight *weight, int tp, int ep) {
    int64_t units = units_of(weight), ways = ways_of(weight, tp, ep);
    return weight->split == LDR_SPLIT_NONE || weight->split == LDR_SPLIT_PADDED ||
           units % ways == 0 || (weight->split == LDR_SPLIT_SHARED && ways % units == 0);
}

static ldr_status refuse_split(const ldr_weight *weight, int tp, int ep, ldr_error *error) {
    const ldr_weight_row *row = weight->row;
    const char *units = divides_stack(weight) ? row->stack
                        : row->groups         ? row->groups
                                              : row->axes[weight->split == LDR_SPLIT_COLUMNS];
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "tp%s %d does not divide %s (%" PRId64 ")%s, so %s cannot be split%s",
                    weight->experts && ep > 1 ? " / ep" : "", ways_of(weight, tp, ep), units,
                    units_of(weight),
                    weight->split == LDR_SPLIT_SHARED ? ", nor is it a multiple of that" : "",
                    ldr_weight_label(weight),
                    weight->experts && ep < tp ? ". With --ep, ranks take whole experts" : "");
}

ldr_status ldr_check_split(const ldr_schema *schema, int tp, int pp, int ep, ldr_error *error) {
    if (pp > schema->layers)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "pp %d needs a layer for each stage, and the model has %" PRId64 " layers",
                        pp, schema->layers);
    int64_t experts = 0;
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        experts = weight->experts ? weight->sheets : experts;
        if (!ldr_weight_splits(weight, tp, ep))
            return refuse_split(weight, tp, ep, error);
    }
    if (ep > 1 && ep > experts)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "ep %d needs at least %d experts, and the model has %" PRId64, ep, ep,
                        experts);
    return LDR_OK;
}

/* The block that a position takes, and how many there are. Where ranks outnumber the units,
 * neighbours share one. */
static ldr_position block_of(const ldr_weight *weight, ldr_position position) {
    if (weight->split == LDR_SPLIT_NONE)
        return LDR_UNSPLIT;
    int64_t units = units_of(weight);
    if (weight->split == LDR_SPLIT_SHARED && units < position.count)
        return (ldr_position){position.index / (position.count / (int)units), (int)units, 1};
    return position;
}

/* A weight's rectangle at a position within a sheet, as one run. */
static ldr_slice share_of(const ldr_geometry *geometry, const ldr_member *member) {
    const ldr_weight *weight = member->weight;
    ldr_position block = block_of(weight, geometry->position);
    ldr_slice slice = {.columns = weight->columns,
                       .runs = 1,
                       .flags = member->flags,
                       .group_rows = member->group_rows};
    if (weight->split == LDR_SPLIT_COLUMNS) {
        slice.columns /= block.count;
        slice.column = block.index * slice.columns;
        block = LDR_UNSPLIT;
    }
    uint64_t padded = ldr_round_up((uint64_t)weight->rows, LDR_MAX(geometry->tensor->pad, 1));
    slice.run_rows = (int64_t)ldr_divide_up(padded, (uint64_t)block.count);
    slice.row = LDR_MIN(block.index * slice.run_rows, weight->rows);
    slice.rows = LDR_MIN(slice.run_rows, weight->rows - slice.row);
    return slice;
}

/* Of E experts in N runs, the first E % N runs have one more. */
static void deal_sheets(ldr_geometry *geometry, const ldr_weight *weight, ldr_position position) {
    ldr_position block = block_of(weight, position);
    geometry->position = LDR_UNSPLIT;
    if (weight->experts) {
        int ways = position.count / position.ep;
        block = (ldr_position){position.index / ways, position.ep, 1};
        geometry->position = (ldr_position){position.index % ways, ways, 1};
    }
    int64_t each = weight->sheets / block.count, longer = weight->sheets % block.count;
    geometry->first_sheet = block.index * each + LDR_MIN(block.index, longer);
    geometry->sheets = each + (block.index < longer);
    int64_t only = geometry->tensor->sheet;
    if (only >= 0) {
        geometry->sheets =
            only >= geometry->first_sheet && only < geometry->first_sheet + geometry->sheets;
        geometry->first_sheet = only;
    }
}

int64_t ldr_fewest_groups(const ldr_layout_tensor *tensor) {
    int64_t fewest = INT64_MAX;
    for (size_t i = 0; i < tensor->count; i++)
        fewest = LDR_MIN(fewest, tensor->members[i].weight->groups);
    return fewest;
}

ldr_geometry ldr_geometry_of(const ldr_layout_tensor *tensor, ldr_position position) {
    const ldr_weight *first = ldr_first_weight(tensor);
    ldr_geometry geometry = {.tensor = tensor, .position = position, .sheets = 1, .runs = 1};
    if (first->stack >= 0)
        deal_sheets(&geometry, first, position);
    geometry.stacked = first->stack >= 0 && tensor->sheet < 0;
    geometry.turned = tensor->transposed || (geometry.stacked && first->row->ndim == 1);
    if (tensor->interleaved) {
        int64_t ranks = first->split == LDR_SPLIT_NONE ? 1 : geometry.position.count;
        geometry.runs = LDR_MAX(ldr_fewest_groups(tensor) / ranks, 1);
    }
    for (size_t i = 0; i < tensor->count; i++) {
        ldr_slice slice = share_of(&geometry, &tensor->members[i]);
        geometry.extent.rows += slice.run_rows;
        geometry.extent.columns = slice.columns;
    }
    return geometry;
}

ldr_slice ldr_next_slice(ldr_geometry *geometry) {
    ldr_slice slice = share_of(geometry, &geometry->tensor->members[geometry->next_member++]);
    slice.runs = geometry->runs;
    slice.run_rows /= slice.runs;
    slice.step = geometry->extent.rows / slice.runs;
    slice.first_row = geometry->next_row;
    geometry->next_row += slice.run_rows;
    return slice;
}

int ldr_geometry_shape(const ldr_geometry *geometry, int64_t shape[LDR_MAX_WEIGHT_AXES + 1]) {
    const ldr_weight *first = ldr_first_weight(geometry->tensor);
    int ndim = first->row->ndim;
    int64_t *axes = shape + geometry->stacked;
    shape[0] = geometry->sheets;
    for (int axis = 1; axis < ndim; axis++)
        axes[axis] = first->shape[axis];
    if (ndim > 0)
        axes[geometry->tensor->transposed] =
            geometry->extent.rows / (first->rows / first->shape[0]);
    if (ndim == 2)
        axes[!geometry->tensor->transposed] = geometry->extent.columns;
    return ndim + geometry->stacked;
}

uint64_t ldr_geometry_elements(const ldr_geometry *geometry) {
    return (uint64_t)geometry->sheets * (uint64_t)geometry->extent.rows *
           (uint64_t)geometry->extent.columns;
}

int ldr_split_axis(const ldr_layout_tensor *tensor) {
    for (size_t i = 0; i < tensor->count; i++) {
        const ldr_weight *weight = tensor->members[i].weight;
        bool stacked = weight->stack >= 0 && tensor->sheet < 0;
        if (weight->split != LDR_SPLIT_NONE && divides_stack(weight))
            return stacked ? 0 : -1;
        if (weight->split != LDR_SPLIT_NONE)
            return stacked + ((weight->split == LDR_SPLIT_COLUMNS) != tensor->transposed);
    }
    return -1;
}

/* In a group of 6 rows, the tensor holds the weight's rows in this order:
 *
 *     paired     0 3 1 4 2 5      each half of the weight lies at a step of 2
 *     unpaired   0 2 4 1 3 5      every second row of the weight lies at a step of 1 */
ldr_row_run ldr_slice_rows(const ldr_slice *slice, int64_t row, int64_t stride, int64_t *count) {
    int64_t at = row - slice->row;
    if (slice->run_rows == 1 && slice->runs > 1 && slice->step <= MAX_STEP)
        return (ldr_row_run){slice->first_row + at * slice->step, stride * slice->step};
    int64_t within = at % slice->run_rows, left = slice->run_rows - within;
    ldr_row_run run = {slice->first_row + at / slice->run_rows * slice->step + within, stride};
    if (slice->flags & (LDR_NAMING_PAIRED | LDR_NAMING_UNPAIRED)) {
        int64_t half = slice->group_rows / 2, j = within % slice->group_rows;
        bool paired = slice->flags & LDR_NAMING_PAIRED;
        run.first += (paired ? 2 * (j % half) + j / half : j % 2 * half + j / 2) - j;
        run.step = paired ? 2 * stride : 1;
        left = paired ? half - j % half : stride == 2 ? slice->group_rows - j : 1;
    }
    *count = LDR_MIN(*count, (left + stride - 1) / stride);
    return run;
}
