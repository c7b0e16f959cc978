#include "host/load/schedule.h"

#include "host/base/checked.h"

#include <stdlib.h>

enum {
    /* Transposed, this many rows of 16-bit values fill four cache lines of the target. */
    ROW_MULTIPLE = 128,
    /* Wider rows are cut into bands, since a chunk must keep room for one row. */
    MAX_ROW_BYTES = 128 << 10,
    /* Unwanted bytes that a chunk reads through, between one transfer and the next. */
    MAX_GAP = 4096,
    /* Bounds a chunk's list when tensors are tiny. Transfers that share bytes may exceed it. */
    MAX_PIECES = 1024,
    /* Small reads are slow on cold storage, so gathering must save this factor. */
    GATHER_SAVING = 8
};

static uint64_t row_step(const ldr_transfer *transfer) {
    const ldr_copy *copy = &transfer->copy;
    return (uint64_t)(copy->source_strides.row * ldr_element_bytes(copy->source_type));
}

static uint64_t source_end(const ldr_transfer *transfer) {
    return transfer->source_offset + ldr_source_span(&transfer->copy);
}

static uint64_t widest_row(const ldr_schedule *schedule) {
    return LDR_MIN(schedule->capacity / 8, MAX_ROW_BYTES);
}

/* Makes the rows the source's outer axis. What is one run of elements on both sides becomes a
 * single column, which can be cut anywhere. */
static void normalise(ldr_transfer *transfer) {
    ldr_copy *copy = &transfer->copy;
    bool columns_outer = copy->rows == 1 || copy->source_strides.column > copy->source_strides.row;
    if (copy->columns > 1 && columns_outer)
        *transfer = ldr_transfer_swapped(transfer);
    if (!ldr_copy_needs_shape(copy) &&
        copy->source_strides.row == copy->columns * copy->source_strides.column &&
        copy->destination_strides.row == copy->columns * copy->destination_strides.column) {
        copy->rows *= copy->columns;
        copy->columns = 1;
        copy->source_strides.row = copy->source_strides.column;
        copy->destination_strides.row = copy->destination_strides.column;
    }
}

static bool cut_into_bands(ldr_transfers *transfers, size_t index, uint64_t widest) {
    const ldr_transfer whole = transfers->items[index];
    const ldr_copy *copy = &whole.copy;
    if (ldr_row_span(copy) <= widest)
        return true;
    int64_t step = copy->source_strides.column * ldr_element_bytes(copy->source_type);
    int64_t band = LDR_MAX((int64_t)widest / step, 1);
    transfers->items[index] = ldr_transfer_slice(&whole, 0, copy->rows, 0, band);
    for (int64_t column = band; column < copy->columns; column += band) {
        int64_t columns = LDR_MIN(band, copy->columns - column);
        if (!LDR_PUSH(transfers, ldr_transfer_slice(&whole, 0, copy->rows, column, columns)))
            return false;
    }
    return true;
}

static int compare(uint64_t left, uint64_t right) {
    return (left > right) - (left < right);
}

static int compare_sources(const ldr_source *a, const ldr_source *b) {
    int order = compare(a->number, b->number);
    return order ? order : compare((uintptr_t)a, (uintptr_t)b);
}

static int by_position(const void *left, const void *right) {
    const ldr_transfer *a = left, *b = right;
    return a->source == b->source ? compare(a->source_offset, b->source_offset)
                                  : compare_sources(a->source, b->source);
}

static int checks_by_position(const void *left, const void *right) {
    const ldr_check *a = left, *b = right;
    return a->source == b->source ? compare(a->offset, b->offset)
                                  : compare_sources(a->source, b->source);
}

void ldr_sort_by_position(ldr_transfers *transfers) {
    if (transfers->count)
        qsort(transfers->items, transfers->count, sizeof *transfers->items, by_position);
}

bool ldr_schedule_start(ldr_schedule *schedule, ldr_transfers *transfers, uint64_t capacity) {
    *schedule = (ldr_schedule){.capacity = capacity};
    for (size_t i = 0, count = transfers->count; i < count; i++) {
        normalise(&transfers->items[i]);
        if (!cut_into_bands(transfers, i, widest_row(schedule)))
            return false;
    }
    ldr_sort_by_position(transfers);
    schedule->transfers = transfers->items;
    schedule->count = transfers->count;
    return true;
}

