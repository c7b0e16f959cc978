#include "host/server/request.h"

#include "host/base/text.h"
#include "host/server/catalog.h"
#include "host/server/reports.h"
#include "host/server/resident.h"

#include <stdlib.h>

/* A model whose files change between opening and placing is opened anew. */
enum { MAX_REOPENINGS = 3 };

static void enqueue(request *self) {
    self->queued = true;
    server_wake(self->server);
}

static const char *path_of(const request *self) {
    return json_string_value(json_object_get(self->body, "path"));
}

static void free_request(request *self) {
    json_decref(self->body);
    json_decref(self->warnings);
    recipe_free(&self->recipe);
    free(self);
}

/* Gives the load that it waited for, or NULL. */
static resident *leave_load(request *self) {
    resident *model = self->resident;
    if (model)
        model->waiters--;
    self->resident = NULL;
    return model;
}

/* Tells the owner and frees the request. Gives the load that it waited for, or NULL. */
static resident *finish(request *self, const ldr_error *error) {
    server_state *server = self->server;
    entry *named = self->entry;
    if (error && error->status != LDR_ERROR_CANCELLED && !server->stopping)
        server_log("cannot %s %s: %s", self->wanted_name ? "attach to" : "load",
                   named               ? named->name
                   : self->wanted_name ? self->wanted_name
                                       : path_of(self),
                   error->message);
    TAILQ_REMOVE(&server->requests, self, link);
    if (named)
        named->pending--;
    if (named && error && !self->owner && self->arrived_at > named->bound_at) {
        json_decref(named->failure);
        named->failure = report_error(error);
    }
    if (self->owner)
        self->done(self->owner, self, error);
    if (named)
        catalog_tidy(server, named);
    resident *model = leave_load(self);
    self->abandoned = true;
    if (!self->job.running)
        free_request(self);
    server_wake(server);
    return model;
}

void request_abandon(request *self, const ldr_error *error) {
    resident *model = finish(self, error);
    if (model)
        resident_release_if_unused(model);
}

void requests_abandon(server_state *server, entry *named, const ldr_error *error) {
    for (request *self = TAILQ_FIRST(&server->requests), *next; self; self = next) {
        next = TAILQ_NEXT(self, link);
        if (!named || self->entry == named)
            request_abandon(self, error);
    }
}

/* Of two requests for one name, the later one stands, whichever is ready first. */
static ldr_status take_name(request *self, ldr_error *error) {
    entry *named = self->entry;
    if (self->arrived_at < named->bound_at)
        return named->resident == self->resident
                   ? LDR_OK
                   : ldr_fail(error, LDR_ERROR_CANCELLED, "a later request has replaced %s",
                              named->name);
    catalog_bind(named, self->resident);
    named->bound_at = self->arrived_at;
    named->pinned = self->pinned;
    recipe_free(&named->recipe);
    named->recipe = recipe_copy(&self->recipe);
    json_decref(named->warnings);
    named->warnings = json_incref(self->warnings);
    json_decref(named->failure);
    named->failure = NULL;
    return LDR_OK;
}

static void succeed(request *self) {
    resident *model = self->resident;
    json_t *warning;
    size_t i;
    json_array_foreach(model->placement.warnings, i, warning) {
        add_warning(self->warnings, json_string_value(warning));
    }
    model->last_used = ++self->server->clock;
    ldr_error error;
    finish(self, !self->entry || take_name(self, &error) == LDR_OK ? NULL : &error);
}

static bool can_share(const request *self, const resident *model) {
    if (model->cancelled || !json_equal(model->recipe.key, self->recipe.key))
        return false;
    const json_t *own = json_object_get(self->recipe.options, "dtype");
    const json_t *loaded = json_object_get(model->recipe.options, "dtype");
    if (self->needs_own_dtype && !own != !loaded)
        return false;
    if (model->state == RESIDENT_READY)
        return self->recipe.allow_overflow || resident_is_exact(model);
    return !self->needs_own_kind || model->recipe.allow_overflow == self->recipe.allow_overflow;
}

