#include "host/server/reports.h"

#include "host/base/text.h"
#include "host/server/admission.h"
#include "host/server/catalog.h"
#include "host/server/lease.h"

#include <stdlib.h>

json_t *report_error(const ldr_error *error) {
    static const char *const codes[] = {
        [LDR_ERROR_USAGE] = "usage",   [LDR_ERROR_NOT_FOUND] = "not_found",
        [LDR_ERROR_MODEL] = "model",   [LDR_ERROR_IO] = "io",
        [LDR_ERROR_MEMORY] = "memory", [LDR_ERROR_DEVICE] = "device",
        [LDR_ERROR_DENIED] = "denied", [LDR_ERROR_CANCELLED] = "cancelled"};
    const char *code = (size_t)error->status < LDR_COUNT(codes) ? codes[error->status] : NULL;
    return json_pack("{ss si ss}", "code", code ? code : "other", "status", (int)error->status,
                     "message", error->message);
}

json_t *report_path(const json_t *path) {
    if (!json_is_string(path))
        return json_null();
    char *text = strdup(json_string_value(path));
    if (text)
        ldr_hide_secrets(text);
    json_t *shown = json_string(text);
    free(text);
    return shown;
}

/* Appends, or else frees the list and leaves NULL. */
static void append(json_t **list, json_t *item) {
    if (json_array_append_new(*list, item) != 0) {
        json_decref(*list);
        *list = NULL;
    }
}

static json_t *device_id(int device) {
    return device == LDR_HOST ? json_string("cpu") : json_integer(device);
}

static json_t *report_tensor(const ldr_tensor *tensor) {
    json_t *shape = json_array();
    for (int axis = 0; axis < tensor->ndim; axis++)
        append(&shape, json_integer(tensor->shape[axis]));
    return json_pack("{ss ss so sI si so ss*}", "name", tensor->name, "dtype", tensor->dtype,
                     "shape", shape, "bytes", (json_int_t)tensor->bytes, "rank", tensor->rank,
                     "device", device_id(tensor->device), "alias_of",
                     tensor->alias_of ? tensor->alias_of->name : NULL);
}

ldr_status report_weights(const ldr_weights *weights, json_t **report, json_t **tensors,
                          ldr_error *error) {
    const ldr_tensors *all = ldr_weights_tensors(weights);
    *report = json_loads(ldr_info_json(ldr_weights_info(weights)), JSON_ALLOW_NUL, NULL);
    *tensors = json_array();
    for (size_t i = 0; i < ldr_tensors_count(all); i++)
        append(tensors, report_tensor(ldr_tensors_at(all, i)));
    return *report && *tensors ? LDR_OK : ldr_out_of_memory(error);
}

const char *entry_state(const entry *named) {
    if (named->pending || (named->resident && named->resident->state != RESIDENT_READY))
        return "loading";
    return named->resident && !named->failure ? "ready" : "failed";
}

static const request *latest_request(const server_state *server, const entry *named) {
    const request *each, *latest = NULL;
    TAILQ_FOREACH(each, &server->requests, link) {
        if (each->entry == named)
            latest = each;
    }
    return latest;
}

static json_int_t allocated_by(const resident *model) {
    json_int_t bytes = 0;
    for (int slot = 0; model && slot < SERVER_SLOTS; slot++)
        bytes += model->memory.bytes[slot];
    return bytes;
}

static json_t *report_details(const entry *named) {
    const resident *model = named->resident;
    return json_pack("{s{sO* sO*} sO sO so so}", "placement", "devices",
                     json_object_get(model->report, "devices"), "device_map",
                     json_object_get(model->report, "device_map"), "tensors", model->tensors,
                     "report", model->report, "client_pids", leases_processes(model), "warnings",
                     json_incref(named->warnings ? named->warnings
                                                 : json_object_get(model->report, "warnings")));
}

/* Enough to tell apart several loads of one path. */
static json_t *report_contents(const recipe *asked, const json_t *load) {
    static const char *const keys[] = {"plugin", "layout", "dtypes", "tp", "pp", "rank", "bytes"};
    json_t *contents =
        json_pack("{so}", "lora", report_path(json_object_get(asked->options, "lora")));
    for (size_t i = 0; contents && i < LDR_COUNT(keys); i++)
        if (json_object_set(contents, keys[i], json_object_get(load, keys[i])) != 0) {
            json_decref(contents);
            return NULL;
        }
    return contents;
}

json_t *report_entry(const server_state *server, const entry *named, bool in_full) {
    const request *latest = latest_request(server, named);
    const resident *held = named->resident, *newest = latest ? latest->resident : held;
    const recipe *asked = catalog_recipe_of(named);
    json_t *path = latest ? json_object_get(latest->body, "path") : asked ? asked->path : NULL;
    json_int_t done = newest ? (json_int_t)newest->done : 0;
    json_int_t total = newest ? (json_int_t)newest->total : 0;
    json_t *report = json_pack("{ss ss so so? sb sI sI s{sI sI} sO*}", "name", named->name, "state",
                               entry_state(named), "path", report_path(path), "load",
                               newest ? json_integer((json_int_t)newest->id) : NULL, "pinned",
                               named->pinned, "clients", (json_int_t)(held ? held->clients : 0),
                               "allocated", allocated_by(held), "progress", "done", done, "total",
                               total, "error", latest ? NULL : named->failure);
    if (!asked || !held || held->state != RESIDENT_READY)
        return report;
    if (json_object_update_new(report, report_contents(asked, held->report)) != 0 ||
        (in_full && json_object_update_new(report, report_details(named)) != 0)) {
        json_decref(report);
        return NULL;
    }
    return report;
}

static json_t *report_unloaded(const server_state *server) {
    json_t *list = json_array();
    const resident *model;
    TAILQ_FOREACH(model, &server->residents, link) {
        if (model->state == RESIDENT_READY && !catalog_name_of(model))
            append(&list, json_pack("{so sI sI sI so}", "path", report_path(model->recipe.path),
                                    "load", (json_int_t)model->id, "clients",
                                    (json_int_t)model->clients, "allocated", allocated_by(model),
                                    "client_pids", leases_processes(model)));
    }
    return list;
}

static json_t *report_devices(const server_state *server) {
    const server_policy *policy = &server->policy;
    holdings held = admission_holdings(server);
    json_t *list = json_array();
    for (int slot = 0; slot < SERVER_SLOTS; slot++) {
        if (!policy->allowed[slot])
            continue;
        json_int_t idle = held.idle.bytes[slot];
        json_t *budget = policy->has_budgets ? json_integer(policy->budgets.bytes[slot]) : NULL;
        append(&list,
               json_pack("{so so? sI sI}", "id", device_id(DEVICE_OF(slot)), "budget", budget,
                         "allocated", idle + held.kept.bytes[slot] + held.loading.bytes[slot],
                         "idle", idle));
    }
    return list;
}

json_t *report_models(const server_state *server) {
    json_t *models = json_array();
    const entry *named;
    TAILQ_FOREACH(named, &server->entries, link) {
        append(&models, report_entry(server, named, false));
    }
    return json_pack("{so so so}", "models", models, "unloaded", report_unloaded(server), "devices",
                     report_devices(server));
}
