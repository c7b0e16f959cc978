/* Cuts a copy into tiles and takes each through the steps that it needs. */
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/steps.h"

enum {
    TILE_ELEMENTS = LDR_TILE_ROWS * LDR_TILE_COLUMNS,
    WIDE_COLUMNS = 4096,
    DECODED_ROWS = 16,
    /* Of each row of a tile that is decoded and then transposed. */
    DECODED_ROW_BYTES = 512,
    /* A run this long would not stay in the core's cache, so its lines need not be read first. */
    LONG_RUN_BYTES = 1 << 20
};

typedef struct workspace {
    const ldr_steps *steps;
    LDR_LINE_ALIGNED float gathered[LDR_TILE_ROWS * DECODED_ROW_BYTES / sizeof(float)],
        converted[TILE_ELEMENTS];
    ldr_tile_update update;
} workspace;

typedef struct tile_extent {
    int64_t rows, columns;
} tile_extent;

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static bool changes_values(const ldr_copy *copy) {
    return copy->source_type != copy->destination_type || copy->update.rank;
}

static bool transposes(const ldr_copy *copy) {
    return copy->destination_strides.column != 1 && copy->destination_strides.row == 1;
}

/* Makes the columns the axis along which the source is contiguous, or else the destination. */
static ldr_copy oriented(const ldr_copy *copy) {
    const ldr_strides from = copy->source_strides, to = copy->destination_strides;
    if (copy->decoding.codec)
        return copy->rows > 1 && from.row < from.column ? ldr_copy_swapped(copy) : *copy;
    bool swap = copy->columns == 1 ||
                (copy->rows > 1 && from.column != 1 && (from.row == 1 || to.row < to.column));
    return swap ? ldr_copy_swapped(copy) : *copy;
}

/* Copies `count` values, or ones if there are none, and pads with zeros. */
static inline void pack(float *packed, int64_t size, const float *values, int64_t count) {
    if (values && count == size) {
        memcpy(packed, values, (size_t)size * sizeof *packed);
        return;
    }
    for (int64_t i = 0; i < size; i++)
        packed[i] = i >= count ? 0 : values ? values[i] : 1;
}

/* The factors are packed because their pitch is often a power of two, which a cache holds badly. */
static void sum_update(workspace *work, const ldr_copy *tile) {
    const ldr_update *update = &tile->update;
    ldr_tile_update *packed = &work->update;
    for (int64_t first = 0; first < update->rank; first += LDR_TILE_DEPTH) {
        int64_t depth = least(LDR_TILE_DEPTH, update->rank - first);
        for (int64_t k = 0; k < depth; k++) {
            pack(packed->row_factors[k], LDR_TILE_ROWS,
                 update->row_factors + (first + k) * update->row_pitch, tile->rows);
            pack(packed->column_factors[k], LDR_TILE_COLUMNS,
                 update->column_factors + (first + k) * update->column_pitch, tile->columns);
        }
        work->steps->accumulate(packed, tile->rows, tile->columns, depth, first == 0);
    }
    if (update->row_gains)
        pack(packed->row_gains, LDR_TILE_ROWS, update->row_gains, tile->rows);
    if (update->column_gains)
        pack(packed->column_gains, LDR_TILE_COLUMNS, update->column_gains, tile->columns);
}

/* Splits `rest` at a buffer: gives the copy into the buffer, and leaves the copy out of it. */
static ldr_copy split_at(ldr_copy *rest, float *buffer, ldr_element type) {
    ldr_copy first = *rest;
    rest->source = first.destination = buffer;
    rest->source_strides = first.destination_strides = (ldr_strides){rest->columns, 1};
    rest->source_type = first.destination_type = type;
    return first;
}

/* Whether decoding gives the destination's bits. Otherwise it gives fp32, for further steps. */
static bool decodes_to_results(const ldr_copy *copy) {
    return copy->decoding.codec && !copy->update.rank && copy->destination_type != LDR_ELEMENT_F64;
}

