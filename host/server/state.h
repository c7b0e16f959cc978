/* What the server holds. Only the loop's thread changes it. A job uses the policy and the memo,
 * which guard themselves, and the fields of its owner that are marked as its own. */
#ifndef LDR_SERVER_STATE_H
#define LDR_SERVER_STATE_H

#include "host/server/job.h"
#include "host/server/memo.h"
#include "host/server/placement.h"
#include "host/server/settings.h"

#include <stdatomic.h>
#include <sys/queue.h>

typedef struct server_state server_state;

/* A stalled job gives up its turn, so that storage which hangs under one model holds up no other.
 * It keeps its thread, and so there are limits: for one path, and for all. */
enum { OPEN_STALL_SECONDS = 2, LOAD_STALL_SECONDS = 5, MAX_JOBS_PER_PATH = 4, MAX_STALLED = 32 };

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
    recipe recipe;     /* of that request; empty for an automatic name */
    json_t *warnings;
    json_t *failure; /* of the last request, if no one waited to be told */
} entry;

typedef struct request request;
/* Called once, on the loop, just before the request is freed. `error` is NULL on success, and the
 * request's resident is then ready. */
typedef void (*request_done_fn)(void *owner, const request *finished, const ldr_error *error);

/* A wish for a model, from a PUT, a preload or a client that attaches. */
struct request {
    TAILQ_ENTRY(request) link, opening_link;
    server_state *server;
    entry *entry;            /* NULL for a client that attaches */
    const char *wanted_name; /* in the body of a client that attaches by name; else NULL */
    bool queued;             /* it waits for its turn to open, or for that name to be ready */
    bool pinned;
    uint64_t arrived_at;
    request_done_fn done;
    void *owner; /* NULL if no one waits */
    bool abandoned;
    unsigned reopenings;
    bool needs_own_kind;  /* it shares only a load that treats overflow as it does */
    bool needs_own_dtype; /* and only one with the dtype option that it has */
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
    uint64_t opens, spared_opens, failed_opens;
    double load_seconds;
} server_counters;

struct server_state {
    uv_loop_t loop;
    server_settings settings;
    server_policy policy;
    memo memo;
    TAILQ_HEAD(, resident) residents;
    TAILQ_HEAD(, entry) entries;
    TAILQ_HEAD(, request) requests;
    TAILQ_HEAD(, request) openings; /* those with a job running, abandoned ones too */
    TAILQ_HEAD(, lease) leases;
    uv_timer_t pulse;   /* starts what is queued, and looks for what has stalled */
    json_t *unready;    /* as keys, the preloads that have not yet been ready */
    footprint released; /* all that was ever freed */
    uint64_t clock;     /* counts events, to order them */
    uint64_t last_id;
    server_counters counters;
    bool stopping;
};

/* Has the loop look at the queues as soon as it is free. */
void server_wake(server_state *server);

/* Writes the time and one line to stderr, whatever the names in it hold. */
void server_log(const char *format, ...) LDR_PRINTF(1);

#endif
