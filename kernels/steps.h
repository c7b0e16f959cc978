/* A fast copy goes tile by tile through up to three steps, each of which an instruction set
 * supplies. Between steps a tile stays in the first-level cache. */
#ifndef LDR_KERNELS_STEPS_H
#define LDR_KERNELS_STEPS_H

#include "kernels/convert.h"

enum { LDR_TILE_ROWS = 32, LDR_TILE_COLUMNS = 128, LDR_TILE_DEPTH = 16 };

#define LDR_LINE_ALIGNED __attribute__((aligned(64)))

/* One tile's part of a low-rank update. Past the tile's edge, the factors are zero. */
typedef struct ldr_tile_update {
    LDR_LINE_ALIGNED float sums[LDR_TILE_ROWS][LDR_TILE_COLUMNS];
    float row_factors[LDR_TILE_DEPTH][LDR_TILE_ROWS];
    float column_factors[LDR_TILE_DEPTH][LDR_TILE_COLUMNS];
    float row_gains[LDR_TILE_ROWS], column_gains[LDR_TILE_COLUMNS];
    float scale;
} ldr_tile_update;

typedef struct ldr_steps {
    /* Adds `depth` products to each sum, which starts from zero if `first`. */
    void (*accumulate)(ldr_tile_update *update, int64_t rows, int64_t columns, int64_t depth,
                       bool first);
    /* Casts between 16-bit and 32-bit floats, with column strides of 1. `update` may be NULL. It
     * need not get infinity and NaN right: on meeting one it returns false. */
    bool (*cast)(const ldr_copy *tile, const ldr_tile_update *update);
    /* Moves bits, with a source column stride and a destination row stride of 1. */
    void (*transpose)(const ldr_copy *tile);
    /* Makes all stores visible to other threads. */
    void (*finish)(void);
} ldr_steps;

extern const ldr_steps ldr_portable_steps;
/* NULL unless the processor has AVX2, F16C and FMA. */
const ldr_steps *ldr_avx2_steps(void);

/* Moves bits with any strides. */
void ldr_move_bits(const ldr_copy *tile);

/* The least fp32 magnitude that is not finite in that type. */
static inline uint32_t ldr_overflow_threshold(ldr_element type) {
    if (type == LDR_ELEMENT_F16)
        return 0x477ff000U;
    return type == LDR_ELEMENT_BF16 ? 0x7f7f8000U : LDR_F32_INFINITY;
}

/* Returns cast(tile, update, from, to) with both types as constants, so that each pair of types
 * compiles to its own loop. */
#define LDR_CAST_TO(cast, tile, update, from)                                                    \
    ((tile)->destination_type == LDR_ELEMENT_F16    ? cast(tile, update, from, LDR_ELEMENT_F16)  \
     : (tile)->destination_type == LDR_ELEMENT_BF16 ? cast(tile, update, from, LDR_ELEMENT_BF16) \
                                                    : cast(tile, update, from, LDR_ELEMENT_F32))
#define LDR_CAST_BY_TYPES(cast, tile, update)                                                      \
    ((tile)->source_type == LDR_ELEMENT_F16    ? LDR_CAST_TO(cast, tile, update, LDR_ELEMENT_F16)  \
     : (tile)->source_type == LDR_ELEMENT_BF16 ? LDR_CAST_TO(cast, tile, update, LDR_ELEMENT_BF16) \
                                               : LDR_CAST_TO(cast, tile, update, LDR_ELEMENT_F32))

#endif
