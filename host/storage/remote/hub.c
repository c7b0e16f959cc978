/* The Hugging Face hub, and its mirrors. A site is one commit of one repository. */
#include "host/base/text.h"
#include "host/storage/hub_folders.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/hub_cache.h"
#include "host/storage/remote/listings.h"

#include <stdlib.h>

enum { MAX_PAGES = 1000 };

typedef struct hub_site {
    const char *endpoint, *repository;
    const char *user, *password; /* from the endpoint's URL */
    const char *authorisation;   /* the header; NULL without a token */
    const char *cached_commit;   /* the revision's, if the cache has it */
    size_t without_digest;       /* files listed so */
} hub_site;

/* A document is a whole URL. That of a next page is the server's choice. */
static bool address(ldr_site *site, const ldr_node *file, const char *document,
                    ldr_address *request) {
    const hub_site *hub = site->state;
    request->url = document;
    if (file) {
        const char *key = ldr_url_escape(&request->arena, file->key, "/");
        request->url = !key ? NULL
                            : ldr_arena_format(&request->arena, "%s/%s/resolve/%s/%s",
                                               hub->endpoint, hub->repository, site->commit, key);
    }
    size_t origin = ldr_url_base_length(hub->endpoint);
    if (request->url && !strncmp(request->url, hub->endpoint, origin) &&
        request->url[origin] == '/') {
        request->headers[0] = hub->user ? NULL : hub->authorisation;
        request->user = hub->user;
        request->password = hub->password;
    }
    return request->url;
}

static ldr_status explain(const ldr_site *site, const ldr_reply *reply, ldr_error *error) {
    const hub_site *hub = site->state;
    const char *reason = reply->reason;
    const char *token =
        hub->authorisation ? "use a token that may read it" : "set HF_TOKEN or run `hf auth login`";
    if (ldr_equal(reason, "GatedRepo")) {
        ldr_error_append(error, ". The repository is gated: accept its terms at %s/%s, and %s",
                         hub->endpoint, hub->repository, token);
    } else if (ldr_equal(reason, "InvalidCredentials")) {
        ldr_error_append(error, ". The token is invalid or has expired: set HF_TOKEN to a new one, "
                                "or run `hf auth login`");
    } else if (ldr_equal(reason, "RevisionNotFound")) {
        ldr_error_append(error, ". The repository has no revision %s: see its branches at %s/%s",
                         site->revision, hub->endpoint, hub->repository);
        return LDR_ERROR_NOT_FOUND;
    } else if (site->commit && reply->code == 404 && !ldr_equal(reason, "RepoNotFound")) {
        ldr_error_append(error, ". The file is missing from %s: check HF_ENDPOINT", hub->endpoint);
        return LDR_ERROR_NOT_FOUND;
    } else if (reply->code == 404 || (reply->code == 401 && !site->commit)) {
        ldr_error_append(
            error,
            ". The repository%s was not found at %s: check the name. If it is private, "
            "%s",
            reason[0] || reply->code == 401 ? "" : " or the revision", hub->endpoint, token);
        return LDR_ERROR_NOT_FOUND;
    } else {
        ldr_error_append(error, ". %s refused: check HF_ENDPOINT, and %s", hub->endpoint, token);
    }
    return LDR_ERROR_IO;
}

/* ---- Settings ---- */