void ldr_schedule_add_checks(ldr_schedule *schedule, ldr_checks *checks) {
    if (checks->count)
        qsort(checks->items, checks->count, sizeof *checks->items, checks_by_position);
    schedule->checks = checks->items;
    schedule->check_count = checks->count;
}

/* How many rows start before `cut`. */
static int64_t rows_before(const ldr_transfer *transfer, uint64_t cut) {
    uint64_t step = row_step(transfer), rows = (uint64_t)transfer->copy.rows;
    if (cut <= transfer->source_offset)
        return 0;
    uint64_t fitting = step ? ldr_divide_up(cut - transfer->source_offset, step) : rows;
    return ldr_rows_within(&transfer->copy, (int64_t)LDR_MIN(fitting, rows));
}

static uint64_t lowest_offset(const ldr_schedule *schedule, const ldr_source *source) {
    uint64_t lowest = UINT64_MAX;
    for (size_t i = schedule->first; i <= schedule->admitted && i < schedule->count; i++)
        if (schedule->transfers[i].source == source)
            lowest = LDR_MIN(lowest, schedule->transfers[i].source_offset);
    return lowest;
}

/* Admits the transfers that start before `cut`. Gives a lower cut if it has to stop early. */
static uint64_t admit(ldr_schedule *schedule, const ldr_chunk *chunk, uint64_t cut) {
    uint64_t covered = chunk->offset;
    for (size_t i = schedule->first; i < schedule->admitted; i++)
        if (schedule->transfers[i].source_offset < cut)
            covered = LDR_MAX(covered, source_end(&schedule->transfers[i]));
    for (; schedule->admitted < schedule->count; schedule->admitted++) {
        const ldr_transfer *next = &schedule->transfers[schedule->admitted];
        uint64_t offset = next->source_offset;
        if (next->source != chunk->source || offset >= cut)
            break;
        bool full = schedule->admitted - schedule->first >= MAX_PIECES;
        if (offset > covered + MAX_GAP || (full && offset >= covered && offset > chunk->offset))
            return offset;
        covered = LDR_MAX(covered, source_end(next));
    }
    return cut;
}

/* Moves the cut to a round number of rows of the first transfer that it divides. After an odd
 * number, every later chunk of a transposed tensor would start and end within a cache line. */
static uint64_t round_cut(const ldr_schedule *schedule, uint64_t start, uint64_t cut,
                          uint64_t limit) {
    const ldr_transfer *divided = NULL;
    for (size_t i = schedule->first; i < schedule->admitted; i++) {
        const ldr_transfer *transfer = &schedule->transfers[i];
        int64_t rows = rows_before(transfer, cut);
        if (rows > 0 && rows < transfer->copy.rows &&
            (!divided || transfer->source_offset < divided->source_offset))
            divided = transfer;
    }
    if (!divided)
        return cut;
    int64_t rows = rows_before(divided, cut);
    /* Among many rows a short tile matters less than a full slot. */
    int64_t multiple = rows < 2 * ROW_MULTIPLE ? ROW_MULTIPLE : ROW_MULTIPLE / 2;
    rows = LDR_MAX(rows / multiple, 1) * multiple;
    uint64_t step = row_step(divided), fitting = (limit - divided->source_offset) / step;
    if (fitting >= ROW_MULTIPLE / 2)
        fitting -= fitting % (ROW_MULTIPLE / 2);
    else if (divided->source_offset > start)
        return divided->source_offset;
    ldr_copy part = ldr_copy_part(&divided->copy, 0, LDR_MIN(rows, divided->copy.rows), 0, 1);
    uint64_t taken = LDR_MIN((uint64_t)ldr_source_rows(&part), fitting);
    return taken ? divided->source_offset + taken * step : cut;
}

