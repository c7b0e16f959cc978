#include "host/formats/export_set.h"

#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/stored.h"

#include <stdlib.h>

ldr_status ldr_export_follow_pending(ldr_checkpoint *checkpoint, const char *name,
                                     const ldr_warnings *warnings, ldr_error *error) {
    const char *pending = name ? ldr_path_join(&checkpoint->arena, checkpoint->folder, name) : NULL;
    if (!pending)
        return ldr_out_of_memory(error);
    if (!ldr_files_is_folder(checkpoint->files, pending))
        return LDR_OK;
    ldr_folder folder;
    ldr_status status = ldr_files_list(checkpoint->files, pending, &folder, error);
    if (status == LDR_OK && folder.names.count > 0) {
        ldr_warn(warnings,
                 "an export into %s was interrupted at its very end; it is read, whole, from %s. "
                 "Export again with --force before other programs use the folder",
                 checkpoint->folder, name);
        checkpoint->path = checkpoint->folder = pending;
    }
    free(folder.names.items);
    return status;
}

void ldr_export_mention_kept(const ldr_checkpoint *checkpoint, ldr_error *error) {
    ldr_folder hidden = {0};
    if (checkpoint->folder)
        ldr_files_list_hidden(checkpoint->files, checkpoint->folder, &hidden, NULL);
    for (size_t i = 0; i < hidden.names.count; i++)
        if (ldr_starts_with(hidden.names.items[i], LDR_KEPT_FOLDER))
            ldr_error_append(error,
                             ". Not all ranks of the last export finished; the one that they were "
                             "replacing is whole in %s/%s",
                             checkpoint->folder, hidden.names.items[i]);
    free(hidden.names.items);
}

/* The kept folder holds links to the earlier files, so a rank is yet to be replaced while it is the
 * same file as its namesake there. */
static ldr_status is_kept(const ldr_files *files, const char *kept, const ldr_source *source,
                          bool *same, ldr_error *error) {
    ldr_files apart = ldr_files_beside(files);
    ldr_source *namesake = NULL;
    const char *path = ldr_path_join(&apart.arena, kept, ldr_path_name(source->path));
    ldr_status status = path ? ldr_files_open(&apart, path, &namesake, NULL) : LDR_ERROR_MEMORY;
    *same = namesake && namesake->identity.device == source->identity.device &&
            namesake->identity.inode == source->identity.inode;
    ldr_files_close(&apart);
    return status == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : LDR_OK;
}

static ldr_status check_against_kept(const ldr_checkpoint *checkpoint, const char *kept,
                                     ldr_error *error) {
    const ldr_source *replaced = NULL, *remaining = NULL, *last = NULL;
    if (!kept)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        if (tensor->piece_count == 0 || tensor->pieces->source == last)
            continue;
        bool same;
        last = tensor->pieces->source;
        LDR_TRY(is_kept(checkpoint->files, kept, last, &same, error));
        *(same ? &remaining : &replaced) = last;
    }
    if (!replaced || !remaining)
        return LDR_OK;
    ldr_error_set(error, LDR_ERROR_MODEL,
                  "%s mixes files of different exports: %s was replaced by one with other weights, "
                  "and %s was not. Export the remaining ranks, with --force",
                  checkpoint->path, ldr_path_name(replaced->path), ldr_path_name(remaining->path));
    ldr_export_mention_kept(checkpoint, error);
    return LDR_ERROR_MODEL;
}

ldr_status ldr_export_check_replaced(const ldr_checkpoint *checkpoint, ldr_error *error) {
    if (checkpoint->sharding != LDR_RANKS || ldr_is_url(checkpoint->folder))
        return LDR_OK;
    ldr_files *files = checkpoint->files;
    ldr_folder hidden;
    ldr_status status = ldr_files_list_hidden(files, checkpoint->folder, &hidden, error);
    for (size_t i = 0; status == LDR_OK && i < hidden.names.count; i++)
        if (ldr_starts_with(hidden.names.items[i], LDR_KEPT_FOLDER))
            status = check_against_kept(
                checkpoint, ldr_path_join(&files->arena, checkpoint->folder, hidden.names.items[i]),
                error);
    free(hidden.names.items);
    return status;
}

