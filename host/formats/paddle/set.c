/* Finds the files of a set of ranks. With our name maps, it is an export like any other. */
#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/export_set.h"
#include "host/formats/identify.h"
#include "host/formats/json_text.h"
#include "host/formats/paddle/paddle.h"
#include "host/formats/torch/torch.h"

#include <stdlib.h>

#define RANK_MARK "_dist"
#define PENDING_MARK LDR_PENDING_FOLDER "-"

bool ldr_is_paddle(const ldr_file_head *head) {
    return ldr_is_pickle(head) && ldr_ends_with(head->source->path, LDR_PADDLE_PARAMETERS);
}

ldr_status ldr_paddle_add_unmapped(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                                   const ldr_warnings *warnings, ldr_error *error) {
    return ldr_paddle_add_file(checkpoint, source, shard, NULL, warnings, error);
}

int ldr_paddle_rank(const char *name, const char *prefix) {
    static const char *const suffixes[] = {LDR_PADDLE_PARAMETERS, LDR_PADDLE_ATTRIBUTES,
                                           LDR_PADDLE_MAP};
    int rank = -1;
    for (size_t i = 0; rank < 0 && i < LDR_COUNT(suffixes) && ldr_starts_with(name, prefix); i++)
        rank = ldr_numbered_name(name + strlen(prefix), RANK_MARK, suffixes[i]);
    return rank;
}

/* The length of the prefix in the name of a rank's file; else -1. */
static int prefix_length(const char *name) {
    for (const char *mark = name; (mark = strstr(mark, RANK_MARK)); mark++)
        if (ldr_paddle_rank(mark, "") >= 0)
            return (int)(mark - name);
    return -1;
}

static const char *rank_path(ldr_checkpoint *checkpoint, const char *prefix, int rank,
                             const char *suffix) {
    const char *name =
        ldr_arena_format(&checkpoint->arena, "%s" RANK_MARK "%d%s", prefix, rank, suffix);
    return name ? ldr_path_join(&checkpoint->arena, checkpoint->folder, name) : NULL;
}

ldr_status ldr_paddle_open_file(ldr_checkpoint *checkpoint, const char *prefix, int rank,
                                const char *suffix, ldr_source **source, ldr_error *error) {
    const char *path = rank_path(checkpoint, prefix, rank, suffix);
    if (!path)
        return ldr_out_of_memory(error);
    ldr_status status = ldr_files_open(checkpoint->files, path, source, error);
    if (status == LDR_ERROR_NOT_FOUND)
        ldr_error_prepend(error, "rank %d is incomplete: ", rank);
    return status == LDR_OK ? ldr_check_download(*source, error) : status;
}

static ldr_status add_mapped_rank(ldr_checkpoint *checkpoint, const char *prefix, int rank,
                                  const ldr_warnings *warnings, ldr_error *error) {
    const char *path = rank_path(checkpoint, prefix, rank, LDR_PADDLE_MAP);
    if (!path)
        return ldr_out_of_memory(error);
    ldr_source *source;
    LDR_TRY(ldr_paddle_open_file(checkpoint, prefix, rank, LDR_PADDLE_PARAMETERS, &source, error));
    json_t *map = NULL;
    LDR_TRY(ldr_json_read_object(checkpoint->files, path, &map, error));
    size_t first = checkpoint->tensors.count;
    ldr_status status = ldr_paddle_add_file(checkpoint, source, rank, json_object_get(map, "names"),
                                            warnings, error);
    if (status == LDR_OK)
        status =
            ldr_record_read(checkpoint, path, json_object_get(map, "metadata"), first, NULL, error);
    json_decref(map);
    LDR_TRY(status);
    if (!checkpoint->exported.records->intact)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s does not describe the tensors of %s, which another program may have "
                        "saved again. Remove the *" LDR_PADDLE_MAP " files to load the set raw",
                        path, ldr_path_name(source->path));
    return ldr_export_check_rank(checkpoint, rank, error);
}

typedef struct members {
    bool *present;
    int count;
    bool mapped, described; /* some rank has a map; some has a .pdattr */
} members;

static ldr_status list_members(ldr_checkpoint *checkpoint, const char *prefix, members *found,
                               ldr_error *error) {
    *found = (members){.present = LDR_NEW(&checkpoint->arena, bool, LDR_MAX_RANKS)};
    if (!found->present)
        return ldr_out_of_memory(error);
    ldr_folder folder;
    ldr_status status = ldr_files_list(checkpoint->files, checkpoint->folder, &folder, error);
    for (size_t i = 0; status == LDR_OK && i < folder.names.count; i++) {
        const char *name = folder.names.items[i];
        int rank = ldr_paddle_rank(name, prefix);
        if (rank >= LDR_MAX_RANKS)
            status = ldr_fail(error, LDR_ERROR_MODEL, "%s in %s passes the limit of %d ranks", name,
                              checkpoint->folder, LDR_MAX_RANKS);
        if (rank < 0 || rank >= LDR_MAX_RANKS)
            continue;
        found->count += !found->present[rank];
        found->present[rank] = true;
        found->mapped |= ldr_ends_with(name, LDR_PADDLE_MAP);
        found->described |= ldr_ends_with(name, LDR_PADDLE_ATTRIBUTES);
    }
    free(folder.names.items);
    return status;
}

