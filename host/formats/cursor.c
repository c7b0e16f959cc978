#include "host/formats/cursor.h"

#include "host/base/checked.h"

#include <inttypes.h>
#include <string.h>

void ldr_describe_truncation(const ldr_source *source, uint64_t needed, ldr_error *error) {
    ldr_error_set(error, LDR_ERROR_MODEL,
                  "%s is truncated: expected at least %" PRIu64 " bytes, found %" PRIu64
                  ". Download or copy it again",
                  source->path, needed, source->size);
}

uint64_t ldr_little_endian(const unsigned char *bytes, size_t width) {
    uint64_t number = 0;
    while (width-- > 0)
        number = number << 8 | bytes[width];
    return number;
}

void ldr_cursor_start(ldr_cursor *cursor, const ldr_source *source, uint64_t offset,
                      uint64_t length) {
    cursor->source = source;
    cursor->position = LDR_MIN(offset, source->size);
    cursor->end = cursor->position + LDR_MIN(length, source->size - cursor->position);
    cursor->window_start = cursor->position;
    cursor->window_bytes = 0;
}

ldr_status ldr_cursor_skip(ldr_cursor *cursor, uint64_t length, ldr_error *error) {
    if (length <= cursor->end - cursor->position) {
        cursor->position += length;
        return LDR_OK;
    }
    if (cursor->end < cursor->source->size)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: the record at byte %" PRIu64
                        " is truncated. Download or copy it again",
                        cursor->source->path, cursor->position);
    return ldr_truncated(cursor->source,
                         cursor->position + LDR_MIN(length, UINT64_MAX - cursor->position), error);
}

ldr_status ldr_cursor_read(ldr_cursor *cursor, void *bytes, size_t length, ldr_error *error) {
    uint64_t start = cursor->position;
    LDR_TRY(ldr_cursor_skip(cursor, length, error));
    if (length > sizeof cursor->window)
        return ldr_source_read(cursor->source, start, bytes, length, error);
    if (start < cursor->window_start ||
        start + length > cursor->window_start + cursor->window_bytes) {
        size_t wanted = LDR_MIN(sizeof cursor->window, cursor->end - start);
        cursor->window_start = start;
        cursor->window_bytes = 0;
        LDR_TRY(ldr_source_read(cursor->source, start, cursor->window, wanted, error));
        cursor->window_bytes = wanted;
    }
    memcpy(bytes, cursor->window + (start - cursor->window_start), length);
    return LDR_OK;
}

ldr_status ldr_cursor_number(ldr_cursor *cursor, size_t width, uint64_t *number, ldr_error *error) {
    unsigned char bytes[sizeof *number] = {0};
    LDR_TRY(ldr_cursor_read(cursor, bytes, width, error));
    *number = ldr_little_endian(bytes, width);
    return LDR_OK;
}
