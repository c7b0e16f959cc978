#include "host/checkpoint/open.h"

#include "host/base/text.h"
#include "host/checkpoint/find.h"
#include "host/checkpoint/formats.h"
#include "host/checkpoint/hub.h"
#include "host/checkpoint/usual_names.h"
#include "host/checkpoint/weights.h"
#include "host/formats/export_record.h"
#include "host/formats/export_set.h"
#include "host/formats/json_text.h"
#include "host/formats/peft/adapter.h"
#include "host/formats/safetensors/set.h"
#include "host/storage/network.h"

#include <stdlib.h>

static ldr_status add_weights(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                              ldr_error *error) {
    const char *path = checkpoint->path;
    if (ldr_files_is_folder(checkpoint->files, path)) {
        checkpoint->folder = path;
        LDR_TRY(ldr_export_follow_pending(checkpoint, LDR_PENDING_FOLDER, warnings, error));
        LDR_TRY(ldr_export_find_ranks(checkpoint, warnings, error));
        return checkpoint->format ? LDR_OK : ldr_add_folder(checkpoint, warnings, error);
    }
    /* Beside a link, not beside its target: a cache's blobs have no siblings. */
    checkpoint->folder = ldr_path_parent(&checkpoint->arena, path);
    if (!checkpoint->folder)
        return ldr_out_of_memory(error);
    if (ldr_is_index(ldr_path_name(path)))
        return ldr_add_indexed_files(checkpoint, path, warnings, error);
    return ldr_add_weights_file(checkpoint, path, 0, warnings, error);
}

static ldr_status find_weights(ldr_checkpoint *checkpoint, const char *path,
                               const ldr_warnings *warnings, ldr_error *error) {
    for (const ldr_format *format = ldr_formats; format->name && !checkpoint->format; format++)
        if (format->open_set)
            LDR_TRY(format->open_set(checkpoint, path, warnings, error));
    if (checkpoint->format)
        return LDR_OK;
    LDR_TRY(ldr_locate(checkpoint, path, error));
    LDR_TRY(add_weights(checkpoint, warnings, error));
    return ldr_export_finish(checkpoint, warnings, error);
}

static ldr_status find_config(ldr_checkpoint *checkpoint, ldr_error *error) {
    static const char *const names[] = {"config.json", "params.json"};
    /* Some folders hold a model twice, and then params.json goes with the consolidated files. */
    size_t first =
        checkpoint->tensors.count > 0 &&
        ldr_starts_with(ldr_path_name(checkpoint->tensors.items[0].file), "consolidated");
    for (size_t i = 0; i < LDR_COUNT(names) && !checkpoint->config_path; i++) {
        const char *path = ldr_path_join(&checkpoint->arena, checkpoint->folder,
                                         names[(first + i) % LDR_COUNT(names)]);
        if (!path)
            return ldr_out_of_memory(error);
        LDR_TRY(ldr_files_permit(checkpoint->files, path, error));
        if (ldr_files_exists(checkpoint->files, path))
            checkpoint->config_path = path;
    }
    return LDR_OK;
}

static ldr_status read_config(ldr_checkpoint *checkpoint, ldr_error *error) {
    ldr_error failure;
    LDR_TRY(find_config(checkpoint, error));
    if (!checkpoint->config_path)
        return LDR_OK;
    ldr_status status = ldr_json_read_object(checkpoint->files, checkpoint->config_path,
                                             &checkpoint->config, &failure);
    if (status == LDR_OK)
        return LDR_OK;
    if (!checkpoint->format || (status != LDR_ERROR_MODEL && status != LDR_ERROR_NOT_FOUND))
        return ldr_fail(error, status, "%s", failure.message);
    checkpoint->config_error = ldr_arena_string(&checkpoint->arena, failure.message);
    return checkpoint->config_error ? LDR_OK : ldr_out_of_memory(error);
}

