/* The digest of a load is the sum of its tensors' hashes, so their order plays no part. */
#ifndef CLIENTS_DIGEST_H
#define CLIENTS_DIGEST_H

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

/* `alias_of` is the name of the tensor whose memory this one shares, or "". */
static inline uint64_t hash_tensor(int rank, const char *name, const char *dtype,
                                   const int64_t *shape, size_t ndim, const char *alias_of,
                                   const void *data, size_t bytes) {
    char label[512];
    snprintf(label, sizeof label, "%d %s %s %s", rank, name, dtype, alias_of);
    return XXH64(data, bytes, XXH64(shape, ndim * sizeof *shape, XXH64(label, strlen(label), 0)));
}

#endif
