/* A Mixtral whose tensors are many and tiny. */
#ifndef TESTS_BENCH_EXPERTS_H
#define TESTS_BENCH_EXPERTS_H

#include <stdbool.h>

/* Makes the folder, with a shard for each layer. False if a write fails. */
bool write_experts(const char *folder, int layers, int experts);

#endif
