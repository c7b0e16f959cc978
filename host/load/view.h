/* A copy from a strided view of a tensor to a strided view of memory, on any number of axes. It is
 * pure geometry: no I/O, and no devices. */
#ifndef LDR_LOAD_VIEW_H
#define LDR_LOAD_VIEW_H

#include "host/base/dtype.h"
#include "host/plan/transfer.h"

enum { LDR_MAX_VIEW_AXES = 32 };

/* Strides are in elements, and never negative. */
typedef struct ldr_view_axis {
    int64_t count, from, to;
} ldr_view_axis;

/* Element `offset` + sum(i * from) of a row-major tensor goes to element sum(i * to) of a target.
 * A view is never empty, and lies within both. */
typedef struct ldr_view {
    int64_t offset;
    const ldr_view_axis *axes; /* as ldr_simplify_axes leaves them */
    int axis_count;
    ldr_dtype dtype; /* of the target */
} ldr_view;

static inline ldr_element ldr_view_element(const ldr_view *view) {
    return ldr_dtype_of(view->dtype)->element;
}

/* Drops axes of one element, orders the rest by the target's strides, smallest first, and joins
 * neighbours that form one run on both sides. Gives how many are left. */
int ldr_simplify_axes(ldr_view_axis *axes, int count);

/* Appends the transfers that fill `target` with the view. `whole` are those that would load all of
 * the tensor, whose matrix has that many columns. False when memory runs out. */
bool ldr_view_transfers(const ldr_view *view, const ldr_transfers *whole, int64_t columns,
                        size_t target, ldr_transfers *transfers);

#endif
