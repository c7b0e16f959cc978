#include "kernels/copy.h"

#include <stddef.h>

static const float *advanced(const float *values, int64_t count) {
    return values ? values + count : NULL;
}

ldr_copy ldr_copy_part(const ldr_copy *copy, int64_t row, int64_t rows, int64_t column,
                       int64_t columns) {
    ldr_copy part = *copy;
    if (copy->source)
        part.source = (const char *)copy->source +
                      ldr_byte_offset(copy->source_strides, copy->source_type, row, column);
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
    return part;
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
    return swapped;
}

static uint64_t span(int64_t rows, int64_t columns, ldr_strides strides, ldr_element type) {
    int64_t last = ldr_byte_offset(strides, type, rows - 1, columns - 1);
    return (uint64_t)(last + ldr_element_bytes(type));
}

uint64_t ldr_row_span(const ldr_copy *copy) {
    return span(1, copy->columns, copy->source_strides, copy->source_type);
}

uint64_t ldr_source_span(const ldr_copy *copy) {
    return span(copy->rows, copy->columns, copy->source_strides, copy->source_type);
}

uint64_t ldr_target_span(const ldr_copy *copy) {
    return span(copy->rows, copy->columns, copy->destination_strides, copy->destination_type);
}

uint64_t ldr_bytes_written(const ldr_copy *copy) {
    return (uint64_t)(copy->rows * copy->columns * ldr_element_bytes(copy->destination_type));
}
