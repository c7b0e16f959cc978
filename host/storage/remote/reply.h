/* What the status line and the headers of an HTTP response say. It is pure. */
#ifndef LDR_STORAGE_REMOTE_REPLY_H
#define LDR_STORAGE_REMOTE_REPLY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LDR_UNKNOWN_SIZE UINT64_MAX

/* Hashes of the headers that change with a file; 0 for one that was not sent. */
typedef struct ldr_validators {
    uint64_t etag, modified;
} ldr_validators;

typedef struct ldr_reply {
    int code;
    bool complete; /* the headers have ended */
    uint64_t length;
    bool has_range;              /* Content-Range was sent, perhaps malformed */
    uint64_t first, last, total; /* from it; each may be unknown */
    ldr_validators validators;
    bool encoded, html;
    bool old; /* HTTP/1.0 */
    uint64_t retry_seconds;
    /* Single words, safe to show: the service's name for an error, and a bucket's region. */
    char reason[64], region[64];
    char next_page[4096]; /* from Link */
    bool next_page_lost;  /* it was too long */
} ldr_reply;

/* Takes in one line, with or without its ending. A status line starts the reply afresh. */
void ldr_reply_add_line(ldr_reply *reply, const char *line, size_t length);

/* Where a successful reply's body lies in a file: bytes [*start, *end) of *total, of which the
 * last two may be unknown. False if its headers contradict each other. */
bool ldr_reply_extent(const ldr_reply *reply, uint64_t *start, uint64_t *end, uint64_t *total);

/* Copies the letters, digits and hyphens that `text` starts with, as far as they fit. */
void ldr_copy_word(char word[64], const char *text);

#endif
