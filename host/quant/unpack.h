/* A quantised checkpoint as the ordinary one that it stands for. Each packed matrix appears as one
 * float tensor, under the weight's usual name and shape, and its components do not appear. Binding
 * then needs to know nothing of encodings. */
#ifndef LDR_QUANT_UNPACK_H
#define LDR_QUANT_UNPACK_H

#include "host/quant/config.h"

typedef struct ldr_unpacked {
    ldr_quantisation quantisation;
    size_t matrices;
    /* It borrows from the stored checkpoint, so only ldr_unpacked_free ends it. Its configuration
     * states no quantisation. */
    ldr_checkpoint view;
} ldr_unpacked;

/* Whether the configuration, a side file or a dtype says so. It starts `unpacked`: free that after
 * a failure too. */
ldr_status ldr_is_quantised(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked,
                            bool *quantised, ldr_error *error);
/* Makes the view, after ldr_is_quantised. The floats have the configuration's dtype, or else F16.
 */
ldr_status ldr_unpack(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked, ldr_error *error);
void ldr_unpacked_free(ldr_unpacked *unpacked);

/* Whether the tensor is the bias of a GPTQ matrix in that view, and all zeros: AutoGPTQ writes one
 * for a layer that has none. */
bool ldr_is_filler_bias(const ldr_checkpoint *view, const ldr_stored *tensor);

#endif
