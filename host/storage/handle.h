/* What stands behind a local file. Private to storage/. */
#ifndef LDR_STORAGE_HANDLE_H
#define LDR_STORAGE_HANDLE_H

#include "host/storage/store.h"

/* The descriptor of a source that is on disk; else -1. */
int ldr_source_descriptor(const ldr_source *source);

/* A name under /proc that leads to an open file, wherever its own name now leads. */
typedef struct ldr_descriptor_path {
    char text[32];
} ldr_descriptor_path;

ldr_descriptor_path ldr_descriptor_path_of(int descriptor);

ldr_status ldr_local_permit(const ldr_files *files, const char *path, ldr_error *error);
/* LDR_ERROR_DENIED if there are roots and the open file, named `path`, lies outside them. */
ldr_status ldr_files_permit_opened(const ldr_files *files, int descriptor, const char *path,
                                   ldr_error *error);

/* Reads from `offset` until at least `needed` of `length` bytes are in. Gives 0, a positive errno,
 * or LDR_END_OF_FILE. */
enum { LDR_END_OF_FILE = -1 };
int ldr_read_fully(int descriptor, uint64_t offset, char *buffer, size_t needed, size_t length);
/* Puts a failure of ldr_read_fully into words. */
ldr_status ldr_read_failure(const ldr_source *source, uint64_t offset, int failure,
                            ldr_error *error);

#endif