static bool decodes_in_place(const ldr_copy *copy) {
    return decodes_to_results(copy) && copy->destination_strides.column == 1;
}

/* False if a value overflows. */
static bool decode_edge(const ldr_copy *tile, int64_t column, int64_t end) {
    if (column == end)
        return true;
    ldr_copy edge = ldr_copy_part(tile, 0, tile->rows, column, end - column);
    return !ldr_copy_reference(&edge);
}

static bool by_tables(const ldr_steps *steps, const ldr_copy *tile) {
    return steps->decode_by_tables && steps->decode_by_tables(tile);
}

/* For a tile that decodes in place. False if it is left to the reference. */
static bool decode_tile(const ldr_steps *steps, const ldr_copy *tile) {
    const int64_t first = tile->decoding.transposed ? tile->decoding.output : tile->decoding.input;
    const int64_t head = -first & (LDR_DECODED_COLUMNS - 1);
    const int64_t columns = (tile->columns - head) & -LDR_DECODED_COLUMNS;
    if (!steps->decode || columns <= 0)
        return false;
    const ldr_copy body = ldr_copy_part(tile, 0, tile->rows, head, columns);
    return (by_tables(steps, &body) || steps->decode(&body)) && decode_edge(tile, 0, head) &&
           decode_edge(tile, head + columns, tile->columns);
}

/* Leaves the copy out of the buffer. */
static bool decode_to_buffer(workspace *work, ldr_copy *rest) {
    ldr_element type = decodes_to_results(rest) ? rest->destination_type : LDR_ELEMENT_F32;
    ldr_copy first = split_at(rest, work->gathered, type);
    first.update = (ldr_update){0};
    rest->decoding = (ldr_decoding){0};
    return decode_tile(work->steps, &first);
}

/* Elements to a cache line of the destination, or 0 if the transposing step cannot take the copy.
 */
static int64_t transposed_block(const ldr_steps *steps, const ldr_copy *copy) {
    int64_t bytes = ldr_element_bytes(copy->destination_type);
    bool able = steps->transpose && transposes(copy) && (bytes == 2 || bytes == 4);
    return able ? LDR_LINE_BYTES / bytes : 0;
}

/* False if the tile holds a value that the steps leave to the reference. */
static bool copy_tile(workspace *work, ldr_copy rest) {
    if (decodes_in_place(&rest))
        return decode_tile(work->steps, &rest);
    if (decodes_to_results(&rest) && by_tables(work->steps, &rest))
        return true;
    if (rest.decoding.codec && !decode_to_buffer(work, &rest))
        return false;
    const ldr_steps *steps = work->steps;
    const ldr_tile_update *update = rest.update.rank ? &work->update : NULL;
    const int64_t block = transposed_block(steps, &rest);
    const bool in_blocks = block && ((rest.rows | rest.columns) & (block - 1)) == 0;
    if (!in_blocks && !changes_values(&rest)) {
        ldr_move_bits(&rest);
        return true;
    }
    if (rest.source_type == LDR_ELEMENT_F64 || rest.destination_type == LDR_ELEMENT_F64)
        return false;
    if (rest.source_strides.column != 1) {
        ldr_copy gather = split_at(&rest, work->gathered, rest.source_type);
        ldr_move_bits(&gather);
    }
    if (update)
        sum_update(work, &rest);
    if (in_blocks)
        return steps->transpose(&rest, update);
    if (rest.destination_strides.column == 1)
        return steps->cast(&rest, update);
    ldr_copy cast = split_at(&rest, work->converted, rest.destination_type);
    if (!steps->cast(&cast, update))
        return false;
    ldr_move_bits(&rest);
    return true;
}

/* At most `most` of what is left, and whole blocks unless less than one is left. */
static int64_t next_side(int64_t left, int64_t most, int64_t block) {
    int64_t side = least(left, most);
    return block && side > block ? side & -block : side;
}

