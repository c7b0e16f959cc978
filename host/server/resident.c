#include "host/server/resident.h"

#include "host/base/text.h"
#include "host/server/admission.h"
#include "host/server/catalog.h"
#include "host/server/reports.h"
#include "host/server/request.h"

#include <stdlib.h>

/* A placement is repeated when the room changed while it was made. */
enum { MAX_PLACEMENTS = 4 };

resident *resident_new(server_state *server, const recipe *wish) {
    resident *model = calloc(1, sizeof *model);
    if (!model || !(model->placement.warnings = json_array())) {
        free(model);
        return NULL;
    }
    model->server = server;
    model->id = ++server->last_id;
    model->recipe = recipe_copy(wish);
    TAILQ_INSERT_TAIL(&server->residents, model, link);
    return model;
}

const char *resident_label(const resident *model) {
    const char *name = catalog_name_of(model);
    return name ? name : json_string_value(model->recipe.path);
}

bool resident_is_exact(const resident *model) {
    return ldr_info_int(ldr_weights_info(model->weights), "overflowed", 0) == 0;
}

/* ---- Freeing ---- */

static void free_memory(void *context) {
    resident *model = context;
    ldr_plan_free(model->placement.plan);
    ldr_weights_free(model->weights);
}

static void on_freed(void *context) {
    resident *model = context;
    server_state *server = model->server;
    TAILQ_REMOVE(&server->residents, model, link);
    json_decref(model->placement.warnings);
    json_decref(model->report);
    json_decref(model->tensors);
    recipe_free(&model->recipe);
    free(model);
    residents_advance(server);
}

void resident_discard(resident *model) {
    catalog_forget(model);
    for (int slot = 0; slot < SERVER_SLOTS; slot++)
        model->server->released.bytes[slot] += model->memory.bytes[slot];
    model->state = RESIDENT_FREEING;
    model->cancelled = true;
    job_start(&model->job, &model->server->loop, free_memory, on_freed, model);
}

void resident_release_if_unused(resident *model) {
    if (model->waiters || model->clients || model->cancelled)
        return;
    if (model->state == RESIDENT_READY) {
        if (!catalog_name_of(model))
            resident_discard(model);
        return;
    }
    server_log("cancelled loading %s, which no one waits for", resident_label(model));
    model->server->counters.cancelled_loads++;
    model->cancelled = true;
    catalog_forget(model);
    if (!model->job.running)
        resident_discard(model);
}

static void fail(resident *model) {
    if (!model->cancelled && !model->placement.changed) {
        server_counters *counters = &model->server->counters;
        ++*(model->error.status == LDR_ERROR_MEMORY ? &counters->refusals
                                                    : &counters->failed_loads);
    }
    model->cancelled = true;
    catalog_forget(model);
    requests_conclude(model);
    resident_discard(model);
}

/* ---- Loading ---- */

static bool note_progress(void *context, uint64_t done, uint64_t total) {
    resident *model = context;
    if (done != model->done)
        job_note_progress(&model->job);
    model->total = total;
    model->done = done;
    return !model->cancelled;
}

static void load(void *context) {
    resident *model = context;
    ldr_plan *plan = model->placement.plan;
    model->placement.plan = NULL;
    ldr_status status = ldr_load(plan, note_progress, model, &model->weights, &model->error);
    ldr_plan_free(plan);
    if (status == LDR_OK)
        status = report_weights(model->weights, &model->report, &model->tensors, &model->error);
    model->error.status = status;
}

static void on_loaded(void *context) {
    resident *model = context;
    server_state *server = model->server;
    if (model->cancelled || model->error.status != LDR_OK) {
        fail(model);
        return;
    }
    const ldr_info *info = ldr_weights_info(model->weights);
    double seconds = ldr_info_real(info, "seconds", 0);
    server_log("loaded %s: %s in %.3f s", resident_label(model),
               ldr_size_text((uint64_t)ldr_info_int(info, "bytes", 0)).text, seconds);
    server->counters.loads++;
    server->counters.load_seconds += seconds;
    server->counters.bytes_read += (uint64_t)ldr_info_int(info, "bytes_read", 0);
    model->state = RESIDENT_READY;
    requests_conclude(model);
    resident_release_if_unused(model);
    residents_advance(server);
}

