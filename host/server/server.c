#include "host/server/server.h"

#include "host/server/catalog.h"
#include "host/server/http.h"
#include "host/server/lease.h"
#include "host/server/listen.h"
#include "host/server/request.h"
#include "host/server/resident.h"

#include <signal.h>
#include <stdlib.h>

enum { PULSE_MILLISECONDS = 500 };

static const int stop_signals[] = {SIGTERM, SIGINT};

typedef struct daemon_state {
    server_state server;
    http_service api, monitoring;
    uv_signal_t signals[LDR_COUNT(stop_signals)];
    size_t signal_count;
    struct stat socket_file;
} daemon_state;

static void on_pulse(uv_timer_t *pulse) {
    daemon_state *self = pulse->data;
    requests_advance(&self->server);
    residents_advance(&self->server);
    http_drop_slow_clients(&self->api);
    http_drop_slow_clients(&self->monitoring);
}

void server_wake(server_state *server) {
    if (!server->stopping)
        uv_timer_start(&server->pulse, on_pulse, 0, PULSE_MILLISECONDS);
}

/* Everything winds down by itself, and the loop then ends. A second signal ends the process. */
static void stop(daemon_state *self) {
    server_state *server = &self->server;
    server->stopping = true;
    uv_close((uv_handle_t *)&server->pulse, NULL);
    for (size_t i = 0; i < self->signal_count; i++)
        uv_close((uv_handle_t *)&self->signals[i], NULL);
    listen_remove(server->settings.socket, &self->socket_file);
    ldr_error error;
    ldr_error_set(&error, LDR_ERROR_IO, "the server is shutting down");
    requests_abandon(server, NULL, &error);
    leases_end(server);
    for (entry *named = TAILQ_FIRST(&server->entries); named; named = TAILQ_FIRST(&server->entries))
        catalog_remove(server, named);
    http_stop(&self->api);
    http_stop(&self->monitoring);
}

static void on_signal(uv_signal_t *handle, int number) {
    server_log("stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
    notify_service_manager("STOPPING=1");
    stop(handle->data);
}

static ldr_status catch_signals(daemon_state *self, ldr_error *error) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    for (size_t i = 0; i < LDR_COUNT(stop_signals); i++) {
        int failure = uv_signal_init(&self->server.loop, &self->signals[i]);
        if (failure)
            return ldr_fail(error, LDR_ERROR_IO, "cannot catch signals: %s", uv_strerror(failure));
        self->signal_count++;
        self->signals[i].data = self;
        uv_signal_start(&self->signals[i], on_signal, stop_signals[i]);
    }
    return LDR_OK;
}

static ldr_status start_listening(daemon_state *self, ldr_error *error) {
    const server_settings *settings = &self->server.settings;
    self->api = (http_service){.server = &self->server, .route = route_api, .api = &self->api};
    self->monitoring = self->api;
    self->monitoring.route = route_monitoring;
    int listener;
    if (settings->metrics_listen) {
        unsigned port;
        LDR_TRY(listen_tcp(settings->metrics_listen, &listener, &port, error));
        LDR_TRY(http_start(&self->monitoring, listener, error));
        server_log("metrics are on port %u", port);
    }
    LDR_TRY(
        listen_unix(settings->socket, settings->socket_mode, &listener, &self->socket_file, error));
    return http_start(&self->api, listener, error);
}

/* A model that fails to load does not stop the server: its name shows the failure. */
static ldr_status preload(server_state *server, ldr_error *error) {
    const char *name;
    json_t *body;
    json_object_foreach(server->settings.preload, name, body) {
        if (json_object_set_new(server->unready, name, json_null()) != 0)
            return ldr_out_of_memory(error);
        ldr_status status = request_start(server, name, body, NULL, NULL, NULL, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error, "loader.serve.preload.%s: ", name);
            return status;
        }
    }
    return LDR_OK;
}

static ldr_status start(daemon_state *self, ldr_error *error) {
    LDR_TRY(catch_signals(self, error));
    LDR_TRY(start_listening(self, error));
    LDR_TRY(preload(&self->server, error));
    server_log("listening on %s", self->server.settings.socket);
    notify_service_manager("READY=1");
    return LDR_OK;
}

static ldr_status serve(daemon_state *self, ldr_error *error) {
    server_state *server = &self->server;
    int failure = uv_loop_init(&server->loop);
    if (failure)
        return ldr_fail(error, LDR_ERROR_IO, "cannot start a loop: %s", uv_strerror(failure));
    TAILQ_INIT(&server->residents);
    TAILQ_INIT(&server->entries);
    TAILQ_INIT(&server->requests);
    TAILQ_INIT(&server->openings);
    TAILQ_INIT(&server->leases);
    uv_timer_init(&server->loop, &server->pulse);
    server->pulse.data = self;
    server_wake(server);
    ldr_status status = start(self, error);
    if (status != LDR_OK)
        stop(self);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    return status;
}

static void prepare_process(void) {
    /* A launcher that started the server did not make it a rank of its clients' models. */
    static const char *const launcher_variables[] = {
        "RANK",     "WORLD_SIZE", "LOCAL_RANK",   "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
        "PMI_RANK", "PMI_SIZE",   "SLURM_PROCID", "SLURM_NTASKS",         "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < LDR_COUNT(launcher_variables); i++)
        unsetenv(launcher_variables[i]);
}

ldr_status server_run(const ldr_options *options, json_t *stated, ldr_error *error) {
    daemon_state *self = calloc(1, sizeof *self);
    if (!self)
        return ldr_out_of_memory(error);
    prepare_process();
    ldr_status status = server_settings_read(stated, &self->server.settings, error);
    if (status == LDR_OK)
        status = policy_read(options, &self->server.policy, error);
    server_state *server = &self->server;
    server->memo = (memo){PTHREAD_MUTEX_INITIALIZER, json_object(), server->settings.max_models};
    server->unready = json_object();
    if (status == LDR_OK)
        status = server->memo.findings && server->unready ? serve(self, error)
                                                          : ldr_out_of_memory(error);
    json_decref(server->memo.findings);
    json_decref(server->unready);
    policy_free(&self->server.policy);
    free(self);
    return status;
}
