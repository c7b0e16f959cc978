/* What a file is, by its first bytes: names prove nothing, and blobs in a cache have none. */
#ifndef LDR_FORMATS_IDENTIFY_H
#define LDR_FORMATS_IDENTIFY_H

#include "host/storage/source.h"

enum { LDR_HEAD_BYTES = 512 };

typedef struct ldr_file_head {
    const ldr_source *source;
    size_t length;
    char bytes[LDR_HEAD_BYTES + 1]; /* zeros follow the file's */
} ldr_file_head;

/* Both fail for what a bad download leaves: nothing, zeros, a Git LFS pointer or a web page. */
ldr_status ldr_read_head(const ldr_source *source, ldr_file_head *head, ldr_error *error);
ldr_status ldr_check_download(const ldr_source *source, ldr_error *error);
bool ldr_is_lfs_pointer(const ldr_source *source);

/* For a file that no format recognises: fails, saying what it is instead, and what to do. */
ldr_status ldr_refuse_unknown(const ldr_file_head *head, ldr_error *error);

#endif