/* ---- Placing ---- */

static void place(void *context) {
    resident *model = context;
    model->error.status =
        placement_make(&model->server->policy, &model->recipe, &model->placement, &model->error);
}

/* Whether a load that did not fit might fit if it were placed again. */
static bool deserves_another_try(resident *model) {
    const server_state *server = model->server;
    /* Free memory says nothing certain while other loads are taking theirs. */
    bool uncertain = false;
    const resident *other;
    TAILQ_FOREACH(other, &server->residents, link) {
        if (other->state == RESIDENT_ADMITTED || other->state == RESIDENT_LOADING)
            uncertain |= other->cancelled || !server->policy.has_budgets;
    }
    holdings now = admission_holdings(server);
    model->waits_for_others = uncertain;
    return model->placements < MAX_PLACEMENTS &&
           (uncertain || memcmp(&now, &model->placement.before, sizeof now) != 0);
}

static void on_placed(void *context) {
    resident *model = context;
    server_state *server = model->server;
    if (!model->cancelled && model->error.status == LDR_OK)
        model->error.status = admission_admit(model, &model->error);
    bool no_room = !model->cancelled && model->error.status == LDR_ERROR_MEMORY;
    if (no_room && deserves_another_try(model)) {
        model->state = RESIDENT_QUEUED;
    } else if (model->cancelled || model->error.status != LDR_OK) {
        if (no_room)
            admission_explain(model, &model->error);
        fail(model);
    } else {
        model->state = RESIDENT_ADMITTED;
    }
    residents_advance(server);
}

static void start_placing(resident *model) {
    server_state *server = model->server;
    model->state = RESIDENT_PLACING;
    model->placements++;
    model->placement.before = admission_holdings(server);
    model->placement.released_before = server->released;
    job_start(&model->job, &server->loop, place, on_placed, model);
}

/* ---- The queue ---- */

static bool storage_hangs_under(const resident *model) {
    size_t stalled = 0;
    const resident *other;
    TAILQ_FOREACH(other, &model->server->residents, link) {
        stalled += other->job.stalled && json_equal(other->recipe.path, model->recipe.path);
    }
    return stalled >= MAX_JOBS_PER_PATH;
}

/* Stalled jobs are in none of the other counts. A stalled placement that ends after all cannot take
 * another's room: admission checks it against what is held by then. */
typedef struct activity {
    size_t placing, loading, stalled;
    bool freeing;
} activity;

static activity check_activity(server_state *server) {
    activity now = {0};
    resident *model;
    TAILQ_FOREACH(model, &server->residents, link) {
        bool placing = model->state == RESIDENT_PLACING;
        if (job_check(&model->job, placing ? OPEN_STALL_SECONDS : LOAD_STALL_SECONDS))
            server_log("%s makes no progress; other models go ahead", resident_label(model));
        /* Memory that is counted as free must be so. Closing a plan's files may hang. */
        if (model->state == RESIDENT_FREEING && model->weights)
            now.freeing = true;
        else if (model->job.stalled)
            now.stalled++;
        else if (placing)
            now.placing++;
        else
            now.loading += model->state == RESIDENT_ADMITTED || model->state == RESIDENT_LOADING;
    }
    return now;
}

void residents_advance(server_state *server) {
    activity now = check_activity(server);
    if (now.freeing)
        return;
    resident *model, *next_in_queue = NULL;
    TAILQ_FOREACH(model, &server->residents, link) {
        if (model->state == RESIDENT_QUEUED && !next_in_queue && !storage_hangs_under(model))
            next_in_queue = model;
        if (model->state == RESIDENT_ADMITTED) {
            model->state = RESIDENT_LOADING;
            job_start(&model->job, &server->loop, load, on_loaded, model);
        }
    }
    if (next_in_queue && now.placing == 0 && now.stalled < MAX_STALLED &&
        now.loading < (next_in_queue->waits_for_others ? 1 : server->settings.max_loads))
        start_placing(next_in_queue);
}
