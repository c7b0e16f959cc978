#include "host/checkpoint/diagnose.h"

#include "host/base/text.h"
#include "host/checkpoint/weights.h"
#include "host/formats/identify.h"
#include "host/formats/torch/zip.h"

#include <fnmatch.h>

#define SHARD_NUMBERS "[0-9]*-of-[0-9][0-9][0-9][0-9][0-9]"

static const char *first_match(const ldr_folder *folder, const char *pattern) {
    for (size_t i = 0; i < folder->names.count; i++)
        if (fnmatch(pattern, folder->names.items[i], 0) == 0)
            return folder->names.items[i];
    return NULL;
}

typedef struct unusable {
    const char *pattern, *explanation;
} unusable;

static ldr_status refuse_any(const ldr_folder *folder, const unusable *kinds, size_t count,
                             ldr_error *error) {
    for (size_t i = 0; i < count; i++) {
        const char *name = first_match(folder, kinds[i].pattern);
        if (name)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s has no usable weights: %s is %s",
                            folder->path, name, kinds[i].explanation);
    }
    return LDR_OK;
}

ldr_status ldr_refuse_distributed(const ldr_folder *folder, ldr_error *error) {
    static const unusable kinds[] = {
        {"model_world_size_*_rank_1.pt",
         "one rank's part of an FSDP checkpoint. Merge the parts with the trainer's own tool, "
         "such as `python -m verl.model_merger`, or save a full state dict"},
        {"pytorch_model_fsdp*_rank1.bin",
         "one rank's part of an FSDP checkpoint. Save it again as a FULL_STATE_DICT"},
        {"pytorch_model_fsdp_[0-9]",
         "a sharded FSDP checkpoint. Merge it with `accelerate merge-weights`"},
        {"*.distcp", "a part of " LDR_TORCH_DCP},
    };
    return refuse_any(folder, kinds, LDR_COUNT(kinds), error);
}

ldr_status ldr_refuse_unusable(const ldr_folder *folder, ldr_error *error) {
#define UNSUPPORTED ", which are not supported. Use the model's safetensors or PyTorch release"
#define UNFINISHED "an incomplete download. Let it finish, or download the model again"
    static const unusable kinds[] = {
        {"*.gguf", "a vision tower, or a later part of a split GGUF file. The model's own file, or "
                   "its first part, is missing"},
        {"*.ggml", "GGML weights" UNSUPPORTED},
        {"*.onnx", "ONNX weights" UNSUPPORTED},
        {"*.h5", "TensorFlow weights" UNSUPPORTED},
        {"*.msgpack", "Flax weights" UNSUPPORTED},
        {"*.npz", "NumPy weights" UNSUPPORTED},
        {"*.incomplete", UNFINISHED},
        {"*.part", UNFINISHED},
        {"*.crdownload", UNFINISHED},
    };
    return refuse_any(folder, kinds, LDR_COUNT(kinds), error);
}

/* save_pretrained removes old shards, but not an old single file, which then hides new shards. */
void ldr_mention_second_set(const ldr_folder *folder, const char *chosen,
                            const ldr_warnings *warnings) {
    const char *shard = NULL;
    if (ldr_equal(chosen, "model.safetensors"))
        shard = first_match(folder, "model-" SHARD_NUMBERS ".safetensors");
    else if (ldr_equal(chosen, "pytorch_model.bin"))
        shard = first_match(folder, "pytorch_model-" SHARD_NUMBERS ".bin");
    if (shard)
        ldr_warn(warnings,
                 "%s holds two sets of weights: %s, which is loaded, as transformers would, and "
                 "shards such as %s. If the shards are newer, remove that file, or name their "
                 "index as the model",
                 folder->path, chosen, shard);
}

bool ldr_is_unfetched(const ldr_files *files, const ldr_folder *folder) {
    bool promised = false, fetched = false;
    for (size_t i = 0; !fetched && i < folder->names.count; i++) {
        const char *name = folder->names.items[i];
        promised |= ldr_is_index(name) || ldr_may_be_weights(name);
        if (!ldr_may_be_weights(name))
            continue;
        ldr_files apart = ldr_files_beside(files);
        ldr_source *source;
        const char *path = ldr_path_join(&apart.arena, folder->path, name);
        fetched = !path || ldr_files_open(&apart, path, &source, NULL) != LDR_OK ||
                  !ldr_is_lfs_pointer(source);
        ldr_files_close(&apart);
    }
    return promised && !fetched;
}
