#include "host/base/text.h"
#include "host/server/admission.h"
#include "host/server/reports.h"

#include <inttypes.h>

static void describe(FILE *out, const char *metric, const char *help) {
    fprintf(out, "# HELP loader_%s %s\n# TYPE loader_%s %s\n", metric, help, metric,
            ldr_ends_with(metric, "_total") ? "counter" : "gauge");
}

static void write_plain(FILE *out, const char *metric, const char *help, uint64_t value) {
    describe(out, metric, help);
    fprintf(out, "loader_%s %" PRIu64 "\n", metric, value);
}

/* Names hold no control characters, so only quotes and backslashes need escaping. */
static void write_labelled(FILE *out, const char *metric, const char *label, const char *text,
                           uint64_t value) {
    fprintf(out, "loader_%s{%s=\"", metric, label);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\')
            fputc('\\', out);
        fputc(*text, out);
    }
    fprintf(out, "\"} %" PRIu64 "\n", value);
}

static void write_models(const server_state *server, FILE *out) {
    static const char *const states[] = {"loading", "ready", "failed"};
    const entry *named;
    describe(out, "models", "Named models by state.");
    for (size_t i = 0; i < LDR_COUNT(states); i++) {
        size_t count = 0;
        TAILQ_FOREACH(named, &server->entries, link) {
            count += ldr_equal(entry_state(named), states[i]);
        }
        write_labelled(out, "models", "state", states[i], count);
    }
    describe(out, "model_bytes", "Tensor data of a model. Names that share a load each show it.");
    TAILQ_FOREACH(named, &server->entries, link) {
        const resident *model = named->resident;
        if (model && model->state == RESIDENT_READY)
            write_labelled(out, "model_bytes", "name", named->name,
                           (uint64_t)ldr_info_int(ldr_weights_info(model->weights), "bytes", 0));
    }
    describe(out, "model_clients", "Clients attached to a model.");
    TAILQ_FOREACH(named, &server->entries, link) {
        if (named->resident)
            write_labelled(out, "model_clients", "name", named->name, named->resident->clients);
    }
}

static void write_by_device(const server_policy *policy, const char *metric, const char *help,
                            const footprint *memory, FILE *out) {
    describe(out, metric, help);
    for (int slot = 0; slot < SERVER_SLOTS; slot++)
        if (policy->allowed[slot])
            write_labelled(out, metric, "device", ldr_device_text(DEVICE_OF(slot)).text,
                           (uint64_t)memory->bytes[slot]);
}

static void write_memory(const server_state *server, FILE *out) {
    const server_policy *policy = &server->policy;
    holdings held = admission_holdings(server);
    footprint all;
    for (int slot = 0; slot < SERVER_SLOTS; slot++)
        all.bytes[slot] = held.idle.bytes[slot] + held.kept.bytes[slot] + held.loading.bytes[slot];
    write_by_device(policy, "memory_bytes", "Memory that counts against the budget.", &all, out);
    write_by_device(policy, "memory_idle_bytes", "The part that can be evicted.", &held.idle, out);
    if (policy->has_budgets)
        write_by_device(policy, "memory_budget_bytes", "The stated budget.", &policy->budgets, out);
}

void write_metrics(const server_state *server, size_t connections, FILE *out) {
    const server_counters *counters = &server->counters;
    size_t clients = 0, stalled = 0;
    const resident *model;
    TAILQ_FOREACH(model, &server->residents, link) {
        clients += model->clients;
        stalled += model->job.stalled;
    }
    const request *opening;
    TAILQ_FOREACH(opening, &server->openings, opening_link) {
        stalled += opening->job.stalled;
    }
    write_models(server, out);
    write_memory(server, out);
    write_plain(out, "clients", "Attached clients.", clients);
    write_plain(out, "connections", "Connections to the socket, but for clients'.", connections);
    write_plain(out, "stalled", "Opens and loads that make no progress.", stalled);
    describe(out, "opens_total", "Requests by how opening their model ended.");
    write_labelled(out, "opens_total", "result", "opened", counters->opens);
    write_labelled(out, "opens_total", "result", "unchanged", counters->spared_opens);
    write_labelled(out, "opens_total", "result", "failed", counters->failed_opens);
    describe(out, "loads_total", "Loads by how they ended.");
    write_labelled(out, "loads_total", "result", "loaded", counters->loads);
    write_labelled(out, "loads_total", "result", "failed", counters->failed_loads);
    write_labelled(out, "loads_total", "result", "refused", counters->refusals);
    write_labelled(out, "loads_total", "result", "cancelled", counters->cancelled_loads);
    write_plain(out, "attaches_total", "Times that a client attached.", counters->attaches);
    write_plain(out, "evictions_total", "Idle models that made room.", counters->evictions);
    write_plain(out, "read_bytes_total", "Bytes read by finished loads.", counters->bytes_read);
    describe(out, "load_seconds_total", "Time taken by finished loads.");
    fprintf(out, "loader_load_seconds_total %.6f\n", counters->load_seconds);
}
