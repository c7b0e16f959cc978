/* Reads a range of a source from front to back, and never past its end. */
#ifndef LDR_FORMATS_CURSOR_H
#define LDR_FORMATS_CURSOR_H

#include "host/storage/source.h"

typedef struct ldr_cursor {
    const ldr_source *source;
    uint64_t position, end;
    uint64_t window_start; /* the window holds the source's bytes from here */
    size_t window_bytes;
    unsigned char window[8192];
} ldr_cursor;

/* A range that passes the source's end is cut there. */
void ldr_cursor_start(ldr_cursor *cursor, const ldr_source *source, uint64_t offset,
                      uint64_t length);

/* Where too few bytes are left, each says that the file is truncated. */
ldr_status ldr_cursor_skip(ldr_cursor *cursor, uint64_t length, ldr_error *error);
ldr_status ldr_cursor_read(ldr_cursor *cursor, void *bytes, size_t length, ldr_error *error);
/* An unsigned little-endian number of at most 8 bytes. */
ldr_status ldr_cursor_number(ldr_cursor *cursor, size_t width, uint64_t *number, ldr_error *error);

uint64_t ldr_little_endian(const unsigned char *bytes, size_t width);

/* The error for a file that ends before byte `needed`. */
#define ldr_truncated(source, needed, error) \
    (ldr_describe_truncation((source), (needed), (error)), LDR_ERROR_MODEL)
void ldr_describe_truncation(const ldr_source *source, uint64_t needed, ldr_error *error);

#endif
