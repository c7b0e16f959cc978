#include "host/checkpoint/find.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/checkpoint/formats.h"
#include "host/checkpoint/weights.h"
#include "host/formats/limits.h"

#include <stdlib.h>

typedef struct folder_search {
    ldr_checkpoint *checkpoint;
    const ldr_warnings *warnings;
    ldr_folder folder;
    ldr_paths paths;
} folder_search;

/* Each leaves checkpoint->format NULL if the folder is not of its kind. */
typedef ldr_status finder(folder_search *search, ldr_error *error);

static ldr_status add_named(folder_search *search, const char *name, ldr_error *error) {
    ldr_checkpoint *checkpoint = search->checkpoint;
    const char *path = ldr_path_join(&checkpoint->arena, search->folder.path, name);
    if (ldr_ends_with(name, ".index.json"))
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

static ldr_status find_hugging_face(folder_search *search, ldr_error *error) {
    static const char *const names[] = {"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        if (ldr_folder_has(&search->folder, names[i]))
            return add_named(search, names[i], error);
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

static bool is_index(const char *name) {
    return ldr_ends_with(name, ".safetensors.index.json") || ldr_ends_with(name, ".bin.index.json");
}

static bool may_be_weights(const char *name) {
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

/* A file of any other name is the model only if nothing else could be. */
static ldr_status find_only(folder_search *search, bool (*matches)(const char *),
                            ldr_error *error) {
    const char *found = NULL;
    for (size_t i = 0; i < search->folder.names.count; i++) {
        const char *name = search->folder.names.items[i];
        if (!matches(name))
            continue;
        if (found)
            return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                            "%s has no model.safetensors or pytorch_model.bin, and several files "
                            "that could be the model, such as %s and %s. Name the one to load",
                            search->folder.path, found, name);
        found = name;
    }
    return found ? add_named(search, found, error) : LDR_OK;
}

static ldr_status find_only_index(folder_search *search, ldr_error *error) {
    return find_only(search, is_index, error);
}

static ldr_status find_only_file(folder_search *search, ldr_error *error) {
    return find_only(search, may_be_weights, error);
}

static ldr_status refuse_unusable(folder_search *search, ldr_error *error) {
#define UNSUPPORTED ", which are not supported. Use the model's safetensors or PyTorch release"
#define UNFINISHED "an incomplete download. Let it finish, or download the model again"
    static const struct {
        const char *ending, *explanation;
    } kinds[] = {
        {".gguf", "GGUF weights" UNSUPPORTED},
        {".ggml", "GGML weights" UNSUPPORTED},
        {".onnx", "ONNX weights" UNSUPPORTED},
        {".h5", "TensorFlow weights" UNSUPPORTED},
        {".msgpack", "Flax weights" UNSUPPORTED},
        {".npz", "NumPy weights" UNSUPPORTED},
        {".distcp", "a torch.distributed checkpoint. Convert it with `python -m "
                    "torch.distributed.checkpoint.format_utils dcp_to_torch`"},
        {".incomplete", UNFINISHED},
        {".part", UNFINISHED},
        {".crdownload", UNFINISHED},
    };
    for (size_t kind = 0; kind < LDR_COUNT(kinds); kind++)
        for (size_t i = 0; i < search->folder.names.count; i++)
            if (ldr_ends_with(search->folder.names.items[i], kinds[kind].ending))
                return ldr_fail(error, LDR_ERROR_MODEL, "%s has no usable weights: %s is %s",
                                search->folder.path, search->folder.names.items[i],
                                kinds[kind].explanation);
    return LDR_OK;
}

ldr_status ldr_add_folder(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                          ldr_error *error) {
    static finder *const in_order[] = {
        find_hugging_face,      find_slices,     find_own_set,   find_unindexed_safetensors,
        find_unindexed_pickles, find_only_index, find_only_file, refuse_unusable,
    };
    folder_search search = {.checkpoint = checkpoint, .warnings = warnings};
    ldr_status status = ldr_files_list(checkpoint->files, checkpoint->path, &search.folder, error);
    for (size_t i = 0; status == LDR_OK && !checkpoint->format && i < LDR_COUNT(in_order); i++)
        status = in_order[i](&search, error);
    free(search.folder.names.items);
    free(search.paths.items);
    return status;
}
