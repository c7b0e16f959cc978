#include "host/server/lease.h"

#include "host/attach/stream.h"
#include "host/server/catalog.h"
#include "host/server/reports.h"
#include "host/server/request.h"
#include "host/server/resident.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { PROGRESS_MILLISECONDS = 100 };

typedef struct lease {
    TAILQ_ENTRY(lease) link;
    server_state *server;
    int connection, protocol;
    pid_t process;
    uint64_t started_at; /* by uv_hrtime */
    uv_poll_t watcher;
    uv_timer_t ticker;
    request *request;   /* while it waits */
    resident *resident; /* once it is a client */
    bool ending;
    job_fn ended;
    void *context;

    /* The job's own */
    job job;
    json_t *warnings, *last_message;
    bool delivered;
} lease;

static double seconds_since(uint64_t start) {
    return (double)(uv_hrtime() - start) * 1e-9;
}

static void on_ticker_closed(uv_handle_t *handle) {
    lease *self = handle->data;
    self->ended(self->context);
    json_decref(self->warnings);
    json_decref(self->last_message);
    free(self);
}

static void on_watcher_closed(uv_handle_t *handle) {
    lease *self = handle->data;
    uv_close((uv_handle_t *)&self->ticker, on_ticker_closed);
}

static void release(lease *self) {
    resident *model = self->resident;
    TAILQ_REMOVE(&self->server->leases, self, link);
    if (model) {
        server_log("process %d detached from %s after %.3f s", (int)self->process,
                   resident_label(model), seconds_since(self->started_at));
        model->clients--;
        model->last_used = ++self->server->clock;
        resident_release_if_unused(model);
    }
    uv_close((uv_handle_t *)&self->watcher, on_watcher_closed);
}

static void end(lease *self) {
    if (self->ending)
        return;
    self->ending = true;
    uv_poll_stop(&self->watcher);
    if (self->request) {
        ldr_error error;
        ldr_error_set(&error, LDR_ERROR_CANCELLED, "the client left");
        request_abandon(self->request, &error);
    }
    if (!self->job.running)
        release(self);
    else if (self->resident)
        shutdown(self->connection, SHUT_RDWR);
}

static void send_error(int connection, const ldr_error *error) {
    ldr_wire_send(connection, json_pack("{so}", "error", report_error(error)), NULL, 0, NULL);
}

static void answer(void *context) {
    lease *self = context;
    json_t *warning;
    size_t i;
    json_array_foreach(self->warnings, i, warning) {
        json_t *message = json_pack("{sO}", "warning", warning);
        if (ldr_wire_send(self->connection, message, NULL, 0, NULL) != LDR_OK)
            return;
    }
    if (ldr_wire_send(self->connection, json_incref(self->last_message), NULL, 0, NULL) != LDR_OK ||
        !self->resident)
        return;
    ldr_error error;
    self->delivered = ldr_weights_share_by(self->resident->weights, self->connection,
                                           self->protocol, &error) == LDR_OK;
    /* After a failure of the connection itself, another message would only wait again. */
    if (!self->delivered && error.status != LDR_ERROR_IO)
        send_error(self->connection, &error);
}

static void on_answered(void *context) {
    lease *self = context;
    if (self->ending)
        release(self);
    else if (!self->delivered)
        end(self);
}

static void on_request_done(void *owner, const request *finished, const ldr_error *error) {
    lease *self = owner;
    self->request = NULL;
    uv_timer_stop(&self->ticker);
    if (self->ending)
        return;
    /* An abandoned request's warnings may still be in its job's hands. */
    self->warnings = finished->job.running ? NULL : json_incref(finished->warnings);
    if (error) {
        self->last_message = json_pack("{so}", "error", report_error(error));
    } else {
        self->resident = finished->resident;
        self->resident->clients++;
        self->server->counters.attaches++;
        const char *name =
            finished->wanted_name ? finished->wanted_name : catalog_name_of(self->resident);
        server_log("process %d attached to %s in %.3f s", (int)self->process,
                   name ? name : resident_label(self->resident), seconds_since(self->started_at));
        self->last_message =
            json_pack("{s{so sO ss? sI sb}}", "server", "path", report_path(finished->recipe.path),
                      "folder", finished->recipe.folder, "name", name, "load",
                      (json_int_t)self->resident->id, "shared", !finished->started_load);
    }
    job_start(&self->job, &self->server->loop, answer, on_answered, self);
}

/* A Unix socket takes so short a line whole or not at all, and a client may miss some. */
static void send_progress(uv_timer_t *ticker) {
    lease *self = ticker->data;
    const resident *model = self->request->resident;
    uint64_t done = model ? model->done : 0, total = model ? model->total : 0;
    char line[80];
    int length =
        snprintf(line, sizeof line, "{\"progress\":[%" PRIu64 ",%" PRIu64 "]}\n", done, total);
    send(self->connection, line, (size_t)length, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Clients have nothing more to say in this protocol, so whatever arrives is dropped. */
static void on_readable(uv_poll_t *watcher, int status, int events) {
    (void)events;
    lease *self = watcher->data;
    char ignored[4096];
    ssize_t received =
        status < 0 ? 0 : recv(self->connection, ignored, sizeof ignored, MSG_DONTWAIT);
    if (received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR))
        end(self);
}

static void prepare_connection(lease *self) {
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    getsockopt(self->connection, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    self->process = peer.pid;
    struct timeval patience = {self->server->settings.idle_timeout, 0};
    setsockopt(self->connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
}

void lease_start(server_state *server, int connection, int protocol, json_t *body, job_fn ended,
                 void *context) {
    lease *self = server->stopping ? NULL : calloc(1, sizeof *self);
    if (!self || uv_poll_init_socket(&server->loop, &self->watcher, connection) != 0) {
        free(self);
        ended(context);
        return;
    }
    uv_timer_init(&server->loop, &self->ticker);
    self->watcher.data = self->ticker.data = self;
    self->server = server;
    self->connection = connection;
    self->protocol = protocol;
    self->started_at = uv_hrtime();
    self->ended = ended;
    self->context = context;
    prepare_connection(self);
    TAILQ_INSERT_TAIL(&server->leases, self, link);
    uv_poll_start(&self->watcher, UV_READABLE, on_readable);

    ldr_error error;
    if (request_start(server, NULL, body, on_request_done, self, &self->request, &error) ==
        LDR_OK) {
        /* Such a client cannot pick the fingerprint for its dtype, and its exports would differ. */
        self->request->needs_own_dtype = protocol == 1;
        uv_timer_start(&self->ticker, send_progress, PROGRESS_MILLISECONDS, PROGRESS_MILLISECONDS);
    } else {
        self->last_message = json_pack("{so}", "error", report_error(&error));
        job_start(&self->job, &server->loop, answer, on_answered, self);
    }
}

void leases_end(server_state *server) {
    for (lease *self = TAILQ_FIRST(&server->leases), *next; self; self = next) {
        next = TAILQ_NEXT(self, link);
        end(self);
    }
}

json_t *leases_processes(const resident *model) {
    json_t *processes = json_array();
    const lease *self;
    TAILQ_FOREACH(self, &model->server->leases, link) {
        if (self->resident == model)
            json_array_append_new(processes, json_integer(self->process));
    }
    return processes;
}
