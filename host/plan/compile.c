#include "host/plan/compile.h"

#include "host/base/checked.h"
#include "host/plan/components.h"
#include "host/plan/coverage.h"

/* The tensor that is being compiled, and the weight's sheet of it that is being filled. */
typedef struct compiler {
    ldr_extent extent; /* of one sheet, before it is turned */
    bool turned;
    ldr_element type;
    size_t target;
    ldr_transfers *transfers;
    bool out_of_memory;

    int64_t sheet;    /* counted within the tensor */
    int64_t in_stack; /* the same sheet, counted within the whole model's stack */
    ldr_slice slice;
    const ldr_origin *updated; /* the sheet's origin, if an adapter adds to it; else NULL */
    ldr_factors factors;
} compiler;

static void push(compiler *out, ldr_transfer transfer) {
    out->out_of_memory |= !LDR_PUSH(out->transfers, transfer);
}

/* Aims a transfer at those rows and that column of the sheet, counted before it is turned. */
static ldr_transfer aim(const compiler *out, ldr_transfer transfer, ldr_row_run rows,
                        int64_t column) {
    ldr_extent extent = out->extent;
    ldr_strides strides =
        out->turned ? (ldr_strides){1, extent.rows} : (ldr_strides){extent.columns, 1};
    int64_t element = out->sheet * extent.rows * extent.columns + rows.first * strides.row +
                      column * strides.column;
    strides.row *= transfer.copy.rows > 1 ? rows.step : 1;
    transfer.target = out->target;
    transfer.target_offset = (uint64_t)(element * ldr_element_bytes(out->type));
    transfer.copy.destination_type = out->type;
    transfer.copy.destination_strides = strides;
    return out->turned ? ldr_transfer_swapped(&transfer) : transfer;
}

static void add_zeros(compiler *out, int64_t row, int64_t rows) {
    if (rows == 0)
        return;
    ldr_transfer zeros = {
        .copy = {.rows = rows, .columns = out->extent.columns, .source_type = out->type}};
    zeros = aim(out, zeros, (ldr_row_run){row, 1}, 0);
    bool contiguous = zeros.copy.columns == zeros.copy.destination_strides.row;
    int64_t step = contiguous ? zeros.copy.rows : 1;
    for (int64_t at = 0; at < zeros.copy.rows; at += step)
        push(out, ldr_transfer_slice(&zeros, at, step, 0, zeros.copy.columns));
}

/* For (row, column) of the delta's tensor. */
static ldr_update update_at(const compiler *out, int64_t row, int64_t column) {
    const ldr_lora_delta *lora = out->updated->delta->lora;
    bool swapped = out->updated->delta->outputs_are_columns;
    const ldr_factors *factors = &out->factors;
    const float *gains = factors->gains ? factors->gains + (swapped ? column : row) : NULL;
    int64_t rank = lora->a->shape[0] / lora->sheets, sheet = lora->sheets > 1 ? out->in_stack : 0;
    int64_t input_pitch = lora->a->shape[1], output_pitch = lora->sheets * lora->b->shape[0];
    const float *inputs = factors->inputs + sheet * rank * input_pitch;
    const float *outputs = factors->outputs + sheet * lora->b->shape[0];
    return (ldr_update){
        .rank = rank,
        .row_factors = (swapped ? inputs : outputs) + row,
        .column_factors = (swapped ? outputs : inputs) + column,
        .row_pitch = swapped ? input_pitch : output_pitch,
        .column_pitch = swapped ? output_pitch : input_pitch,
        .row_gains = swapped ? NULL : gains,
        .column_gains = swapped ? gains : NULL,
        .scale = lora->scale,
    };
}

/* Adding a constant is an update of rank 1 whose factors are ones. */
#define TIMES_4(items) items items items items
#define ONE 1.0F,
static const float ones[] = {TIMES_4(TIMES_4(TIMES_4(TIMES_4(ONE))))};

static float addend_of(const compiler *out, const ldr_stored_slice *from) {
    return (float)(!!(out->slice.flags & LDR_NAMING_PLUS_ONE) -
                   !!(from->slice.flags & LDR_NAMING_PLUS_ONE));
}

/* Rows of a weight that are evenly spaced wherever they occur. */
typedef struct row_span {
    int64_t count;
    ldr_row_run stored, loaded;
    int64_t in_delta; /* the first; there they must follow each other */
} row_span;

