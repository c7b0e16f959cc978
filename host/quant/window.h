/* The scales that decoding one rectangle of a packed matrix needs. They are read as stored, and
 * then brought to what the kernels take: scales and zero points on a grid. For the host they are
 * fp32. For a GPU, which they must travel to, they stay narrow. */
#ifndef LDR_QUANT_WINDOW_H
#define LDR_QUANT_WINDOW_H

#include "host/quant/packed.h"

/* One read into the window's memory. */
typedef struct ldr_window_read {
    const ldr_source *source; /* NULL if the matrix has no such component */
    uint64_t source_offset, offset;
    ldr_copy copy; /* with NULL pointers */
} ldr_window_read;

typedef struct ldr_window {
    const ldr_packed *packed;
    bool narrow; /* scales stay as stored, and zero points are bytes */
    int64_t output, outputs, input, inputs;
    int64_t block, blocks, group, groups; /* the same rectangle, on the grid */
    ldr_window_read reads[LDR_COMPONENT_CARRIED];
    uint64_t scales_at, zeros_at, levels_at, bytes;
    ldr_scales scales;
} ldr_window;

/* For a copy that decodes a part of the matrix, with a codec whose scales lie elsewhere. A window
 * for a GPU is never the larger. */
void ldr_window_plan(const ldr_packed *packed, const ldr_copy *copy, bool for_gpu,
                     ldr_window *window);
/* Whether the two would hold the same. */
bool ldr_window_equal(const ldr_window *a, const ldr_window *b);
/* Once the reads are done, fills `scales` in. It fails if what was read is impossible. */
ldr_status ldr_window_finish(ldr_window *window, char *memory, ldr_error *error);

#endif
