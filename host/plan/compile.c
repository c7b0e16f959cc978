#include "host/plan/compile.h"

#include "host/base/checked.h"
#include "host/plan/coverage.h"

/* The tensor that is being compiled, and the weight of it that is being filled. */
typedef struct compiler {
    ldr_extent extent; /* before it is transposed */
    bool transposed;
    ldr_element type;
    size_t target;
    ldr_transfers *transfers;
    bool out_of_memory;

    ldr_slice seat;
    const ldr_bound_delta *edit; /* NULL without an update */
    ldr_slice
        edited_seat; /* the weight's place in the whole hf tensor, where updates are defined */
    ldr_factors factors;
} compiler;

static void push(compiler *out, ldr_transfer transfer) {
    out->out_of_memory |= !LDR_PUSH(out->transfers, transfer);
}

/* Aims a transfer at (row, column) of the tensor, counted before it is transposed. */
static ldr_transfer aim(const compiler *out, ldr_transfer transfer, int64_t row, int64_t column) {
    ldr_strides strides = out->transposed ? (ldr_strides){1, out->extent.rows}
                                          : (ldr_strides){out->extent.columns, 1};
    transfer.target = out->target;
    transfer.target_offset =
        (uint64_t)((row * strides.row + column * strides.column) * ldr_element_bytes(out->type));
    transfer.copy.destination_type = out->type;
    transfer.copy.destination_strides = strides;
    return out->transposed ? ldr_transfer_swapped(&transfer) : transfer;
}

static ldr_transfer read_piece(const ldr_stored *stored, const ldr_piece *piece) {
    return (ldr_transfer){
        .source = piece->source,
        .source_offset = piece->offset,
        .copy = {.rows = piece->rows,
                 .columns = piece->columns,
                 .source_strides = piece->strides,
                 .source_type = ldr_dtype_of(stored->dtype)->element},
    };
}

static void add_zeros(compiler *out, int64_t row, int64_t rows) {
    if (rows == 0)
        return;
    ldr_transfer zeros = {
        .copy = {.rows = rows, .columns = out->extent.columns, .source_type = out->type}};
    zeros = aim(out, zeros, row, 0);
    bool contiguous = zeros.copy.columns == zeros.copy.destination_strides.row;
    int64_t step = contiguous ? zeros.copy.rows : 1;
    for (int64_t at = 0; at < zeros.copy.rows; at += step)
        push(out, ldr_transfer_slice(&zeros, at, step, 0, zeros.copy.columns));
}

/* The pack's row for a row of the weight; *rows is cut back to the end of its run. */
static int64_t seated_row(const ldr_slice *seat, int64_t row, int64_t *rows) {
    int64_t run = (row - seat->row) / seat->run_rows, within = (row - seat->row) % seat->run_rows;
    *rows = LDR_MIN(*rows, seat->run_rows - within);
    return seat->first_row + run * seat->step + within;
}

static ldr_update update_at(const compiler *out, int64_t row, int64_t column) {
    const ldr_lora_delta *change = out->edit->change;
    bool swapped = out->edit->outputs_are_columns;
    const ldr_factors *factors = &out->factors;
    const float *gains = factors->gains ? factors->gains + (swapped ? column : row) : NULL;
    return (ldr_update){
        .rank = change->a->shape[0],
        .row_factors = (swapped ? factors->inputs : factors->outputs) + row,
        .column_factors = (swapped ? factors->outputs : factors->inputs) + column,
        .row_pitch = swapped ? change->a->shape[1] : change->b->shape[0],
        .column_pitch = swapped ? change->b->shape[0] : change->a->shape[1],
        .row_gains = swapped ? NULL : gains,
        .column_gains = swapped ? gains : NULL,
        .scale = change->scale,
    };
}

/* Writes what this position holds of a rectangle that starts at (row, column) of the weight. */
static void place(compiler *out, const ldr_transfer *read, int64_t row, int64_t column) {
    const ldr_slice *seat = &out->seat;
    int64_t left = LDR_MAX(column, seat->column);
    int64_t columns = LDR_MIN(column + read->copy.columns, seat->column + seat->columns) - left;
    int64_t end = LDR_MIN(row + read->copy.rows, seat->row + seat->rows);
    for (int64_t at = LDR_MAX(row, seat->row), rows; columns > 0 && at < end; at += rows) {
        rows = end - at;
        int64_t target_row = seated_row(seat, at, &rows);
        int64_t edited_row = out->edit ? seated_row(&out->edited_seat, at, &rows) : 0;
        ldr_transfer slice = ldr_transfer_slice(read, at - row, rows, left - column, columns);
        if (out->edit)
            slice.copy.update = update_at(out, edited_row, left);
        push(out, aim(out, slice, target_row, left - seat->column));
    }
}

/* Takes `count` rows of a stored tensor, every `step`-th from `first`, as the weight's rows from
 * `row` on. */
