/* The store of URLs: finds, lists and opens. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/network.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/listings.h"

#include <stdlib.h>
#include <xxhash.h>

/* At 100 MB/s, the 40 ms that a request to a cloud's store takes. */
#define REQUEST_COST (4 * LDR_MIB)

static bool exists(const ldr_node *node) {
    return node->is_file || node->is_folder;
}

static bool may_be_file(const ldr_node *node) {
    if (!node->parent || node->absent_code)
        return false;
    for (const ldr_node *below = node; below->parent; below = below->parent)
        if (below->parent->listed && !exists(below))
            return false;
    return node->is_file || !node->parent->listed;
}

static bool may_be_folder(const ldr_node *node) {
    for (const ldr_node *below = node; below->parent; below = below->parent)
        if (below->parent->listed && !below->is_folder)
            return false;
    return true;
}

/* If the service cannot list it, and `guess` is set, the usual names are tried. */
static ldr_status look_into(ldr_node *folder, bool guess, ldr_error *error) {
    if (folder->listed || folder->guessed || !may_be_folder(folder))
        return LDR_OK;
    if (folder->site->service->list)
        LDR_TRY(folder->site->service->list(folder, error));
    return folder->listed || !guess ? LDR_OK : ldr_guess_children(folder, error);
}

static ldr_status look_for_file(ldr_node *node, bool once, ldr_error *error) {
    return node->is_file || !may_be_file(node) ? LDR_OK : ldr_probe(&node, 1, once, NULL, error);
}

static bool is_web_page(const ldr_node *node) {
    return node->is_file && node->is_page;
}

/* A folder's own URL gets any answer at all from a web server, so the first request for it may fail
 * without being retried. */
static ldr_status look_for_named(ldr_node *node, ldr_error *error) {
    if (!node->site->service->list)
        LDR_TRY(look_for_file(node, true, error));
    else
        LDR_TRY(look_into(node, false, error));
    if (node->site->service->list && !node->is_folder)
        LDR_TRY(look_for_file(node, false, error));
    if (node->is_file && !is_web_page(node))
        return LDR_OK;
    LDR_TRY(look_into(node, true, error));
    return node->is_folder ? LDR_OK : look_for_file(node, false, error);
}

ldr_status ldr_files_locate(ldr_files *files, const char *path, const ldr_warnings *warnings,
                            const char **located, ldr_error *error) {
    static const ldr_warnings unheard;
    *located = path;
    if (!ldr_is_url(path))
        return LDR_OK;
    ldr_node *node;
    LDR_TRY(ldr_node_at(files, path, warnings ? warnings : &unheard, &node, error));
    atomic_store(&files->remote->opening, true);
    *located = node->path;
    return look_for_named(node, error);
}

static ldr_entry find(ldr_files *files, const char *path) {
    ldr_node *node;
    ldr_error failure;
    ldr_status status = ldr_node_at(files, path, NULL, &node, &failure);
    if (status != LDR_OK)
        return status == LDR_ERROR_DENIED ? LDR_ENTRY_NONE : LDR_ENTRY_OTHER;
    if (!exists(node) && !node->failure) {
        status = look_for_file(node, false, &failure);
        if (status == LDR_OK && !exists(node))
            status = look_into(node, false, &failure);
    }
    if (status != LDR_OK) {
        node->failure = ldr_arena_string(&files->remote->arena, failure.message);
        node->failure_status = status;
    }
    if (node->is_folder)
        return LDR_ENTRY_FOLDER;
    return node->is_file || node->failure || status != LDR_OK ? LDR_ENTRY_OTHER : LDR_ENTRY_NONE;
}

static ldr_status missing(const ldr_node *node, const char *thing, ldr_error *error) {
    if (!node->absent_code)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND, "%s is missing: there is no such %s",
                        node->path, thing);
    return ldr_refusal(node->site, node->path, &(ldr_reply){.code = node->absent_code}, error);
}

