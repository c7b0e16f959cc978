/* A digest's value in the making. */
#ifndef LDR_LOAD_HASH_H
#define LDR_LOAD_HASH_H

#include "host/storage/source.h"

#include <stdatomic.h>

/* Zero it. */
typedef struct ldr_hash {
    atomic_uint crc;
    struct XXH3_state_s *xxh3;
    struct sha256_ctx *sha256;
} ldr_hash;

/* Whether the bytes must be added in order, by one thread at a time. A CRC's need not. */
bool ldr_hash_is_ordered(const ldr_digest *digest);

/* False when memory runs out. */
bool ldr_hash_start(ldr_hash *hash, const ldr_digest *digest);
/* Adds the bytes that lie at `position` in the digest's range. */
void ldr_hash_add(ldr_hash *hash, const ldr_digest *digest, uint64_t position, const void *bytes,
                  size_t length);
/* Once every byte was added. If not, `problem` says so, without the file's name. */
bool ldr_hash_matches(ldr_hash *hash, const ldr_digest *digest, ldr_error *problem);
void ldr_hash_free(ldr_hash *hash);

#endif