/* Whoever wants it from a local folder can read it there. It is no part of the model's version. */
static ldr_status read_generation_config(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                                         ldr_error *error) {
    if (!checkpoint->format || !ldr_is_url(checkpoint->folder))
        return LDR_OK;
    const char *path =
        ldr_path_join(&checkpoint->arena, checkpoint->folder, "generation_config.json");
    if (!path)
        return ldr_out_of_memory(error);
    ldr_files apart = ldr_files_beside(checkpoint->files);
    ldr_error failure;
    ldr_status status =
        ldr_files_exists(&apart, path)
            ? ldr_json_read_object(&apart, path, &checkpoint->generation_config, &failure)
            : LDR_OK;
    ldr_files_close(&apart);
    if (status == LDR_ERROR_MODEL)
        ldr_warn(warnings, "%s", failure.message);
    else if (status != LDR_OK)
        return ldr_fail(error, status, "%s", failure.message);
    return LDR_OK;
}

static ldr_status share_digests(const ldr_checkpoint *checkpoint, ldr_error *error) {
    return ldr_files_add_digests(checkpoint->files, checkpoint->digests.items,
                                 checkpoint->digests.count, error);
}

ldr_status ldr_checkpoint_open_once(ldr_files *files, const char *path,
                                    const ldr_warnings *warnings, ldr_checkpoint *checkpoint,
                                    ldr_error *error) {
    *checkpoint = (ldr_checkpoint){.files = files, .weights_prefix = "", .shard_count = 1};
    if (ldr_is_url(path) && !(files->usual_names = ldr_usual_model_names(&files->arena, path)))
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_locate(files, path, warnings, &path, error));
    ldr_status status = find_weights(checkpoint, path, warnings, error);
    if (status == LDR_ERROR_MODEL || status == LDR_ERROR_NOT_FOUND)
        ldr_export_mention_kept(checkpoint, error);
    LDR_TRY(status);
    if (!checkpoint->config && !ldr_format_named(checkpoint->format)->ignores_config_file)
        LDR_TRY(read_config(checkpoint, error));
    /* It names a file of this folder, and would mislead transformers in an export. */
    json_object_del(checkpoint->config, LDR_WEIGHTS_KEY);
    if (json_array_size(json_object_get(checkpoint->config, "configuration_files")) > 0)
        ldr_warn(warnings,
                 "%s lists configuration_files, of which transformers may read one in its place. "
                 "They are ignored here",
                 checkpoint->config_path ? checkpoint->config_path : checkpoint->path);
    if (!checkpoint->format && !checkpoint->config)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "%s holds no model: the weights (model.safetensors, pytorch_model.bin, "
                        "their .index.json, consolidated.00.pth or a ZeRO checkpoint) and "
                        "config.json are missing",
                        checkpoint->path);
    LDR_TRY(read_generation_config(checkpoint, warnings, error));
    return share_digests(checkpoint, error);
}

ldr_status ldr_checkpoint_need_weights(const ldr_checkpoint *checkpoint, ldr_error *error) {
    const ldr_error *why = checkpoint->weights_error;
    if (checkpoint->format)
        return LDR_OK;
    if (why)
        return ldr_fail(error, why->status, "%s", why->message);
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "%s has a configuration, but its weights are missing: no model.safetensors, "
                    "pytorch_model.bin or index of either was found",
                    checkpoint->path);
}

ldr_status ldr_adapter_open(ldr_files *files, const char *path, const ldr_warnings *warnings,
                            ldr_adapter *adapter, ldr_error *error) {
    *adapter =
        (ldr_adapter){.checkpoint = {.files = files, .weights_prefix = "", .shard_count = 1}};
    ldr_checkpoint *checkpoint = &adapter->checkpoint;
    files->usual_names = ldr_usual_adapter_names;
    LDR_TRY(ldr_files_locate(files, path, warnings, &path, error));
    LDR_TRY(ldr_pin_model(files, path, error));
    LDR_TRY(ldr_locate(checkpoint, path, error));
    LDR_TRY(ldr_adapter_read(adapter, ldr_add_weights_file, warnings, error));
    return share_digests(checkpoint, error);
}

void ldr_checkpoint_close(ldr_checkpoint *checkpoint) {
    json_decref(checkpoint->config);
    json_decref(checkpoint->metadata);
    json_decref(checkpoint->generation_config);
    json_decref(checkpoint->exported.probes);
    json_decref(checkpoint->exported.rules);
    free(checkpoint->tensors.items);
    free(checkpoint->digests.items);
    ldr_map_free(&checkpoint->positions);
    ldr_arena_free(&checkpoint->arena);
    *checkpoint = (ldr_checkpoint){0};
}
