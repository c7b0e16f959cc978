/* Random copies, for testing kernels and the pipeline against the reference. */
#ifndef TESTS_SUPPORT_COPIES_H
#define TESTS_SUPPORT_COPIES_H

#include "kernels/copy.h"

#include <stddef.h>

/* Any types, any strides and sometimes an update, with NULL pointers and sides up to `longest`. No
 * two elements share a destination. The factors are static. */
ldr_copy random_copy(uint64_t *seed, int64_t longest);

enum { LONGEST_RANDOM_COPY = 1000 };

/* Any part of a packed matrix, with sides up to `longest`, at most 384. Any bytes serve as its
 * source. Its scales last until the next call. */
ldr_copy random_decoding_copy(uint64_t *seed, ldr_codec codec, int64_t longest);

/* Runs the copy with every kernel of this processor, into memory that starts so many bytes past a
 * cache line, and fails with `what` unless each gives the reference's bits. */
void compare_with_reference(ldr_copy copy, size_t misalignment, const char *what);

/* Bytes that are ordinary values in every float type, however they are aligned. One byte in
 * `wild_every` is anything at all; 0 for none. */
void fill_with_floats(uint64_t *seed, void *bytes, size_t size, int64_t wild_every);

#endif
