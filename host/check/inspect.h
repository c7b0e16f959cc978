/* Reads stored tensors in bounded memory, and measures them while the next ones are read. */
#ifndef LDR_CHECK_INSPECT_H
#define LDR_CHECK_INSPECT_H

#include "host/base/progress.h"
#include "host/check/nonfinite.h"
#include "host/formats/checkpoint.h"

typedef struct ldr_subject {
    const ldr_stored *tensor;
    const ldr_crc_range *range; /* whose bytes are exactly the tensor's; or NULL */
    uint64_t bytes;
    /* Results */
    uint64_t checksum; /* if the tensor has one */
    uint32_t crc;      /* if there is a range */
    ldr_nonfinite nonfinite;
} ldr_subject;

/* Whether a tensor is one run of bytes in row-major order. */
bool ldr_is_contiguous(const ldr_stored *tensor);

ldr_status ldr_inspect(ldr_subject *subjects, size_t count, const ldr_settings *settings,
                       ldr_progress *progress, ldr_error *error);

#endif
