#include "host/plan/coverage.h"

#include "host/base/checked.h"

#include <stdlib.h>

typedef struct rectangle {
    int64_t top, left, bottom, right;
} rectangle;

typedef struct corner {
    int64_t row, column, sign;
} corner;

static rectangle rectangle_of(const ldr_transfer *transfer) {
    const ldr_copy *copy = &transfer->copy;
    int64_t start = (int64_t)transfer->target_offset / ldr_element_bytes(copy->destination_type);
    int64_t top = start / copy->destination_strides.row;
    int64_t left = start % copy->destination_strides.row;
    return (rectangle){top, left, top + copy->rows, left + copy->columns};
}

static corner *add_corners(corner *next, rectangle box, int sign) {
    *next++ = (corner){box.top, box.left, sign};
    *next++ = (corner){box.top, box.right, -sign};
    *next++ = (corner){box.bottom, box.left, -sign};
    *next++ = (corner){box.bottom, box.right, sign};
    return next;
}

static int by_place(const void *first, const void *second) {
    const corner *a = first, *b = second;
    if (a->row != b->row)
        return a->row < b->row ? -1 : 1;
    return (a->column > b->column) - (a->column < b->column);
}

/* How often an element is written is the sum of the signed corners above and left of it. So each
 * is written once exactly if the transfers' corners cancel those of the whole matrix. */
ldr_status ldr_prove_coverage(const ldr_transfers *transfers, size_t first, ldr_extent matrix,
                              const char *name, ldr_error *error) {
    size_t count = (transfers->count - first + 1) * 4;
    corner *corners = calloc(count, sizeof *corners);
    if (!corners)
        return ldr_out_of_memory(error);
    corner *next = add_corners(corners, (rectangle){0, 0, matrix.rows, matrix.columns}, -1);
    bool exact = true;
    for (size_t i = first; exact && i < transfers->count; i++) {
        const ldr_copy *copy = &transfers->items[i].copy;
        exact = copy->rows > 0 && copy->columns > 0 && copy->destination_strides.column == 1 &&
                copy->destination_strides.row == matrix.columns;
        if (exact)
            next = add_corners(next, rectangle_of(&transfers->items[i]), 1);
    }
    qsort(corners, count, sizeof *corners, by_place);
    int64_t sum = 0;
    for (size_t i = 0; exact && i < count; i++) {
        sum += corners[i].sign;
        exact = sum == 0 || (i + 1 < count && by_place(&corners[i], &corners[i + 1]) == 0);
    }
    free(corners);
    if (exact)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "the plan does not write each byte of %s exactly once. This is a fault of the "
                    "loader or of the plugin; nothing was loaded",
                    name);
}

static bool add_overlap(const ldr_transfer *transfer, rectangle window, uint64_t offset,
                        size_t target, ldr_transfers *clipped) {
    rectangle box = rectangle_of(transfer);
    int64_t top = LDR_MAX(box.top, window.top), bottom = LDR_MIN(box.bottom, window.bottom);
    int64_t left = LDR_MAX(box.left, window.left), right = LDR_MIN(box.right, window.right);
    if (top >= bottom || left >= right)
        return true;
    ldr_transfer slice =
        ldr_transfer_slice(transfer, top - box.top, bottom - top, left - box.left, right - left);
    slice.target = target;
    slice.target_offset -= offset;
    return LDR_PUSH(clipped, slice);
}

ldr_status ldr_clip_transfers(const ldr_transfers *transfers, uint64_t offset, uint64_t bytes,
                              size_t target, ldr_transfers *clipped, ldr_error *error) {
    if (transfers->count == 0)
        return LDR_OK;
    const ldr_copy *any = &transfers->items[0].copy;
    int64_t width = any->destination_strides.row, size = ldr_element_bytes(any->destination_type);
    int64_t end = (int64_t)(offset + bytes) / size;
    /* A range is at most a partial row, whole rows and a partial row. */
    for (int64_t at = (int64_t)offset / size; at < end;) {
        int64_t row = at / width, column = at % width;
        int64_t rows = column == 0 ? LDR_MAX((end - at) / width, 1) : 1;
        int64_t columns = LDR_MIN(width - column, end - at);
        rectangle window = {row, column, row + rows, column + columns};
        for (size_t i = 0; i < transfers->count; i++)
            if (!add_overlap(&transfers->items[i], window, offset, target, clipped))
                return ldr_out_of_memory(error);
        at += rows * columns;
    }
    return LDR_OK;
}
