/* What the handles of loader.h hold. */
#ifndef LDR_API_HANDLES_H
#define LDR_API_HANDLES_H

#include "host/base/map.h"
#include "host/device/device.h"
#include "host/export/export.h"
#include "host/json/info.h"

#include <stdatomic.h>

struct ldr_tensors {
    ldr_tensor *items; /* one per output of the outputs */
    size_t count;
    _Atomic(ldr_map *) by_name; /* made by the first search */
    const ldr_model *model;     /* whose they are; NULL in a plan and in weights */
};

/* Lists the outputs' outputs, on the host and with no data. It borrows their names and shapes. */
ldr_status ldr_tensors_init(ldr_tensors *tensors, const ldr_outputs *outputs, ldr_error *error);
void ldr_tensors_release(ldr_tensors *tensors);

/* Weights stand alone: they keep no file open. ldr_weights_free frees one that is partly filled. */
struct ldr_weights {
    ldr_arena arena;     /* holds the outputs' arrays and strings, `blocks` and the origin */
    ldr_outputs outputs; /* owns a reference to its JSON; empty if attached with a table */
    ldr_tensors tensors;
    ldr_block *blocks; /* one per device; each tensor lies in its device's block */
    size_t block_count;
    ldr_info *info;

    /* Where shareable weights came from, so that they can be exported. */
    ldr_fingerprint fingerprint;
    /* A dtype that changes nothing still enters a fingerprint. Clients that state it and clients
     * that do not share one load, so this is the other kind's. Its text is empty if there is none.
     */
    ldr_dtype twin_dtype;
    ldr_fingerprint twin;
    const char *source_folder;
    const ldr_file_identity *sources;
    size_t source_count;
    ldr_block table; /* of shareable weights, and of those attached by protocol 2 */

    int lease; /* for attached weights, the connection to their server; 0 if there is none */
};

#endif