static void take_rows(compiler *out, const ldr_stored_slice *holding, int64_t first, int64_t step,
                      int64_t count, int64_t row) {
    if (row >= out->seat.row + out->seat.rows || row + count <= out->seat.row)
        return;
    const ldr_stored *stored = holding->stored;
    for (const ldr_piece *piece = stored->pieces; piece < stored->pieces + stored->piece_count;
         piece++) {
        ldr_transfer read = read_piece(stored, piece);
        int64_t top = holding->transposed ? piece->column : piece->row;
        int64_t left = holding->transposed ? piece->row : piece->column;
        if (holding->transposed)
            read = ldr_transfer_swapped(&read);
        int64_t begin = (LDR_MAX(top - first, 0) + step - 1) / step;
        int64_t end = LDR_MIN(count, (LDR_MAX(top + read.copy.rows - first, 0) + step - 1) / step);
        if (begin >= end)
            continue;
        read = ldr_transfer_slice(&read, first + begin * step - top, end - begin, 0,
                                  read.copy.columns);
        read.copy.source_strides.row *= step;
        place(out, &read, row + begin, holding->seat.column + left);
    }
}

static void take_holding(compiler *out, const ldr_stored_slice *holding) {
    const ldr_slice *seat = &holding->seat;
    int64_t group = holding->paired_rows;
    for (int64_t run = 0; run < seat->runs; run++) {
        int64_t first = seat->first_row + run * seat->step, row = seat->row + run * seat->run_rows;
        int64_t rows = LDR_MIN(seat->run_rows, seat->row + seat->rows - row);
        if (group == 0)
            take_rows(out, holding, first, 1, rows, row);
        for (int64_t at = 0; group > 0 && at < rows; at += group) {
            take_rows(out, holding, first + at, 2, group / 2, row + at);
            take_rows(out, holding, first + at + 1, 2, group / 2, row + at + group / 2);
        }
    }
}

static void choose_update(compiler *out, const ldr_binding *binding, const ldr_weight *weight,
                          const ldr_factors *factors) {
    const ldr_bound_delta *edit = ldr_origin_of(binding, weight)->edit;
    out->edit = edit && edit->change->a ? edit : NULL;
    if (!out->edit)
        return;
    size_t member = 0;
    while (edit->pack->members[member] != weight)
        member++;
    out->edited_seat = ldr_slice_of(edit->pack, member, LDR_UNSPLIT);
    out->factors = factors[edit - binding->edits];
}

static ldr_status finish(const compiler *out, size_t first, const char *name, ldr_error *error) {
    if (out->out_of_memory)
        return ldr_out_of_memory(error);
    ldr_extent matrix =
        out->transposed ? (ldr_extent){out->extent.columns, out->extent.rows} : out->extent;
    return ldr_prove_coverage(out->transfers, first, matrix, name, error);
}

ldr_status ldr_compile_pack(const ldr_binding *binding, const ldr_layout_tensor *pack,
                            ldr_position position, ldr_dtype dtype, const ldr_factors *factors,
                            size_t target, ldr_transfers *transfers, ldr_error *error) {
    compiler out = {.extent = ldr_pack_extent(pack, position.count),
                    .transposed = pack->transposed,
                    .type = ldr_dtype_of(dtype)->element,
                    .target = target,
                    .transfers = transfers};
    size_t first = transfers->count;
    for (size_t member = 0; member < pack->count; member++) {
        const ldr_weight *weight = pack->members[member];
        const ldr_origin *origin = ldr_origin_of(binding, weight);
        out.seat = ldr_slice_of(pack, member, position);
        choose_update(&out, binding, weight, factors);
        for (size_t i = 0; i < origin->count; i++)
            take_holding(&out, &origin->holdings[i]);
        int64_t filled = weight->source ? out.seat.rows : 0;
        add_zeros(&out, out.seat.first_row + filled, out.seat.runs * out.seat.run_rows - filled);
    }
    return finish(&out, first, pack->name, error);
}

ldr_status ldr_compile_stored(const ldr_stored *stored, ldr_dtype dtype, bool transposed,
                              size_t target, ldr_transfers *transfers, ldr_error *error) {
    compiler out = {.extent = ldr_matrix_extent(stored->dtype, stored->shape, stored->ndim),
                    .transposed = transposed,
                    .type = ldr_dtype_of(dtype)->element,
                    .target = target,
                    .transfers = transfers};
    size_t first = transfers->count;
    for (size_t i = 0; i < stored->piece_count; i++) {
        const ldr_piece *piece = &stored->pieces[i];
        if (piece->rows > 0 && piece->columns > 0)
            push(&out, aim(&out, read_piece(stored, piece), piece->row, piece->column));
    }
    return finish(&out, first, stored->name, error);
}

ldr_status ldr_compile_output(const ldr_bound_outputs *bound, size_t output,
                              const ldr_factors *factors, size_t target, ldr_transfers *transfers,
                              ldr_error *error) {
    const ldr_output_source *made_of = &bound->made_of[output];
    ldr_dtype dtype = bound->outputs.items[output].dtype;
    if (made_of->stored)
        return ldr_compile_stored(made_of->stored, dtype, false, target, transfers, error);
    return ldr_compile_pack(bound->binding, made_of->pack, made_of->position, dtype, factors,
                            target, transfers, error);
}
