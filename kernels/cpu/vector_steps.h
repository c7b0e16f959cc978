/* The steps for x86 vectors of any width. A file includes this once, after it has defined STEPS
 * (the table's name), INLINED, NOT_INLINED, the types `vector` and `floats`, the macro OP that
 * names an intrinsic of that width, and the functions load_floats, to_f16, to_bf16, load_lanes and
 * stream. */
#include "kernels/cpu/steps.h"

#define VECTOR_BYTES ((int64_t)sizeof(vector))
#define FLOATS (VECTOR_BYTES / 4)

enum {
    LANE_BYTES = 16,
    LANES_PER_LINE = LDR_LINE_BYTES / LANE_BYTES,
    /* A transpose reads this many lines of a row at a time, enough for the prefetcher to help. */
    STRIP_LINES = 4,
    BAND_BYTES = LDR_TILE_ROWS * LDR_LINE_BYTES,
    /* How far ahead sources are prefetched. The processor's own prefetcher cannot follow the rows
     * of a tile, and stops at each page of a long run. A direct read leaves nothing in the cache.
     */
    TILE_LEAD_BYTES = 512,
    RUN_LEAD_BYTES = 4096
};

typedef uint32_t words __attribute__((vector_size(sizeof(vector))));
typedef uint16_t halfwords __attribute__((vector_size(sizeof(vector))));

INLINED vector load(const void *in) {
    vector value;
    memcpy(&value, in, sizeof value);
    return value;
}

INLINED void store(void *out, vector value) {
    memcpy(out, &value, sizeof value);
}

/* Into the second-level cache. The address may lie outside the source. */
INLINED void prefetch(const char *in, int64_t lead) {
    __builtin_prefetch((const void *)((uintptr_t)in + (uintptr_t)lead), 0, 2); // NOLINT
}

/* Four rows of two vectors: eight independent sums keep both FMA units busy. */
INLINED void accumulate_block(ldr_tile_update *update, int64_t row, int64_t column, int64_t depth,
                              bool first) {
    floats sums[8];
    LDR_UNROLLED
    for (int i = 0; i < 8; i++)
        sums[i] = first ? OP(setzero_ps)()
                        : OP(load_ps)(&update->sums[row + i / 2][column + i % 2 * FLOATS]);
    for (int64_t k = 0; k < depth; k++) {
        LDR_UNROLLED
        for (int i = 0; i < 8; i++)
            sums[i] = OP(fmadd_ps)(OP(set1_ps)(update->row_factors[k][row + i / 2]),
                                   OP(load_ps)(&update->column_factors[k][column + i % 2 * FLOATS]),
                                   sums[i]);
    }
    LDR_UNROLLED
    for (int i = 0; i < 8; i++)
        OP(store_ps)(&update->sums[row + i / 2][column + i % 2 * FLOATS], sums[i]);
}

NOT_INLINED void accumulate(ldr_tile_update *update, int64_t rows, int64_t columns, int64_t depth,
                            bool first) {
    for (int64_t column = 0; column < columns; column += 2 * FLOATS)
        for (int64_t row = 0; row < rows; row += 4)
            accumulate_block(update, row, column, depth, first);
}

/* How a tile's values are converted. Once inlined, its types are constants. */
typedef struct conversion {
    ldr_element from, to;
    const ldr_tile_update *update;
    /* The highest magnitudes so far, shifted left by one. For fp16 they are the results', and
     * otherwise in fp32, since rounding to bf16 can wrap a NaN round to zero. */
    vector highest;
} conversion;

INLINED floats load_values(conversion *how, const char *in, int64_t row, int64_t column) {
    const ldr_tile_update *update = how->update;
    floats values = load_floats(in + column * ldr_element_bytes(how->from), how->from);
    if (update) {
        values += OP(loadu_ps)(&update->sums[row][column]) * update->scale;
        values *= OP(loadu_ps)(&update->column_gains[column]) * update->row_gains[row];
    }
    if (how->to != LDR_ELEMENT_F16)
        how->highest = OP(max_epu32)(how->highest, (vector)((words)values + (words)values));
    return values;
}

