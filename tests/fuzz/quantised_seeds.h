/* A tiny quantised model for each encoding. */
#ifndef TESTS_FUZZ_QUANTISED_SEEDS_H
#define TESTS_FUZZ_QUANTISED_SEEDS_H

#include <stdbool.h>

/* Writes their folders into the current one. False, with errno, if a write fails. */
bool write_quantised_seeds(void);

#endif
