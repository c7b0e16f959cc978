#include "host/plan/transfer.h"

#include "host/quant/packed.h"

ldr_transfer ldr_transfer_of_piece(const ldr_stored *stored, const ldr_piece *piece) {
    ldr_copy plain = {.rows = piece->rows,
                      .columns = piece->columns,
                      .source_strides = piece->strides,
                      .source_type = ldr_dtype_of(stored->dtype)->element};
    return (ldr_transfer){.source = piece->source,
                          .source_offset = piece->offset,
                          .copy = stored->packed ? ldr_packed_copy(stored->packed, piece) : plain,
                          .packed = stored->packed};
}

ldr_transfer ldr_transfer_slice(const ldr_transfer *transfer, int64_t row, int64_t rows,
                                int64_t column, int64_t columns) {
    const ldr_copy *copy = &transfer->copy;
    ldr_transfer slice = *transfer;
    slice.source_offset += (uint64_t)ldr_source_offset(copy, row, column);
    slice.target_offset +=
        (uint64_t)ldr_byte_offset(copy->destination_strides, copy->destination_type, row, column);
    slice.copy = ldr_copy_part(copy, row, rows, column, columns);
    return slice;
}

ldr_transfer ldr_transfer_swapped(const ldr_transfer *transfer) {
    ldr_transfer swapped = *transfer;
    swapped.copy = ldr_copy_swapped(&transfer->copy);
    return swapped;
}

ldr_status ldr_transfers_halve(ldr_transfers *transfers, size_t index, const ldr_transfer *whole,
                               int64_t multiple, ldr_error *error) {
    int64_t rows = whole->copy.rows, columns = whole->copy.columns, half = rows / 2;
    if (half > multiple)
        half -= half % multiple;
    transfers->items[index] = ldr_transfer_slice(whole, 0, half, 0, columns);
    return LDR_PUSH(transfers, ldr_transfer_slice(whole, half, rows - half, 0, columns))
               ? LDR_OK
               : ldr_out_of_memory(error);
}

ldr_copy ldr_copy_of_bytes(uint64_t bytes) {
    return (ldr_copy){.rows = (int64_t)bytes,
                      .columns = 1,
                      .source_strides = {1, 1},
                      .destination_strides = {1, 1},
                      .source_type = LDR_ELEMENT_BITS8,
                      .destination_type = LDR_ELEMENT_BITS8};
}
