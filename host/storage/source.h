/* Sources of byte ranges. Every file of a model is found and opened through one ldr_files, which
 * picks the store by the path, owns the sources and confines them to the permitted roots. */
#ifndef LDR_STORAGE_SOURCE_H
#define LDR_STORAGE_SOURCE_H

#include "host/base/list.h"
#include "host/storage/digest.h"
#include "host/storage/path.h"

/* Which file this is, and whether it has changed. */
typedef struct ldr_file_identity {
    uint64_t device, inode, size;
    int64_t modified_ns;
    int64_t changed_ns; /* of a local file's inode, which no program can set back; else 0 */
} ldr_file_identity;

typedef struct ldr_source {
    const char *path; /* as it was named, with links unresolved */
    uint64_t size;
    uint32_t number; /* its position in ldr_files */
    bool is_spool;   /* a passing copy of bytes that were counted and checked as they were read */
    ldr_file_identity identity;
    uint64_t version;          /* of a file behind a URL, wherever it is opened; 0 if it has none */
    uint64_t request_cost;     /* a read of its own takes about as long as this many bytes more */
    const ldr_digest *digests; /* every pipeline that reads the source checks these */
    size_t digest_count;
    char sha256[65]; /* the whole file's, in lower-case hexadecimal, if its store knows; else "" */
    const struct ldr_store *store; /* these two are private to storage/ */
    void *handle;
} ldr_source;

/* Zero it, and perhaps set the roots and `cache`. It must not move once it is used. */
typedef struct ldr_files {
    const char *const *roots; /* if any, a file must lie under one once its links are resolved */
    size_t root_count;
    struct ldr_stamp *stamp; /* if any, it gets each path before that is looked at */
    bool cache;              /* files that are read from the hub go in its cache */
    /* What to ask for in a folder that cannot be listed, up to a NULL. A run of # stands for the
     * numbers from 0 up, with that many digits. */
    const char *const *usual_names;
    struct ldr_progress *progress; /* if any, it can cancel the requests that find and open */
    LDR_LIST(ldr_source *) sources;
    const struct ldr_files *parent; /* these are private to storage/ */
    struct ldr_remote *remote;
    const struct ldr_pin *pins, *borrowed_pins; /* the latest first */
    ldr_arena arena;
} ldr_files;

typedef struct ldr_folder {
    const char *path;
    LDR_LIST(const char *) names; /* sorted; dangling links too */
} ldr_folder;

/* An empty set that reaches what `files` reaches, in the same versions. Close it first. */
ldr_files ldr_files_beside(const ldr_files *files);

/* True for a dangling link too, and where a failure hides the answer: opening it then says why. */
bool ldr_files_exists(ldr_files *files, const char *path);
bool ldr_files_is_folder(ldr_files *files, const char *path);
bool ldr_files_is_dangling(ldr_files *files, const char *path);
/* The names that do not start with a dot. The strings last as long as `files`. Free
 * folder->names.items after a failure too. */
ldr_status ldr_files_list(ldr_files *files, const char *path, ldr_folder *folder, ldr_error *error);
/* The same for the names that do. */
ldr_status ldr_files_list_hidden(ldr_files *files, const char *path, ldr_folder *folder,
                                 ldr_error *error);
bool ldr_folder_has(const ldr_folder *folder, const char *name);

/* LDR_ERROR_DENIED if there are roots and `path`, which need not exist, leads outside them. */
ldr_status ldr_files_permit(const ldr_files *files, const char *path, ldr_error *error);
/* Opens a regular file; it names a missing file or a dangling link as such (NOT_FOUND). */
ldr_status ldr_files_open(ldr_files *files, const char *path, ldr_source **source,
                          ldr_error *error);
/* A source over a copy of `bytes`, for data that a file holds only in encoded form. */
ldr_status ldr_files_add_memory(ldr_files *files, const char *name, const void *bytes, size_t size,
                                ldr_source **source, ldr_error *error);
/* The same without a copy: the bytes must outlast `files`. */
ldr_status ldr_files_borrow_memory(ldr_files *files, const char *name, const void *bytes,
                                   size_t size, ldr_source **source, ldr_error *error);
/* Gives the digests to their sources, which are among `files` and have none yet. Those of one
 * source stand together. */
ldr_status ldr_files_add_digests(ldr_files *files, const ldr_digest *digests, size_t count,
                                 ldr_error *error);
void ldr_files_close(ldr_files *files);

/* Fails, as a truncated file, unless the source holds that range. */
ldr_status ldr_source_check_range(const ldr_source *source, uint64_t offset, uint64_t length,
                                  ldr_error *error);
/* Fails if the file has been written to since it was opened. */
ldr_status ldr_source_check_unchanged(const ldr_source *source, ldr_error *error);
/* Warns of a local file that looks like a download in progress. */
void ldr_source_warn_if_unfinished(const ldr_source *source, const ldr_warnings *warnings);

/* Reads exactly `length` bytes, through the page cache, on the calling thread. */
ldr_status ldr_source_read(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                           ldr_error *error);
/* Reads a file of at most `limit` bytes whole and adds a NUL. The caller frees *text. */
ldr_status ldr_source_read_all(const ldr_source *source, uint64_t limit, char **text,
                               ldr_error *error);

#endif
