#include "host/base/text.h"
#include "host/storage/pins.h"
#include "host/storage/stamp.h"
#include "host/storage/store.h"

#include <inttypes.h>
#include <stdlib.h>

static const ldr_store *store_of(const char *path) {
    return ldr_is_url(path) ? &ldr_remote_store : &ldr_local_store;
}

ldr_status ldr_files_permit(const ldr_files *files, const char *path, ldr_error *error) {
    return store_of(path)->permit(files, path, error);
}

ldr_files ldr_files_beside(const ldr_files *files) {
    return (ldr_files){.roots = files->roots,
                       .root_count = files->root_count,
                       .stamp = files->stamp,
                       .cache = files->cache,
                       .parent = files,
                       .pins = files->pins,
                       .borrowed_pins = files->pins,
                       .remote = ldr_remote_to_share(files)};
}

static ldr_entry find(ldr_files *files, const char *path) {
    ldr_stamp_add(files->stamp, path);
    return store_of(path)->find(files, path);
}

bool ldr_files_exists(ldr_files *files, const char *path) {
    return find(files, path) != LDR_ENTRY_NONE;
}

bool ldr_files_is_folder(ldr_files *files, const char *path) {
    return find(files, path) == LDR_ENTRY_FOLDER;
}

bool ldr_files_is_dangling(ldr_files *files, const char *path) {
    return find(files, path) == LDR_ENTRY_DANGLING;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static ldr_status list(ldr_files *files, const char *path, bool hidden, ldr_folder *folder,
                       ldr_error *error) {
    *folder = (ldr_folder){.path = ldr_arena_string(&files->arena, path)};
    if (!folder->path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_permit(files, path, error));
    ldr_stamp_add(files->stamp, path);
    ldr_status status = store_of(path)->list(files, folder, error);
    size_t kept = 0;
    for (size_t i = 0; i < folder->names.count; i++)
        if ((folder->names.items[i][0] == '.') == hidden)
            folder->names.items[kept++] = folder->names.items[i];
    folder->names.count = kept;
    if (kept > 0)
        qsort(folder->names.items, kept, sizeof(char *), compare_names);
    return status;
}

ldr_status ldr_files_list(ldr_files *files, const char *path, ldr_folder *folder,
                          ldr_error *error) {
    return list(files, path, false, folder, error);
}

ldr_status ldr_files_list_hidden(ldr_files *files, const char *path, ldr_folder *folder,
                                 ldr_error *error) {
    return list(files, path, true, folder, error);
}

bool ldr_folder_has(const ldr_folder *folder, const char *name) {
    return folder->names.count > 0 &&
           bsearch(&name, folder->names.items, folder->names.count, sizeof name, compare_names);
}

/* With room for it in the list, so that nothing can fail once a store has opened it. */
static ldr_source *new_source(ldr_files *files, const char *path, const ldr_store *store) {
    ldr_source *source = LDR_NEW(&files->arena, ldr_source, 1);
    if (!source || !LDR_PUSH(&files->sources, source))
        return NULL;
    source->number = (uint32_t)--files->sources.count;
    source->store = store;
    source->path = ldr_arena_string(&files->arena, path);
    return source->path ? source : NULL;
}

ldr_status ldr_files_open(ldr_files *files, const char *path, ldr_source **source,
                          ldr_error *error) {
    *source = NULL;
    LDR_TRY(ldr_files_permit(files, path, error));
    ldr_stamp_add(files->stamp, path);
    ldr_source *added = new_source(files, path, store_of(path));
    if (!added)
        return ldr_out_of_memory(error);
    LDR_TRY(added->store->open(files, added, error));
    files->sources.count++;
    *source = added;
    return LDR_OK;
}

static ldr_status read_memory(const ldr_source *source, uint64_t offset, void *buffer,
                              size_t length, ldr_error *error) {
    (void)error;
    memcpy(buffer, (const char *)source->handle + offset, length);
    return LDR_OK;
}

ldr_status ldr_files_borrow_memory(ldr_files *files, const char *name, const void *bytes,
                                   size_t size, ldr_source **source, ldr_error *error) {
    static const ldr_store memory = {.read = read_memory};
    *source = NULL;
    ldr_source *added = new_source(files, name, &memory);
    if (!added)
        return ldr_out_of_memory(error);
    added->handle = (void *)bytes;
    added->size = added->identity.size = size;
    files->sources.count++;
    *source = added;
    return LDR_OK;
}

ldr_status ldr_files_add_memory(ldr_files *files, const char *name, const void *bytes, size_t size,
                                ldr_source **source, ldr_error *error) {
    const void *copy = size ? ldr_arena_copy(&files->arena, bytes, size, 1) : "";
    *source = NULL;
    return copy ? ldr_files_borrow_memory(files, name, copy, size, source, error)
                : ldr_out_of_memory(error);
}

ldr_status ldr_files_add_digests(ldr_files *files, const ldr_digest *digests, size_t count,
                                 ldr_error *error) {
    if (count == 0)
        return LDR_OK;
    ldr_digest *copies = ldr_arena_copy(&files->arena, digests, count, sizeof *digests);
    if (!copies)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++) {
        ldr_source *source = files->sources.items[copies[i].source->number];
        if (source->digest_count++ == 0)
            source->digests = &copies[i];
    }
    return LDR_OK;
}

void ldr_files_close(ldr_files *files) {
    for (size_t i = 0; i < files->sources.count; i++)
        if (files->sources.items[i]->store->close)
            files->sources.items[i]->store->close(files->sources.items[i]);
    ldr_remote_close(files);
    ldr_files_unpin(files);
    free(files->sources.items);
    ldr_arena_free(&files->arena);
    *files = (ldr_files){.roots = files->roots,
                         .root_count = files->root_count,
                         .stamp = files->stamp,
                         .cache = files->cache};
}

ldr_status ldr_source_check_range(const ldr_source *source, uint64_t offset, uint64_t length,
                                  ldr_error *error) {
    if (offset <= source->size && length <= source->size - offset)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is truncated: expected %" PRIu64 " bytes at byte %" PRIu64
                    ", but it has only %" PRIu64 " in all. Download or copy it again",
                    source->path, length, offset, source->size);
}

ldr_status ldr_source_check_unchanged(const ldr_source *source, ldr_error *error) {
    return source->store->check_unchanged && !source->is_spool
               ? source->store->check_unchanged(source, error)
               : LDR_OK;
}

ldr_status ldr_source_read(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                           ldr_error *error) {
    LDR_TRY(ldr_source_check_range(source, offset, length, error));
    return length ? source->store->read(source, offset, buffer, length, error) : LDR_OK;
}

ldr_status ldr_source_read_all(const ldr_source *source, uint64_t limit, char **text,
                               ldr_error *error) {
    *text = NULL;
    if (source->size > limit)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is too large: it has %s, and the limit is %s",
                        source->path, ldr_size_text(source->size).text, ldr_size_text(limit).text);
    char *bytes = malloc(source->size + 1);
    if (!bytes)
        return ldr_out_of_memory(error);
    ldr_status status = ldr_source_read(source, 0, bytes, source->size, error);
    if (status != LDR_OK) {
        free(bytes);
        return status;
    }
    bytes[source->size] = '\0';
    *text = bytes;
    return LDR_OK;
}
