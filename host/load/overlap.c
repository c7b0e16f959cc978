/* Targets whose ranges meet form a group. Nearly every group is one target whose axes nest. The
 * others get a bitmap, with a bit for the largest unit that divides all their runs and steps:
 *
 *     bytes   aaaabbbb....aaaabbbb....        two blocks of columns of one matrix
 *     bits    a   b   .   a   b   .
 */
#include "host/load/overlap.h"

#include "host/base/checked.h"

#include <stdlib.h>

typedef struct range {
    int device;
    uintptr_t start, end;
    const ldr_view *view;
} range;

typedef struct bitmap {
    uint8_t *bits;
    uint64_t unit; /* bytes */
} bitmap;

static int by_start(const void *first, const void *second) {
    const range *a = first, *b = second;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return (a->start > b->start) - (a->start < b->start);
}

/* Whether each axis steps over all that the axes before it reach. */
static bool nests(const ldr_view *view) {
    int64_t reach = 1;
    for (int i = 0; i < view->axis_count; i++) {
        if (view->axes[i].to < reach)
            return false;
        reach += (view->axes[i].count - 1) * view->axes[i].to;
    }
    return true;
}

static uint64_t step_of(const ldr_view *view, int axis) {
    return (uint64_t)(view->axes[axis].to * ldr_element_bytes(ldr_view_element(view)));
}

/* The bytes that the view writes in one run. *axes is how many of its axes that takes. */
static uint64_t run_of(const ldr_view *view, int *axes) {
    uint64_t bytes = (uint64_t)ldr_element_bytes(ldr_view_element(view));
    for (*axes = 0; *axes < view->axis_count && step_of(view, *axes) == bytes; ++*axes)
        bytes *= (uint64_t)view->axes[*axes].count;
    return bytes;
}

static uint64_t common_divisor(uint64_t a, uint64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

static uint64_t unit_of(const range *group, size_t count) {
    uint64_t unit = 0;
    for (const range *item = group; item < group + count; item++) {
        int axis;
        unit = common_divisor(unit, run_of(item->view, &axis));
        unit = common_divisor(unit, item->start - group->start);
        for (; axis < item->view->axis_count; axis++)
            unit = common_divisor(unit, step_of(item->view, axis));
    }
    return unit;
}

/* Marks a run at `offset` for each index of the axes from `axis` on. False if a bit was set. */
static bool mark(const bitmap *map, const ldr_view *view, int axis, uint64_t offset, uint64_t run) {
    if (axis < view->axis_count) {
        for (int64_t i = 0; i < view->axes[axis].count; i++, offset += step_of(view, axis))
            if (!mark(map, view, axis + 1, offset, run))
                return false;
        return true;
    }
    for (uint64_t bit = offset / map->unit, end = bit + run / map->unit; bit < end; bit++) {
        if (map->bits[bit / 8] >> bit % 8 & 1)
            return false;
        map->bits[bit / 8] |= (uint8_t)(1 << bit % 8);
    }
    return true;
}

static bool check_group(const range *group, size_t count, uintptr_t end, const ldr_view **found) {
    if (count == 1 && nests(group->view))
        return true;
    bitmap map = {.unit = unit_of(group, count)};
    map.bits = calloc((end - group->start) / LDR_MAX(map.unit, 1) / 8 + 1, 1);
    if (!map.bits)
        return false;
    for (const range *item = group; !*found && item < group + count; item++) {
        int axis;
        uint64_t run = run_of(item->view, &axis);
        if (!mark(&map, item->view, axis, item->start - group->start, run))
            *found = item->view;
    }
    free(map.bits);
    return true;
}

bool ldr_find_overlap(const ldr_view *views, const ldr_target *targets, size_t count,
                      size_t *found) {
    range *ranges = calloc(count + 1, sizeof *ranges);
    if (!ranges)
        return false;
    for (size_t i = 0; i < count; i++) {
        uintptr_t start = (uintptr_t)targets[i].data;
        ranges[i] = (range){targets[i].device, start, start + targets[i].bytes, &views[i]};
    }
    qsort(ranges, count, sizeof *ranges, by_start);
    const ldr_view *overlapping = NULL;
    bool ok = true;
    for (size_t first = 0, next = 0; ok && !overlapping && first < count; first = next) {
        uintptr_t end = ranges[next++].end;
        for (; next < count && ranges[next].device == ranges[first].device &&
               ranges[next].start < end;
             next++)
            end = LDR_MAX(end, ranges[next].end);
        ok = check_group(ranges + first, next - first, end, &overlapping);
    }
    free(ranges);
    *found = overlapping ? (size_t)(overlapping - views) : count;
    return ok;
}
