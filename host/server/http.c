#include "host/server/http.h"

#include "host/attach/stream.h"
#include "host/server/lease.h"
#include "host/server/reports.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* This many connections past the limit are accepted, to be told so. Others wait to be accepted. */
enum { EXCESS_CONNECTIONS = 32 };
/* A body of unstated length can only be refused at its end, which must come within this many times
 * the limit. */
enum { DISCARD_FACTOR = 16 };

/* A whole request, and a whole answer, may take this many times the idle timeout. */
enum { DEADLINE_FACTOR = 2 };

/* ---- Connections ---- */

typedef struct peer {
    LIST_ENTRY(peer) link;
    int socket;
    bool excess;
    uint64_t deadline; /* by the loop's clock; 0 while it is the server's turn, and for a lease */
} peer;

/* NULL if there was no memory for it. */
static peer *peer_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static void set_turn(const http_service *service, peer *client, bool clients_turn) {
    uint64_t patience = (uint64_t)service->server->settings.idle_timeout * DEADLINE_FACTOR * 1000;
    if (client)
        client->deadline = clients_turn ? uv_now(&service->server->loop) + patience : 0;
}

void http_drop_slow_clients(http_service *service) {
    peer *client;
    LIST_FOREACH(client, &service->peers, link) {
        if (client->deadline && client->deadline <= uv_now(&service->server->loop)) {
            shutdown(client->socket, SHUT_RDWR);
            client->deadline = 0;
        }
    }
}

static void on_connection(void *context, struct MHD_Connection *connection, void **peer_context,
                          enum MHD_ConnectionNotificationCode event) {
    http_service *service = context;
    peer *client = *peer_context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        service->connections--;
        if (client)
            LIST_REMOVE(client, link);
        free(client);
        return;
    }
    service->connections++;
    if (!(client = *peer_context = calloc(1, sizeof *client)))
        return;
    client->socket =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    client->excess =
        service->connections > service->upgrades + service->server->settings.max_connections;
    set_turn(service, client, true);
    LIST_INSERT_HEAD(&service->peers, client, link);
}

/* ---- The loop ---- */

static void run_daemon(http_service *service);

static void on_readable(uv_poll_t *watcher, int status, int events) {
    (void)status, (void)events;
    run_daemon(watcher->data);
}

static void on_timeout(uv_timer_t *timer) {
    run_daemon(timer->data);
}

static void on_idle(uv_idle_t *again) {
    run_daemon(again->data);
}

static void run_soon(http_service *service) {
    uv_idle_start(&service->again, on_idle);
}

static void close_service(http_service *service) {
    uv_close((uv_handle_t *)&service->watcher, NULL);
    uv_close((uv_handle_t *)&service->timer, NULL);
    uv_close((uv_handle_t *)&service->again, NULL);
    MHD_stop_daemon(service->daemon);
    service->daemon = NULL;
}

static void run_daemon(http_service *service) {
    uv_idle_stop(&service->again);
    uv_timer_stop(&service->timer);
    MHD_run(service->daemon);
    MHD_UNSIGNED_LONG_LONG milliseconds;
    bool has_timeout = MHD_get_timeout(service->daemon, &milliseconds) == MHD_YES;
    if (service->draining && service->owed == 0 && !uv_is_active((uv_handle_t *)&service->again))
        close_service(service);
    else if (has_timeout && milliseconds == 0)
        run_soon(service);
    else if (has_timeout)
        uv_timer_start(&service->timer, on_timeout, milliseconds, 0);
}

/* ---- Answers ---- */

static void give_response(exchange *call, unsigned status, struct MHD_Response *response) {
    call->status = status;
    call->response = response;
    set_turn(call->service, peer_of(call->connection), !call->upgrading);
    if (call->suspended) {
        call->suspended = false;
        call->service->owed--;
        MHD_resume_connection(call->connection);
        run_soon(call->service);
    }
}

