/* What a file is, by its first bytes: names prove nothing, and blobs in a cache have none. */
#ifndef LDR_FORMATS_IDENTIFY_H
#define LDR_FORMATS_IDENTIFY_H

#include "host/storage/source.h"

typedef enum ldr_content {
    LDR_CONTENT_SAFETENSORS,
    LDR_CONTENT_ZIP,
    LDR_CONTENT_PICKLE
} ldr_content;

/* Anything else is an error that says what the file is instead, and what to do. */
ldr_status ldr_identify(const ldr_source *source, ldr_content *content, ldr_error *error);
/* Fails only for what a bad download leaves: nothing, zeros, a Git LFS pointer or a web page. */
ldr_status ldr_check_download(const ldr_source *source, ldr_error *error);

#endif
