#include "host/storage/remote/hub_cache.h"

#include "host/base/text.h"
#include "host/storage/remote/listings.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_DEPTH = 32, LOCK_POLL_MICROSECONDS = 20000 };

/* One that is too long is empty, and so names nothing. */
typedef struct cache_path {
    char text[PATH_MAX];
} cache_path;

LDR_PRINTF(1) static cache_path path_of(const char *format, ...) {
    cache_path path;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path.text, sizeof path.text, format, arguments) >= (int)sizeof path.text)
        path.text[0] = '\0';
    va_end(arguments);
    return path;
}

static cache_path blob_path(const ldr_node *file, const char *suffix) {
    return path_of("%s/blobs/%s%s", file->site->cache, file->digest, suffix);
}

static cache_path snapshot_path(const ldr_node *node) {
    return path_of("%s/snapshots/%s/%s", node->site->cache, node->site->commit, node->key);
}

static cache_path reference_path(const ldr_site *site) {
    return path_of("%s/refs/%s", site->cache, site->revision);
}

/* ---- Reading ---- */

static bool read_reference(const ldr_site *site, char commit[64]) {
    int descriptor = open(reference_path(site).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = descriptor >= 0 ? read(descriptor, commit, 63) : -1;
    if (descriptor >= 0)
        close(descriptor);
    commit[length > 0 ? length : 0] = '\0';
    commit[strcspn(commit, " \t\r\n")] = '\0';
    return ldr_is_hex(commit, 40);
}

ldr_status ldr_cache_find_commit(const ldr_site *site, const char **found, ldr_error *error) {
    *found = NULL;
    char stated[64];
    const char *commit = read_reference(site, stated) ? stated : site->revision;
    if (!ldr_is_hex(commit, 40) ||
        access(path_of("%s/snapshots/%s", site->cache, commit).text, F_OK) != 0)
        return LDR_OK;
    *found = ldr_arena_string(&site->remote->arena, commit);
    return *found ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status add_entry(ldr_node *node, int depth, ldr_error *error);

static ldr_status add_children(ldr_node *folder, int depth, ldr_error *error) {
    ldr_files local = {0};
    ldr_folder listing;
    ldr_status status = ldr_files_list(&local, snapshot_path(folder).text, &listing, error);
    ldr_node_found(folder, false);
    folder->listed = true;
    for (size_t i = 0; status == LDR_OK && i < listing.names.count; i++)
        status = add_entry(ldr_node_child(folder, listing.names.items[i]), depth + 1, error);
    free(listing.names.items);
    ldr_files_close(&local);
    return status;
}

static ldr_status add_entry(ldr_node *node, int depth, ldr_error *error) {
    struct stat facts;
    char target[PATH_MAX] = "";
    if (!node)
        return ldr_out_of_memory(error);
    cache_path path = snapshot_path(node);
    if (depth > MAX_DEPTH || stat(path.text, &facts) != 0)
        return LDR_OK;
    if (S_ISDIR(facts.st_mode))
        return add_children(node, depth, error);
    ldr_node_found(node, true);
    node->size = (uint64_t)facts.st_size;
    if (readlink(path.text, target, sizeof target - 1) <= 0 ||
        !ldr_is_digest(ldr_path_name(target)))
        return LDR_OK;
    node->digest = ldr_arena_string(&node->site->remote->arena, ldr_path_name(target));
    return node->digest ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_cache_list(ldr_site *site, ldr_error *error) {
    return add_entry(ldr_node_of(site, ""), 0, error);
}

/* One of another size is as good as absent: fetching the file replaces it. */
static int open_whole(const char *path, uint64_t size) {
    struct stat facts;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor >= 0 &&
        (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode) ||
         (uint64_t)facts.st_size != size || fcntl(descriptor, F_SETFL, 0) != 0)) {
        close(descriptor);
        errno = ENOENT;
        return -1;
    }
    return descriptor;
}

ldr_status ldr_cache_open(ldr_node *file, int *descriptor, ldr_error *error) {
    *descriptor = file->digest ? open_whole(blob_path(file, "").text, file->size) : -1;
    if (*descriptor < 0) /* where there are no links, the snapshot holds the file itself */
        *descriptor = open_whole(snapshot_path(file).text, file->size);
    if (*descriptor >= 0 || !file->site->offline)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_IO, "cannot open %s: %s", snapshot_path(file).text,
                    ldr_errno_text(errno));
}

