/* What a caller does so that files behind URLs are read well. Each call takes local files too, and
 * then does nothing or the plain thing. */
#ifndef LDR_STORAGE_NETWORK_H
#define LDR_STORAGE_NETWORK_H

#include "host/base/progress.h"
#include "host/storage/source.h"

/* For a path that the user named. Of a URL it keeps the credentials and fixes the hub's commit, and
 * gives the path to go on with, which lasts as long as `files`. That path need not exist. */
ldr_status ldr_files_locate(ldr_files *files, const char *path, const ldr_warnings *warnings,
                            const char **located, ldr_error *error);

/* How many bytes at the front of a file are its header, going by the first `length`. */
typedef uint64_t ldr_header_length_fn(const unsigned char *front, size_t length);
/* Fetches the headers of files that are about to be opened, all at once. A NULL path is skipped. */
ldr_status ldr_files_open_ahead(ldr_files *files, const char *const *paths, size_t count,
                                ldr_header_length_fn *header_length, ldr_error *error);
/* The same for records of `length` bytes that lie all over one file. */
ldr_status ldr_source_read_ahead(const ldr_source *source, const uint64_t *offsets, size_t count,
                                 size_t length, ldr_error *error);
/* Closes idle connections and drops what was fetched ahead. Every public call ends with it, so that
 * a process may fork between calls. */
void ldr_files_rest(const ldr_files *files);

typedef struct ldr_traffic {
    uint64_t requests, retries, bytes;
} ldr_traffic;

/* Since the first URL was used. False if none was. */
bool ldr_files_traffic(const ldr_files *files, ldr_traffic *traffic);

/* Call it before reading in bulk. It downloads the files that go in the hub's cache, or whose
 * server cannot be read from in parts, and adds their sizes to the progress's total. */
ldr_status ldr_sources_prepare(const ldr_source *const *sources, size_t count,
                               ldr_progress *progress, ldr_error *error);
/* Whether its reads go over the network. */
bool ldr_source_is_remote(const ldr_source *source);
/* ldr_source_check_unchanged for each, with the requests all at once. */
ldr_status ldr_sources_check_unchanged(const ldr_source *const *sources, size_t count,
                                       ldr_progress *progress, ldr_error *error);

/* One thread's reads, of which those that rise through a file share a request. Start it zeroed. */
typedef struct ldr_reader {
    uint64_t until;          /* how far the reads that follow will go in the same file */
    ldr_progress *progress;  /* polled while it waits; may be NULL */
    struct ldr_stream *open; /* private to storage/ */
} ldr_reader;

ldr_status ldr_reader_read(ldr_reader *reader, const ldr_source *source, uint64_t offset,
                           void *buffer, size_t length, ldr_error *error);
void ldr_reader_close(ldr_reader *reader);

#endif
