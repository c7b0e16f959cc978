/* Which files make up a ZeRO checkpoint. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/deepspeed/zero.h"
#include "host/formats/torch/torch.h"

#include <stdlib.h>

#define OPTIMIZER_SUFFIX "_mp_rank_00_optim_states.pt"
#define WHOLE_MODEL "mp_rank_00_model_states.pt"

typedef struct step_files {
    ldr_folder folder;
    const char *prefix; /* of the optimizer files' names; NULL if there are none */
    const char *first;  /* one of those names */
    int last_rank;
    ldr_paths paths;
} step_files;

static bool is_state_file(const char *name) {
    return ldr_ends_with(name, "_optim_states.pt") || ldr_ends_with(name, "_model_states.pt");
}

static bool holds_state_files(const ldr_folder *folder) {
    for (size_t i = 0; i < folder->names.count; i++)
        if (is_state_file(folder->names.items[i]))
            return true;
    return false;
}

static ldr_status note_file(step_files *step, const char *name, ldr_error *error) {
    const char *prefix = ldr_starts_with(name, "bf16_") ? "bf16_zero_pp_rank_" : "zero_pp_rank_";
    if (is_state_file(name) &&
        (!strstr(name, "mp_rank_00_") || strstr(name, "expert") || ldr_starts_with(name, "expp_")))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s was saved with tensor, pipeline or expert parallelism (%s), and only "
                        "data-parallel ZeRO is supported. Convert it with ds_to_universal.py",
                        step->folder.path, name);
    int rank = ldr_numbered_name(name, prefix, OPTIMIZER_SUFFIX);
    if (rank < 0)
        return LDR_OK;
    if (step->prefix && !ldr_equal(step->prefix, prefix))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s mixes the files of two runs, such as %s and %s. Remove the older ones",
                        step->folder.path, step->first, name);
    step->prefix = prefix;
    step->first = step->first ? step->first : name;
    step->last_rank = LDR_MAX(step->last_rank, rank);
    return LDR_OK;
}

static bool expect_ranks(ldr_arena *arena, step_files *step, const char *prefix, int ranks,
                         const char *suffix) {
    for (int rank = 0; rank < ranks; rank++)
        if (!LDR_PUSH(&step->paths, ldr_arena_format(arena, "%s/%s%d%s", step->folder.path, prefix,
                                                     rank, suffix)))
            return false;
    return true;
}

static ldr_status add_partitions(ldr_checkpoint *checkpoint, step_files *step, ldr_error *error) {
    ldr_arena *arena = &checkpoint->arena;
    ldr_zero_set set;
    LDR_TRY(ldr_zero_describe(checkpoint, ldr_path_join(arena, step->folder.path, step->first),
                              &set, error));
    if (step->last_rank >= set.ranks)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has a file of rank %d, but its partition_count is %d. Remove what is "
                        "left of an earlier run with more ranks",
                        step->folder.path, step->last_rank, set.ranks);
    if (!expect_ranks(arena, step, step->prefix, set.ranks, OPTIMIZER_SUFFIX) ||
        !(set.stage == 3
              ? expect_ranks(arena, step, "zero_pp_rank_", set.ranks, "_" WHOLE_MODEL)
              : LDR_PUSH(&step->paths, ldr_path_join(arena, step->folder.path, WHOLE_MODEL))))
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_check_file_set(checkpoint, &step->paths, error));
    set.optimizer_paths = step->paths.items;
    set.model_paths = step->paths.items + set.ranks;
    checkpoint->format = "zero";
    checkpoint->zero3_ranks = set.stage == 3 ? set.ranks : 0;
    return ldr_zero_rebuild(checkpoint, &set, error);
}

static ldr_status add_step(ldr_checkpoint *checkpoint, step_files *step,
                           const ldr_warnings *warnings, ldr_error *error) {
    const char *path = step->folder.path;
    for (size_t i = 0; i < step->folder.names.count; i++)
        LDR_TRY(note_file(step, step->folder.names.items[i], error));
    if (step->prefix)
        return add_partitions(checkpoint, step, error);
    if (!ldr_folder_has(&step->folder, WHOLE_MODEL))
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "%s is incomplete: the files zero_pp_rank_N" OPTIMIZER_SUFFIX
                        ", which hold the weights, are missing. Copy them from every node",
                        path);
    ldr_warn(warnings,
             "%s: the ZeRO optimizer files with the fp32 weights are missing, so the weights in "
             "%s are used",
             path, WHOLE_MODEL);
    const char *whole = ldr_path_join(&checkpoint->arena, path, WHOLE_MODEL);
    ldr_source *source;
    if (!whole)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_open(checkpoint->files, whole, &source, error));
    checkpoint->format = LDR_TORCH_FORMAT;
    return ldr_torch_add(checkpoint, source, 0, warnings, error);
}

static ldr_status follow_latest(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                                const char **path, ldr_error *error) {
    const char *tag, *latest = ldr_path_join(&checkpoint->arena, folder->path, "latest");
    if (!latest)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_read_line_file(checkpoint, latest, &tag, error));
    if (!ldr_path_stays_inside(tag))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s must hold the name of a folder beside it; found \"%s\"", latest, tag);
    *path = ldr_path_join(&checkpoint->arena, folder->path, tag);
    return *path ? LDR_OK : ldr_out_of_memory(error);
}

/* Trainers keep the configuration beside `latest`, one level above the step. */
static ldr_status find_config_folder(ldr_checkpoint *checkpoint, const ldr_folder *step,
                                     ldr_error *error) {
    if (ldr_folder_has(step, "config.json")) {
        checkpoint->folder = step->path;
        return LDR_OK;
    }
    const char *parent = ldr_path_parent(&checkpoint->arena, step->path);
    const char *config = parent ? ldr_path_join(&checkpoint->arena, parent, "config.json") : NULL;
    if (!config)
        return ldr_out_of_memory(error);
    if (ldr_files_permit(checkpoint->files, config, NULL) == LDR_OK &&
        ldr_files_exists(checkpoint->files, config))
        checkpoint->folder = parent;
    return LDR_OK;
}

ldr_status ldr_zero_add(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                        const ldr_warnings *warnings, ldr_error *error) {
    const char *path = folder->path;
    if (!holds_state_files(folder)) {
        if (!ldr_folder_has(folder, "latest"))
            return LDR_OK;
        LDR_TRY(follow_latest(checkpoint, folder, &path, error));
    }
    step_files step = {0};
    ldr_status status = ldr_files_list(checkpoint->files, path, &step.folder, error);
    if (status == LDR_OK)
        status = find_config_folder(checkpoint, &step.folder, error);
    if (status == LDR_OK)
        status = add_step(checkpoint, &step, warnings, error);
    free(step.folder.names.items);
    free(step.paths.items);
    return status;
}
