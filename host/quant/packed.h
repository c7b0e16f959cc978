/* A packed matrix: the stored tensors that together hold one quantised weight. */
#ifndef LDR_QUANT_PACKED_H
#define LDR_QUANT_PACKED_H

#include "host/formats/checkpoint.h"

/* As a grain: one stored element serves the whole axis. No packed matrix has a side this long. */
#define LDR_WHOLE_AXIS ((int64_t)INT32_MAX)

typedef enum ldr_component_kind {
    LDR_COMPONENT_VALUES,
    LDR_COMPONENT_SCALES,
    LDR_COMPONENT_ZEROS,
    LDR_COMPONENT_GROUPS,       /* each input's group */
    LDR_COMPONENT_LEVELS,       /* the 16 values that a nibble can mean */
    LDR_COMPONENT_OUTER_SCALES, /* scales of the scales */
    LDR_COMPONENT_SCALE_LEVELS, /* the 256 values that a scale's byte can mean */
    LDR_COMPONENT_SHAPE,        /* outputs and inputs, as two integers */
    LDR_COMPONENT_CARRIED       /* it goes with the matrix and is no part of its values */
} ldr_component_kind;

typedef struct ldr_grain {
    int64_t outputs, inputs;
} ldr_grain;

/* One of those tensors, which is contiguous. Each of its elements covers a grain of the matrix:
 *
 *     GPTQ, 4 bits, groups of 128    stored as       grain
 *       qweight                      [K/8, N]        1 output,  8 inputs
 *       scales                       [K/128, N]      1 output,  128 inputs
 *       qzeros                       [K/128, N/8]    8 outputs, 128 inputs
 *       g_idx                        [K]             all outputs, 1 input */
typedef struct ldr_component {
    ldr_component_kind kind;
    const ldr_stored *stored;
    /* Its name is the weight's, without so many dotted words at the end, and then the suffix. */
    int dropped_words;
    const char *suffix;
    ldr_grain grain;
    int output_axis, input_axis; /* of its shape; -1 if it has none */
} ldr_component;

typedef struct ldr_packed {
    const char *name;     /* the weight's, as an unquantised model has it */
    const char *encoding; /* for messages: "GPTQ" */
    ldr_codec codec;
    /* Sheets, as of stacked experts, follow each other: `outputs` counts those of them all. */
    int64_t sheets, outputs, inputs;
    bool transposed; /* the weight is [sheets, inputs, outputs] */
    bool shuffled;   /* the configuration says that a group's inputs need not be neighbours */
    bool e2m1;       /* a nibble is such a float */
    float zero;      /* the zero point if none is stored; added to one that is stored in a byte */
    uint32_t zero_word_offset; /* added to each word of packed zero points */
    /* bitsandbytes' blocks run on across the ends of rows, so its matrices are never cut. */
    struct {
        int64_t values, scales; /* to a scale, and to an outer scale; 0 for none */
        float offset;
    } flat;
    const ldr_component *components; /* the values first */
    size_t count;
} ldr_packed;

/* NULL if the matrix has none. */
const ldr_component *ldr_component_of(const ldr_packed *packed, ldr_component_kind kind);
/* The length of a name without so many dotted words at its end: "a.b.c" without one is "a.b.". */
size_t ldr_stem_length(const char *weight, int dropped_words);
/* The name that the component has beside a weight of that name. NULL when memory runs out. */
const char *ldr_component_name(ldr_arena *arena, const char *weight, int dropped_words,
                               const char *suffix);

/* Whether the component is stored with its inputs as rows. */
static inline bool ldr_component_transposed(const ldr_component *component) {
    return component->input_axis >= 0 && component->input_axis < component->output_axis;
}

/* How many elements of that grain cover so many outputs or inputs. */
static inline int64_t ldr_grains(int64_t count, int64_t grain) {
    return (count + grain - 1) / grain;
}

/* The whole component as a rectangle of grains, with the outputs as rows. For ggml's blocks, the
 * columns are bytes. */
ldr_piece ldr_component_piece(const ldr_packed *packed, const ldr_component *component);
/* The copy, with NULL pointers and no destination, that decodes a piece of the weight. */
ldr_copy ldr_packed_copy(const ldr_packed *packed, const ldr_piece *piece);

#endif
