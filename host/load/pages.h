/* Faults in host targets ahead of the writes. Two threads that fault on the same huge page each
 * have the kernel zero one, so here each page is claimed by one thread. */
#ifndef LDR_LOAD_PAGES_H
#define LDR_LOAD_PAGES_H

#include "host/load/pipeline.h"

#include <stdatomic.h>

/* Start it zeroed. It is only a hint, so pages may share an entry. */
typedef struct ldr_pages {
    atomic_uintptr_t claims[4096];
} ldr_pages;

/* Readies `bytes` at `offset` in the target, and changes none of them. Gives the bytes that this
 * call faulted in. */
uint64_t ldr_pages_prepare(ldr_pages *pages, const ldr_target *target, uint64_t offset,
                           uint64_t bytes);

#endif
