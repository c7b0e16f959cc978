#include "host/checkpoint/find.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/checkpoint/diagnose.h"
#include "host/checkpoint/formats.h"
#include "host/checkpoint/weights.h"
#include "host/formats/gguf/gguf.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <fnmatch.h>
#include <stdlib.h>

typedef struct folder_search {
    ldr_checkpoint *checkpoint;
    const ldr_warnings *warnings;
    ldr_folder folder;
    ldr_paths paths;
    bool can_be_planned; /* though it failed */
} folder_search;

/* Each leaves checkpoint->format NULL if the folder is not of its kind. */
typedef ldr_status finder(folder_search *search, ldr_error *error);

static ldr_status add_named(folder_search *search, const char *name, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    const char *path = ldr_path_join(&checkpoint->arena, search->folder.path, name);
    if (ldr_is_index(name))
        return ldr_add_indexed_files(checkpoint, path, search->warnings, error);
    return ldr_add_weights_file(checkpoint, path, 0, search->warnings, error);
}

/* Appends a file to the set. A NULL name is out of memory. */
static ldr_status expect_file(folder_search *search, const char *name, ldr_error *error) {
    if (search->paths.count >= LDR_MAX_SHARDS)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s numbers too many shards; the limit is %d",
                        search->folder.path, LDR_MAX_SHARDS);
    const char *path =
        name ? ldr_path_join(&search->checkpoint->arena, search->folder.path, name) : NULL;
    return path && LDR_PUSH(&search->paths, path) ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status add_if_usable(folder_search *search, const char *name, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    if (name && ldr_path_stays_inside(name)) {
        const char *path = ldr_path_join(&checkpoint->arena, search->folder.path, name);
        if (!path)
            return ldr_out_of_memory(error);
        LDR_TRY(ldr_files_permit(checkpoint->files, path, error));
        if (ldr_files_exists(checkpoint->files, path))
            return add_named(search, name, error);
    }
    /* Exports of the first release kept this key, and not the file that it names. */
    ldr_warn(search->warnings,
             "%s: " LDR_WEIGHTS_KEY " in config.json is ignored: %s is not in the folder",
             search->folder.path, name ? name : "what it names");
    return LDR_OK;
}

/* Reading the configuration for good, and reporting its faults, is left until the weights are
 * known, since they may bring their own. */
static ldr_status find_named_in_config(folder_search *search, ldr_error *error) {
    if (!ldr_folder_has(&search->folder, "config.json"))
        return LDR_OK;
    ldr_files apart = ldr_files_beside(search->checkpoint->files);
    json_t *config = NULL;
    const char *path = ldr_path_join(&apart.arena, search->folder.path, "config.json");
    ldr_status status =
        path ? ldr_json_read_object(&apart, path, &config, error) : ldr_out_of_memory(error);
    ldr_files_close(&apart);
    const json_t *named = json_object_get(config, LDR_WEIGHTS_KEY);
    if (named && !json_is_null(named))
        status = add_if_usable(search, ldr_json_plain_string(named), error);
    else if (status == LDR_ERROR_MODEL || status == LDR_ERROR_NOT_FOUND ||
             status == LDR_ERROR_DENIED)
        status = LDR_OK;
    json_decref(config);
    return status;
}

static ldr_status find_hugging_face(folder_search *search, ldr_error *error) {
    static const char *const names[] = {"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        if (ldr_folder_has(&search->folder, names[i])) {
            ldr_mention_second_set(&search->folder, names[i], search->warnings);
            return add_named(search, names[i], error);
        }
    return LDR_OK;
}

/* consolidated.NN.pth: the slices that model-parallel ranks saved. */
static ldr_status find_slices(folder_search *search, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    int last = -1;
    for (size_t i = 0; i < search->folder.names.count; i++) {
        int number = ldr_numbered_name(search->folder.names.items[i], "consolidated.", ".pth");
        last = LDR_MAX(last, number);
    }
    for (int i = 0; i <= last; i++)
        LDR_TRY(expect_file(
            search, ldr_arena_format(&checkpoint->arena, "consolidated.%02d.pth", i), error));
    if (last > 0) {
        checkpoint->sharding = LDR_EVEN_SLICES;
        checkpoint->shard_count = last + 1;
    }
    return ldr_add_file_set(checkpoint, &search->paths, search->warnings, error);
}

static ldr_status find_own_set(folder_search *search, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    for (const ldr_format *format = ldr_formats; format->name && !checkpoint->format; format++)
        if (format->find_set)
            LDR_TRY(format->find_set(checkpoint, &search->folder, search->warnings, error));
    return LDR_OK;
}

/* The count in "model-00002-of-00006.safetensors"; else -1. */
static int stated_shard_count(const char *name, const char *prefix, const char *suffix) {
    const char *of = strstr(name, "-of-");
    return of && ldr_starts_with(name, prefix) ? ldr_numbered_name(of, "-of-", suffix) : -1;
}