/* Copies the span, as far as each piece of the stored tensor has it and the slice wants it. */
static void take_span(compiler *out, const ldr_stored_slice *from, row_span span) {
    const ldr_stored *stored = from->stored;
    int64_t first = span.stored.first, step = span.stored.step;
    for (const ldr_piece *piece = stored->pieces; piece < stored->pieces + stored->piece_count;
         piece++) {
        ldr_transfer read = ldr_transfer_of_piece(stored, piece);
        if (from->turned)
            read = ldr_transfer_swapped(&read);
        /* The piece's corner: a row of the stored sheet, and a column of the weight. */
        int64_t top = from->turned ? piece->column : piece->row - from->sheet_row;
        int64_t edge =
            from->slice.column + (from->turned ? piece->row - from->sheet_row : piece->column);
        int64_t begin = (LDR_MAX(top - first, 0) + step - 1) / step;
        int64_t end =
            LDR_MIN(span.count, (LDR_MAX(top + read.copy.rows - first, 0) + step - 1) / step);
        int64_t left = LDR_MAX(LDR_MAX(edge, from->slice.column), out->slice.column);
        int64_t right = LDR_MIN(from->slice.column + from->slice.columns,
                                out->slice.column + out->slice.columns);
        right = LDR_MIN(right, edge + read.copy.columns);
        if (begin >= end || left >= right)
            continue;
        read = ldr_transfer_slice(&read, first + begin * step - top, end - begin, left - edge,
                                  right - left);
        read.copy = ldr_copy_stepped(&read.copy, step, end - begin);
        if (out->updated)
            read.copy.update = update_at(out, span.in_delta + begin, left);
        else if (addend_of(out, from) != 0)
            read.copy.update = (ldr_update){
                1, ones, ones, LDR_COUNT(ones), LDR_COUNT(ones), .scale = addend_of(out, from)};
        ldr_row_run rows = {span.loaded.first + begin * span.loaded.step, span.loaded.step};
        push(out, aim(out, read, rows, left - out->slice.column));
    }
}

/* Copies the rows that both the stored slice and the loaded one have, span by span. */
static void take_slice(compiler *out, const ldr_stored_slice *from) {
    int64_t top = LDR_MAX(from->slice.row, out->slice.row);
    int64_t bottom = LDR_MIN(from->slice.row + from->slice.rows, out->slice.row + out->slice.rows);
    bool unpaired = (from->slice.flags | out->slice.flags) & LDR_NAMING_UNPAIRED;
    int64_t stride = unpaired && !out->updated ? 2 : 1;
    for (int64_t parity = 0; parity < stride; parity++) {
        row_span span = {0};
        for (int64_t row = top + parity; row < bottom; row += span.count * stride) {
            span.count = (bottom - row + stride - 1) / stride;
            if (addend_of(out, from) != 0)
                span.count = LDR_MIN(span.count, (int64_t)LDR_COUNT(ones));
            span.stored = ldr_slice_rows(&from->slice, row, stride, &span.count);
            span.loaded = ldr_slice_rows(&out->slice, row, stride, &span.count);
            if (out->updated) {
                ldr_row_run run = ldr_slice_rows(out->updated->in_delta, row, 1, &span.count);
                span.in_delta = run.first;
                span.count = run.step == 1 ? span.count : 1;
            }
            take_span(out, from, span);
        }
    }
}

/* Weights that are stored interleaved just as they are wanted move as one, so that a plain copy
 * does not become a strided one for each. False if they are not. */
static bool take_together(compiler *out, const ldr_binding *binding, ldr_geometry geometry) {
    const ldr_stored_slice *first = NULL;
    int64_t runs_before = 0;
    for (size_t i = 0; i < geometry.tensor->count; i++) {
        const ldr_origin *origin = ldr_origin_of(binding, geometry.tensor->members[i].weight,
                                                 geometry.first_sheet + out->sheet);
        out->slice = ldr_next_slice(&geometry);
        if (origin->count != 1 || origin->delta)
            return false;
        const ldr_slice *from = &origin->slices->slice, *to = &out->slice;
        if (!first) {
            first = origin->slices;
            runs_before = to->row / to->run_rows;
        }
        if (origin->slices->stored != first->stored || from->step != to->step ||
            from->first_row != to->first_row || from->run_rows != to->run_rows ||
            to->row != runs_before * to->run_rows ||
            (from->flags | to->flags) &
                (LDR_NAMING_PAIRED | LDR_NAMING_UNPAIRED | LDR_NAMING_PLUS_ONE))
            return false;
    }
    out->updated = NULL;
    if (first)
        take_span(out, first,
                  (row_span){out->extent.rows, {runs_before * out->slice.step, 1}, {0, 1}, 0});
    return true;
}

