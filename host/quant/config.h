/* What a model's quantization_config, or an older side file, says of its packed weights. */
#ifndef LDR_QUANT_CONFIG_H
#define LDR_QUANT_CONFIG_H

#include "host/quant/packed.h"

typedef enum ldr_encoding {
    LDR_ENCODING_FP8,    /* E4M3, with scales by tensor, row or block */
    LDR_ENCODING_INT8,   /* compressed-tensors' unpacked integers */
    LDR_ENCODING_PACKED, /* compressed-tensors' pack-quantized */
    LDR_ENCODING_NVFP4,
    LDR_ENCODING_GPTQ,
    LDR_ENCODING_AWQ,
    LDR_ENCODING_BITSANDBYTES,
    LDR_ENCODING_MXFP4,
    LDR_ENCODING_COUNT
} ldr_encoding;

/* One way in which the configuration allows a weight to be packed. */
typedef struct ldr_scheme {
    ldr_encoding encoding;
    int bits;
    ldr_grain grain; /* of a scale */
    bool asymmetric; /* zero points must be stored */
    bool shuffled;
    bool zeros_less_one;
} ldr_scheme;

enum { LDR_MAX_SCHEMES = 32 };

typedef struct ldr_quantisation {
    const char *path; /* the file that says it; NULL if the model states no quantisation */
    json_t *stated;   /* as a quantization_config; owned */
    /* Which weight takes which is for the stored tensors to show: the lists of targets and of
     * skipped modules mix names, substrings, globs and regular expressions. */
    ldr_scheme schemes[LDR_MAX_SCHEMES];
    size_t count;
} ldr_quantisation;

/* Sets `path` and `stated`. Release `stated` after a failure too. */
ldr_status ldr_quantisation_find(const ldr_checkpoint *checkpoint, ldr_arena *arena,
                                 ldr_quantisation *quantisation, ldr_error *error);
/* Sets the schemes, and refuses by name what it does not know. */
ldr_status ldr_quantisation_parse(ldr_quantisation *quantisation, ldr_error *error);

/* A copy of a configuration that states `quantisation` and no other, or none for NULL. NULL when
 * memory runs out. */
json_t *ldr_config_quantised_as(const json_t *config, json_t *quantisation);

#endif