static resident *find_load(const request *self) {
    resident *model, *under_way = NULL;
    TAILQ_FOREACH(model, &self->server->residents, link) {
        /* What was read before the request came may be out of date, with nothing to show it. */
        bool has_read = model->state >= RESIDENT_LOADING;
        if (!can_share(self, model) || (has_read && !self->recipe.versioned))
            continue;
        if (model->state == RESIDENT_READY)
            return model;
        under_way = model;
    }
    return under_way;
}

static void join_load(request *self) {
    server_state *server = self->server;
    resident *model = find_load(self);
    self->started_load = !model;
    if (!model)
        model = resident_new(server, &self->recipe);
    ldr_status status = model ? LDR_OK : ldr_out_of_memory(&self->error);
    if (model) {
        self->resident = model;
        model->waiters++;
        status = catalog_ensure_name(model, &self->error);
    }
    if (status != LDR_OK) {
        request_abandon(self, &self->error);
    } else if (model->state == RESIDENT_READY) {
        succeed(self);
        resident_release_if_unused(model);
    } else {
        residents_advance(server);
    }
}

/* Overflow is known only at the end. Until then requests share a load whether they allow it or
 * not, and those that it cannot serve get one of their own kind. */
static void conclude(request *self, const resident *model) {
    bool ready = model->state == RESIDENT_READY;
    bool strict_load_failed = !ready && model->error.status == LDR_ERROR_MODEL &&
                              self->recipe.allow_overflow && !model->recipe.allow_overflow;
    if (model->placement.changed && self->reopenings++ < MAX_REOPENINGS) {
        leave_load(self);
        enqueue(self);
    } else if (strict_load_failed || (ready && !can_share(self, model))) {
        leave_load(self);
        self->needs_own_kind = true;
        enqueue(self);
    } else if (ready) {
        succeed(self);
    } else {
        finish(self, &model->error);
    }
}

void requests_conclude(resident *model) {
    for (request *self = TAILQ_FIRST(&model->server->requests), *next; self; self = next) {
        next = TAILQ_NEXT(self, link);
        if (self->resident == model)
            conclude(self, model);
    }
}

/* ---- Opening ---- */

static void open_model(void *context) {
    request *self = context;
    recipe_free(&self->recipe);
    json_array_clear(self->warnings);
    self->error.status = recipe_read(&self->server->policy, &self->server->memo, self->body,
                                     self->warnings, &self->recipe, &self->error);
}

static void on_opened(void *context) {
    request *self = context;
    server_state *server = self->server;
    TAILQ_REMOVE(&server->openings, self, opening_link);
    server_counters *counters = &server->counters;
    ++*(self->error.status != LDR_OK ? &counters->failed_opens
        : self->recipe.remembered    ? &counters->spared_opens
                                     : &counters->opens);
    server_wake(server);
    if (self->abandoned)
        free_request(self);
    else if (self->error.status != LDR_OK)
        finish(self, &self->error);
    else
        join_load(self);
}

static bool may_open(const request *self) {
    size_t working = 0, stalled = 0, same_path = 0;
    const request *other;
    TAILQ_FOREACH(other, &self->server->openings, opening_link) {
        ++*(other->job.stalled ? &stalled : &working);
        same_path += ldr_equal(path_of(other), path_of(self));
    }
    return working < self->server->settings.max_loads && stalled < MAX_STALLED &&
           same_path < MAX_JOBS_PER_PATH;
}

static void start_opening(request *self) {
    self->queued = false;
    TAILQ_INSERT_TAIL(&self->server->openings, self, opening_link);
    job_start(&self->job, &self->server->loop, open_model, on_opened, self);
}

/* ---- Attaching by name, which reads no file ---- */

