#include "host/formats/export_record.h"

#include "host/base/text.h"

#include <xxhash.h>

uint64_t ldr_shape_digest(const char *name, const int64_t *shape, int ndim) {
    uint64_t seed = XXH3_64bits(name, strlen(name));
    return XXH3_64bits_withSeed(shape, (size_t)ndim * sizeof *shape, seed);
}
