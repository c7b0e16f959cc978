/* The steps in plain C, for any processor and for the edges that vector code leaves. */
#include "kernels/cpu/steps.h"

LDR_ELEMENTWISE void move_elements(ldr_copy tile, int64_t bytes) {
    for (int64_t row = 0; row < tile.rows; row++) {
        const char *from = (const char *)tile.source + row * tile.source_strides.row * bytes;
        char *to = (char *)tile.destination + row * tile.destination_strides.row * bytes;
        if (tile.source_strides.column == 1 && tile.destination_strides.column == 1) {
            memcpy(to, from, (size_t)(tile.columns * bytes));
            continue;
        }
        for (int64_t column = 0; column < tile.columns; column++)
            memcpy(to + column * tile.destination_strides.column * bytes,
                   from + column * tile.source_strides.column * bytes, (size_t)bytes);
    }
}

void ldr_move_bits(const ldr_copy *tile) {
    /* In the destination's order, so that each of its cache lines is filled at once. */
    bool swap = tile->rows > 1 && tile->destination_strides.row < tile->destination_strides.column;
    ldr_copy ordered = swap ? ldr_copy_swapped(tile) : *tile;
    switch (ldr_element_bytes(tile->source_type)) {
    case 1:
        move_elements(ordered, 1);
        break;
    case 2:
        move_elements(ordered, 2);
        break;
    case 4:
        move_elements(ordered, 4);
        break;
    default:
        move_elements(ordered, 8);
    }
}

static void accumulate(ldr_tile_update *update, int64_t rows, int64_t columns, int64_t depth,
                       bool first) {
    /* Groups of a fixed size, which compilers turn into vector code. */
    enum { GROUP = 16 };
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column += GROUP) {
            float sums[GROUP] = {0};
            if (!first)
                memcpy(sums, &update->sums[row][column], sizeof sums);
            for (int64_t k = 0; k < depth; k++)
                for (int i = 0; i < GROUP; i++)
                    sums[i] = fmaf(update->row_factors[k][row],
                                   update->column_factors[k][column + i], sums[i]);
            memcpy(&update->sums[row][column], sums, sizeof sums);
        }
    }
}

LDR_ELEMENTWISE uint32_t updated(const ldr_tile_update *update, int64_t row, int64_t column,
                                 uint32_t single) {
    float value;
    memcpy(&value, &single, sizeof value);
    value += update->sums[row][column] * update->scale;
    value *= update->row_gains[row] * update->column_gains[column];
    memcpy(&single, &value, sizeof single);
    return single;
}

LDR_ELEMENTWISE bool cast_elements(const ldr_copy *tile, const ldr_tile_update *update,
                                   ldr_element from, ldr_element to) {
    const int64_t from_bytes = ldr_element_bytes(from), to_bytes = ldr_element_bytes(to);
    const int64_t columns = tile->columns;
    bool finite = true;
    for (int64_t row = 0; row < tile->rows; row++) {
        const char *in = (const char *)tile->source + row * tile->source_strides.row * from_bytes;
        char *out = (char *)tile->destination + row * tile->destination_strides.row * to_bytes;
        for (int64_t column = 0; column < columns; column++) {
            uint64_t bits = 0;
            memcpy(&bits, in + column * from_bytes, (size_t)from_bytes);
            uint32_t single = ldr_to_f32(from, bits);
            if (update)
                single = updated(update, row, column, single);
            finite &= (single & LDR_F32_MAGNITUDE) < ldr_overflow_threshold(to);
            bits = ldr_from_f32(to, single);
            memcpy(out + column * to_bytes, &bits, (size_t)to_bytes);
        }
    }
    return finite;
}

static bool cast(const ldr_copy *tile, const ldr_tile_update *update) {
    return LDR_BY_TYPES(cast_elements, tile, update);
}

const ldr_steps ldr_portable_steps = {
    .accumulate = accumulate, .cast = cast, .encoding = &ldr_reference_encoding};
