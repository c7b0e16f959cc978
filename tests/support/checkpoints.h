/* Opens checkpoints for the readers' tests, and reads tensors through their pieces. */
#ifndef TESTS_SUPPORT_CHECKPOINTS_H
#define TESTS_SUPPORT_CHECKPOINTS_H

#include "host/formats/peft/adapter.h"
#include "tests/support/support.h"

/* What the last call opened, and the last warning that it gave, or "". */
extern ldr_files opened_files;
extern ldr_checkpoint opened;
extern ldr_adapter opened_adapter;
extern const char *last_warning;

/* Both close what was open, and fill test_error. */
ldr_status open_checkpoint(const char *path);
ldr_status open_adapter(const char *path);

/* Asserts that `opened` has it, in shard 0. */
const ldr_stored *stored_named(const char *name);
/* A float32 tensor in row-major order, until the next open. Asserts that the pieces tile it. */
const float *stored_values(const ldr_stored *tensor);
/* Asserts that the tensor holds first, first + 1, ... and has `count` elements. */
void assert_counts_up(const char *name, int first, int count);

#endif
