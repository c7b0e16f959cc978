/* Writes safetensors files and LLaMA-shaped models, with no help from the library. */
#ifndef TESTS_SUPPORT_MODEL_H
#define TESTS_SUPPORT_MODEL_H

#include "host/base/dtype.h"

#include <stddef.h>

typedef struct test_tensor {
    const char *name;
    ldr_dtype dtype;
    int ndim;
    int64_t shape[4];
    const void *data; /* NULL for finite floats near zero that follow from the seed and the name */
} test_tensor;

/* Streams the file, so it may be larger than memory. False, with errno, if a write fails. */
bool write_safetensors(const char *path, const test_tensor *tensors, size_t count, uint64_t seed);

typedef struct test_model {
    int64_t layers, hidden, heads, kv_heads, head_dim, ffn, vocab;
    ldr_dtype dtype; /* F16, BF16 or F32 */
    bool tied, biases;
    int shards; /* above 1: that many files and an index */
    uint64_t seed;
} test_model;

/* Small, with sizes that expose index errors. It splits at tp 2, 4 and 8, and at pp 2 and 3. */
#define SMALL_MODEL ((test_model){3, 40, 8, 2, 8, 72, 101, LDR_BF16, false, false, 1, 1})

/* Writes a Hugging Face folder, whose parent must exist. */
bool write_model(const char *folder, const test_model *model);
/* Its config.json alone. */
bool write_model_config(const char *folder, const test_model *model);

#endif