static void take_sheet(compiler *out, const ldr_binding *binding, ldr_geometry geometry,
                       const ldr_factors *factors) {
    if (geometry.tensor->interleaved && take_together(out, binding, geometry))
        return;
    out->in_stack = geometry.first_sheet + out->sheet;
    for (size_t member = 0; member < geometry.tensor->count; member++) {
        const ldr_weight *weight = geometry.tensor->members[member].weight;
        const ldr_origin *origin = ldr_origin_of(binding, weight, out->in_stack);
        out->slice = ldr_next_slice(&geometry);
        out->updated = origin->delta && origin->delta->lora->a ? origin : NULL;
        if (out->updated)
            out->factors = factors[origin->delta - binding->deltas];
        for (size_t i = 0; i < origin->count; i++)
            take_slice(out, &origin->slices[i]);
        int64_t filled = weight->name ? out->slice.rows : 0;
        add_zeros(out, out->slice.first_row + filled,
                  out->slice.runs * out->slice.run_rows - filled);
    }
}

static ldr_status finish(const compiler *out, int64_t sheets, size_t first, const char *name,
                         ldr_error *error) {
    if (out->out_of_memory)
        return ldr_out_of_memory(error);
    ldr_extent matrix =
        out->turned ? (ldr_extent){out->extent.columns, out->extent.rows} : out->extent;
    matrix.rows *= sheets;
    return ldr_prove_coverage(out->transfers, first, matrix, name, error);
}

ldr_status ldr_compile_tensor(const ldr_binding *binding, const ldr_layout_tensor *tensor,
                              ldr_position position, ldr_dtype dtype, const ldr_factors *factors,
                              size_t target, ldr_transfers *transfers, ldr_error *error) {
    ldr_geometry geometry = ldr_geometry_of(tensor, position);
    compiler out = {.extent = geometry.extent,
                    .turned = geometry.turned,
                    .type = ldr_dtype_of(dtype)->element,
                    .target = target,
                    .transfers = transfers};
    size_t first = transfers->count;
    for (; out.sheet < geometry.sheets; out.sheet++)
        take_sheet(&out, binding, geometry, factors);
    return finish(&out, geometry.sheets, first, tensor->name, error);
}

ldr_status ldr_compile_stored(const ldr_stored *stored, ldr_dtype dtype, bool transposed,
                              size_t target, ldr_transfers *transfers, ldr_error *error) {
    compiler out = {.extent = ldr_matrix_extent(stored->dtype, stored->shape, stored->ndim),
                    .turned = transposed,
                    .type = ldr_dtype_of(dtype)->element,
                    .target = target,
                    .transfers = transfers};
    size_t first = transfers->count;
    for (size_t i = 0; i < stored->piece_count; i++) {
        const ldr_piece *piece = &stored->pieces[i];
        ldr_row_run rows = {piece->row, 1};
        if (piece->rows > 0 && piece->columns > 0)
            push(&out, aim(&out, ldr_transfer_of_piece(stored, piece), rows, piece->column));
    }
    return finish(&out, 1, first, stored->name, error);
}

ldr_status ldr_compile_output(const ldr_bound_outputs *bound, size_t output,
                              const ldr_factors *factors, size_t target, ldr_transfers *transfers,
                              ldr_error *error) {
    const ldr_output_source *made_of = &bound->made_of[output];
    ldr_dtype dtype = bound->outputs.items[output].dtype;
    if (made_of->stored && !(bound->binding->held_as && made_of->tensor))
        return ldr_compile_stored(made_of->stored, dtype, false, target, transfers, error);
    if (made_of->component)
        return ldr_compile_component(bound, output, target, transfers, error);
    if (made_of->encoded)
        return ldr_compile_tensor(bound->binding, made_of->tensor, made_of->encoded->position,
                                  LDR_F32, factors, target, transfers, error);
    return ldr_compile_tensor(bound->binding, made_of->tensor, made_of->position, dtype, factors,
                              target, transfers, error);
}