/* ---- Writing ---- */

static ldr_status cannot_write(const char *path, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "cannot write %s: %s. Set HF_HUB_CACHE to a folder of your own, or leave out "
                    "--cache",
                    path, ldr_errno_text(errno));
}

/* What then uses the path reports any failure. */
static void make_folders_above(cache_path path) {
    for (char *slash = path.text; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path.text, 0777);
        *slash = '/';
    }
}

static ldr_status create(cache_path path, int flags, int *descriptor, ldr_error *error) {
    make_folders_above(path);
    *descriptor = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | flags, 0666);
    return *descriptor >= 0 ? LDR_OK : cannot_write(path.text, error);
}

/* Beside the blobs, where no reader of snapshots or references would meet it. */
static cache_path scratch_path(const ldr_site *site) {
    uint64_t random = uv_hrtime();
    uv_random(NULL, NULL, &random, sizeof random, 0, NULL);
    return path_of("%s/blobs/%016llx.incomplete", site->cache, (unsigned long long)random);
}

static ldr_status move_into_place(cache_path from, bool written, cache_path to, ldr_error *error) {
    if (written)
        make_folders_above(to);
    if (written && rename(from.text, to.text) == 0)
        return LDR_OK;
    ldr_status status = cannot_write(to.text, error);
    unlink(from.text);
    return status;
}

static ldr_status write_reference(const ldr_site *site, ldr_error *error) {
    char stated[64];
    if (ldr_equal(site->revision, site->commit) ||
        (read_reference(site, stated) && ldr_equal(stated, site->commit)))
        return LDR_OK;
    cache_path scratch = scratch_path(site);
    int descriptor;
    LDR_TRY(create(scratch, O_EXCL, &descriptor, error));
    bool written = write(descriptor, site->commit, strlen(site->commit)) > 0;
    written &= close(descriptor) == 0;
    return move_into_place(scratch, written, reference_path(site), error);
}

ldr_status ldr_cache_link(const ldr_node *file, ldr_error *error) {
    struct stat facts;
    if (stat(snapshot_path(file).text, &facts) != 0 || (uint64_t)facts.st_size != file->size) {
        cache_path target = path_of("../blobs/%s", file->digest),
                   scratch = scratch_path(file->site);
        for (const ldr_node *folder = file->parent; folder; folder = folder->parent)
            target = path_of("../%s", target.text);
        LDR_TRY(move_into_place(scratch, symlink(target.text, scratch.text) == 0,
                                snapshot_path(file), error));
    }
    return write_reference(file->site, error);
}

ldr_status ldr_cache_lock(const ldr_node *file, ldr_progress *progress, int *lock,
                          ldr_error *error) {
    const char *cache = file->site->cache, *name = ldr_path_name(cache);
    LDR_TRY(create(path_of("%.*s.locks/%s/%s.lock", (int)(name - cache), cache, name, file->digest),
                   0, lock, error));
    /* Where locks do not work, two downloads write the same bytes to the same places. */
    while (flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        usleep(LOCK_POLL_MICROSECONDS);
        ldr_status status = ldr_progress_add(progress, 0, error);
        if (status != LDR_OK) {
            close(*lock);
            return status;
        }
    }
    return LDR_OK;
}

ldr_status ldr_cache_open_part(const ldr_node *file, int *descriptor, ldr_error *error) {
    return create(blob_path(file, ".incomplete"), 0, descriptor, error);
}

ldr_status ldr_cache_publish_part(const ldr_node *file, ldr_error *error) {
    cache_path blob = blob_path(file, "");
    if (rename(blob_path(file, ".incomplete").text, blob.text) == 0 ||
        (errno == ENOENT && access(blob.text, F_OK) == 0))
        return LDR_OK;
    return cannot_write(blob.text, error);
}

void ldr_cache_drop_part(const ldr_node *file) {
    unlink(blob_path(file, ".incomplete").text);
}
