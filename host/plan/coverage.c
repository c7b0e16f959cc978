#include "host/plan/coverage.h"

#include "host/base/checked.h"

#include <stdlib.h>

enum { MAX_PERIOD = 64 };

/* Evenly spaced positions along one axis of the matrix. */
typedef struct progression {
    int64_t first, step, count;
} progression;

/* Along an axis whose steps all divide a period, position x becomes x / period in the lane
 * x % period. A progression is then a plain range in each lane that it meets. */
typedef struct corner {
    int64_t lane, row, column, sign;
} corner;

typedef struct proof {
    ldr_extent matrix, period;
    LDR_LIST(corner) corners;
    bool out_of_memory;
} proof;

/* False if the transfer's strides are not whole steps along the matrix's axes. */
static bool axes_of(const ldr_transfer *transfer, int64_t width, progression *rows,
                    progression *columns) {
    const ldr_copy *copy = &transfer->copy;
    ldr_strides strides = copy->destination_strides;
    if (copy->rows < 1 || copy->columns < 1 || width < 1 || strides.column < 1 || strides.row < 1 ||
        strides.row % width != 0)
        return false;
    int64_t start = (int64_t)transfer->target_offset / ldr_element_bytes(copy->destination_type);
    *rows = (progression){start / width, strides.row / width, copy->rows};
    *columns = (progression){start % width, strides.column, copy->columns};
    return true;
}

/* The least multiple of `period` that the step divides; past MAX_PERIOD, any larger number. */
static int64_t widened(int64_t period, int64_t step) {
    int64_t multiple = period;
    while (multiple % step != 0 && multiple <= MAX_PERIOD)
        multiple += period;
    return multiple;
}

/* The range that the progression's items k, k + n, ... make, where n steps are one period. */
static progression in_lane(progression all, int64_t k, int64_t period, int64_t *lane) {
    int64_t n = period / all.step, first = all.first + k * all.step;
    *lane = first % period;
    return (progression){first / period, 1, (all.count - k + n - 1) / n};
}

static void add_corners(proof *self, progression rows, progression columns, int64_t sign) {
    for (int64_t i = 0; i < LDR_MIN(rows.count, self->period.rows / rows.step); i++) {
        for (int64_t j = 0; j < LDR_MIN(columns.count, self->period.columns / columns.step); j++) {
            int64_t row_lane, column_lane;
            progression down = in_lane(rows, i, self->period.rows, &row_lane);
            progression across = in_lane(columns, j, self->period.columns, &column_lane);
            for (int low = 0; low < 4; low++) {
                corner at = {row_lane * MAX_PERIOD + column_lane, down.first + low / 2 * down.count,
                             across.first + low % 2 * across.count,
                             low / 2 == low % 2 ? sign : -sign};
                self->out_of_memory |= !LDR_PUSH(&self->corners, at);
            }
        }
    }
}

static int by_place(const void *first, const void *second) {
    const corner *a = first, *b = second;
    if (a->lane != b->lane)
        return a->lane < b->lane ? -1 : 1;
    if (a->row != b->row)
        return a->row < b->row ? -1 : 1;
    return (a->column > b->column) - (a->column < b->column);
}

/* How often an element is written is the sum of the signed corners above and left of it. So each
 * is written once exactly if the transfers' corners cancel those of the whole matrix. */
static bool corners_cancel(proof *self, const ldr_transfer *transfers, size_t count) {
    progression rows, columns;
    for (size_t i = 0; i < count; i++) {
        if (!axes_of(&transfers[i], self->matrix.columns, &rows, &columns))
            return false;
        self->period = (ldr_extent){widened(self->period.rows, rows.step),
                                    widened(self->period.columns, columns.step)};
        if (self->period.rows > MAX_PERIOD || self->period.columns > MAX_PERIOD)
            return false;
    }
    add_corners(self, (progression){0, 1, self->matrix.rows},
                (progression){0, 1, self->matrix.columns}, -1);
    for (size_t i = 0; i < count; i++)
        if (axes_of(&transfers[i], self->matrix.columns, &rows, &columns))
            add_corners(self, rows, columns, 1);
    corner *corners = self->corners.items;
    size_t total = self->corners.count;
    if (total > 0)
        qsort(corners, total, sizeof *corners, by_place);
    int64_t sum = 0;
    for (size_t i = 0; i < total; i++) {
        sum += corners[i].sign;
        if (sum != 0 && (i + 1 == total || by_place(&corners[i], &corners[i + 1]) != 0))
            return false;
    }
    return true;
}

ldr_status ldr_prove_coverage(const ldr_transfers *transfers, size_t first, ldr_extent matrix,
                              const char *name, ldr_error *error) {
    proof self = {.matrix = matrix, .period = {1, 1}};
    size_t count = transfers->count - first;
    bool exact = corners_cancel(&self, count ? transfers->items + first : NULL, count);
    free(self.corners.items);
    if (self.out_of_memory)
        return ldr_out_of_memory(error);
    if (exact)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "the plan does not write each byte of %s exactly once. This is a fault of the "
                    "loader or of the plugin; nothing was loaded",
                    name);
}

/* How many of a transfer's elements, in row-major order, are written before byte `offset`. */
static int64_t elements_before(const ldr_transfer *transfer, uint64_t offset) {
    const ldr_copy *copy = &transfer->copy;
    if (offset <= transfer->target_offset)
        return 0;
    ldr_strides strides = copy->destination_strides;
    int64_t distance =
        (int64_t)(offset - transfer->target_offset) / ldr_element_bytes(copy->destination_type);
    int64_t rows = distance / strides.row;
    int64_t columns = (distance % strides.row + strides.column - 1) / strides.column;
    return rows >= copy->rows ? copy->rows * copy->columns
                              : rows * copy->columns + LDR_MIN(columns, copy->columns);
}

ldr_status ldr_clip_transfers(const ldr_transfers *transfers, uint64_t offset, uint64_t bytes,
                              size_t target, ldr_transfers *clipped, ldr_error *error) {
    for (size_t i = 0; i < transfers->count; i++) {
        const ldr_transfer *transfer = &transfers->items[i];
        int64_t width = transfer->copy.columns, end = elements_before(transfer, offset + bytes);
        /* A range is at most a partial row, whole rows and a partial row. */
        for (int64_t at = elements_before(transfer, offset); at < end;) {
            int64_t column = at % width, columns = LDR_MIN(width - column, end - at);
            int64_t rows = column == 0 ? LDR_MAX((end - at) / width, 1) : 1;
            ldr_transfer part = ldr_transfer_slice(transfer, at / width, rows, column, columns);
            part.target = target;
            part.target_offset -= offset;
            if (!LDR_PUSH(clipped, part))
                return ldr_out_of_memory(error);
            at += rows * columns;
        }
    }
    return LDR_OK;
}
