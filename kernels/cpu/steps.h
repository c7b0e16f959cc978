/* A fast copy goes tile by tile through a few steps, which each instruction set supplies. */
#ifndef LDR_KERNELS_CPU_STEPS_H
#define LDR_KERNELS_CPU_STEPS_H

#include "kernels/convert.h"
#include "kernels/encode.h"

enum {
    /* Transposed, these give runs of 256 bytes. Memory takes scattered runs of that length at
     * nearly full speed, and shorter ones at half of it or less. */
    LDR_TILE_ROWS = 128,
    /* A tile that needs a buffer is this narrow, to stay in the core's cache. */
    LDR_TILE_COLUMNS = 64,
    LDR_TILE_DEPTH = 16,
    LDR_LINE_BYTES = 64,
    LDR_DECODED_COLUMNS = 32,
    LDR_GGML_BLOCK = 32
};

#define LDR_LINE_ALIGNED __attribute__((aligned(LDR_LINE_BYTES)))

/* With sanitizers, the specialised and unrolled loops would take minutes to compile. */
#ifdef LDR_SANITIZED
#define LDR_SPECIALISED __attribute__((noinline, unused))
#define LDR_UNROLLED
#else
#define LDR_SPECIALISED inline __attribute__((always_inline))
#define LDR_UNROLLED _Pragma("GCC unroll 16")
#endif

/* One tile's part of a low-rank update. Past the tile's edge, the factors are zero. */
typedef struct ldr_tile_update {
    LDR_LINE_ALIGNED float sums[LDR_TILE_ROWS][LDR_TILE_COLUMNS];
    float row_factors[LDR_TILE_DEPTH][LDR_TILE_ROWS];
    float column_factors[LDR_TILE_DEPTH][LDR_TILE_COLUMNS];
    float row_gains[LDR_TILE_ROWS], column_gains[LDR_TILE_COLUMNS];
    float scale;
} ldr_tile_update;

/* Copies between 16-bit and 32-bit floats, from a source whose column stride is 1. `update` may be
 * NULL. Where values change it need not get infinity and NaN right: it then returns false. */
typedef bool (*ldr_tile_step)(const ldr_copy *tile, const ldr_tile_update *update);

/* The loops of the encoders. Magnitudes are the bits of an fp32 without its sign. */
typedef struct ldr_encoding_steps {
    uint32_t (*largest)(const float *values, int64_t count);
    /* For one ggml block that has a value of that magnitude. */
    int (*first_of_magnitude)(const float *values, uint32_t magnitude);
    /* Rounds x / factor + 0 or x * factor, clamped. */
    void (*to_e4m3)(const float *values, int64_t count, float factor, bool divides, uint8_t *codes);
    /* The codes of one block. */
    void (*to_q8_0)(const float *values, float reciprocal, uint8_t *codes);
    void (*to_q4_0)(const float *values, float reciprocal, uint8_t *codes);
} ldr_encoding_steps;

extern const ldr_encoding_steps ldr_reference_encoding;

typedef struct ldr_steps {
    /* Adds `depth` products to each sum, which starts from zero if `first`. */
    void (*accumulate)(ldr_tile_update *update, int64_t rows, int64_t columns, int64_t depth,
                       bool first);
    /* For a destination column stride of 1. */
    ldr_tile_step cast;
    /* For a destination row stride of 1, and sides that are each whole cache lines of the
     * destination's type. It may be NULL. */
    ldr_tile_step transpose;
    /* Makes all stores visible to other threads. It may be NULL. */
    void (*finish)(void);
    /* For a packed source and no update, like `cast`. The columns start and end at multiples of
     * LDR_DECODED_COLUMNS in the packed matrix. It also returns false if it has no code for how the
     * source lies. It may be NULL. */
    bool (*decode)(const ldr_copy *tile);
    /* The same for any tile, but it has code only for the usual ones with 4-bit codes and 16-bit
     * results, which it decodes faster. It may be NULL. */
    bool (*decode_by_tables)(const ldr_copy *tile);
    const ldr_encoding_steps *encoding;
    /* memcpy past the cache, for at least a cache line. It may be NULL. */
    void (*move_long_run)(char *out, const char *in, int64_t bytes);
} ldr_steps;

extern const ldr_steps ldr_portable_steps, ldr_avx2_steps, ldr_avx512_steps;
bool ldr_decode_by_tables(const ldr_copy *tile); /* needs AVX2 */

/* The steps that this processor can run, from the fastest to the portable ones, and a NULL. */
const ldr_steps *const *ldr_usable_steps(void);
bool ldr_copy_with(const ldr_steps *steps, const ldr_copy *whole);
bool ldr_encode_with(const ldr_encoding_steps *steps, const ldr_encoding_job *job);

/* Moves bits with any strides. */
void ldr_move_bits(const ldr_copy *tile);

/* The least fp32 magnitude that is not finite in that type. */
static inline uint32_t ldr_overflow_threshold(ldr_element type) {
    if (type == LDR_ELEMENT_F16)
        return 0x477ff000U;
    return type == LDR_ELEMENT_BF16 ? 0x7f7f8000U : LDR_F32_INFINITY;
}

/* Gives step(tile, update, from, to) with both types as constants, so that each pair of types
 * compiles to its own loop. */
#define LDR_BY_DESTINATION(step, tile, update, from)                                             \
    ((tile)->destination_type == LDR_ELEMENT_F16    ? step(tile, update, from, LDR_ELEMENT_F16)  \
     : (tile)->destination_type == LDR_ELEMENT_BF16 ? step(tile, update, from, LDR_ELEMENT_BF16) \
                                                    : step(tile, update, from, LDR_ELEMENT_F32))
#define LDR_BY_TYPES(step, tile, update)                            \
    ((tile)->source_type == LDR_ELEMENT_F16                         \
         ? LDR_BY_DESTINATION(step, tile, update, LDR_ELEMENT_F16)  \
     : (tile)->source_type == LDR_ELEMENT_BF16                      \
         ? LDR_BY_DESTINATION(step, tile, update, LDR_ELEMENT_BF16) \
         : LDR_BY_DESTINATION(step, tile, update, LDR_ELEMENT_F32))

#endif
