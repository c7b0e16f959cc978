#include "host/checkpoint/weights.h"

#include "host/base/text.h"
#include "host/checkpoint/formats.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <fnmatch.h>
#include <stdlib.h>

bool ldr_is_index(const char *name) {
    return ldr_ends_with(name, ".index.json") || fnmatch("*.index.*.json", name, 0) == 0;
}

bool ldr_may_be_weights(const char *name) {
    static const char *const trainer_files[] = {"training_args", "optimizer", "scheduler",
                                                "rng_state",     "scaler",    "tokenizer"};
    for (size_t i = 0; i < LDR_COUNT(trainer_files); i++)
        if (ldr_starts_with(name, trainer_files[i]))
            return false;
    for (const ldr_format *format = ldr_formats; format->name; format++)
        for (size_t i = 0; i < LDR_COUNT(format->endings) && format->endings[i]; i++)
            if (ldr_ends_with(name, format->endings[i]))
                return true;
    return false;
}

ldr_status ldr_add_weights_file(ldr_checkpoint *checkpoint, const char *path, int shard,
                                const ldr_warnings *warnings, ldr_error *error) {
    ldr_source *source;
    ldr_file_head head;
    if (!path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_open(checkpoint->files, path, &source, error));
    LDR_TRY(ldr_read_head(source, &head, error));
    for (const ldr_format *format = ldr_formats; format->name; format++) {
        if (!format->recognises || !format->recognises(&head))
            continue;
        if (checkpoint->metadata)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is a GGUF file, which cannot be a shard of another format",
                            checkpoint->config_path);
        checkpoint->format = format->name;
        return format->add_file(checkpoint, source, shard, warnings, error);
    }
    return ldr_refuse_unknown(&head, error);
}

ldr_status ldr_add_file_set(ldr_checkpoint *checkpoint, const ldr_paths *paths,
                            const ldr_warnings *warnings, ldr_error *error) {
    LDR_TRY(ldr_check_file_set(checkpoint, paths, error));
    for (size_t i = 0; i < paths->count; i++) {
        int shard = checkpoint->sharding == LDR_EVEN_SLICES ? (int)i : 0;
        LDR_TRY(ldr_add_weights_file(checkpoint, paths->items[i], shard, warnings, error));
    }
    return LDR_OK;
}

/* ---- Indexes ---- */

typedef struct shard_index {
    const char *path, *folder;
    json_t *root, *weight_map;
    ldr_map path_of; /* from a file's name in the index */
    ldr_paths paths;
} shard_index;

static int compare_paths(const void *a, const void *b) {
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

static ldr_status list_files(ldr_arena *arena, shard_index *index, ldr_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(index->weight_map, name, value) {
        const char *file = ldr_json_plain_string(value);
        if (!file || !ldr_path_stays_inside(file))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s: %s must map to a file in the model's folder, not outside it; "
                            "found %s",
                            index->path, name, file ? file : "no name");
        if (ldr_map_get(&index->path_of, file, 0))
            continue;
        if (index->paths.count >= LDR_MAX_SHARDS)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s names too many files; the limit is %d",
                            index->path, LDR_MAX_SHARDS);
        const char *path = ldr_path_join(arena, index->folder, file);
        if (!path || !ldr_map_put(&index->path_of, file, 0, path) || !LDR_PUSH(&index->paths, path))
            return ldr_out_of_memory(error);
    }
    if (index->paths.count == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s names no files: expected a weight_map from tensors to shards",
                        index->path);
    qsort(index->paths.items, index->paths.count, sizeof(char *), compare_paths);
    return LDR_OK;
}

static ldr_status check_index(const ldr_checkpoint *checkpoint, const shard_index *index,
                              const ldr_warnings *warnings, ldr_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(index->weight_map, name, value) {
        const char *path = ldr_map_get(&index->path_of, json_string_value(value), 0);
        const ldr_stored *tensor = ldr_checkpoint_find(checkpoint, name, 0);
        if (!tensor || !ldr_equal(tensor->file, path))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is missing from %s, where %s places it. The files may come from "
                            "different revisions: download the model again, into an empty folder",
                            name, path, ldr_path_name(index->path));
    }
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        if (!json_object_get(index->weight_map, tensor->name)) {
            ldr_warn(warnings,
                     "%s omits %zu of the tensors in its shards, such as %s; all are read",
                     index->path, checkpoint->tensors.count - json_object_size(index->weight_map),
                     tensor->name);
            break;
        }
    }
    return LDR_OK;
}

ldr_status ldr_add_indexed_files(ldr_checkpoint *checkpoint, const char *index_path,
                                 const ldr_warnings *warnings, ldr_error *error) {
    shard_index index = {.path = index_path};
    index.folder = index_path ? ldr_path_parent(&checkpoint->arena, index_path) : NULL;
    if (!index.folder)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_json_read_object(checkpoint->files, index_path, &index.root, error));
    index.weight_map = json_object_get(index.root, "weight_map");
    ldr_status status = list_files(&checkpoint->arena, &index, error);
    if (status == LDR_OK)
        status = ldr_add_file_set(checkpoint, &index.paths, warnings, error);
    if (status == LDR_OK)
        status = check_index(checkpoint, &index, warnings, error);
    free(index.paths.items);
    ldr_map_free(&index.path_of);
    json_decref(index.root);
    return status;
}
