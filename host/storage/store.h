/* A store is one kind of place that holds files. Private to storage/. */
#ifndef LDR_STORAGE_STORE_H
#define LDR_STORAGE_STORE_H

#include "host/storage/source.h"

typedef enum ldr_entry {
    LDR_ENTRY_NONE,
    LDR_ENTRY_DANGLING,
    LDR_ENTRY_FOLDER,
    LDR_ENTRY_OTHER /* a file, or something whose trouble the attempt to open it will explain */
} ldr_entry;

/* ldr_files has checked a path with `permit` before it lists or opens it. */
typedef struct ldr_store {
    ldr_status (*permit)(const ldr_files *files, const char *path, ldr_error *error);
    ldr_entry (*find)(ldr_files *files, const char *path);
    /* Adds every name in folder->path, in any order, as strings that last as long as `files`. */
    ldr_status (*list)(ldr_files *files, ldr_folder *folder, ldr_error *error);
    /* Fills in the size, identity, request cost and handle. */
    ldr_status (*open)(ldr_files *files, ldr_source *source, ldr_error *error);
    /* The range lies inside the source. Any number of threads may read at once. */
    ldr_status (*read)(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                       ldr_error *error);
    ldr_status (*check_unchanged)(const ldr_source *source, ldr_error *error);
    void (*close)(const ldr_source *source);
} ldr_store;

extern const ldr_store ldr_local_store, ldr_remote_store;

/* A read of its own from a local file costs about as much as copying this many bytes. */
enum { LDR_LOCAL_READ_COST = 1024 };

/* For a set beside `files`; it may be NULL. */
struct ldr_remote *ldr_remote_to_share(const ldr_files *files);
void ldr_remote_close(ldr_files *files);
/* The descriptor of a remote source's copy on disk; else -1. */
int ldr_remote_descriptor(const ldr_source *source);

/* LDR_ERROR_DENIED, with the roots in the message. */
ldr_status ldr_files_deny(const ldr_files *files, const char *path, ldr_error *error);

#endif
