/* A fetch gets a range of a file, or a whole document, in as many requests as that takes: it
 * follows redirects, and after a failure that may pass it goes on from where it stopped. */
#ifndef LDR_STORAGE_REMOTE_FETCH_H
#define LDR_STORAGE_REMOTE_FETCH_H

#include "host/storage/remote/remote.h"

/* A request for a file asks for all up to `end`, and fills one window of that at a time. The next
 * window starts at or after this one's `stop`. What arrives before it is opened waits in `body`.
 *
 *         next        stop                      end
 *      ----|===========|--------|================|----
 *           this window  skipped  a later window
 *
 * Zero it, and set the site and either a file with its window, or a document. */
struct ldr_fetch {
    ldr_site *site;
    ldr_node *file;
    uint64_t next, stop, end;
    char *buffer; /* where byte `next` goes */
    const char *document;
    const char *form;    /* if not NULL, it is posted */
    ldr_reply *reply;    /* if not NULL, it receives the last reply's headers */
    ldr_characters body; /* it receives a document, and then a NUL */
    bool probe;          /* it finds out whether the file exists, and what it is */
    bool once;           /* a failure is not retried, and only leaves the fetch `given_up` */
    bool hurried;        /* it waits no longer when the server asks it to */
    bool unbroken;       /* all must come in one reply */
    bool given_up;

    /* The fetch's own. */
    bool finished, started_body;
    struct ldr_attempt *attempt;
    uint64_t body_offset; /* in the file */
    char *redirect;       /* where the next request goes */
    uint64_t resume_at;
    int patience_used, attempts, redirects, renewals;
};

/* Runs until each fetch has its window or document, or one fails. It polls `progress`, which may be
 * NULL. End the fetches afterwards, whatever happened. */
ldr_status ldr_fetch_all(ldr_fetch *fetches, size_t count, size_t at_once, ldr_progress *progress,
                         ldr_error *error);
void ldr_fetch_end(ldr_fetch *fetch);

/* For a request with several windows: borrow a client, open each window in turn, end the fetch and
 * give the client back. */
ldr_status ldr_client_borrow(ldr_remote *remote, ldr_client **client, ldr_error *error);
ldr_status ldr_fetch_window(ldr_client *client, ldr_fetch *fetch, uint64_t offset, void *buffer,
                            size_t length, ldr_progress *progress, ldr_error *error);
void ldr_client_return(ldr_remote *remote, ldr_client *client);

/* Copies into the window what it wants of these bytes, which lie at `offset` in the file. */
void ldr_fetch_deliver(ldr_fetch *fetch, uint64_t offset, const char *bytes, size_t length);

ldr_status ldr_changed(const ldr_node *file, ldr_error *error);
/* Puts a server's refusal of a file or a site into words. */
ldr_status ldr_refusal(const ldr_site *site, const char *path, const ldr_reply *reply,
                       ldr_error *error);

#endif
