/* The sites that URLs lead to, and what is known of their files and folders. */
#include "host/base/text.h"
#include "host/storage/network.h"
#include "host/storage/remote/remote.h"

#include <stdlib.h>
#include <unistd.h>

#define USUAL_TIMEOUT_SECONDS 20

/* ---- Nodes ---- */

static ldr_node *add_node(ldr_site *site, ldr_node *parent, const char *key) {
    ldr_remote *remote = site->remote;
    ldr_node *node = LDR_NEW(&remote->arena, ldr_node, 1);
    const char *path = ldr_arena_format(&remote->arena, "%s%s%s", site->base, *key ? "/" : "", key);
    if (!node || !path)
        return NULL;
    *node = (ldr_node){.site = site, .path = path, .parent = parent, .size = LDR_UNKNOWN_SIZE};
    atomic_init(&node->descriptor, -1);
    node->key = path + strlen(path) - strlen(key);
    node->name = ldr_path_name(node->key);
    if (ldr_is_web_url(path))
        node->name = ldr_url_unescape(&remote->arena, node->name);
    if (!node->name || !LDR_PUSH(&remote->nodes, node) ||
        !ldr_map_put(&remote->by_key, node->key, site->number, node))
        return NULL;
    if (parent) {
        node->next_sibling = parent->first_child;
        parent->first_child = node;
    }
    return node;
}

ldr_node *ldr_node_of(ldr_site *site, const char *key) {
    char *above = key ? strdup(key) : NULL;
    ldr_node *node = NULL;
    for (size_t end = 0; above; end += 1 + strcspn(key + end + 1, "/")) {
        above[end] = '\0';
        ldr_node *known = ldr_map_get(&site->remote->by_key, above, site->number);
        node = known ? known : add_node(site, node, above);
        above[end] = key[end];
        if (!node || !key[end])
            break;
    }
    free(above);
    return node;
}

ldr_node *ldr_node_child(ldr_node *folder, const char *name) {
    const char *path =
        name ? ldr_path_join(&folder->site->remote->arena, folder->path, name) : NULL;
    return path ? ldr_node_of(folder->site, path + strlen(folder->site->base) + 1) : NULL;
}

void ldr_node_found(ldr_node *node, bool is_file) {
    node->is_file |= is_file;
    node->is_folder |= !is_file;
    while ((node = node->parent))
        node->is_folder = true;
}

bool ldr_node_is_unversioned(const ldr_node *file) {
    return !file->site->service->pinned && !file->validators.etag && !file->validators.modified;
}

/* ---- Sites ---- */

static size_t common_length(const char *a, const char *b) {
    size_t length = 0;
    while (a[length] && a[length] == b[length])
        length++;
    return length;
}

/* A model and its adapter may lie on one server under different credentials. The site that was
 * named nearest to the URL has the right ones. */
static ldr_site *find_site(const ldr_remote *remote, const ldr_url *url) {
    ldr_site *best = NULL;
    for (size_t i = 0; remote && i < remote->sites.count; i++) {
        ldr_site *site = remote->sites.items[i];
        if ((ldr_equal(site->base, url->base) || ldr_equal(site->named.base, url->base)) &&
            (!best ||
             common_length(site->named.key, url->key) >= common_length(best->named.key, url->key)))
            best = site;
    }
    return best;
}