/* The size of the tiles from `row` on. Those that pass through a buffer fit it. */
static tile_extent tile_size(const ldr_copy *copy, int64_t row, int64_t block) {
    const int64_t left = copy->rows - row;
    if (decodes_in_place(copy))
        return (tile_extent){least(left, DECODED_ROWS), copy->columns};
    if (!copy->update.rank && copy->columns > LDR_TILE_COLUMNS &&
        (copy->rows == 1 || copy->destination_strides.column == 1))
        return (tile_extent){1, TILE_ELEMENTS};
    const int64_t columns = decodes_to_results(copy)
                                ? DECODED_ROW_BYTES / ldr_element_bytes(copy->destination_type)
                                : LDR_TILE_COLUMNS;
    if (block && row == 0 && left >= LDR_TILE_ROWS) {
        /* Short tiles first, if the others then start on cache lines. */
        int64_t bytes = LDR_LINE_BYTES / block;
        int64_t to_line = (int64_t)(-(uintptr_t)copy->destination % LDR_LINE_BYTES) / bytes;
        if (to_line && copy->destination_strides.column % block == 0)
            return (tile_extent){to_line, columns};
    }
    if (block && left >= block && !ldr_copy_needs_shape(copy) && copy->source_strides.column == 1)
        return (tile_extent){next_side(left, LDR_TILE_ROWS, block), WIDE_COLUMNS};
    return (tile_extent){next_side(left, LDR_TILE_ROWS, block), columns};
}

/* Not inlined, so that no arithmetic moves across the change of mode. */
__attribute__((noinline)) static bool copy_tiles(const ldr_steps *steps, const ldr_copy *copy) {
    workspace work;
    work.steps = steps;
    if (copy->update.rank) {
        work.update.scale = copy->update.scale;
        pack(work.update.row_gains, LDR_TILE_ROWS, NULL, LDR_TILE_ROWS);
        pack(work.update.column_gains, LDR_TILE_COLUMNS, NULL, LDR_TILE_COLUMNS);
    }
    const int64_t block = transposed_block(steps, copy);
    bool overflowed = false;
    for (int64_t row = 0; row < copy->rows;) {
        const tile_extent size = tile_size(copy, row, block);
        for (int64_t column = 0; column < copy->columns;) {
            int64_t columns = next_side(copy->columns - column, size.columns, block);
            ldr_copy tile = ldr_copy_part(copy, row, size.rows, column, columns);
            if (!copy_tile(&work, tile))
                overflowed |= ldr_copy_reference(&tile);
            column += columns;
        }
        row += size.rows;
    }
    if (steps->finish)
        steps->finish();
    return overflowed;
}

static void move_rows(const ldr_steps *steps, const ldr_copy *copy) {
    const int64_t bytes = (int64_t)ldr_bytes_written(copy);
    if (steps->move_long_run && copy->rows == 1 && copy->source_strides.column == 1 &&
        bytes >= LONG_RUN_BYTES)
        steps->move_long_run(copy->destination, copy->source, bytes);
    else
        ldr_move_bits(copy);
}

bool ldr_copy_with(const ldr_steps *steps, const ldr_copy *whole) {
    ldr_copy copy = oriented(whole);
    if (!changes_values(&copy) && copy.destination_strides.column == 1) {
        move_rows(steps, &copy);
        return false;
    }
    /* The steps know only floats, and move those of equal types as bits. */
    if (copy.source_type == LDR_ELEMENT_BITS16)
        copy.source_type = copy.destination_type = LDR_ELEMENT_F16;
    if (copy.source_type == LDR_ELEMENT_BITS32)
        copy.source_type = copy.destination_type = LDR_ELEMENT_F32;
    ldr_float_mode mode = ldr_float_mode_reset();
    bool overflowed = copy_tiles(steps, &copy);
    ldr_float_mode_restore(mode);
    return overflowed;
}