/* Shards whose index was left behind: their names say how many there are. */
static ldr_status find_unindexed(folder_search *search, const char *prefix, const char *suffix,
                                 ldr_error *error) {
    int count = 0;
    for (size_t i = 0; i < search->folder.names.count; i++) {
        int stated = stated_shard_count(search->folder.names.items[i], prefix, suffix);
        if (stated > 0 && count > 0 && stated != count)
            return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                            "%s holds shards from a set of %d and from a set of %d, and the "
                            ".index.json that would choose is missing. Download the model again, "
                            "into an empty folder",
                            search->folder.path, count, stated);
        count = LDR_MAX(count, stated);
    }
    for (int i = 1; i <= count; i++)
        LDR_TRY(expect_file(search,
                            ldr_arena_format(&search->checkpoint->arena, "%s%05d-of-%05d%s", prefix,
                                             i, count, suffix),
                            error));
    LDR_TRY(ldr_add_file_set(search->checkpoint, &search->paths, search->warnings, error));
    if (count > 0)
        ldr_warn(search->warnings, "%s: the .index.json is missing, but all %d shards are there",
                 search->folder.path, count);
    return LDR_OK;
}

static ldr_status find_unindexed_safetensors(folder_search *search, ldr_error *error) {
    return find_unindexed(search, "model-", ".safetensors", error);
}

static ldr_status find_unindexed_pickles(folder_search *search, ldr_error *error) {
    return find_unindexed(search, "pytorch_model-", ".bin", error);
}

static ldr_status refuse_distributed(folder_search *search, ldr_error *error) {
    ldr_status status = ldr_refuse_distributed(&search->folder, error);
    search->can_be_planned = status != LDR_OK;
    return status;
}

/* A file of any other name is the model only if nothing else could be. */
static ldr_status find_only(folder_search *search, bool (*matches)(const char *),
                            ldr_error *error) {
    const char *found = NULL;
    for (size_t i = 0; i < search->folder.names.count; i++) {
        const char *name = search->folder.names.items[i];
        if (!matches(name))
            continue;
        if (found)
            LDR_TRY(refuse_distributed(search, error));
        if (found)
            return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                            "%s has no model.safetensors or pytorch_model.bin, and several files "
                            "that could be the model, such as %s and %s. Name the one to load",
                            search->folder.path, found, name);
        found = name;
    }
    return found ? add_named(search, found, error) : LDR_OK;
}

/* save_pretrained(variant="fp16") writes model.fp16.safetensors, or shards and their index. */
static bool is_safetensors_variant(const char *name) {
    return fnmatch("model.safetensors.index.*.json", name, 0) == 0 ||
           (fnmatch("model.*.safetensors", name, 0) == 0 && !strstr(name, "-of-"));
}

static bool is_pickled_variant(const char *name) {
    return fnmatch("pytorch_model.bin.index.*.json", name, 0) == 0 ||
           (fnmatch("pytorch_model.*.bin", name, 0) == 0 && !strstr(name, "-of-"));
}

static bool is_plain_index(const char *name) {
    return ldr_ends_with(name, ".safetensors.index.json") || ldr_ends_with(name, ".bin.index.json");
}

static ldr_status find_by_any_name(folder_search *search, ldr_error *error) {
    static bool (*const in_order[])(const char *) = {is_plain_index, is_safetensors_variant,
                                                     is_pickled_variant, ldr_may_be_weights,
                                                     ldr_gguf_names_a_model};
    for (size_t i = 0; !search->checkpoint->format && i < LDR_COUNT(in_order); i++)
        LDR_TRY(find_only(search, in_order[i], error));
    return LDR_OK;
}

static ldr_status refuse_unusable(folder_search *search, ldr_error *error) {
    return ldr_refuse_unusable(&search->folder, error);
}

/* A configuration is enough for a plan or a summary. So a folder whose weights were never fetched,
 * or are yet to be merged, opens without them, and its failure waits until they are needed. */
static ldr_status defer_failure(folder_search *search, const ldr_error *failure, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    const ldr_folder *folder = &search->folder;
    bool deferred =
        (failure->status == LDR_ERROR_MODEL || failure->status == LDR_ERROR_NOT_FOUND) &&
        !checkpoint->format &&
        (ldr_folder_has(folder, "config.json") || ldr_folder_has(folder, "params.json")) &&
        !ldr_folder_has(folder, "adapter_config.json") &&
        (search->can_be_planned || ldr_is_unfetched(checkpoint->files, folder));
    if (!deferred)
        return ldr_fail(error, failure->status, "%s", failure->message);
    checkpoint->sharding = LDR_WHOLE;
    checkpoint->shard_count = 1;
    checkpoint->weights_error = ldr_arena_copy(&checkpoint->arena, failure, 1, sizeof *failure);
    return checkpoint->weights_error ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_add_folder(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                          ldr_error *error) {
    static finder *const in_order[] = {
        find_named_in_config, find_hugging_face,          find_slices,
        find_own_set,         find_unindexed_safetensors, find_unindexed_pickles,
        find_by_any_name,     refuse_distributed,         refuse_unusable,
    };
    folder_search search = {.checkpoint = checkpoint, .warnings = warnings};
    ldr_error failure;
    ldr_status status =
        ldr_files_list(checkpoint->files, checkpoint->path, &search.folder, &failure);
    for (size_t i = 0; status == LDR_OK && !checkpoint->format && i < LDR_COUNT(in_order); i++)
        status = in_order[i](&search, &failure);
    if (status != LDR_OK)
        status = defer_failure(&search, &failure, error);
    checkpoint->beside_adapter = ldr_folder_has(&search.folder, "adapter_config.json");
    free(search.folder.names.items);
    free(search.paths.items);
    return status;
}
