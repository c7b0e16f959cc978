/* Writes quantised LLaMA-shaped models with random codes, packed as each format describes and with
 * no help from the library. Beside each goes its twin: the model in fp32 that it stands for. */
#ifndef TESTS_SUPPORT_QUANTISED_H
#define TESTS_SUPPORT_QUANTISED_H

#include "tests/support/model.h"

typedef enum test_encoding {
    FP8_TENSOR,
    FP8_BLOCK,
    FP8_BLOCK_E8M0,
    FP8_CHANNEL,
    INT8_ASYMMETRIC,
    PACKED_4,
    PACKED_4_ASYMMETRIC,
    PACKED_4_SHUFFLED,
    PACKED_8_CHANNEL,
    PACKED_2,
    NVFP4,
    GPTQ_4,
    GPTQ_4_SHUFFLED,
    GPTQ_8_V2,
    GPTQ_2_ONE_GROUP,
    AWQ,
    /* These are never cut within a matrix. */
    NF4,
    FP4_NESTED,
    TEST_ENCODINGS
} test_encoding;

/* Every encoding splits at tp 2 and pp 2. Groups and blocks are 32 long. */
#define QUANTISED_MODEL ((test_model){2, 96, 4, 2, 32, 192, 50, LDR_BF16, false, false, 1, 1})

/* Changes a tensor before it is written. It may set the name to NULL, to leave the tensor out. */
typedef void (*tensor_edit)(test_tensor *tensor);

/* Writes the folders "model" and "twin". `edit` may be NULL. */
void write_quantised(test_encoding encoding, const test_model *model, tensor_edit edit);
/* Sets a key of the model's quantization_config to a JSON value. */
void restate(const char *key, const char *json);

#endif
