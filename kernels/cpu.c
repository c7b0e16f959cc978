/* Cuts a copy into tiles and takes each through the steps that it needs. */
#include "kernels/float_mode.h"
#include "kernels/steps.h"

enum { TILE_ELEMENTS = LDR_TILE_ROWS * LDR_TILE_COLUMNS, LINE_BYTES = 64 };

typedef struct workspace {
    const ldr_steps *steps;
    LDR_LINE_ALIGNED float gathered[TILE_ELEMENTS], converted[TILE_ELEMENTS];
    ldr_tile_update update;
} workspace;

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

/* False if the tile holds a value that the steps leave to the reference. */
static bool copy_tile(workspace *work, ldr_copy rest) {
    if (changes_values(&rest)) {
        if (rest.source_type == LDR_ELEMENT_F64 || rest.destination_type == LDR_ELEMENT_F64)
            return false;
        if (rest.source_strides.column != 1) {
            ldr_copy gather = split_at(&rest, work->gathered, rest.source_type);
            ldr_move_bits(&gather);
        }
        const ldr_tile_update *update = rest.update.rank ? &work->update : NULL;
        if (update)
            sum_update(work, &rest);
        if (rest.destination_strides.column == 1)
            return work->steps->cast(&rest, update);
        ldr_copy cast = split_at(&rest, work->converted, rest.destination_type);
        if (!work->steps->cast(&cast, update))
            return false;
    }
    if (rest.source_strides.column == 1 && transposes(&rest))
        work->steps->transpose(&rest);
    else
        ldr_move_bits(&rest);
    return true;
}

/* A transpose's first tiles are short, if that starts the others on a cache line. */
static int64_t first_rows(const ldr_copy *copy) {
    int64_t to_line = (int64_t)(-(uintptr_t)copy->destination % LINE_BYTES);
    int64_t rows = to_line / ldr_element_bytes(copy->destination_type) % LDR_TILE_ROWS;
    return transposes(copy) && rows && copy->rows > LDR_TILE_ROWS ? rows : LDR_TILE_ROWS;
}

/* Not inlined, so that no arithmetic moves across the change of mode. */
__attribute__((noinline)) static bool copy_tiles(const ldr_copy *copy, const ldr_steps *steps) {
    workspace work;
    work.steps = steps;
    if (copy->update.rank) {
        work.update.scale = copy->update.scale;
        pack(work.update.row_gains, LDR_TILE_ROWS, NULL, LDR_TILE_ROWS);
        pack(work.update.column_gains, LDR_TILE_COLUMNS, NULL, LDR_TILE_COLUMNS);
    }
    /* Where both sides run along the rows, a tile is one long piece of a row. */
    bool along_rows = !copy->update.rank && copy->columns > LDR_TILE_COLUMNS &&
                      (copy->rows == 1 || copy->destination_strides.column == 1);
    const int64_t width = along_rows ? TILE_ELEMENTS : LDR_TILE_COLUMNS;
    bool overflowed = false;
    for (int64_t row = 0, rows; row < copy->rows; row += rows) {
        rows = along_rows ? 1 : least(row ? LDR_TILE_ROWS : first_rows(copy), copy->rows - row);
        for (int64_t column = 0; column < copy->columns; column += width) {
            ldr_copy tile =
                ldr_copy_part(copy, row, rows, column, least(width, copy->columns - column));
            if (!copy_tile(&work, tile))
                overflowed |= ldr_copy_reference(&tile);
        }
    }
    steps->finish();
    return overflowed;
}

static bool copy_with(const ldr_copy *whole, const ldr_steps *steps) {
    ldr_copy copy = oriented(whole);
    if (!changes_values(&copy) && copy.destination_strides.column == 1) {
        ldr_move_bits(&copy);
        return false;
    }
    ldr_float_mode mode = ldr_float_mode_reset();
    bool overflowed = copy_tiles(&copy, steps);
    ldr_float_mode_restore(mode);
    return overflowed;
}

bool ldr_copy_cpu(const ldr_copy *copy) {
    const ldr_steps *vector = ldr_avx2_steps();
    return copy_with(copy, vector ? vector : &ldr_portable_steps);
}

bool ldr_copy_portable(const ldr_copy *copy) {
    return copy_with(copy, &ldr_portable_steps);
}
