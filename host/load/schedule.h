/* Cuts a list of transfers into chunks: ranges of one source, in file order, each with the parts of
 * the transfers that read it. Transfers over the same bytes share a chunk, so those bytes are read
 * once. It is pure: no I/O, and no threads. */
#ifndef LDR_LOAD_SCHEDULE_H
#define LDR_LOAD_SCHEDULE_H

#include "host/plan/transfer.h"

enum { LDR_MIN_CHUNK_CAPACITY = 64 };

/* Bytes that must be read for a checksum, whether or not a transfer wants them. Never empty. */
typedef struct ldr_check {
    const ldr_source *source;
    uint64_t offset, length;
    struct ldr_tally *tally; /* the checker's own */
} ldr_check;

typedef LDR_LIST(ldr_check) ldr_checks;

typedef struct ldr_schedule {
    ldr_transfer *transfers; /* by source, then by offset */
    size_t count;
    size_t first, admitted; /* those before `first` are done, and those from `admitted` untouched */
    uint64_t capacity;
    ldr_check *checks; /* in the same order; those before `first_check` are done */
    size_t check_count, first_check;
    bool banded; /* later schedules will want the bytes between these rows */
} ldr_schedule;

typedef struct ldr_chunk {
    const ldr_source *source; /* NULL once the schedule has no more */
    uint64_t offset, length;
    ldr_transfers pieces; /* their rows are in file order, and lie within the range */
    uint64_t wanted;      /* the bytes that those rows span, summed */
    bool gather;          /* the rows are so far apart that reading each alone is cheaper */
    bool prefetch;        /* the caller's: storage is to fetch the whole range before a gather */
    ldr_checks checks;    /* within the range; each byte of a check is in one chunk */
} ldr_chunk;

/* Whether a range is worth reading through for the part of it that is wanted. */
static inline bool ldr_is_dense(uint64_t wanted, uint64_t length) {
    return wanted * 4 > length * 3;
}

/* By source, then by offset. */
void ldr_sort_by_position(ldr_transfers *transfers);
/* Rewrites and borrows the transfers, which all have a source. No chunk will be longer than
 * `capacity`. False when memory runs out. */
bool ldr_schedule_start(ldr_schedule *schedule, ldr_transfers *transfers, uint64_t capacity);
/* Before the first chunk. It rewrites and borrows them too. */
void ldr_schedule_add_checks(ldr_schedule *schedule, ldr_checks *checks);
/* Fills `chunk` with about `window` bytes, and reuses its lists. False when memory runs out. */
bool ldr_schedule_next(ldr_schedule *schedule, uint64_t window, ldr_chunk *chunk);
/* Where the next chunk will start, if it is of the same source as the last; else UINT64_MAX. */
uint64_t ldr_schedule_peek(const ldr_schedule *schedule, const ldr_source *source);
void ldr_chunk_free(ldr_chunk *chunk);

#endif
