/* What a file's bytes should be, by a checksum that came with them. */
#ifndef LDR_STORAGE_DIGEST_H
#define LDR_STORAGE_DIGEST_H

#include <stdint.h>

/* A block is this much of a tensor, or what is left of it. */
#define LDR_CHECKED_BLOCK_BYTES ((uint64_t)1 << 20)

static inline uint64_t ldr_checked_blocks(uint64_t tensor_bytes) {
    return (tensor_bytes + LDR_CHECKED_BLOCK_BYTES - 1) / LDR_CHECKED_BLOCK_BYTES;
}

typedef enum ldr_digest_kind {
    LDR_DIGEST_ZIP_CRC,     /* CRC-32 of a zip's member */
    LDR_DIGEST_BLOCK_CRC,   /* CRC-32 of one block of an export's tensor */
    LDR_DIGEST_TENSOR_XXH3, /* XXH3-64 of a whole tensor, in an export that has no blocks */
    LDR_DIGEST_FILE_SHA256  /* of a whole file from the hub; see ldr_source.sha256 */
} ldr_digest_kind;

typedef struct ldr_digest {
    const struct ldr_source *source;
    const char *name; /* of the member or the tensor */
    uint64_t offset, length;
    ldr_digest_kind kind;
    uint64_t expected; /* but for a SHA-256 */
} ldr_digest;

#endif