void http_reply(exchange *call, unsigned status, const char *type, char *body, size_t size) {
    struct MHD_Response *response =
        body ? MHD_create_response_from_buffer(size, body, MHD_RESPMEM_MUST_FREE) : NULL;
    if (response)
        MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    else
        free(body);
    give_response(call, status, response);
}

void http_reply_json(exchange *call, unsigned status, json_t *body) {
    char *text = body ? json_dumps(body, JSON_REAL_PRECISION(15)) : NULL;
    size_t length = text ? strlen(text) : 0;
    json_decref(body);
    if (text)
        text[length] = '\n';
    http_reply(call, status, "application/json", text, length + 1);
}

static unsigned status_for(const exchange *call, ldr_status status) {
    static const unsigned statuses[] = {
        [LDR_ERROR_USAGE] = 400,  [LDR_ERROR_NOT_FOUND] = 404, [LDR_ERROR_MODEL] = 422,
        [LDR_ERROR_IO] = 500,     [LDR_ERROR_MEMORY] = 507,    [LDR_ERROR_DEVICE] = 503,
        [LDR_ERROR_DENIED] = 403, [LDR_ERROR_CANCELLED] = 409};
    if (call->service->server->stopping)
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    return (size_t)status < LDR_COUNT(statuses) ? statuses[status] : 500;
}

void http_reply_error(exchange *call, unsigned status, const ldr_error *error) {
    http_reply_json(call, status ? status : status_for(call, error->status),
                    json_pack("{so}", "error", report_error(error)));
}

static void on_lease_ended(void *context) {
    exchange *call = context;
    call->service->owed--;
    run_soon(call->service);
    MHD_upgrade_action(call->upgrade, MHD_UPGRADE_ACTION_CLOSE);
}

static void on_upgraded(void *context, struct MHD_Connection *connection, void *request_context,
                        const char *extra, size_t extra_size, MHD_socket socket,
                        struct MHD_UpgradeResponseHandle *upgrade) {
    (void)connection, (void)request_context, (void)extra, (void)extra_size;
    exchange *call = context;
    call->upgrade = upgrade;
    call->service->owed++;
    lease_start(call->service->server, socket, call->protocol, call->json, on_lease_ended, call);
}

void http_reply_upgrade(exchange *call) {
    struct MHD_Response *response = MHD_create_response_for_upgrade(on_upgraded, call);
    char protocol[32];
    snprintf(protocol, sizeof protocol, LDR_WIRE_PROTOCOL "%d", call->protocol);
    if (response)
        MHD_add_response_header(response, MHD_HTTP_HEADER_UPGRADE, protocol);
    call->upgrading = true;
    call->service->upgrades++;
    give_response(call, MHD_HTTP_SWITCHING_PROTOCOLS, response);
}

/* ---- Requests ---- */

static void refuse_size(exchange *call) {
    http_refuse(call, 413, LDR_ERROR_USAGE, "the request is larger than the limit of %u bytes",
                call->service->server->settings.max_request_bytes);
}

static void check_header(exchange *call) {
    const server_settings *settings = &call->service->server->settings;
    const char *length = MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND,
                                                     MHD_HTTP_HEADER_CONTENT_LENGTH);
    /* An answer before the body also closes the connection. */
    const peer *client = peer_of(call->connection);
    if (!client || client->excess)
        http_refuse(call, MHD_HTTP_SERVICE_UNAVAILABLE, LDR_ERROR_IO,
                    "the server is at its limit of %u connections; try again, or raise its "
                    "--max-connections",
                    settings->max_connections);
    else if (length && strtoull(length, NULL, 10) > settings->max_request_bytes)
        refuse_size(call);
}

static bool take_body(exchange *call, const char *bytes, size_t size) {
    size_t limit = call->service->server->settings.max_request_bytes;
    call->received += size;
    if (call->received > limit)
        return call->received / DISCARD_FACTOR <= limit;
    if (!ldr_list_reserve(&call->body.items, &call->body.capacity, call->received, 1))
        return false;
    memcpy(call->body.items + call->body.count, bytes, size);
    call->body.count = call->received;
    return true;
}