static ldr_status take_named(request *self, const entry *named, ldr_error *error) {
    resident *model = named ? named->resident : NULL;
    if (!model && named && named->failure)
        return ldr_fail(error,
                        (ldr_status)json_integer_value(json_object_get(named->failure, "status")),
                        "the server could not load %s: %s", named->name,
                        json_string_value(json_object_get(named->failure, "message")));
    if (!model)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "the server has no model named \"%s\"; `loader serve list` shows the names",
                        self->wanted_name);
    LDR_TRY(recipe_check_held(&self->server->policy, self->body, self->warnings,
                              catalog_recipe_of(named), model->report, error));
    if (named->warnings && json_array_extend(self->warnings, named->warnings) != 0)
        return ldr_out_of_memory(error);
    self->recipe = recipe_copy(catalog_recipe_of(named));
    self->resident = model;
    model->waiters++;
    return LDR_OK;
}

/* A name that is being replaced still holds its old model. One that has none yet is waited for. */
static void follow_name(request *self) {
    const entry *named = catalog_find(self->server, self->wanted_name);
    if (named && (named->resident ? named->resident->state != RESIDENT_READY : named->pending > 0))
        return;
    if (take_named(self, named, &self->error) == LDR_OK)
        succeed(self);
    else
        finish(self, &self->error);
}

/* ---- The queue ---- */

void requests_advance(server_state *server) {
    request *self, *next;
    TAILQ_FOREACH(self, &server->openings, opening_link) {
        if (job_check(&self->job, OPEN_STALL_SECONDS))
            server_log("opening %s takes long; other models go ahead", path_of(self));
    }
    for (self = TAILQ_FIRST(&server->requests); self; self = next) {
        next = TAILQ_NEXT(self, link);
        if (self->queued && self->wanted_name)
            follow_name(self);
        else if (self->queued && may_open(self))
            start_opening(self);
    }
}

static ldr_status check_request(const server_state *server, const json_t *body, bool by_name,
                                ldr_error *error) {
    const json_t *pinned = json_object_get(body, "pinned");
    if (by_name && json_object_get(body, "path"))
        return ldr_fail(error, LDR_ERROR_USAGE, "a request has a \"path\" or a \"name\", not both");
    if (!by_name && json_string_length(json_object_get(body, "path")) == 0)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "a request must be an object with the model's \"path\"");
    if (pinned && !json_is_boolean(pinned))
        return ldr_fail(error, LDR_ERROR_USAGE, "\"pinned\" must be true or false");
    /* The others are limited by their connections. */
    size_t unattended = 0;
    const request *other;
    TAILQ_FOREACH(other, &server->requests, link) {
        unattended += !other->owner;
    }
    if (unattended > server->settings.max_models)
        return ldr_fail(error, LDR_ERROR_MEMORY, "%zu requests are under way; try again later",
                        unattended);
    return LDR_OK;
}

ldr_status request_start(server_state *server, const char *name, json_t *body, request_done_fn done,
                         void *owner, request **started, ldr_error *error) {
    const char *wanted_name = name ? NULL : json_string_value(json_object_get(body, "name"));
    LDR_TRY(check_request(server, body, wanted_name, error));
    request *self = calloc(1, sizeof *self);
    if (!self)
        return ldr_out_of_memory(error);
    self->warnings = json_array();
    ldr_status status = !self->warnings ? ldr_out_of_memory(error)
                        : name          ? catalog_add(server, name, &self->entry, error)
                                        : LDR_OK;
    if (status != LDR_OK) {
        free_request(self);
        return status;
    }
    if (self->entry)
        self->entry->pending++;
    self->server = server;
    self->body = json_incref(body);
    self->wanted_name = wanted_name;
    self->pinned = json_is_true(json_object_get(body, "pinned"));
    self->arrived_at = ++server->clock;
    self->done = done;
    self->owner = owner;
    TAILQ_INSERT_TAIL(&server->requests, self, link);
    enqueue(self);
    if (started)
        *started = self;
    return LDR_OK;
}
