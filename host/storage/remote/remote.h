/* What the files of this folder share.
 *
 *     store.c     the store: finds, lists and opens          tree.c    sites and their nodes
 *     read.c      headers, streams and version checks        copy.c    whole files on disk
 *     fetch.c     redirects and retries                      attempt.c one request and its reply
 *     guess.c     folders that cannot be listed              client.c  libcurl on a loop
 *     web.c  hub.c  s3.c    services: they only supply URLs, headers and listings
 *
 * One thread finds and opens. Any number may then read. */
#ifndef LDR_STORAGE_REMOTE_REMOTE_H
#define LDR_STORAGE_REMOTE_REMOTE_H

#include "host/base/map.h"
#include "host/base/progress.h"
#include "host/storage/remote/client.h"
#include "host/storage/remote/reply.h"
#include "host/storage/remote/settings.h"
#include "host/storage/store.h"

#include <stdatomic.h>

enum { LDR_HEADERS_AT_ONCE = 32 };

typedef struct ldr_site ldr_site;
typedef struct ldr_fetch ldr_fetch;

/* Bytes of a file that were fetched before they were read. */
typedef struct ldr_held {
    uint64_t offset, length;
    char *bytes;
} ldr_held;

/* Bytes of a file that were read, to compare with its copy. */
typedef struct ldr_seen {
    uint64_t offset, length, hash;
} ldr_seen;

/* A file or a folder of a site. */
typedef struct ldr_node {
    ldr_site *site;
    const char *path, *key, *name;
    struct ldr_node *parent, *first_child, *next_sibling;
    bool is_file, is_folder; /* neither, until it is found */
    bool listed, guessed;    /* its children are all known; or those with the usual names are */
    int absent_code;         /* the status with which the server denied having such a file */
    const char *failure;     /* why it is not known whether it exists */
    ldr_status failure_status;

    /* A listing may give the size and the digest. The first reply, to a probe, gives the rest. */
    uint64_t size;
    const char *digest; /* in hexadecimal: SHA-256, or Git's SHA-1 */
    bool probed, ignores_ranges, is_page;
    ldr_validators validators;

    atomic_int descriptor; /* of a whole copy on disk; else -1 */

    /* Under the remote's lock. */
    char *location; /* where its URL last redirected to */
    LDR_LIST(ldr_held) extents;
    size_t latest_extent;
    LDR_LIST(ldr_seen) seen;
} ldr_node;

/* What a service adds to a request. The strings lie in the arena, or outlast it. */
typedef struct ldr_address {
    ldr_arena arena;
    const char *url;
    const char *headers[2];
    const char *user, *password;
    const char *signature; /* for CURLOPT_AWS_SIGV4 */
    unsigned generation;   /* the service's own, to tell in `recover` what the request used */
} ldr_address;

/* Only `address` is required. */
typedef struct ldr_service {
    bool immutable; /* one reply never mixes two versions of a file */
    bool pinned;    /* and a path never leads to another version */
    /* Sets the site's state, and perhaps its base. */
    ldr_status (*connect)(ldr_site *site, const ldr_warnings *warnings, ldr_error *error);
    void (*disconnect)(ldr_site *site);
    /* For a file, or else for a document as the service itself named it. False without memory. */
    bool (*address)(ldr_site *site, const ldr_node *file, const char *document,
                    ldr_address *request);
    /* Adds the folder's children and marks it listed, or leaves it to be guessed. */
    ldr_status (*list)(ldr_node *folder, ldr_error *error);
    /* Sees each refusal, and may set its reason. True if the request may now succeed. */
    bool (*recover)(ldr_site *site, const ldr_address *request, ldr_reply *reply, const char *body,
                    ldr_progress *progress);
    /* Appends the cause and the remedy of a refusal, and gives its status. */
    ldr_status (*explain)(const ldr_site *site, const ldr_reply *reply, ldr_error *error);
} ldr_service;

extern const ldr_service ldr_web_service, ldr_hub_service, ldr_s3_service;

/* One repository at one commit, one bucket, or one web server. */
struct ldr_site {
    struct ldr_remote *remote;
    const ldr_service *service;
    int number;
    ldr_url named;    /* the URL by which it was first reached */
    const char *base; /* what its nodes' paths start with */
    void *state;      /* the service's */
    const char *ca_file;
    atomic_bool needs_ca_file; /* the folder of authorities did not do */
    double timeout;            /* seconds of silence that end a request */
    atomic_bool answered;      /* some request got a reply */
    atomic_bool old;           /* that was of HTTP/1.0 */

    /* Of a repository only. */
    const char *revision, *commit;
    const char *cache; /* its folder in the hub's cache */
    bool offline;      /* that folder is all there is */
};

/* All that one ldr_files knows of URLs. */
typedef struct ldr_remote {
    const ldr_files *files;
    ldr_arena arena;
    LDR_LIST(ldr_site *) sites;
    LDR_LIST(ldr_node *) nodes;
    ldr_map by_key; /* with the site's number */
    int sites_tried;
    atomic_bool opening;         /* until its first rest */
    atomic_bool json_is_current; /* it was still there after the weights' files were opened */
    atomic_uint_fast64_t requests, retries, received;

    uv_mutex_t lock; /* for all below */
    ldr_client *idle_clients;
    uint64_t extent_bytes;
    const ldr_node *ahead_in; /* the file that `ahead` is of */
    ldr_held ahead;
} ldr_remote;

/* ---- tree.c ---- */

/* The node of a URL, which may not exist. It connects to the site if need be. `warnings` is given
 * only for a URL that the user named. */
ldr_status ldr_node_at(ldr_files *files, const char *path, const ldr_warnings *warnings,
                       ldr_node **node, ldr_error *error);
/* The same for a key, and for a plain name in a folder. NULL when memory runs out. */
ldr_node *ldr_node_of(ldr_site *site, const char *key);
ldr_node *ldr_node_child(ldr_node *folder, const char *name);
/* Marks it as a file or a folder, and those above it as folders. */
void ldr_node_found(ldr_node *node, bool is_file);
/* Whether nothing would show that the file has changed. */
bool ldr_node_is_unversioned(const ldr_node *file);

ldr_status ldr_remote_permit(const ldr_files *files, const char *path, ldr_error *error);

/* ---- guess.c ---- */

ldr_status ldr_guess_children(ldr_node *folder, ldr_error *error);

/* ---- read.c ---- */

/* Asks for the first bytes of each file that nothing is known of yet, all at once. With `once`, a
 * request that fails is not retried and leaves its file unknown. `page`, if not NULL, is a document
 * to fetch meanwhile. */
ldr_status ldr_probe(ldr_node *const *files, size_t count, bool once, ldr_fetch *page,
                     ldr_error *error);
/* Fetches the extents, whose bytes are NULL, and keeps them for the reads to come. */
ldr_status ldr_fetch_extents(ldr_node *const *files, const ldr_held *extents, size_t count,
                             ldr_error *error);
ldr_status ldr_remote_read(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                           ldr_error *error);

/* ---- copy.c ---- */

/* Gives the file a descriptor if the hub's cache holds it. */
ldr_status ldr_copy_find(ldr_node *file, ldr_error *error);
/* Whether its copy belongs in that cache. */
bool ldr_copy_is_cached(const ldr_node *file);
/* Whether the file is to be read from a copy that it does not have yet. */
bool ldr_copy_wanted(const ldr_node *file);
/* Makes that copy, and adds the file's size to the progress. */
ldr_status ldr_copy_make(ldr_node *file, ldr_progress *progress, ldr_error *error);

#endif