static void route(exchange *call) {
    const server_state *server = call->service->server;
    call->routed = true;
    set_turn(call->service, peer_of(call->connection), false);
    if (call->received > server->settings.max_request_bytes)
        refuse_size(call);
    else if (server->stopping)
        http_refuse(call, 0, LDR_ERROR_IO, "the server is shutting down");
    else
        call->service->route(call);
    if (!call->status) {
        call->suspended = true;
        call->service->owed++;
        MHD_suspend_connection(call->connection);
    }
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *url,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **request_context) {
    (void)version;
    exchange *call = *request_context;
    if (!call) {
        call = *request_context = calloc(1, sizeof *call);
        if (!call)
            return MHD_NO;
        *call =
            (exchange){.service = context, .connection = connection, .method = method, .path = url};
        check_header(call);
    } else if (*upload_size) {
        size_t size = *upload_size;
        *upload_size = 0;
        return take_body(call, upload, size) ? MHD_YES : MHD_NO;
    } else if (!call->routed && !call->status) {
        route(call);
    }
    if (!call->status)
        return MHD_YES;
    return call->response ? MHD_queue_response(connection, call->status, call->response) : MHD_NO;
}

static void on_request_ended(void *context, struct MHD_Connection *connection,
                             void **request_context, enum MHD_RequestTerminationCode why) {
    (void)context, (void)why;
    exchange *call = *request_context;
    if (!call)
        return;
    call->service->upgrades -= call->upgrading;
    set_turn(call->service, peer_of(connection), !call->upgrading);
    if (call->response)
        MHD_destroy_response(call->response);
    json_decref(call->json);
    free(call->body.items);
    free(call);
    *request_context = NULL;
}

/* An escaped NUL would cut a name short, and so make it another's. */
static size_t unescape(void *context, struct MHD_Connection *connection, char *text) {
    (void)context, (void)connection;
    size_t length = MHD_http_unescape(text);
    for (size_t i = 0; i < length; i++)
        if (text[i] == '\0')
            text[i] = '\1';
    return length;
}

ldr_status http_start(http_service *service, int listener, ldr_error *error) {
    server_state *server = service->server;
    const server_settings *settings = &server->settings;
    unsigned clients = service == service->api ? settings->max_clients : 0;
    service->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_ALLOW_UPGRADE, 0, NULL, NULL, on_request,
        service, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT,
        settings->max_connections + clients + EXCESS_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT,
        settings->idle_timeout, MHD_OPTION_NOTIFY_COMPLETED, on_request_ended, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, service, MHD_OPTION_UNESCAPE_CALLBACK,
        unescape, NULL, MHD_OPTION_END);
    if (!service->daemon)
        return ldr_fail(error, LDR_ERROR_IO, "cannot start libmicrohttpd");
    int events = MHD_get_daemon_info(service->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int failure = uv_poll_init(&server->loop, &service->watcher, events);
    if (failure) {
        MHD_stop_daemon(service->daemon);
        service->daemon = NULL;
        return ldr_fail(error, LDR_ERROR_IO, "cannot watch a socket: %s", uv_strerror(failure));
    }
    uv_timer_init(&server->loop, &service->timer);
    uv_idle_init(&server->loop, &service->again);
    service->watcher.data = service->timer.data = service->again.data = service;
    uv_poll_start(&service->watcher, UV_READABLE, on_readable);
    run_soon(service);
    return LDR_OK;
}

void http_stop(http_service *service) {
    if (!service->daemon)
        return;
    MHD_socket listener = MHD_quiesce_daemon(service->daemon);
    if (listener != MHD_INVALID_SOCKET)
        close(listener);
    service->draining = true;
    run_soon(service);
}
