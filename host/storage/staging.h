/* The files of an export while they are written: without a name where the file system allows it,
 * so that a killed process leaves nothing, and otherwise in a hidden work folder. */
#ifndef LDR_STORAGE_STAGING_H
#define LDR_STORAGE_STAGING_H

#include "host/base/arena.h"
#include "host/base/list.h"

typedef struct ldr_staged {
    const char *name, *path; /* where it will be */
    const char *staged_path; /* where it is in the work folder; NULL while it has no name */
    uint64_t size;
    int descriptor; /* -1 once it has a name */
} ldr_staged;

/* Zero it and set the folder. */
typedef struct ldr_staging {
    const char *folder;
    LDR_LIST(ldr_staged) files;
    ldr_arena arena;
    /* The work folder, and in it one for the new files and one for those that they replace. */
    const char *work, *new_folder, *old_folder;
    int work_lock;                  /* held while there is a work folder */
    LDR_LIST(const char *) created; /* folders that did not exist, outermost first */
} ldr_staging;

/* Declares a file, as the last of `files`. They are published in this order. A NULL name is out
 * of memory; any other must outlive the staging. */
ldr_status ldr_staging_add(ldr_staging *staging, const char *name, uint64_t size, ldr_error *error);
/* Creates the folder and the declared files, and reserves their space. */
ldr_status ldr_staging_create(ldr_staging *staging, ldr_error *error);
ldr_status ldr_staging_write(const ldr_staging *staging, size_t file, uint64_t offset,
                             const void *bytes, size_t size, ldr_error *error);
/* Waits until one file is on the disk. */
ldr_status ldr_staging_flush(const ldr_staging *staging, size_t file, ldr_error *error);
/* Gives every file its name in new_folder. */
ldr_status ldr_staging_name_all(ldr_staging *staging, ldr_error *error);
/* Removes whatever was not published, with the folders that were created for it. */
void ldr_staging_close(ldr_staging *staging);

/* A descriptor to close, or -1. */
int ldr_folder_open(const char *path);
/* Takes turns with this machine's other exports into that folder, where the file system has
 * locks. Gives a descriptor to close, or -1 if the folder cannot be opened. */
int ldr_folder_lock(const char *folder);
/* Waits until the folder's names are on the disk. If it fails, errno says why. */
bool ldr_folder_flush(int folder);
/* If it fails, errno says why. */
bool ldr_write_all(int descriptor, uint64_t offset, const char *bytes, size_t size);
/* Fails with errno as the reason that `path` could not be written. */
ldr_status ldr_write_failure(const char *path, ldr_error *error);

#endif
