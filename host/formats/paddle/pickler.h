/* Writes the opcodes of Python's pickle protocol 4 to memory. A zeroed pickler is empty, and
 * free(bytes.items) ends it. */
#ifndef LDR_FORMATS_PADDLE_PICKLER_H
#define LDR_FORMATS_PADDLE_PICKLER_H

#include "host/base/list.h"

#include <stdint.h>

typedef struct ldr_pickler {
    ldr_characters bytes;
    bool failed; /* memory ran out at some point */
} ldr_pickler;

/* A dictionary is its start, then for each entry a key, a value and an end of entry. */
void ldr_pickler_begin(ldr_pickler *pickler);
void ldr_pickler_dictionary(ldr_pickler *pickler);
void ldr_pickler_end_entry(ldr_pickler *pickler);
void ldr_pickler_stop(ldr_pickler *pickler);

void ldr_pickler_text(ldr_pickler *pickler, const char *text);
void ldr_pickler_list(ldr_pickler *pickler, const int64_t *integers, size_t count);

/* A NumPy array up to its `size` bytes, which will be aligned if the pickler's first byte is at
 * `offset` of its file. Those bytes and ldr_pickler_end_array follow. */
void ldr_pickler_array(ldr_pickler *pickler, const char *dtype_code, const int64_t *shape, int ndim,
                       uint64_t size, uint64_t offset);
void ldr_pickler_end_array(ldr_pickler *pickler);

#endif