static ldr_status read_token(ldr_site *site, ldr_error *error) {
    hub_site *hub = site->state;
    ldr_arena *arena = &site->remote->arena;
    const char *token = LDR_VARIABLE("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (ldr_variable_is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return LDR_OK;
    if (!token)
        LDR_TRY(ldr_read_setting_file(arena, ldr_hub_token_path(arena), &token, error));
    if (!token)
        return LDR_OK;
    LDR_TRY(ldr_take_secret(arena, "the Hugging Face token", &token, error));
    hub->authorisation = *token ? ldr_arena_format(arena, "Authorization: Bearer %s", token) : NULL;
    return hub->authorisation || !*token ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status read_endpoint(ldr_site *site, ldr_error *error) {
    hub_site *hub = site->state;
    const char *endpoint = LDR_VARIABLE("HF_ENDPOINT");
    ldr_url url;
    LDR_TRY(ldr_parse_endpoint(&site->remote->arena, "HF_ENDPOINT",
                               endpoint ? endpoint : "https://huggingface.co", &url, &hub->endpoint,
                               error));
    hub->user = url.user;
    hub->password = url.password;
    return LDR_OK;
}

/* ---- The commit and its files ---- */

static bool add_listed(void *context, const ldr_listed *entry) {
    ldr_site *site = context;
    ldr_node *node = ldr_node_of(site, entry->name);
    if (!node)
        return false;
    ldr_node_found(node, !entry->is_folder);
    node->size = entry->size;
    node->digest = entry->digest;
    ((hub_site *)site->state)->without_digest += !entry->is_folder && !entry->digest;
    for (ldr_node *folder = entry->is_folder ? node : node->parent; folder; folder = folder->parent)
        folder->listed = true;
    return true;
}

static ldr_status fetch_json(ldr_site *site, const char *url, json_t **value, ldr_reply *reply,
                             ldr_error *error) {
    *value = NULL;
    *reply = (ldr_reply){0};
    if (!url)
        return ldr_out_of_memory(error);
    /* A rate limit lasts for minutes, and the cache can answer now. */
    bool hurried = ((const hub_site *)site->state)->cached_commit && !site->commit;
    ldr_fetch fetch = {.site = site, .document = url, .reply = reply, .hurried = hurried};
    ldr_status status = ldr_fetch_all(&fetch, 1, 1, NULL, error);
    if (status == LDR_OK)
        *value = json_loadb(fetch.body.items, fetch.body.count, 0, NULL);
    ldr_fetch_end(&fetch);
    return status;
}

static ldr_status not_a_hub(const ldr_site *site, const char *what, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "cannot read %s: %s answered without %s. Check HF_ENDPOINT and any proxy",
                    site->named.base, ((const hub_site *)site->state)->endpoint, what);
}

static ldr_status list_tree(ldr_site *site, ldr_error *error) {
    const hub_site *hub = site->state;
    ldr_arena *arena = &site->remote->arena;
    const char *url = ldr_arena_format(arena, "%s/api/models/%s/tree/%s?recursive=true",
                                       hub->endpoint, hub->repository, site->commit);
    for (int page = 0; page < MAX_PAGES; page++) {
        json_t *entries;
        ldr_reply reply;
        ldr_status status = fetch_json(site, url, &entries, &reply, error);
        if (page == 0 && reply.code == 404) /* a mirror without this route */
            return LDR_OK;
        if (status == LDR_OK && !json_is_array(entries))
            status = not_a_hub(site, "a list of files", error);
        if (status == LDR_OK && !ldr_read_hub_entries(arena, entries, add_listed, site))
            status = ldr_out_of_memory(error);
        json_decref(entries);
        if (status != LDR_OK || !reply.next_page[0])
            return status;
        if (reply.next_page_lost || (reply.next_page[0] != '/' && !ldr_is_web_url(reply.next_page)))
            break;
        int origin = reply.next_page[0] == '/' ? (int)ldr_url_base_length(hub->endpoint) : 0;
        url = ldr_arena_format(arena, "%.*s%s", origin, hub->endpoint, reply.next_page);
    }
    return not_a_hub(site, "an end to its list of files", error);
}

static ldr_status fix_commit(ldr_site *site, const char *commit, ldr_error *error) {
    const hub_site *hub = site->state;
    site->base = ldr_arena_format(&site->remote->arena, "hf://%s@%s", hub->repository, commit);
    if (!site->base)
        return ldr_out_of_memory(error);
    site->commit = strchr(site->base, '@') + 1;
    return LDR_OK;
}

static ldr_status take_revision(ldr_site *site, const json_t *revision, ldr_error *error) {
    const hub_site *hub = site->state;
    const char *commit = json_string_value(json_object_get(revision, "sha"));
    const json_t *files = json_object_get(revision, "siblings");
    if (!ldr_is_hex(commit, 40))
        return not_a_hub(site, "a commit", error);
    LDR_TRY(fix_commit(site, commit, error));
    if (!ldr_read_hub_entries(&site->remote->arena, files, add_listed, site))
        return ldr_out_of_memory(error);
    /* Mirrors may leave out the sizes and digests that were asked for. */
    return hub->without_digest || !json_array_size(files) ? list_tree(site, error) : LDR_OK;
}

static ldr_status ask_hub(ldr_site *site, bool *reachable, ldr_error *error) {
    const hub_site *hub = site->state;
    ldr_arena *arena = &site->remote->arena;
    const char *escaped = ldr_url_escape(arena, site->revision, "");
    const char *url = !escaped ? NULL
                               : ldr_arena_format(arena, "%s/api/models/%s/revision/%s?blobs=true",
                                                  hub->endpoint, hub->repository, escaped);
    json_t *revision;
    ldr_reply reply;
    ldr_status status = fetch_json(site, url, &revision, &reply, error);
    *reachable =
        status != LDR_ERROR_IO || (reply.code > 0 && reply.code < 500 && reply.code != 429);
    if (status == LDR_OK)
        status = take_revision(site, revision, error);
    json_decref(revision);
    return status;
}

/* Leaves site->offline false if the cache lacks the revision. */
static ldr_status use_cache_alone(ldr_site *site, ldr_error *error) {
    const hub_site *hub = site->state;
    if (!hub->cached_commit)
        return LDR_OK;
    site->offline = true;
    LDR_TRY(fix_commit(site, hub->cached_commit, error));
    return ldr_cache_list(site, error);
}

static ldr_status take_name(ldr_site *site, ldr_error *error) {
    ldr_arena *arena = &site->remote->arena;
    hub_site *hub = site->state = LDR_NEW(arena, hub_site, 1);
    const char *name = site->base + strlen("hf://"), *at = strchr(name, '@');
    if (!hub || !(hub->repository = ldr_arena_text(arena, name, strcspn(name, "@"))) ||
        !(site->revision = ldr_url_unescape(arena, at ? at + 1 : "main")) ||
        !(site->cache = ldr_hub_repository_folder(arena, hub->repository)))
        return ldr_out_of_memory(error);
    return ldr_cache_find_commit(site, &hub->cached_commit, error);
}

static ldr_status connect_hub(ldr_site *site, const ldr_warnings *warnings, ldr_error *error) {
    LDR_TRY(take_name(site, error));
    if (ldr_variable_is_true("HF_HUB_OFFLINE") || ldr_variable_is_true("TRANSFORMERS_OFFLINE")) {
        LDR_TRY(use_cache_alone(site, error));
        return site->offline ? LDR_OK
                             : ldr_fail(error, LDR_ERROR_NOT_FOUND,
                                        "%s is missing from the cache (%s), and HF_HUB_OFFLINE "
                                        "forbids fetching it. Unset that, and load it with --cache",
                                        site->named.base, site->cache);
    }
    LDR_TRY(read_endpoint(site, error));
    LDR_TRY(read_token(site, error));
    bool reachable;
    ldr_error failure;
    ldr_status status = ask_hub(site, &reachable, &failure);
    if (status == LDR_OK)
        return LDR_OK;
    if (!reachable)
        LDR_TRY(use_cache_alone(site, error));
    if (!site->offline)
        return ldr_fail(error, status, "%s", failure.message);
    ldr_warn(warnings, "using the cached %s, which may be out of date: %s", site->base,
             failure.message);
    return LDR_OK;
}

const ldr_service ldr_hub_service = {
    .immutable = true,
    .pinned = true,
    .connect = connect_hub,
    .address = address,
    .explain = explain,
};
