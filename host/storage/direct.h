/* Reads that bypass the page cache, and the test for when they pay. */
#ifndef LDR_STORAGE_DIRECT_H
#define LDR_STORAGE_DIRECT_H

#include "host/storage/source.h"

enum { LDR_DIRECT_ALIGNMENT = 4096 };

bool ldr_source_is_file(const ldr_source *source);
/* Whether most of the bytes at these offsets are outside the page cache. False if unknown. */
bool ldr_source_is_cold(const ldr_source *source, const uint64_t *offsets, size_t count);
/* Has the page cache fetch a range of a local file, in large reads. */
void ldr_source_prefetch(const ldr_source *source, uint64_t offset, uint64_t length);

/* One thread's direct descriptor for the source that it read last. Start it zeroed. */
typedef struct ldr_direct {
    const ldr_source *source;
    int descriptor; /* -1 if that source refuses direct reads */
} ldr_direct;

/* Reads the aligned blocks around a range into `buffer`, which is aligned and two blocks longer.
 * The range then starts at offset % LDR_DIRECT_ALIGNMENT. If the file system refuses direct reads,
 * this succeeds with *bytes_read at 0. */
ldr_status ldr_direct_read(ldr_direct *direct, const ldr_source *source, uint64_t offset,
                           size_t length, char *buffer, uint64_t *bytes_read, ldr_error *error);
void ldr_direct_close(ldr_direct *direct);

#endif
