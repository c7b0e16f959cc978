/* Exports of made-up tensors, which need no plugin and no planner. */
#ifndef TESTS_SUPPORT_EXPORT_JOB_H
#define TESTS_SUPPORT_EXPORT_JOB_H

#include "host/export/export.h"

/* Zeros are a whole, fused model in one file. */
typedef struct test_export {
    ldr_layout layout;
    int tp, pp, dp;
    bool one_rank;
    int rank;
    int seed; /* decides the bytes and the fingerprint */
    bool force, paddle;
    uint64_t max_shard_size;
    const char *source_folder;
    const char *source; /* a file that must be kept */
    int64_t long_rows;  /* the embedding's, if not 0 */
    ldr_progress_fn progress;
    void (*on_call)(bool inside); /* told when the writer is entered and left */
} test_export;

/* Errors go to test_error. */
ldr_status run_test_export(const char *out, test_export what);
#define EXPORT(out, ...) run_test_export((out), (test_export){__VA_ARGS__})

/* A checkpoint that stays open until the next call. */
ldr_status open_test_checkpoint(const char *path, const ldr_checkpoint **checkpoint);
/* A stored tensor's elements in row-major order, read one by one. The caller frees them. */
void *read_stored(const ldr_stored *tensor, size_t *size);
/* Asserts that every tensor has the bytes of the seed that the configuration names; gives that. */
int assert_one_seed(const ldr_checkpoint *checkpoint);
/* The names in a folder, hidden ones too, sorted and joined by spaces. */
const char *folder_listing(const char *path);

#endif
