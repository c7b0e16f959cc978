/* libmicrohttpd on the libuv loop: it gathers whole requests, and lets a route answer later. */
#ifndef LDR_SERVER_HTTP_H
#define LDR_SERVER_HTTP_H

#include "host/base/list.h"
#include "host/server/state.h"

#include <microhttpd.h>

typedef struct exchange exchange;
typedef void (*route_fn)(exchange *call);

typedef struct http_service {
    server_state *server;
    route_fn route;
    const struct http_service *api; /* the service on the Unix socket */
    struct MHD_Daemon *daemon;
    uv_poll_t watcher;
    uv_timer_t timer;
    uv_idle_t again;
    LIST_HEAD(, peer) peers;
    size_t connections; /* all, the upgraded ones too */
    size_t upgrades;
    size_t owed; /* exchanges that a route or a lease has not let go of */
    bool draining;
} http_service;

/* One request and its answer. */
struct exchange {
    http_service *service;
    struct MHD_Connection *connection;
    const char *method, *path;
    LDR_LIST(char) body;
    size_t received;
    json_t *json; /* the body, once parsed */
    bool routed, suspended, upgrading;
    int protocol; /* of a client that attaches */
    unsigned status;
    struct MHD_Response *response;
    struct MHD_UpgradeResponseHandle *upgrade;

    /* For a route that has to block */
    job job;
    ldr_info *report;
    ldr_error error;
};

/* Takes over the listening socket, even on failure. Set the first three fields before. */
ldr_status http_start(http_service *service, int listener, ldr_error *error);
/* Accepts no more connections, and closes once every answer that is owed has been given. */
void http_stop(http_service *service);

/* Closes the connections that have taken too long over a request or an answer, however steadily. */
void http_drop_slow_clients(http_service *service);

/* A route calls one of these once, at once or later. The first two take over the body. */
void http_reply(exchange *call, unsigned status, const char *type, char *body, size_t size);
void http_reply_json(exchange *call, unsigned status, json_t *body);
/* A status of 0 picks the one that fits the error. */
void http_reply_error(exchange *call, unsigned status, const ldr_error *error);
/* Hands the connection to a lease, with `call->json` as its request. Only at once. */
void http_reply_upgrade(exchange *call);

#define http_refuse(call, http_status, status, ...)           \
    do {                                                      \
        ldr_error_set(&(call)->error, (status), __VA_ARGS__); \
        http_reply_error(call, http_status, &(call)->error);  \
    } while (0)

/* The routes of the Unix socket, and of the TCP port. */
void route_api(exchange *call);
void route_monitoring(exchange *call);

#endif
