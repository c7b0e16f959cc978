/* Small checkpoints of each family whose every value follows from its place in the model, and a
 * check of loaded weights against those values. Neither uses the planner. */
#ifndef TESTS_SUPPORT_FAMILIES_H
#define TESTS_SUPPORT_FAMILIES_H

#include <loader/loader.h>

typedef enum test_family {
    FAMILY_LLAMA,
    FAMILY_META,
    FAMILY_NEOX,
    FAMILY_CHATGLM2,
    FAMILY_CHATGLM2_PER_HEAD,
    FAMILY_COUNT
} test_family;

typedef struct family_model {
    test_family family;
    int layers, hidden, heads, kv_heads, head_dim, ffn, vocab;
    bool tied, biases;
} family_model;

/* Dimensions that the family allows, and that split at more than one tp. */
family_model random_family_model(uint64_t *random);
/* Writes it in bf16, and gives the path to open. */
const char *write_family_model(const char *folder, const family_model *model);
/* Asserts that the weights are exactly the model's fused layout, for every rank. */
void assert_fused(const ldr_weights *weights, const family_model *model, int tp, int pp);

#endif