/* Moves every row that starts before `cut` into the chunk, which may therefore end after it. */
static bool take_rows(ldr_schedule *schedule, uint64_t cut, ldr_chunk *chunk) {
    uint64_t reads = 0;
    for (size_t i = schedule->first; i < schedule->admitted; i++) {
        ldr_transfer *transfer = &schedule->transfers[i];
        int64_t rows = rows_before(transfer, cut), columns = transfer->copy.columns;
        if (!rows)
            continue;
        ldr_transfer piece = ldr_transfer_slice(transfer, 0, rows, 0, columns);
        if (!LDR_PUSH(&chunk->pieces, piece))
            return false;
        chunk->length = LDR_MAX(chunk->length, source_end(&piece) - chunk->offset);
        chunk->wanted += (uint64_t)ldr_source_rows(&piece.copy) * ldr_row_span(&piece.copy);
        reads += (uint64_t)ldr_source_rows(&piece.copy);
        if (rows < transfer->copy.rows)
            *transfer = ldr_transfer_slice(transfer, rows, transfer->copy.rows - rows, 0, columns);
        else
            *transfer = schedule->transfers[schedule->first++];
    }
    /* Each band of a transposed tensor wants a few columns of every row. To read through them would
     * read the tensor once for each band. */
    uint64_t cost = chunk->wanted + reads * chunk->source->request_cost;
    chunk->gather = schedule->banded
                        ? cost < chunk->length && !ldr_is_dense(chunk->wanted, chunk->length)
                        : cost * GATHER_SAVING < chunk->length;
    return true;
}

/* Moves into the chunk what the checks want before its end. */
static bool take_checks(ldr_schedule *schedule, ldr_chunk *chunk) {
    uint64_t end = chunk->offset + chunk->length;
    for (size_t i = schedule->first_check; schedule->checks && i < schedule->check_count; i++) {
        ldr_check *check = &schedule->checks[i], part = *check;
        if (check->source != chunk->source || check->offset >= end)
            break;
        part.length = LDR_MIN(part.length, end - part.offset);
        if (!LDR_PUSH(&chunk->checks, part))
            return false;
        check->offset += part.length;
        check->length -= part.length;
        if (check->length == 0)
            *check = schedule->checks[schedule->first_check++];
        chunk->gather = false;
    }
    return true;
}

/* A chunk without pieces, of at most `most` bytes, for checks that lie away from the transfers. */
static bool take_checks_alone(ldr_schedule *schedule, uint64_t most, ldr_chunk *chunk) {
    const ldr_check *check = &schedule->checks[schedule->first_check];
    chunk->source = check->source;
    chunk->offset = check->offset;
    for (; check < schedule->checks + schedule->check_count && check->source == chunk->source &&
           check->offset <= chunk->offset + chunk->length + MAX_GAP &&
           check->offset < chunk->offset + most;
         check++)
        chunk->length = LDR_MAX(chunk->length, check->offset + check->length - chunk->offset);
    chunk->wanted = chunk->length = LDR_MIN(chunk->length, most);
    return take_checks(schedule, chunk);
}

bool ldr_schedule_next(ldr_schedule *schedule, uint64_t window, ldr_chunk *chunk) {
    *chunk = (ldr_chunk){.pieces = {chunk->pieces.items, 0, chunk->pieces.capacity},
                         .checks = {chunk->checks.items, 0, chunk->checks.capacity}};
    const ldr_source *source =
        schedule->first < schedule->count ? schedule->transfers[schedule->first].source : NULL;
    const ldr_check *check = schedule->first_check < schedule->check_count
                                 ? &schedule->checks[schedule->first_check]
                                 : NULL;
    uint64_t most = LDR_MIN(window, schedule->capacity);
    if (check && (!source || compare_sources(check->source, source) < 0))
        return take_checks_alone(schedule, most, chunk);
    if (!source)
        return true;
    /* The chunk starts early for a check that is close before its first row. */
    uint64_t offset = lowest_offset(schedule, source), lead = 0;
    if (check && check->source == source && check->offset < offset)
        lead = offset - check->offset;
    if (lead > widest_row(schedule))
        return take_checks_alone(schedule, LDR_MIN(most, lead), chunk);
    chunk->source = source;
    chunk->offset = offset;
    uint64_t limit = offset + schedule->capacity - widest_row(schedule) - lead;
    uint64_t cut = admit(schedule, chunk, LDR_MIN(offset + window, limit));
    cut = admit(schedule, chunk, round_cut(schedule, offset, cut, limit));
    if (!take_rows(schedule, cut, chunk))
        return false;
    chunk->offset -= lead;
    chunk->length += lead;
    return take_checks(schedule, chunk);
}

uint64_t ldr_schedule_peek(const ldr_schedule *schedule, const ldr_source *source) {
    uint64_t offset = lowest_offset(schedule, source);
    size_t check = schedule->first_check;
    bool checked = check < schedule->check_count && schedule->checks[check].source == source;
    return checked ? LDR_MIN(offset, schedule->checks[check].offset) : offset;
}

void ldr_chunk_free(ldr_chunk *chunk) {
    free(chunk->pieces.items);
    free(chunk->checks.items);
}
