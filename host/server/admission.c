#include "host/server/admission.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/server/catalog.h"
#include "host/server/resident.h"

static bool is_idle(const resident *model) {
    return model->state == RESIDENT_READY && !model->clients && !model->waiters &&
           !catalog_is_pinned(model);
}

holdings admission_holdings(const server_state *server) {
    holdings held = {0};
    const resident *model;
    TAILQ_FOREACH(model, &server->residents, link) {
        if (model->state == RESIDENT_FREEING)
            continue;
        footprint *kind = model->state != RESIDENT_READY ? &held.loading
                          : is_idle(model)               ? &held.idle
                                                         : &held.kept;
        for (int slot = 0; slot < SERVER_SLOTS; slot++)
            kind->bytes[slot] += model->memory.bytes[slot];
    }
    return held;
}

static bool uses_any(const resident *model, const bool *slots) {
    for (int slot = 0; slots && slot < SERVER_SLOTS; slot++)
        if (slots[slot] && model->memory.bytes[slot] > 0)
            return true;
    return !slots;
}

bool admission_evict_oldest(server_state *server, const bool *slots) {
    resident *model, *oldest = NULL;
    TAILQ_FOREACH(model, &server->residents, link) {
        if ((!oldest || model->last_used < oldest->last_used) && uses_any(model, slots) &&
            is_idle(model))
            oldest = model;
    }
    if (!oldest)
        return false;
    server_log("evicting %s", resident_label(oldest));
    server->counters.evictions++;
    resident_discard(oldest);
    return true;
}

/* What was freed while free memory was measured may have been counted twice. */
static footprint limit_of(const resident *model) {
    const server_state *server = model->server;
    footprint limit = model->placement.limit;
    for (int slot = 0; !server->policy.has_budgets && slot < SERVER_SLOTS; slot++)
        limit.bytes[slot] -=
            server->released.bytes[slot] - model->placement.released_before.bytes[slot];
    return limit;
}

ldr_status admission_admit(resident *model, ldr_error *error) {
    const footprint limit = limit_of(model), *wanted = &model->placement.wanted;
    bool crowded[SERVER_SLOTS], any_crowded;
    do {
        holdings held = admission_holdings(model->server);
        any_crowded = false;
        for (int slot = 0; slot < SERVER_SLOTS; slot++) {
            int64_t room = limit.bytes[slot] - held.kept.bytes[slot] - held.loading.bytes[slot];
            int64_t bytes = wanted->bytes[slot];
            if (bytes > 0 && bytes > room)
                return ldr_fail(
                    error, LDR_ERROR_MEMORY,
                    "%s does not fit: it needs %s on %s, and the server has room for %s",
                    json_string_value(model->recipe.path), ldr_size_text((uint64_t)bytes).text,
                    ldr_device_text(DEVICE_OF(slot)).text,
                    ldr_size_text((uint64_t)LDR_MAX(room, 0)).text);
            crowded[slot] = bytes > 0 && bytes > room - held.idle.bytes[slot];
            any_crowded |= crowded[slot];
        }
    } while (any_crowded && admission_evict_oldest(model->server, crowded));
    model->memory = model->placement.allocated;
    return LDR_OK;
}

void admission_explain(const resident *model, ldr_error *error) {
    const server_policy *policy = &model->server->policy;
    holdings held = admission_holdings(model->server);
    for (int slot = 0; slot < SERVER_SLOTS; slot++) {
        int64_t taken = held.kept.bytes[slot] + held.loading.bytes[slot];
        if (!model->recipe.devices[slot] || (taken == 0 && !policy->has_budgets))
            continue;
        ldr_error_append(error, ". On the server's %s, attached, pinned or loading models hold %s",
                         ldr_device_text(DEVICE_OF(slot)).text,
                         ldr_size_text((uint64_t)taken).text);
        if (policy->has_budgets)
            ldr_error_append(error, " of its budget of %s",
                             ldr_size_text((uint64_t)policy->budgets.bytes[slot]).text);
    }
}
