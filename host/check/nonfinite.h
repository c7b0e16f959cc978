/* Counting NaN and infinity. */
#ifndef LDR_CHECK_NONFINITE_H
#define LDR_CHECK_NONFINITE_H

#include "host/base/dtype.h"

#include <stddef.h>

typedef struct ldr_nonfinite {
    uint64_t nan, infinite;
} ldr_nonfinite;

/* Adds those among `size` bytes of whole, aligned elements. The two parts of a complex number
 * count separately, and a type without such values has none. */
void ldr_count_nonfinite(ldr_dtype dtype, const void *bytes, size_t size, ldr_nonfinite *counts);

#endif