static ldr_status list(ldr_files *files, ldr_folder *folder, ldr_error *error) {
    ldr_node *node;
    LDR_TRY(ldr_node_at(files, folder->path, NULL, &node, error));
    LDR_TRY(look_into(node, true, error));
    if (!node->is_folder)
        return missing(node, "folder", error);
    for (const ldr_node *child = node->first_child; child; child = child->next_sibling)
        if (exists(child) && !LDR_PUSH(&folder->names, child->name))
            return ldr_out_of_memory(error);
    return LDR_OK;
}

static uint64_t hash_of(const char *text) {
    return text ? XXH3_64bits(text, strlen(text)) : 0;
}

static uint64_t version_of(const ldr_node *file) {
    if (file->site->service->pinned)
        return hash_of(file->digest ? file->digest : file->path);
    return file->validators.etag ? file->validators.etag : file->validators.modified;
}

static ldr_status open_file(ldr_files *files, ldr_source *source, ldr_error *error) {
    ldr_node *file;
    LDR_TRY(ldr_node_at(files, source->path, NULL, &file, error));
    if (file->failure)
        return ldr_fail(error, file->failure_status, "%s", file->failure);
    if (may_be_file(file))
        LDR_TRY(ldr_probe(&file, 1, false, NULL, error));
    if (!file->is_file && file->is_folder)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is a folder, not a regular file", file->path);
    if (!file->is_file)
        return missing(file, "file or folder", error);
    source->path = file->path;
    source->size = file->size;
    source->version = version_of(file);
    if (ldr_is_hex(file->digest, sizeof source->sha256 - 1))
        memcpy(source->sha256, file->digest, sizeof source->sha256);
    /* Of a file without a version, the first bytes are all that can stand for one. */
    uint64_t stamp = file->seen.count > 0 ? file->seen.items[0].hash : source->version;
    source->identity = (ldr_file_identity){.device = ~hash_of(file->site->named.query),
                                           .inode = hash_of(file->path),
                                           .size = file->size,
                                           .modified_ns = (int64_t)stamp};
    source->request_cost = atomic_load(&file->descriptor) < 0 ? REQUEST_COST : LDR_LOCAL_READ_COST;
    source->handle = file;
    return LDR_OK;
}

static ldr_status fetch_headers(ldr_node **files, size_t count, ldr_header_length_fn *header_length,
                                ldr_held *rests, ldr_error *error) {
    LDR_TRY(ldr_probe(files, count, false, NULL, error));
    size_t longer = 0;
    for (size_t i = 0; i < count; i++) {
        ldr_node *file = files[i];
        if (file->absent_code == 403)
            return missing(file, "file", error);
        if (file->extents.count != 1 || file->ignores_ranges)
            continue;
        const ldr_held *front = file->extents.items;
        uint64_t length = header_length((const unsigned char *)front->bytes, front->length);
        if (length > front->length && length <= file->size) {
            rests[longer] = (ldr_held){front->length, length - front->length, NULL};
            files[longer++] = file;
        }
    }
    return ldr_fetch_extents(files, rests, longer, error);
}

ldr_status ldr_files_open_ahead(ldr_files *files, const char *const *paths, size_t count,
                                ldr_header_length_fn *header_length, ldr_error *error) {
    if (count == 0 || !paths[0] || !ldr_is_url(paths[0]))
        return LDR_OK;
    ldr_node **nodes = LDR_NEW(&files->arena, ldr_node *, count);
    ldr_held *rests = LDR_NEW(&files->arena, ldr_held, count);
    if (!nodes || !rests)
        return ldr_out_of_memory(error);
    size_t found = 0;
    for (size_t i = 0; i < count && paths[i]; i++) {
        LDR_TRY(ldr_node_at(files, paths[i], NULL, &nodes[found], error));
        found += may_be_file(nodes[found]);
    }
    return fetch_headers(nodes, found, header_length, rests, error);
}

static ldr_status check_unchanged(const ldr_source *source, ldr_error *error) {
    return ldr_sources_check_unchanged(&source, 1, NULL, error);
}

const ldr_store ldr_remote_store = {
    .permit = ldr_remote_permit,
    .find = find,
    .list = list,
    .open = open_file,
    .read = ldr_remote_read,
    .check_unchanged = check_unchanged,
};
