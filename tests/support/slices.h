/* Random slices of tensors in every kind of storage, checked against a plain loop. */
#ifndef TESTS_SUPPORT_SLICES_H
#define TESTS_SUPPORT_SLICES_H

#include <loader/loader.h>

/* Writes a checkpoint in the current folder, and gives its path. By number, its tensors are plain,
 * strided, or in pieces. */
enum { SLICED_CHECKPOINTS = 3 };
const char *write_sliced_checkpoint(int number);

/* Takes many random slices of `tensors` into memory on `device`, and asserts that they and the
 * bytes around them are those that the plain loop takes from `expected`. */
void assert_random_slices(const ldr_tensors *tensors, const ldr_weights *expected, int device,
                          bool casts);

#endif
