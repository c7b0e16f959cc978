/* Finds the safetensors files of an export, and makes sure that they are one set. */
#include "host/formats/safetensors/set.h"

#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/export_set.h"
#include "host/formats/safetensors/reader.h"

#include <stdlib.h>

ldr_status ldr_export_add_file(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               const ldr_warnings *warnings, ldr_error *error) {
    size_t first = checkpoint->tensors.count;
    json_t *metadata = NULL;
    ldr_status status = ldr_safetensors_add(checkpoint, source, shard, &metadata, error);
    if (status == LDR_OK)
        status = ldr_record_read(checkpoint, source->path, metadata, first, warnings, error);
    json_decref(metadata);
    return status;
}

/* ---- Ranks ---- */

static int rank_in_name(const char *name) {
    return ldr_numbered_name(name, "rank-", ".safetensors");
}

static int compare_ranks(const void *left, const void *right) {
    return rank_in_name(*(const char *const *)left) - rank_in_name(*(const char *const *)right);
}

static ldr_status add_rank(ldr_checkpoint *checkpoint, const char *name,
                           const ldr_warnings *warnings, ldr_error *error) {
    const char *path = ldr_path_join(&checkpoint->arena, checkpoint->folder, name);
    ldr_source *source;
    if (!path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_open(checkpoint->files, path, &source, error));
    LDR_TRY(ldr_check_download(source, error));
    return ldr_export_add_file(checkpoint, source, rank_in_name(name), warnings, error);
}

static ldr_status add_ranks(ldr_checkpoint *checkpoint, ldr_folder *folder,
                            const ldr_warnings *warnings, ldr_error *error) {
    if (folder->names.count > 0)
        qsort(folder->names.items, folder->names.count, sizeof(char *), compare_ranks);
    ldr_status status = LDR_OK;
    for (size_t i = 0; i < folder->names.count; i++) {
        const char *name = folder->names.items[i];
        if (rank_in_name(name) < 0)
            continue;
        LDR_TRY(add_rank(checkpoint, name, warnings, error));
        if (status == LDR_OK)
            status = ldr_export_check_rank(checkpoint, rank_in_name(name), error);
    }
    /* With no record at all, the files only happen to have such names. */
    if (checkpoint->exported.layout == LDR_LAYOUT_UNSET) {
        ldr_forget_tensors(checkpoint);
        ldr_records_forget(checkpoint);
        return LDR_OK;
    }
    checkpoint->format = "safetensors";
    return status == LDR_OK ? ldr_export_join_ranks(checkpoint, error) : status;
}

static ldr_status find_ranks(ldr_checkpoint *checkpoint, bool even_beside_whole,
                             const ldr_warnings *warnings, ldr_error *error) {
    ldr_folder folder;
    ldr_status status = ldr_files_list(checkpoint->files, checkpoint->folder, &folder, error);
    if (status == LDR_OK &&
        (even_beside_whole || !(ldr_folder_has(&folder, "model.safetensors") ||
                                ldr_folder_has(&folder, "model.safetensors.index.json"))))
        status = add_ranks(checkpoint, &folder, warnings, error);
    free(folder.names.items);
    return status;
}

ldr_status ldr_export_find_ranks(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                                 ldr_error *error) {
    return find_ranks(checkpoint, false, warnings, error);
}

/* For a rank's file that was named, or found under another name. */
static ldr_status extend_to_set(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                                ldr_error *error) {
    ldr_record *record = checkpoint->exported.records;
    if (rank_in_name(ldr_path_name(record->file)) < 0 || record->tp * record->pp == 1) {
        /* Its tensors were added as shard 0. */
        record->rank %= record->tp * record->pp;
        return ldr_export_join_ranks(checkpoint, error);
    }
    ldr_forget_tensors(checkpoint);
    ldr_records_forget(checkpoint);
    checkpoint->digests.count = 0;
    return find_ranks(checkpoint, true, warnings, error);
}

/* ---- Whole models ---- */

static ldr_status require_shards(ldr_checkpoint *checkpoint, ldr_error *error) {
    const ldr_record *records = checkpoint->exported.records;
    bool *present = LDR_NEW(&checkpoint->arena, bool, (size_t)records->shards);
    if (!present)
        return ldr_out_of_memory(error);
    for (const ldr_record *record = records; record; record = record->next)
        present[record->shard - 1] = true;
    return ldr_require_all(checkpoint->path, "shard", present, records->shards, 1, error);
}

/* People edit config.json, and expect what transformers would then do. */
static ldr_status prefer_config_file(ldr_checkpoint *checkpoint, ldr_error *error) {
    const char *path = ldr_path_join(&checkpoint->arena, checkpoint->folder, "config.json");
    if (!path)
        return ldr_out_of_memory(error);
    if (checkpoint->exported.layout == LDR_LAYOUT_HF && ldr_files_exists(checkpoint->files, path)) {
        json_decref(checkpoint->config);
        checkpoint->config = NULL;
        checkpoint->config_path = NULL;
    }
    return LDR_OK;
}

ldr_status ldr_export_finish(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                             ldr_error *error) {
    const ldr_record *records = checkpoint->exported.records;
    if (!records || checkpoint->exported.layout == LDR_LAYOUT_UNSET)
        return LDR_OK;
    LDR_TRY(ldr_records_agree(checkpoint, error));
    if (!records->next && records->rank >= 0)
        return extend_to_set(checkpoint, warnings, error);
    for (const ldr_record *record = records; record; record = record->next) {
        if (record->intact && record->rank >= 0)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is rank %d of an export, and cannot be a shard of %s", record->file,
                            record->rank, checkpoint->path);
    }
    for (const ldr_record *record = records; record; record = record->next) {
        if (record->intact)
            continue;
        ldr_warn(
            warnings,
            "%s is not as the export wrote it, so nothing shows that the shards belong together",
            record->file);
        ldr_records_forget(checkpoint);
        return LDR_OK;
    }
    LDR_TRY(require_shards(checkpoint, error));
    LDR_TRY(ldr_records_match_set(checkpoint, error));
    return prefer_config_file(checkpoint, error);
}
