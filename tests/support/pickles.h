/* Writes pickles, torch.save files and ZeRO checkpoints, with no help from the library. */
#ifndef TESTS_SUPPORT_PICKLES_H
#define TESTS_SUPPORT_PICKLES_H

#include "host/base/list.h"

#include <stdint.h>

/* Zero it first, and free its items. Everything here aborts when memory runs out. */
typedef LDR_LIST(unsigned char) byte_buffer;

void put_bytes(byte_buffer *out, const void *bytes, size_t size);
void put_number(byte_buffer *out, uint64_t number, size_t width);
/* Opcodes from a string literal, which may hold NULs. */
#define PUT(out, literal) put_bytes((out), (literal), sizeof(literal) - 1)

/* Each appends the opcodes that push one value. */
void pickle_text(byte_buffer *out, const char *text);
void pickle_integer(byte_buffer *out, int64_t integer);
void pickle_integers(byte_buffer *out, const int64_t *integers, int count);

/* A view of a float32 storage. Element i of storage k holds 1000 k + i, unless it has `values`. */
typedef struct test_view {
    int storage, offset, ndim;
    int64_t shape[5], strides[5];
} test_view;

typedef struct test_storage {
    int64_t elements;
    const float *values;
} test_storage;

/* A torch.save file in the making. Zero it, then write the object's opcodes to `object`. */
typedef struct torch_writer {
    byte_buffer object;
    LDR_LIST(test_storage) storages;
} torch_writer;

/* Gives the storage's number. Its values are borrowed. */
int add_storage(torch_writer *writer, int64_t elements, const float *values);
void pickle_view(torch_writer *writer, test_view view);
/* A contiguous matrix, or a vector if `columns` is 0, in a storage of its own. */
void pickle_matrix(torch_writer *writer, int64_t rows, int64_t columns, const float *values);

enum {
    TORCH_LEGACY = 1 << 0,
    TORCH_ZIP64 = 1 << 1,
    TORCH_DEFLATED = 1 << 2,
    TORCH_NO_CRC = 1 << 3,
    TORCH_BIG_ENDIAN = 1 << 4, /* in what it claims */
    TORCH_SCRIPT = 1 << 5
};

/* Writes the file, in a folder that exists, and empties the writer. */
void save_torch(torch_writer *writer, const char *path, int flags);

/* A ZeRO step in a folder that exists. Its parameters are "a" [5, 7] and "b" [3] in one group and
 * "c" [2, 4] in another, the frozen "f" [7], "tied" as an alias of "a", and the buffer "u" [2].
 * Element i of each holds 100 times its letter's place in the alphabet (from 0), plus i. */
void save_zero(const char *folder, int stage, int ranks, int flags);

#endif
