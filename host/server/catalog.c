#include "host/server/catalog.h"

#include "host/base/text.h"
#include "host/server/admission.h"
#include "host/server/resident.h"
#include "host/storage/path.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

entry *catalog_find(const server_state *server, const char *name) {
    entry *named;
    TAILQ_FOREACH(named, &server->entries, link) {
        if (ldr_equal(named->name, name))
            return named;
    }
    return NULL;
}

static void free_entry(server_state *server, entry *named) {
    TAILQ_REMOVE(&server->entries, named, link);
    recipe_free(&named->recipe);
    json_decref(named->warnings);
    json_decref(named->failure);
    free(named);
}

static ldr_status check_name(const char *name, ldr_error *error) {
    char printable[MAX_NAME_BYTES + 1];
    snprintf(printable, sizeof printable, "%s", name);
    ldr_make_printable(printable);
    if (*name && ldr_equal(name, printable))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "a model's name must be 1 to %d bytes of UTF-8 without control characters",
                    MAX_NAME_BYTES);
}

static ldr_status make_room_for_name(server_state *server, ldr_error *error) {
    for (;;) {
        size_t count = 0;
        entry *named, *failed = NULL;
        TAILQ_FOREACH(named, &server->entries, link) {
            count++;
            if (!failed && !named->resident && !named->pending)
                failed = named;
        }
        if (count < server->settings.max_models)
            return LDR_OK;
        if (failed) {
            free_entry(server, failed);
            return LDR_OK;
        }
        if (!admission_evict_oldest(server, NULL))
            return ldr_fail(error, LDR_ERROR_MEMORY,
                            "the server has %zu models and none is idle; unload one, or raise its "
                            "--max-models",
                            count);
    }
}

ldr_status catalog_add(server_state *server, const char *name, entry **named, ldr_error *error) {
    LDR_TRY(check_name(name, error));
    *named = catalog_find(server, name);
    if (*named)
        return LDR_OK;
    LDR_TRY(make_room_for_name(server, error));
    entry *added = calloc(1, sizeof *added);
    if (!added)
        return ldr_out_of_memory(error);
    snprintf(added->name, sizeof added->name, "%s", name);
    TAILQ_INSERT_TAIL(&server->entries, added, link);
    *named = added;
    return LDR_OK;
}

const char *catalog_name_of(const resident *model) {
    const entry *named;
    TAILQ_FOREACH(named, &model->server->entries, link) {
        if (named->resident == model)
            return named->name;
    }
    const request *waiting;
    TAILQ_FOREACH(waiting, &model->server->requests, link) {
        if (waiting->resident == model && waiting->entry)
            return waiting->entry->name;
    }
    return NULL;
}

/* The last part of the path, as far as it needs no escaping in a URL. */
static ldr_text plain_name_of(const char *path) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    /* In the Hugging Face cache, that would be a hash: ".../models--ORG--NAME/snapshots/HASH". */
    const char *repository = strstr(path, "/models--");
    const char *end = repository ? strstr(repository, "/snapshots/") : NULL;
    /* A web URL's query may be a secret, and the hub's revision says little. */
    const char *stops = ldr_is_web_url(path) ? "?#" : ldr_starts_with(path, "hf://") ? "@" : "";
    end = end ? end : path + strcspn(path, stops);
    while (end > path && end[-1] == '/')
        end--;
    const char *start = end;
    while (start > path && strchr(plain, start[-1]))
        start--;
    for (const char *mark; repository && (mark = memmem(start, (size_t)(end - start), "--", 2));)
        start = mark + 2;
    ldr_text name = {"model"};
    if (start < end && *start != '.')
        snprintf(name.text, MAX_NAME_BYTES / 2, "%.*s", (int)(end - start), start);
    return name;
}

ldr_status catalog_ensure_name(resident *model, ldr_error *error) {
    if (catalog_name_of(model))
        return LDR_OK;
    ldr_text stem = plain_name_of(json_string_value(model->recipe.path));
    char name[sizeof stem.text + 24];
    uint64_t number = model->id;
    do
        snprintf(name, sizeof name, "%s-%" PRIu64, stem.text, number++);
    while (catalog_find(model->server, name));
    entry *named;
    LDR_TRY(catalog_add(model->server, name, &named, error));
    named->automatic = true;
    named->resident = model;
    return LDR_OK;
}

/* A name that a request still refers to stays, with no load. */
static void take_names_off(const resident *model, bool only_automatic) {
    for (entry *named = TAILQ_FIRST(&model->server->entries), *next; named; named = next) {
        next = TAILQ_NEXT(named, link);
        if (named->resident != model || (only_automatic && !named->automatic))
            continue;
        named->resident = NULL;
        named->pinned = false;
        catalog_tidy(model->server, named);
    }
}

void catalog_bind(entry *named, resident *model) {
    resident *replaced = named->resident;
    named->resident = model;
    named->automatic = false;
    json_object_del(model->server->unready, named->name);
    take_names_off(model, true);
    if (replaced && replaced != model)
        resident_release_if_unused(replaced);
}

void catalog_remove(server_state *server, entry *named) {
    resident *model = named->resident;
    json_object_del(server->unready, named->name);
    free_entry(server, named);
    if (model)
        resident_release_if_unused(model);
}

void catalog_tidy(server_state *server, entry *named) {
    if (!named->resident && !named->pending && !named->failure)
        free_entry(server, named);
}

void catalog_forget(const resident *model) {
    take_names_off(model, false);
}

bool catalog_is_pinned(const resident *model) {
    const entry *named;
    TAILQ_FOREACH(named, &model->server->entries, link) {
        if (named->resident == model && named->pinned)
            return true;
    }
    return false;
}

const recipe *catalog_recipe_of(const entry *named) {
    if (!named->resident)
        return NULL;
    return named->recipe.path ? &named->recipe : &named->resident->recipe;
}
