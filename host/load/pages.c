#include "host/load/pages.h"

#include "host/base/checked.h"

#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14; older kernels refuse it, and the writes fault */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1; older kernels refuse it, and the pages stay small */
#endif

enum { READY = 1, LOOK_AHEAD_PAGES = 64 };

/* An entry holds the address of a page, with READY once that page is in. */
static atomic_uintptr_t *entry_of(ldr_pages *pages, uintptr_t page) {
    return &pages->claims[page / LDR_HUGE_PAGE % LDR_COUNT(pages->claims)];
}

static void advise(uintptr_t start, size_t bytes, int advice) {
    madvise((void *)start, bytes, advice); // NOLINT(performance-no-int-to-ptr)
}

/* Most systems give shared memory small pages, which are several times slower to fill and to map.
 * A range that has one page can still be made a huge page on request. */
static void make_huge(uintptr_t page, uintptr_t inside) {
    advise(inside, 1, MADV_POPULATE_WRITE);
    advise(page, LDR_HUGE_PAGE, MADV_COLLAPSE);
}

/* Faults in the target's part of a page, unless another thread has claimed it. */
static uint64_t claim(ldr_pages *pages, const ldr_target *target, uintptr_t page) {
    atomic_uintptr_t *entry = entry_of(pages, page);
    uintptr_t seen = atomic_load(entry), base = (uintptr_t)target->data;
    if ((seen & ~(uintptr_t)READY) == page || !atomic_compare_exchange_strong(entry, &seen, page))
        return 0;
    uintptr_t start = LDR_MAX(page, base),
              end = LDR_MIN(page + LDR_HUGE_PAGE, base + target->bytes);
    start -= start % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (target->shared)
        make_huge(page, start);
    advise(start, end - start, MADV_POPULATE_WRITE);
    atomic_store(entry, page | READY);
    return end - start;
}

uint64_t ldr_pages_prepare(ldr_pages *pages, const ldr_target *target, uint64_t offset,
                           uint64_t bytes) {
    if (target->bytes < LDR_HUGE_PAGE / 2)
        return 0;
    uintptr_t base = (uintptr_t)target->data, end = base + offset + bytes;
    uintptr_t first = (base + offset) / LDR_HUGE_PAGE * LDR_HUGE_PAGE, page;
    uint64_t faulted = 0;
    for (page = first; page < end; page += LDR_HUGE_PAGE)
        faulted += claim(pages, target, page);

    /* While another thread is still zeroing one of these pages, take a later page in place of
     * waiting. */
    uintptr_t limit = LDR_MIN(base + target->bytes, page + LOOK_AHEAD_PAGES * LDR_HUGE_PAGE);
    for (uintptr_t needed = first; needed < end; needed += LDR_HUGE_PAGE) {
        uint64_t ahead = 0;
        for (; !ahead && page < limit && atomic_load(entry_of(pages, needed)) == needed;
             page += LDR_HUGE_PAGE)
            ahead = claim(pages, target, page);
        faulted += ahead;
    }
    return faulted;
}
