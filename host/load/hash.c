#include "host/load/hash.h"

#include "host/base/text.h"
#include "host/load/crc.h"

#include <inttypes.h>
#include <nettle/sha2.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>
#include <zlib.h>

#define CHANGED_EXPORT ": the file is damaged, or was changed after the export"
#define BAD_COPY ": the file is damaged; copy or download it again"

bool ldr_hash_is_ordered(const ldr_digest *digest) {
    return digest->kind == LDR_DIGEST_TENSOR_XXH3 || digest->kind == LDR_DIGEST_FILE_SHA256;
}

bool ldr_hash_start(ldr_hash *hash, const ldr_digest *digest) {
    if (digest->kind == LDR_DIGEST_TENSOR_XXH3 && (hash->xxh3 = XXH3_createState()))
        XXH3_64bits_reset(hash->xxh3);
    if (digest->kind == LDR_DIGEST_FILE_SHA256 && (hash->sha256 = malloc(sizeof *hash->sha256)))
        sha256_init(hash->sha256);
    return !ldr_hash_is_ordered(digest) || hash->xxh3 || hash->sha256;
}

/* A CRC is linear. With shift(c, n) for the CRC c followed by n zero bytes,
 *
 *     crc(A B C) = shift(crc(A), |B| + |C|) ^ shift(crc(B), |C|) ^ crc(C)
 *
 * so each part adds its own term, in any order. */
static void add_to_crc(ldr_hash *hash, const void *bytes, size_t length, uint64_t following) {
    uint32_t crc = ldr_crc32(0, bytes, length);
    atomic_fetch_xor(&hash->crc,
                     following ? (uint32_t)crc32_combine(crc, 0, (z_off_t)following) : crc);
}

void ldr_hash_add(ldr_hash *hash, const ldr_digest *digest, uint64_t position, const void *bytes,
                  size_t length) {
    if (hash->xxh3)
        XXH3_64bits_update(hash->xxh3, bytes, length);
    else if (hash->sha256)
        sha256_update(hash->sha256, length, bytes);
    else
        add_to_crc(hash, bytes, length, digest->length - position - length);
}

static bool sha256_matches(ldr_hash *hash, const ldr_source *source, ldr_error *problem) {
    uint8_t value[SHA256_DIGEST_SIZE];
    char found[sizeof source->sha256];
    sha256_digest(hash->sha256, sizeof value, value);
    for (size_t i = 0; i < sizeof value; i++)
        snprintf(found + 2 * i, 3, "%02x", value[i]);
    ldr_error_set(problem, LDR_ERROR_MODEL, "its SHA-256 checksum is %s and should be %s" BAD_COPY,
                  found, source->sha256);
    return ldr_equal(found, source->sha256);
}

bool ldr_hash_matches(ldr_hash *hash, const ldr_digest *digest, ldr_error *problem) {
    if (hash->sha256)
        return sha256_matches(hash, digest->source, problem);
    uint64_t found = hash->xxh3 ? XXH3_64bits_digest(hash->xxh3) : atomic_load(&hash->crc);
    if (found == digest->expected)
        return true;
    int digits = hash->xxh3 ? 16 : 8;
    ldr_error_set(problem, LDR_ERROR_MODEL, "the %schecksum of %s", hash->xxh3 ? "" : "CRC ",
                  digest->name);
    if (digest->kind == LDR_DIGEST_BLOCK_CRC)
        ldr_error_append(problem, ", in its block at byte %" PRIu64 " of the file,",
                         digest->offset);
    ldr_error_append(problem, " is %0*" PRIx64 " and should be %0*" PRIx64 "%s", digits, found,
                     digits, digest->expected,
                     digest->kind == LDR_DIGEST_ZIP_CRC ? BAD_COPY : CHANGED_EXPORT);
    return false;
}

void ldr_hash_free(ldr_hash *hash) {
    XXH3_freeState(hash->xxh3);
    free(hash->sha256);
    hash->xxh3 = NULL;
    hash->sha256 = NULL;
}