ldr_status ldr_require_all(const char *path, const char *thing, const bool *present, int count,
                           int base, ldr_error *error) {
    ldr_error list = {0};
    int missing = 0;
    for (int i = 0; i < count; i++) {
        int first = i;
        while (i < count && !present[i])
            i++;
        if (i - first > 16)
            ldr_error_append(&list, "%s%d to %d", missing ? ", " : "", first + base, i - 1 + base);
        for (int k = first; i - first <= 16 && k < i; k++)
            ldr_error_append(&list, "%s%d", missing || k > first ? ", " : "", k + base);
        missing += i - first;
    }
    if (missing == 0)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "%s is incomplete: of its %d %ss, %s%s %.3400s %s missing. Put all of the "
                    "files in one folder and name that, or export them again",
                    path, count, thing, thing, missing > 1 ? "s" : "", list.message,
                    missing > 1 ? "are" : "is");
}

void ldr_forget_tensors(ldr_checkpoint *checkpoint) {
    checkpoint->tensors.count = 0;
    checkpoint->name_bytes = 0;
    ldr_map_free(&checkpoint->positions);
    checkpoint->positions = (ldr_map){0};
}

ldr_status ldr_export_check_rank(const ldr_checkpoint *checkpoint, int rank, ldr_error *error) {
    const ldr_record *record = checkpoint->exported.records;
    if (!record->intact || record->rank < 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is not rank %d as an export wrote it: its metadata is missing, or does "
                        "not describe its tensors. Export that rank again",
                        record->file, rank);
    if (record->rank != rank)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s should hold rank %d, and holds rank %d: it was renamed or copied",
                        record->file, rank, record->rank);
    return LDR_OK;
}

static ldr_status check_replica(const ldr_checkpoint *checkpoint, const ldr_stored *replica,
                                ldr_error *error) {
    const ldr_stored *kept =
        ldr_checkpoint_find(checkpoint, replica->name, replica->shard % checkpoint->shard_count);
    if (kept && kept->checksum == replica->checksum)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s mixes files of different exports: %s in %s differs from that of rank %d, "
                    "which it should repeat. Export all of them again, with --force",
                    checkpoint->path, replica->name, replica->file,
                    replica->shard % checkpoint->shard_count);
}

/* The tensors of one rank, among those of all. */
typedef struct member {
    int rank;
    size_t first, count;
} member;

/* Makes the chosen ranks the shards, and sets the others aside. */
static ldr_status regroup(ldr_checkpoint *checkpoint, member *chosen, ldr_error *error) {
    size_t count = checkpoint->tensors.count, spare = 0;
    ldr_stored *all =
        ldr_arena_copy(&checkpoint->arena, checkpoint->tensors.items, count, sizeof *all);
    if (!all)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++) {
        member *owner = &chosen[all[i].shard % checkpoint->shard_count];
        if (owner->rank == all[i].shard && owner->count++ == 0)
            owner->first = i;
    }
    ldr_forget_tensors(checkpoint);
    for (int shard = 0; shard < checkpoint->shard_count; shard++)
        for (size_t i = 0; i < chosen[shard].count; i++) {
            ldr_stored tensor = all[chosen[shard].first + i];
            tensor.shard = shard;
            LDR_TRY(ldr_stored_add(checkpoint, &tensor, error));
        }
    for (size_t i = 0; i < count; i++) {
        if (chosen[all[i].shard % checkpoint->shard_count].rank == all[i].shard)
            continue;
        LDR_TRY(check_replica(checkpoint, &all[i], error));
        all[spare++] = all[i];
    }
    checkpoint->exported.replicas = all;
    checkpoint->exported.replica_count = spare;
    return LDR_OK;
}

ldr_status ldr_export_join_ranks(ldr_checkpoint *checkpoint, ldr_error *error) {
    LDR_TRY(ldr_records_agree(checkpoint, error));
    const ldr_export_header *exported = &checkpoint->exported;
    int count = exported->tp * exported->pp;
    bool *present = LDR_NEW(&checkpoint->arena, bool, (size_t)count);
    member *chosen = LDR_NEW(&checkpoint->arena, member, (size_t)count);
    if (!present || !chosen)
        return ldr_out_of_memory(error);
    bool has_replicas = false;
    /* The lowest rank comes last, and wins. */
    for (const ldr_record *record = exported->records; record; record = record->next) {
        has_replicas |= record->rank >= count;
        present[record->rank % count] = true;
        chosen[record->rank % count].rank = record->rank;
    }
    LDR_TRY(ldr_require_all(checkpoint->path, "rank", present, count, 0, error));
    checkpoint->sharding = exported->layout == LDR_LAYOUT_RAW ? LDR_WHOLE : LDR_RANKS;
    checkpoint->shard_count = count;
    if (has_replicas)
        LDR_TRY(regroup(checkpoint, chosen, error));
    LDR_TRY(ldr_records_match_set(checkpoint, error));
    checkpoint->exported.records = NULL;
    return LDR_OK;
}
