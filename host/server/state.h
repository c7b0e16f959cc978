/* What the server holds. Only the loop's thread changes it. A job reads the policy, which never
 * changes, and the fields of its owner that are marked as its own. */
#ifndef LDR_SERVER_STATE_H
#define LDR_SERVER_STATE_H

#include "host/server/job.h"
#include "host/server/placement.h"
#include "host/server/settings.h"

#include <stdatomic.h>
#include <sys/queue.h>

typedef struct server_state server_state;

typedef enum resident_state {
    RESIDENT_QUEUED,   /* waits for its turn to be placed */
    RESIDENT_PLACING,  /* one at a time, so that no two count on the same room */
    RESIDENT_ADMITTED, /* has its room, and waits until evicted models have left it */
    RESIDENT_LOADING,
    RESIDENT_READY,
    RESIDENT_FREEING
} resident_state;

/* One load, which all requests with its key share. */
typedef struct resident {
    TAILQ_ENTRY(resident) link;
    server_state *server;
    uint64_t id;
    resident_state state;
    recipe recipe;
    size_t waiters, clients;
    uint64_t last_used;    /* by the server's `clock` */
    unsigned placements;   /* how often it has been placed */
    bool waits_for_others; /* it did not fit while other loads were under way */
    footprint memory;      /* from its admission */
    atomic_bool cancelled;
    _Atomic uint64_t done, total;

    /* The job's own */
    job job;
    placement placement;
    ldr_weights *weights;
    json_t *report, *tensors;
    ldr_error error;
} resident;

enum { MAX_NAME_BYTES = 200 };

/* A name in /v1/models. Several may stand for one load. */
typedef struct entry {
    TAILQ_ENTRY(entry) link;
    char name[MAX_NAME_BYTES + 1];
    resident *resident; /* NULL until a request for the name succeeds */
    bool automatic;     /* made for a client that attached to a model with no name */
    bool pinned;
    size_t pending;    /* requests under way */
    uint64_t bound_at; /* when the request that it follows arrived */
    json_t *warnings;
    json_t *failure; /* of the last request, if no one waited to be told */
} entry;

typedef struct request request;
/* Called once, on the loop, just before the request is freed. `error` is NULL on success, and the
 * request's resident is then ready. */
typedef void (*request_done_fn)(void *owner, const request *finished, const ldr_error *error);

/* A wish for a model, from a PUT, a preload or a client that attaches. */
struct request {
    TAILQ_ENTRY(request) link;
    server_state *server;
    entry *entry; /* NULL for a client that attaches */
    bool pinned;
    uint64_t arrived_at;
    request_done_fn done;
    void *owner; /* NULL if no one waits */
    bool abandoned;
    unsigned reopenings;
    bool needs_own_kind; /* it shares only a load that treats overflow as it does */
    bool started_load;
    resident *resident;

    /* The job's own */
    job job;
    json_t *body;
    recipe recipe;
    json_t *warnings;
    ldr_error error;
};

typedef struct server_counters {
    uint64_t loads, failed_loads, cancelled_loads, refusals, evictions, attaches, bytes_read;
    double load_seconds;
} server_counters;

struct server_state {
    uv_loop_t loop;
    server_settings settings;
    server_policy policy;
    TAILQ_HEAD(, resident) residents;
    TAILQ_HEAD(, entry) entries;
    TAILQ_HEAD(, request) requests;
    TAILQ_HEAD(, lease) leases;
    footprint released; /* all that was ever freed */
    uint64_t clock;     /* counts events, to order them */
    uint64_t last_id;
    server_counters counters;
    bool stopping;
};

/* Writes one line to stderr, whatever the names in it hold. */
void server_log(const char *format, ...) LDR_PRINTF(1);

#endif