static ldr_status read_timeout(ldr_site *site, ldr_error *error) {
    const char *text = site->service == &ldr_hub_service
                           ? LDR_VARIABLE("LOADER_HTTP_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
                           : LDR_VARIABLE("LOADER_HTTP_TIMEOUT");
    char *end = NULL;
    site->timeout = text ? ldr_parse_real(text, &end) : USUAL_TIMEOUT_SECONDS;
    if (text && (*end || !(site->timeout > 0 && site->timeout <= 86400)))
        return ldr_fail(
            error, LDR_ERROR_USAGE, "%s must be a number of seconds, as in 20; found %s",
            LDR_VARIABLE("LOADER_HTTP_TIMEOUT") ? "LOADER_HTTP_TIMEOUT" : "HF_HUB_DOWNLOAD_TIMEOUT",
            text);
    return LDR_OK;
}

static ldr_status add_site(ldr_remote *remote, const ldr_url *url, const ldr_warnings *warnings,
                           ldr_site **added, ldr_error *error) {
    ldr_site *site = LDR_NEW(&remote->arena, ldr_site, 1);
    if (!site || !LDR_PUSH(&remote->sites, site))
        return ldr_out_of_memory(error);
    site->remote = remote;
    site->service = ldr_is_web_url(url->base)           ? &ldr_web_service
                    : ldr_starts_with(url->base, "hf:") ? &ldr_hub_service
                                                        : &ldr_s3_service;
    site->number = ++remote->sites_tried;
    site->named = *url;
    site->base = url->base;
    site->ca_file = LDR_VARIABLE("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
    ldr_status status = read_timeout(site, error);
    if (status == LDR_OK && site->service->connect)
        status = site->service->connect(site, warnings, error);
    if (status != LDR_OK) {
        remote->sites.count--;
        if (site->state && site->service->disconnect)
            site->service->disconnect(site);
    }
    *added = site;
    return status;
}

static ldr_status start_remote(ldr_files *files, ldr_error *error) {
    if (files->remote)
        return LDR_OK;
    ldr_remote *remote = calloc(1, sizeof *remote);
    if (!remote || uv_mutex_init(&remote->lock) != 0) {
        free(remote);
        return ldr_out_of_memory(error);
    }
    remote->files = files;
    files->remote = remote;
    return LDR_OK;
}

ldr_status ldr_node_at(ldr_files *files, const char *path, const ldr_warnings *warnings,
                       ldr_node **node, ldr_error *error) {
    LDR_TRY(ldr_files_permit(files, path, error));
    LDR_TRY(start_remote(files, error));
    ldr_url url;
    LDR_TRY(ldr_url_parse(&files->remote->arena, path, &url, error));
    const char *key = url.key;
    ldr_site *site = find_site(files->remote, &url);
    bool has_credentials = url.user || url.query;
    if (!site || has_credentials || (warnings && site->service == &ldr_web_service)) {
        const ldr_site *inherited = files->parent ? find_site(files->parent->remote, &url) : NULL;
        if (inherited && !has_credentials) {
            url = inherited->named;
            url.base = inherited->base;
        }
        LDR_TRY(add_site(files->remote, &url, warnings, &site, error));
    }
    *node = ldr_node_of(site, key);
    return *node ? LDR_OK : ldr_out_of_memory(error);
}

/* ---- Roots ---- */

static ldr_status under_a_root(const ldr_files *files, ldr_arena *arena, const ldr_url *url,
                               bool *under, ldr_error *error) {
    for (size_t i = 0; i < files->root_count && !*under; i++) {
        ldr_url root;
        if (!ldr_is_url(files->roots[i]))
            continue;
        LDR_TRY(ldr_url_parse(arena, files->roots[i], &root, error));
        *under = ldr_url_within(arena, url, &root);
    }
    return LDR_OK;
}

ldr_status ldr_remote_permit(const ldr_files *files, const char *path, ldr_error *error) {
    if (!files->root_count)
        return LDR_OK;
    ldr_arena arena = {0};
    ldr_url url;
    bool under = false;
    ldr_status status = ldr_url_parse(&arena, path, &url, error);
    if (status == LDR_OK)
        status = under_a_root(files, &arena, &url, &under, error);
    /* A root may name a branch, whose commit the paths then hold. */
    const ldr_remote *first = (files->parent ? files->parent : files)->remote;
    for (size_t i = 0; status == LDR_OK && first && i < first->sites.count; i++) {
        ldr_url named = {.base = first->sites.items[i]->named.base, .key = url.key};
        if (ldr_equal(first->sites.items[i]->base, url.base))
            status = under_a_root(files, &arena, &named, &under, error);
    }
    ldr_arena_free(&arena);
    if (status == LDR_ERROR_USAGE && error)
        error->status = LDR_ERROR_DENIED;
    if (status != LDR_OK)
        return status == LDR_ERROR_USAGE ? LDR_ERROR_DENIED : status;
    return under ? LDR_OK : ldr_files_deny(files, path, error);
}

/* ---- The end of a call, and of all ---- */

bool ldr_files_traffic(const ldr_files *files, ldr_traffic *traffic) {
    ldr_remote *remote = files->remote;
    if (remote)
        *traffic = (ldr_traffic){atomic_load(&remote->requests), atomic_load(&remote->retries),
                                 atomic_load(&remote->received)};
    return remote;
}

void ldr_files_rest(const ldr_files *files) {
    ldr_remote *remote = files ? files->remote : NULL;
    if (!remote)
        return;
    uv_mutex_lock(&remote->lock);
    for (ldr_client *client; (client = remote->idle_clients);) {
        remote->idle_clients = client->next_idle;
        ldr_client_free(client);
    }
    for (size_t i = 0; remote->extent_bytes && i < remote->nodes.count; i++) {
        ldr_node *node = remote->nodes.items[i];
        while (node->extents.count > 0)
            free(node->extents.items[--node->extents.count].bytes);
    }
    free(remote->ahead.bytes);
    remote->ahead = (ldr_held){0};
    remote->ahead_in = NULL;
    remote->extent_bytes = 0;
    atomic_store(&remote->opening, false);
    uv_mutex_unlock(&remote->lock);
}

/* Later, other threads may use the first set, so the second needs a remote of its own. */
ldr_remote *ldr_remote_to_share(const ldr_files *files) {
    return files->remote && atomic_load(&files->remote->opening) ? files->remote : NULL;
}

void ldr_remote_close(ldr_files *files) {
    ldr_remote *remote = files->remote;
    if (!remote || remote->files != files)
        return;
    ldr_files_rest(files);
    for (size_t i = 0; i < remote->nodes.count; i++) {
        ldr_node *node = remote->nodes.items[i];
        if (atomic_load(&node->descriptor) >= 0)
            close(atomic_load(&node->descriptor));
        free(node->location);
        free(node->extents.items);
        free(node->seen.items);
    }
    for (size_t i = 0; i < remote->sites.count; i++)
        if (remote->sites.items[i]->service->disconnect)
            remote->sites.items[i]->service->disconnect(remote->sites.items[i]);
    free(remote->nodes.items);
    free(remote->sites.items);
    ldr_map_free(&remote->by_key);
    ldr_arena_free(&remote->arena);
    uv_mutex_destroy(&remote->lock);
    free(remote);
}
