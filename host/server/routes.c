#include "host/server/http.h"

#include "host/attach/stream.h"
#include "host/base/text.h"
#include "host/server/catalog.h"
#include "host/server/reports.h"
#include "host/server/request.h"
#include "host/server/resident.h"

#include <stdlib.h>

#define MODEL_PATH "/v1/models/"

static server_state *server_of(const exchange *call) {
    return call->service->server;
}

static const char *name_in(const exchange *call) {
    return call->path + strlen(MODEL_PATH);
}

/* Each of these two answers the request if it gives NULL. */
static json_t *parse_body(exchange *call) {
    json_error_t fault;
    call->json = json_loadb(call->body.items ? call->body.items : "", call->body.count,
                            JSON_REJECT_DUPLICATES, &fault);
    if (!call->json)
        http_refuse(call, 0, LDR_ERROR_USAGE, "the body is not JSON: %s, at line %d, column %d",
                    fault.text, fault.line, fault.column);
    return call->json;
}

static entry *find_entry(exchange *call) {
    entry *named = catalog_find(server_of(call), name_in(call));
    if (!named)
        http_refuse(
            call, 0, LDR_ERROR_NOT_FOUND,
            "there is no model named \"%s\"; GET /v1/models and `loader serve list` show the names",
            name_in(call));
    return named;
}

static void get_health(exchange *call) {
    http_reply_json(call, 200, json_pack("{ss ss}", "status", "ok", "version", ldr_version()));
}

static void get_readiness(exchange *call) {
    const server_state *server = server_of(call);
    json_t *waiting = json_object(), *unused;
    const char *name;
    json_object_foreach(server->unready, name, unused) {
        const entry *named = catalog_find(server, name);
        json_object_set_new(waiting, name, json_string(named ? entry_state(named) : "failed"));
    }
    bool ready = json_object_size(server->unready) == 0;
    http_reply_json(
        call, ready ? 200 : MHD_HTTP_SERVICE_UNAVAILABLE,
        json_pack("{ss so}", "status", ready ? "ready" : "waiting", "preloads", waiting));
}

static void get_metrics(exchange *call) {
    const http_service *api = call->service->api;
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (out) {
        write_metrics(server_of(call), api->connections - api->upgrades, out);
        bool failed = ferror(out);
        if (fclose(out) != 0 || failed) {
            free(text);
            text = NULL;
        }
    }
    http_reply(call, 200, "text/plain; version=0.0.4; charset=utf-8", text, size);
}

static void get_models(exchange *call) {
    http_reply_json(call, 200, report_models(server_of(call)));
}

static void get_model(exchange *call) {
    const entry *named = find_entry(call);
    if (named)
        http_reply_json(call, 200, report_entry(server_of(call), named, true));
}

static void on_put_done(void *owner, const request *finished, const ldr_error *error) {
    exchange *call = owner;
    if (error) {
        http_reply_error(call, 0, error);
        return;
    }
    /* It shows the outcome of this request, whatever others for the name are under way. */
    entry outcome = {.resident = finished->resident,
                     .pinned = finished->entry->pinned,
                     .recipe = finished->recipe,
                     .warnings = finished->warnings};
    memcpy(outcome.name, finished->entry->name, sizeof outcome.name);
    http_reply_json(call, 200, report_entry(server_of(call), &outcome, true));
}

static void put_model(exchange *call) {
    server_state *server = server_of(call);
    const char *wait = MHD_lookup_connection_value(call->connection, MHD_GET_ARGUMENT_KIND, "wait");
    bool waits = !wait || ldr_equal(wait, "true");
    request *started;
    if (!waits && !ldr_equal(wait, "false"))
        http_refuse(call, 0, LDR_ERROR_USAGE, "wait must be true or false");
    else if (!parse_body(call))
        return;
    else if (request_start(server, name_in(call), call->json, on_put_done, waits ? call : NULL,
                           &started, &call->error) != LDR_OK)
        http_reply_error(call, 0, &call->error);
    else if (!waits)
        http_reply_json(call, MHD_HTTP_ACCEPTED, report_entry(server, started->entry, false));
}

static void delete_model(exchange *call) {
    server_state *server = server_of(call);
    entry *named = find_entry(call);
    if (!named)
        return;
    server_log("unloading %s", named->name);
    json_t *answer = json_pack("{ss sI}", "name", named->name, "clients",
                               (json_int_t)(named->resident ? named->resident->clients : 0));
    ldr_error_set(&call->error, LDR_ERROR_CANCELLED, "%s was unloaded before it was ready",
                  named->name);
    named->pending++; /* or its last request would take it along */
    requests_abandon(server, named, &call->error);
    catalog_remove(server, named);
    http_reply_json(call, 200, answer);
}

