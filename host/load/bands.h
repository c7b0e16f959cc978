/* Passes tensors of any size through one bounded buffer: they are cut into bands, as many bands as
 * fit are filled at once, and each is then handed on, in order. */
#ifndef LDR_LOAD_BANDS_H
#define LDR_LOAD_BANDS_H

#include "host/base/error.h"

/* Bytes [offset, offset + bytes) of one output, in whole elements, wanted at `data`. */
typedef struct ldr_band {
    size_t output;
    uint64_t offset, bytes;
    void *data; /* host memory, on a cache line */
} ldr_band;

/* Together, the bands of one fill take at most this, unless one unit is larger. */
#define LDR_MAX_BAND_BYTES ((uint64_t)32 << 20)

typedef struct ldr_band_steps {
    ldr_status (*fill)(void *context, const ldr_band *bands, size_t count, ldr_error *error);
    ldr_status (*take)(void *context, const ldr_band *band, ldr_error *error);
    void *context;
} ldr_band_steps;

/* One tensor to pass through. */
typedef struct ldr_banded {
    size_t output; /* the caller's number for it */
    uint64_t bytes;
    uint64_t unit; /* it is cut only at multiples of this, such as a row's bytes; at least 1 */
} ldr_banded;

/* Only a tensor that exceeds the buffer is cut, and an empty one has no band. If `fill` runs a
 * pipeline, see ldr_pipeline_begin_bands. */
ldr_status ldr_run_bands(const ldr_banded *tensors, size_t count, const ldr_band_steps *steps,
                         ldr_error *error);

#endif
