/* Writes a LLaMA-shaped model of random weights, for the demo and the benchmarks. */
#include "host/base/error.h"
#include "tests/support/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int usage(void) {
    fputs("usage: make-model FOLDER [KEY=NUMBER]...\n"
          "keys: layers hidden heads kv_heads head_dim ffn vocab tied shards seed\n"
          "The default is 1.1 billion parameters in bf16 (2.2 GB).\n",
          stderr);
    return 2;
}

int main(int argc, char **argv) {
    test_model model = {22, 2048, 32, 4, 64, 5632, 32000, LDR_BF16, false, false, 1, 1};
    int64_t tied = 0, shards = 1, seed = 1;
    const struct {
        const char *prefix;
        int64_t *value;
    } keys[] = {
        {"layers=", &model.layers},     {"hidden=", &model.hidden},
        {"heads=", &model.heads},       {"kv_heads=", &model.kv_heads},
        {"head_dim=", &model.head_dim}, {"ffn=", &model.ffn},
        {"vocab=", &model.vocab},       {"tied=", &tied},
        {"shards=", &shards},           {"seed=", &seed},
    };
    if (argc < 2 || argv[1][0] == '-')
        return usage();
    for (int i = 2; i < argc; i++) {
        size_t key = 0;
        while (key < LDR_COUNT(keys) &&
               strncmp(argv[i], keys[key].prefix, strlen(keys[key].prefix)) != 0)
            key++;
        if (key == LDR_COUNT(keys))
            return usage();
        *keys[key].value = strtoll(argv[i] + strlen(keys[key].prefix), NULL, 10);
    }
    model.tied = tied != 0;
    model.shards = (int)shards;
    model.seed = (uint64_t)seed;
    if (!write_model(argv[1], &model)) {
        perror(argv[1]);
        return 1;
    }
    return 0;
}