static void scan_plugins(void *context) {
    exchange *call = context;
    ldr_options *options = NULL;
    ldr_status status = ldr_options_new(&options, &call->error);
    if (status == LDR_OK)
        status = set_options(options, server_of(call)->policy.confinement, &call->error);
    if (status == LDR_OK)
        ldr_plugins(options, &call->report, &call->error);
    ldr_options_free(options);
}

static void on_scanned(void *context) {
    exchange *call = context;
    json_t *plugins;
    if (call->report && take_report(call->report, &plugins, &call->error) == LDR_OK)
        http_reply_json(call, 200, plugins);
    else
        http_reply_error(call, 0, &call->error);
}

/* The library holds no plugin open, so a listing is a rescan and cannot disturb a model. */
static void list_plugins(exchange *call) {
    job_start(&call->job, &server_of(call)->loop, scan_plugins, on_scanned, call);
}

/* The newest of those offered that this server speaks, or 0. */
static int choose_protocol(const char *offers) {
    const size_t stem = strlen(LDR_WIRE_PROTOCOL);
    int newest = 0;
    for (size_t length; offers && *offers; offers += length) {
        offers += strspn(offers, ", \t");
        length = strcspn(offers, ", \t");
        int number = length == stem + 1 && ldr_starts_with(offers, LDR_WIRE_PROTOCOL)
                         ? offers[stem] - '0'
                         : 0;
        if (number > newest && number <= LDR_WIRE_NEWEST)
            newest = number;
    }
    return newest;
}

static void attach(exchange *call) {
    unsigned limit = server_of(call)->settings.max_clients;
    call->protocol = choose_protocol(
        MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_UPGRADE));
    if (!call->protocol)
        http_refuse(
            call, MHD_HTTP_UPGRADE_REQUIRED, LDR_ERROR_IO,
            "this server, of version %s, attaches only by an upgrade to one of " LDR_WIRE_OFFER,
            ldr_version());
    else if (call->service->upgrades >= limit)
        http_refuse(call, MHD_HTTP_SERVICE_UNAVAILABLE, LDR_ERROR_IO,
                    "the server is at its limit of %u clients; raise its --max-clients", limit);
    else if (parse_body(call))
        http_reply_upgrade(call);
}

static const struct route {
    const char *method, *path; /* a path that ends in a slash is followed by a name */
    route_fn handle;
    bool monitoring; /* served on the TCP port too */
} routes[] = {
    {"GET", "/healthz", get_health, true},
    {"GET", "/readyz", get_readiness, true},
    {"GET", "/metrics", get_metrics, true},
    {"GET", "/v1/models", get_models, false},
    {"GET", MODEL_PATH, get_model, false},
    {"PUT", MODEL_PATH, put_model, false},
    {"DELETE", MODEL_PATH, delete_model, false},
    {"GET", "/v1/plugins", list_plugins, false},
    {"POST", "/v1/plugins/rescan", list_plugins, false},
    {"POST", LDR_WIRE_ROUTE, attach, false},
};

static void dispatch(exchange *call, bool only_monitoring) {
    const char *method = ldr_equal(call->method, "HEAD") ? "GET" : call->method;
    char allowed[64] = "";
    for (const struct route *route = routes; route < routes + LDR_COUNT(routes); route++) {
        bool matches = ldr_ends_with(route->path, "/") ? ldr_starts_with(call->path, route->path)
                                                       : ldr_equal(call->path, route->path);
        if (!matches || (only_monitoring && !route->monitoring))
            continue;
        if (ldr_equal(method, route->method)) {
            route->handle(call);
            return;
        }
        size_t length = strlen(allowed);
        snprintf(allowed + length, sizeof allowed - length, "%s%s", length ? ", " : "",
                 route->method);
    }
    if (!allowed[0]) {
        http_refuse(call, 0, LDR_ERROR_NOT_FOUND, "there is no route %.200s%s", call->path,
                    only_monitoring ? "; this port serves /metrics, /healthz and /readyz" : "");
        return;
    }
    http_refuse(call, MHD_HTTP_METHOD_NOT_ALLOWED, LDR_ERROR_USAGE, "%.200s takes %s", call->path,
                allowed);
    if (call->response)
        MHD_add_response_header(call->response, MHD_HTTP_HEADER_ALLOW, allowed);
}

void route_api(exchange *call) {
    dispatch(call, false);
}

void route_monitoring(exchange *call) {
    dispatch(call, true);
}