static ldr_status add_members(ldr_checkpoint *checkpoint, const char *prefix, const members *found,
                              const ldr_warnings *warnings, ldr_error *error) {
    checkpoint->format = LDR_PADDLE_FORMAT;
    if (!found->mapped)
        return ldr_paddle_merge(checkpoint, prefix, found->present, warnings, error);
    for (int rank = 0; rank < LDR_MAX_RANKS; rank++)
        if (found->present[rank])
            LDR_TRY(add_mapped_rank(checkpoint, prefix, rank, warnings, error));
    return ldr_export_join_ranks(checkpoint, error);
}

static ldr_status find_members(ldr_checkpoint *checkpoint, const char *prefix, members *found,
                               const ldr_warnings *warnings, ldr_error *error) {
    if (!prefix || !checkpoint->folder)
        return ldr_out_of_memory(error);
    const char *pending = ldr_arena_format(&checkpoint->arena, PENDING_MARK "%s", prefix);
    LDR_TRY(ldr_export_follow_pending(checkpoint, pending, warnings, error));
    return list_members(checkpoint, prefix, found, error);
}

/* As one made for an --out that then served as a prefix. */
static bool is_empty_folder(ldr_checkpoint *checkpoint, const char *path) {
    ldr_folder folder = {0};
    bool empty = ldr_files_is_folder(checkpoint->files, path) &&
                 ldr_files_list(checkpoint->files, path, &folder, NULL) == LDR_OK &&
                 folder.names.count == 0;
    free(folder.names.items);
    return empty;
}

ldr_status ldr_paddle_open_set(ldr_checkpoint *checkpoint, const char *path,
                               const ldr_warnings *warnings, ldr_error *error) {
    const char *name = ldr_path_name(path);
    bool exists = ldr_files_exists(checkpoint->files, path) && !is_empty_folder(checkpoint, path);
    int length = exists ? prefix_length(name) : (int)strlen(name);
    if (length <= 0 || (exists && ldr_files_is_folder(checkpoint->files, path)))
        return LDR_OK;
    ldr_arena *arena = &checkpoint->arena;
    const char *prefix = ldr_arena_text(arena, name, (size_t)length);
    members found = {0};
    ldr_error failure;
    checkpoint->folder = ldr_path_parent(arena, path);
    ldr_status status = find_members(checkpoint, prefix, &found, warnings, &failure);
    if (status == LDR_ERROR_MEMORY || status == LDR_ERROR_MODEL)
        return ldr_fail(error, status, "%s", failure.message);
    /* Anything else is for the other readers to find, or to miss. A file that is named and has
     * nothing to say how it was split stands alone. */
    if (status != LDR_OK || found.count == 0 || (exists && !found.mapped && !found.described)) {
        checkpoint->path = checkpoint->folder = NULL;
        return LDR_OK;
    }
    checkpoint->path = ldr_arena_string(arena, path);
    if (!checkpoint->path)
        return ldr_out_of_memory(error);
    return add_members(checkpoint, prefix, &found, warnings, error);
}

/* A set that was being replaced may have no file outside its pending folder. */
static ldr_status find_pending_prefix(ldr_checkpoint *checkpoint, const char **prefix,
                                      ldr_error *error) {
    ldr_folder hidden;
    ldr_status status =
        ldr_files_list_hidden(checkpoint->files, checkpoint->folder, &hidden, error);
    for (size_t i = 0; status == LDR_OK && !*prefix && i < hidden.names.count; i++)
        if (ldr_starts_with(hidden.names.items[i], PENDING_MARK))
            *prefix = hidden.names.items[i] + strlen(PENDING_MARK);
    free(hidden.names.items);
    return status;
}

ldr_status ldr_paddle_find_set(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                               const ldr_warnings *warnings, ldr_error *error) {
    const char *prefix = NULL;
    LDR_TRY(find_pending_prefix(checkpoint, &prefix, error));
    for (size_t i = 0; i < folder->names.count; i++) {
        const char *name = folder->names.items[i];
        int length = prefix_length(name);
        if (length <= 0 || (prefix && ldr_paddle_rank(name, prefix) >= 0))
            continue;
        if (prefix)
            return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                            "%s holds several sets of Paddle files, such as %s and %.*s. Add the "
                            "prefix of one to the path",
                            folder->path, prefix, length, name);
        prefix = ldr_arena_text(&checkpoint->arena, name, (size_t)length);
        if (!prefix)
            return ldr_out_of_memory(error);
    }
    if (!prefix)
        return LDR_OK;
    members found = {0};
    LDR_TRY(find_members(checkpoint, prefix, &found, warnings, error));
    return found.count > 0 ? add_members(checkpoint, prefix, &found, warnings, error) : LDR_OK;
}
