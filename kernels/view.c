#include "kernels/copy.h"

#include <stddef.h>

static const float *advanced(const float *values, int64_t count) {
    return values ? values + count : NULL;
}

int64_t ldr_source_offset(const ldr_copy *copy, int64_t row, int64_t column) {
    const ldr_decoding *decoding = &copy->decoding;
    if (decoding->codec) {
        ldr_cell cell = ldr_cell_of(decoding->codec);
        row = ldr_cell_index(decoding, cell, !decoding->transposed, row);
        column = ldr_cell_index(decoding, cell, decoding->transposed, column);
    }
    return ldr_byte_offset(copy->source_strides, copy->source_type, row, column);
}

int64_t ldr_source_rows(const ldr_copy *copy) {
    const ldr_decoding *decoding = &copy->decoding;
    if (!decoding->codec)
        return copy->rows;
    return 1 + ldr_cell_index(decoding, ldr_cell_of(decoding->codec), !decoding->transposed,
                              copy->rows - 1);
}

int64_t ldr_rows_within(const ldr_copy *copy, int64_t source_rows) {
    const ldr_decoding *decoding = &copy->decoding;
    if (source_rows >= ldr_source_rows(copy))
        return copy->rows;
    if (!decoding->codec || source_rows == 0)
        return source_rows;
    ldr_cell cell = ldr_cell_of(decoding->codec);
    int shift = decoding->transposed ? cell.input_shift : cell.output_shift;
    int64_t first = decoding->transposed ? decoding->input : decoding->output;
    int64_t step = !shift ? 1 : decoding->transposed ? decoding->input_step : decoding->output_step;
    return ((((first >> shift) + source_rows) << shift) - first + step - 1) / step;
}

ldr_copy ldr_copy_part(const ldr_copy *copy, int64_t row, int64_t rows, int64_t column,
                       int64_t columns) {
    ldr_copy part = *copy;
    if (copy->source)
        part.source = (const char *)copy->source + ldr_source_offset(copy, row, column);
    if (copy->destination)
        part.destination =
            (char *)copy->destination +
            ldr_byte_offset(copy->destination_strides, copy->destination_type, row, column);
    part.rows = rows;
    part.columns = columns;
    part.update.row_factors = advanced(copy->update.row_factors, row);
    part.update.row_gains = advanced(copy->update.row_gains, row);
    part.update.column_factors = advanced(copy->update.column_factors, column);
    part.update.column_gains = advanced(copy->update.column_gains, column);
    if (copy->decoding.codec) {
        ldr_decoding *decoding = &part.decoding;
        decoding->output += (int32_t)(decoding->transposed ? column : row) * decoding->output_step;
        decoding->input += (int32_t)(decoding->transposed ? row : column) * decoding->input_step;
    }
    return part;
}

ldr_copy ldr_copy_stepped(const ldr_copy *copy, int64_t step, int64_t rows) {
    ldr_copy stepped = *copy;
    stepped.rows = rows;
    ldr_decoding *decoding = &stepped.decoding;
    ldr_cell cell = ldr_cell_of(decoding->codec);
    int16_t *of_rows = decoding->transposed ? &decoding->input_step : &decoding->output_step;
    *of_rows = (int16_t)(*of_rows * step);
    if ((decoding->transposed ? cell.input_shift : cell.output_shift) == 0)
        stepped.source_strides.row *= step;
    return stepped;
}

ldr_copy ldr_copy_swapped(const ldr_copy *copy) {
    const ldr_update *update = &copy->update;
    ldr_copy swapped = *copy;
    swapped.rows = copy->columns;
    swapped.columns = copy->rows;
    swapped.source_strides = (ldr_strides){copy->source_strides.column, copy->source_strides.row};
    swapped.destination_strides =
        (ldr_strides){copy->destination_strides.column, copy->destination_strides.row};
    swapped.update = (ldr_update){
        .rank = update->rank,
        .row_factors = update->column_factors,
        .column_factors = update->row_factors,
        .row_pitch = update->column_pitch,
        .column_pitch = update->row_pitch,
        .row_gains = update->column_gains,
        .column_gains = update->row_gains,
        .scale = update->scale,
    };
    swapped.decoding.transposed = copy->decoding.codec && !copy->decoding.transposed;
    return swapped;
}

static uint64_t source_span(const ldr_copy *copy, int64_t rows) {
    int64_t bytes = copy->decoding.codec ? ldr_cell_of(copy->decoding.codec).bytes
                                         : ldr_element_bytes(copy->source_type);
    return (uint64_t)(ldr_source_offset(copy, rows - 1, copy->columns - 1) + bytes);
}

uint64_t ldr_row_span(const ldr_copy *copy) {
    return source_span(copy, 1);
}

uint64_t ldr_source_span(const ldr_copy *copy) {
    return source_span(copy, copy->rows);
}

uint64_t ldr_target_span(const ldr_copy *copy) {
    ldr_element type = copy->destination_type;
    int64_t last =
        ldr_byte_offset(copy->destination_strides, type, copy->rows - 1, copy->columns - 1);
    return (uint64_t)(last + ldr_element_bytes(type));
}

uint64_t ldr_bytes_written(const ldr_copy *copy) {
    return (uint64_t)(copy->rows * copy->columns * ldr_element_bytes(copy->destination_type));
}
