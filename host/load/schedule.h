/* Cuts a list of transfers into chunks: ranges of one source, in file order, each with the parts of
 * the transfers that read it. Transfers over the same bytes share a chunk, so those bytes are read
 * once. It is pure: no I/O, and no threads. */
#ifndef LDR_LOAD_SCHEDULE_H
#define LDR_LOAD_SCHEDULE_H

#include "host/plan/transfer.h"

enum { LDR_MIN_CHUNK_CAPACITY = 64 };

typedef struct ldr_schedule {
    ldr_transfer *transfers; /* by source, then by offset */
    size_t count;
    size_t first, admitted; /* those before `first` are done, and those from `admitted` untouched */
    uint64_t capacity;
} ldr_schedule;

typedef struct ldr_chunk {
    const ldr_source *source; /* NULL once the schedule has no more */
    uint64_t offset, length;
    ldr_transfers pieces; /* their rows are in file order, and lie within the range */
    uint64_t wanted;      /* the bytes that those rows span, summed */
    bool gather;          /* the rows are so far apart that reading each alone is cheaper */
} ldr_chunk;

/* By source, then by offset. */
void ldr_sort_by_position(ldr_transfers *transfers);
/* Rewrites and borrows the transfers, which all have a source. No chunk will be longer than
 * `capacity`. False when memory runs out. */
bool ldr_schedule_start(ldr_schedule *schedule, ldr_transfers *transfers, uint64_t capacity);
/* Fills `chunk` with about `window` bytes, and reuses its list. False when memory runs out. */
bool ldr_schedule_next(ldr_schedule *schedule, uint64_t window, ldr_chunk *chunk);

#endif
