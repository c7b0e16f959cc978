#include "host/load/view.h"

#include "host/base/checked.h"

static const ldr_view_axis no_axis = {1, 1, 1};

static bool continues(ldr_view_axis inner, ldr_view_axis outer) {
    return outer.from == inner.from * inner.count && outer.to == inner.to * inner.count;
}

int ldr_simplify_axes(ldr_view_axis *axes, int count) {
    int sorted = 0, kept = 0;
    for (int i = 0; i < count; i++) {
        ldr_view_axis axis = axes[i];
        if (axis.count == 1)
            continue;
        int at = sorted++;
        for (; at > 0 && axes[at - 1].to > axis.to; at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    for (int i = 0; i < sorted; i++) {
        if (kept > 0 && continues(axes[kept - 1], axes[i]))
            axes[kept - 1].count *= axes[i].count;
        else
            axes[kept++] = axes[i];
    }
    return kept;
}

typedef struct compiler {
    const ldr_transfers *whole;
    int64_t columns;
    bool contiguous; /* the tensor is one run of a source, so any strides can be read as they are */
    bool shaped;     /* an update or a decoding follows only neighbouring rows and columns */
    ldr_element type;
    size_t target;
    ldr_transfers *transfers;
} compiler;

/* Two axes of the view, from one of its elements on. */
typedef struct sheet {
    int64_t from, to;
    ldr_view_axis down, across;
} sheet;

static bool push(const compiler *out, ldr_transfer transfer, sheet part) {
    transfer.target = out->target;
    transfer.target_offset = (uint64_t)(part.to * ldr_element_bytes(out->type));
    transfer.copy.rows = part.down.count;
    transfer.copy.columns = part.across.count;
    transfer.copy.destination_strides = (ldr_strides){part.down.to, part.across.to};
    transfer.copy.destination_type = out->type;
    return LDR_PUSH(out->transfers, transfer);
}

static bool add_contiguous(const compiler *out, sheet part) {
    ldr_transfer transfer = out->whole->items[0];
    transfer.source_offset += (uint64_t)(part.from * ldr_element_bytes(transfer.copy.source_type));
    transfer.copy.source_strides = (ldr_strides){part.down.from, part.across.from};
    return push(out, transfer, part);
}

/* How many of start, start + step, ... lie below `limit`, among the first `count`. */
static int64_t steps_below(int64_t start, int64_t step, int64_t count, int64_t limit) {
    if (start >= limit)
        return 0;
    return step == 0 ? count : LDR_MIN(count, (limit - start + step - 1) / step);
}

/* Adds what lies in one transfer's rectangle, of a sheet that is a grid in the tensor's matrix:
 *
 *       x . x .|x . x .         x  the sheet, here with steps of 2 rows and 2 columns
 *       . . . .|. . . .
 *      --------+--------        |  borders between the rectangles, such as a rank's pieces
 *       x . x .|x . x .
 */
static bool add_overlap(const compiler *out, const ldr_transfer *rectangle, sheet grid) {
    const ldr_copy *copy = &rectangle->copy;
    int64_t corner = (int64_t)rectangle->target_offset / ldr_element_bytes(copy->destination_type);
    int64_t row = grid.from / out->columns - corner / out->columns;
    int64_t column = grid.from % out->columns - corner % out->columns;
    int64_t row_step = grid.down.count > 1 ? grid.down.from / out->columns : 1;
    int64_t column_step = grid.across.count > 1 ? grid.across.from : 1;
    int64_t top = steps_below(row, row_step, grid.down.count, 0);
    int64_t left = steps_below(column, column_step, grid.across.count, 0);
    grid.to += top * grid.down.to + left * grid.across.to;
    grid.down.count = steps_below(row, row_step, grid.down.count, copy->rows) - top;
    grid.across.count = steps_below(column, column_step, grid.across.count, copy->columns) - left;
    if (grid.down.count == 0 || grid.across.count == 0)
        return true;
    ldr_transfer transfer =
        ldr_transfer_slice(rectangle, row + top * row_step, 1, column + left * column_step, 1);
    transfer.copy.source_strides.row *= grid.down.count > 1 ? row_step : 1;
    transfer.copy.source_strides.column *= grid.across.count > 1 ? column_step : 1;
    return push(out, transfer, grid);
}

static bool runs_down(const compiler *out, ldr_view_axis axis) {
    return axis.count == 1 ||
           (out->shaped ? axis.from == out->columns : axis.from % out->columns == 0);
}

/* How many elements of the axis, from `from` on, one transfer can take along a row. */
static int64_t run_across(const compiler *out, int64_t from, ldr_view_axis axis) {
    if (out->shaped && axis.from != 1)
        return 1;
    return steps_below(from % out->columns, axis.from, axis.count, out->columns);
}

static bool is_grid(const compiler *out, sheet part) {
    return runs_down(out, part.down) &&
           run_across(out, part.from, part.across) == part.across.count;
}

static sheet turned(sheet part) {
    return (sheet){part.from, part.to, part.across, part.down};
}

static bool add_grid(const compiler *out, sheet grid) {
    for (size_t i = 0; i < out->whole->count; i++)
        if (!add_overlap(out, &out->whole->items[i], grid))
            return false;
    return true;
}

static bool add_line(const compiler *out, int64_t from, int64_t to, ldr_view_axis axis) {
    if (runs_down(out, axis))
        return add_grid(out, (sheet){from, to, axis, no_axis});
    for (int64_t run; axis.count > 0; axis.count -= run) {
        run = run_across(out, from, axis);
        if (!add_grid(out, (sheet){from, to, no_axis, {run, axis.from, axis.to}}))
            return false;
        from += run * axis.from;
        to += run * axis.to;
    }
    return true;
}

static bool add_sheet(const compiler *out, sheet part) {
    if (out->contiguous)
        return add_contiguous(out, part);
    if (is_grid(out, part))
        return add_grid(out, part);
    if (is_grid(out, turned(part)))
        return add_grid(out, turned(part));
    if (part.down.count > 1 && runs_down(out, part.down) && part.across.from != 1)
        part = turned(part);
    for (int64_t i = 0; i < part.down.count; i++)
        if (!add_line(out, part.from + i * part.down.from, part.to + i * part.down.to, part.across))
            return false;
    return true;
}

static bool add_sheets(const compiler *out, sheet part, const ldr_view_axis *rest, int count) {
    if (count == 0)
        return add_sheet(out, part);
    for (int64_t i = 0; i < rest->count; i++, part.from += rest->from, part.to += rest->to)
        if (!add_sheets(out, part, rest + 1, count - 1))
            return false;
    return true;
}

/* An axis that wraps around whole rows of the matrix becomes one along a row and one down. */
static int split_at_rows(ldr_view_axis *axes, int count, int64_t columns) {
    for (int i = 0, unsplit = count; i < unsplit; i++) {
        ldr_view_axis *axis = &axes[i];
        int64_t per_row = axis->from && columns % axis->from == 0 ? columns / axis->from : 1;
        if (per_row == 1 || axis->count <= per_row || axis->count % per_row != 0)
            continue;
        axes[count++] = (ldr_view_axis){axis->count / per_row, columns, axis->to * per_row};
        axis->count = per_row;
    }
    return count;
}

static ldr_view_axis take_axis(ldr_view_axis *axes, int *count, int index) {
    if (*count == 0)
        return no_axis;
    ldr_view_axis axis = axes[index];
    axes[index] = axes[--*count];
    return axis;
}

/* A sheet has the source's innermost axis, and the target's if that is another. Otherwise its
 * second axis is the longest, which makes the fewest sheets. */
static sheet take_sheet(ldr_view_axis *axes, int *count, int64_t offset) {
    int innermost = 0, second = 0;
    for (int i = 1; i < *count; i++)
        if (axes[i].from != 0 && (axes[i].from < axes[innermost].from || !axes[innermost].from))
            innermost = i;
    ldr_view_axis across = take_axis(axes, count, innermost);
    for (int i = 1; innermost == 0 && i < *count; i++)
        if (axes[i].count > axes[second].count)
            second = i;
    return (sheet){offset, 0, take_axis(axes, count, second), across};
}

static bool is_one_run(const ldr_copy *copy) {
    return (copy->columns == 1 || copy->source_strides.column == 1) &&
           (copy->rows == 1 || copy->source_strides.row == copy->columns);
}

bool ldr_view_transfers(const ldr_view *view, const ldr_transfers *whole, int64_t columns,
                        size_t target, ldr_transfers *transfers) {
    const ldr_copy *first = &whole->items[0].copy;
    compiler out = {.whole = whole,
                    .columns = columns,
                    .shaped = ldr_copy_needs_shape(first),
                    .type = ldr_view_element(view),
                    .target = target,
                    .transfers = transfers};
    out.contiguous = whole->count == 1 && !out.shaped && is_one_run(first);
    ldr_view_axis axes[2 * LDR_MAX_VIEW_AXES];
    int count = view->axis_count;
    for (int i = 0; i < count; i++)
        axes[i] = view->axes[i];
    if (!out.contiguous)
        count = split_at_rows(axes, count, columns);
    sheet part = take_sheet(axes, &count, view->offset);
    return add_sheets(&out, part, axes, count);
}