INLINED vector rounded_to_bf16(floats values) {
    words bits = (words)values;
    return (vector)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* A vector of results, from that column on, of the row that starts at `in`. */
INLINED vector converted(conversion *how, const char *in, int64_t row, int64_t column) {
    if (how->from == how->to && !how->update)
        return load(in + column * ldr_element_bytes(how->from));
    floats first = load_values(how, in, row, column);
    if (how->to == LDR_ELEMENT_F32)
        return (vector)first;
    floats second = load_values(how, in, row, column + FLOATS);
    if (how->to == LDR_ELEMENT_BF16)
        return to_bf16(rounded_to_bf16(first), rounded_to_bf16(second));
    vector halves = to_f16(first, second);
    how->highest = OP(max_epu16)(how->highest, OP(add_epi16)(halves, halves));
    return halves;
}

INLINED bool any_set(vector bits) {
    long long any = 0;
    LDR_UNROLLED
    for (size_t i = 0; i < sizeof bits / sizeof any; i++)
        any |= bits[i];
    return any;
}

INLINED bool all_finite(const conversion *how) {
    return !any_set(how->to == LDR_ELEMENT_F16
                        ? (vector)((halfwords)how->highest >= 0x7c00 << 1)
                        : (vector)((words)how->highest >= ldr_overflow_threshold(how->to) << 1));
}

INLINED bool cast_rows(const ldr_copy *tile, const ldr_tile_update *update, ldr_element from,
                       ldr_element to) {
    const int64_t bytes = ldr_element_bytes(to), step = VECTOR_BYTES / bytes;
    const int64_t rows = tile->rows, last = tile->columns - step;
    const int64_t in_pitch = tile->source_strides.row * ldr_element_bytes(from);
    const int64_t out_pitch = tile->destination_strides.row * bytes;
    const char *source = tile->source;
    char *destination = tile->destination;
    conversion how = {from, to, update, {0}};
    for (int64_t row = 0; row < rows; row++) {
        const char *in = source + row * in_pitch;
        char *out = destination + row * out_pitch;
        for (int64_t column = 0; column < last; column += step) {
            prefetch(in + column * ldr_element_bytes(from), RUN_LEAD_BYTES);
            store(out + column * bytes, converted(&how, in, row, column));
        }
        /* The last vector may overlap the one before. */
        store(out + last * bytes, converted(&how, in, row, last));
    }
    return all_finite(&how);
}

NOT_INLINED bool cast(const ldr_copy *tile, const ldr_tile_update *update) {
    if (tile->columns * ldr_element_bytes(tile->destination_type) < VECTOR_BYTES)
        return ldr_portable_steps.cast(tile, update);
    return update ? LDR_BY_TYPES(cast_rows, tile, update) : LDR_BY_TYPES(cast_rows, tile, NULL);
}

/* With n results to a 16-byte lane, converts a vector from each of n rows, and transposes the
 * square in each lane by log2(n) perfect shuffles. The results go to n lines from `out`. */
INLINED void transpose_squares(conversion *how, const char *in, int64_t pitch, int64_t row,
                               int64_t column, char *out) {
    const int64_t n = how->to == LDR_ELEMENT_F32 ? 4 : 8, rounds = n == 4 ? 2 : 3;
    vector lines[8], shuffled[8];
    LDR_UNROLLED
    for (int64_t i = 0; i < n; i++) {
        prefetch(in + i * pitch + column * ldr_element_bytes(how->from), TILE_LEAD_BYTES);
        lines[i] = converted(how, in + i * pitch, row + i, column);
    }
    LDR_UNROLLED
    for (int64_t round = 0; round < rounds; round++) {
        LDR_UNROLLED
        for (int64_t i = 0; i < n / 2; i++) {
            vector a = lines[i], b = lines[i + n / 2];
            shuffled[2 * i] = n == 8 ? OP(unpacklo_epi16)(a, b) : OP(unpacklo_epi32)(a, b);
            shuffled[2 * i + 1] = n == 8 ? OP(unpackhi_epi16)(a, b) : OP(unpackhi_epi32)(a, b);
        }
        LDR_UNROLLED
        for (int64_t i = 0; i < n; i++)
            lines[i] = shuffled[i];
    }
    LDR_UNROLLED
    for (int64_t i = 0; i < n; i++)
        store(out + i * LDR_LINE_BYTES, lines[i]);
}

/* Transposed squares that wait to be written. Each column of theirs is a row of the destination. */
typedef struct backlog {
    const char *bands; /* each is one cache line wide */
    uint64_t column, columns;
    char *row, *out;
    const char *lanes;
    int64_t row_bytes, out_pitch;
    bool streaming;
} backlog;

/* Lines that are written whole stream past the cache, which saves reading each from memory. */
INLINED void write_line(backlog *next, uint64_t n) {
    const int64_t pitch = (int64_t)n * LDR_LINE_BYTES;
    LDR_UNROLLED
    for (int64_t part = 0; part < LDR_LINE_BYTES / VECTOR_BYTES; part++) {
        if (next->streaming)
            stream(next->out, load_lanes(next->lanes, pitch));
        else
            store(next->out, load_lanes(next->lanes, pitch));
        next->out += VECTOR_BYTES;
        next->lanes += VECTOR_BYTES / LANE_BYTES * pitch;
    }
    if (next->out < next->row + next->row_bytes)
        return;
    const uint64_t column = ++next->column, lane = column / n;
    next->out = next->row += next->out_pitch;
    next->lanes = next->bands + lane / LANES_PER_LINE * BAND_BYTES + column % n * LDR_LINE_BYTES +
                  lane % LANES_PER_LINE * LANE_BYTES;
}

/* Goes by strips of whole cache lines, so that no source line is fetched twice, whatever its pitch
 * does to the cache. For each square that it converts, it writes as much of the strip before:
 * either alone would leave the memory or the vector units idle. */
INLINED bool transpose_strips(const ldr_copy *tile, const ldr_tile_update *update, ldr_element from,
                              ldr_element to) {
    const int64_t bytes = ldr_element_bytes(to), n = LANE_BYTES / bytes;
    const int64_t width = (update ? 1 : STRIP_LINES) * LDR_LINE_BYTES / bytes;
    const int64_t rows = tile->rows, columns = tile->columns;
    const int64_t in_pitch = tile->source_strides.row * ldr_element_bytes(from);
    const char *source = tile->source;
    backlog next = {.row = tile->destination,
                    .out = tile->destination,
                    .row_bytes = rows * bytes,
                    .out_pitch = tile->destination_strides.column * bytes};
    next.streaming = ((uintptr_t)next.out | (uintptr_t)next.out_pitch) % LDR_LINE_BYTES == 0;
    LDR_LINE_ALIGNED char strips[2][STRIP_LINES * BAND_BYTES];
    conversion how = {from, to, update, {0}};
    for (int64_t column = 0, turn = 0; column < columns + width; column += width, turn ^= 1) {
        const int64_t left = columns - column, taken = left < width ? left : width;
        for (int64_t row = 0; row < rows; row += n)
            for (int64_t at = 0; at < taken * bytes; at += VECTOR_BYTES) {
                char *band = strips[turn] + at / LDR_LINE_BYTES * BAND_BYTES;
                transpose_squares(&how, source + row * in_pitch, in_pitch, row, column + at / bytes,
                                  band + row * LDR_LINE_BYTES + at % LDR_LINE_BYTES);
                if (!column)
                    continue;
                LDR_UNROLLED
                for (int64_t line = 0; line < n * VECTOR_BYTES / LDR_LINE_BYTES; line++)
                    write_line(&next, n);
            }
        while (next.column < next.columns)
            write_line(&next, n);
        next.bands = next.lanes = strips[turn];
        next.column = 0;
        next.columns = taken;
    }
    return all_finite(&how);
}

NOT_INLINED bool transpose(const ldr_copy *tile, const ldr_tile_update *update) {
    return update ? LDR_BY_TYPES(transpose_strips, tile, update)
                  : LDR_BY_TYPES(transpose_strips, tile, NULL);
}

static void finish(void) {
    _mm_sfence();
}

NOT_INLINED void move_long_run(char *out, const char *in, int64_t bytes) {
    int64_t done = (int64_t)(-(uintptr_t)out % LDR_LINE_BYTES);
    memcpy(out, in, (size_t)done);
    for (; done + VECTOR_BYTES <= bytes; done += VECTOR_BYTES) {
        prefetch(in + done, RUN_LEAD_BYTES);
        stream(out + done, load(in + done));
    }
    finish();
    memcpy(out + done, in + done, (size_t)(bytes - done));
}

#include "kernels/cpu/vector_decode.h"
#include "kernels/cpu/vector_encode.h"

const ldr_steps STEPS = {accumulate,           cast,      transpose,    finish, decode,
                         ldr_decode_by_tables, &encoding, move_long_run};
