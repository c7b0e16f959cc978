#include "host/plan/transfer.h"

static uint64_t byte_offset(ldr_strides strides, ldr_element type, int64_t row, int64_t column) {
    return (uint64_t)((row * strides.row + column * strides.column) * ldr_element_bytes(type));
}

static const float *advanced(const float *values, int64_t count) {
    return values ? values + count : NULL;
}

ldr_transfer ldr_transfer_slice(const ldr_transfer *transfer, int64_t row, int64_t rows,
                                int64_t column, int64_t columns) {
    ldr_transfer slice = *transfer;
    ldr_copy *copy = &slice.copy;
    slice.source_offset += byte_offset(copy->source_strides, copy->source_type, row, column);
    slice.target_offset +=
        byte_offset(copy->destination_strides, copy->destination_type, row, column);
    copy->rows = rows;
    copy->columns = columns;
    copy->update.row_factors = advanced(copy->update.row_factors, row);
    copy->update.row_gains = advanced(copy->update.row_gains, row);
    copy->update.column_factors = advanced(copy->update.column_factors, column);
    copy->update.column_gains = advanced(copy->update.column_gains, column);
    return slice;
}

ldr_transfer ldr_transfer_swapped(const ldr_transfer *transfer) {
    const ldr_copy *copy = &transfer->copy;
    const ldr_update *update = &copy->update;
    ldr_transfer swapped = *transfer;
    swapped.copy.rows = copy->columns;
    swapped.copy.columns = copy->rows;
    swapped.copy.source_strides =
        (ldr_strides){copy->source_strides.column, copy->source_strides.row};
    swapped.copy.destination_strides =
        (ldr_strides){copy->destination_strides.column, copy->destination_strides.row};
    swapped.copy.update = (ldr_update){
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
