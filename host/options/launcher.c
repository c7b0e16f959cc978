/* Ranks from the variables that torchrun, MPI and Slurm set. */
#include "host/options/option.h"

#include "host/base/text.h"

#include <stdlib.h>

typedef struct launcher {
    const char *rank, *size, *local_rank;
} launcher;

/* Innermost first: srun may start mpirun or torchrun, whose children inherit its variables. */
static const launcher launchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
    {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
};

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static ldr_status read_number(const char *name, int lowest, int highest, int *number,
                              ldr_error *error) {
    char *end = NULL;
    long value = strtol(variable(name), &end, 10);
    if (*end || value < lowest || value > highest)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the launcher's %s is \"%.100s\", but must be a number from %d to %d; "
                        "correct it, or pass --rank",
                        name, variable(name), lowest, highest);
    *number = (int)value;
    return LDR_OK;
}

/* A batch script is one process, though it has the variables of the first of its job's tasks. */
static bool is_batch_script(const launcher *candidate) {
    return ldr_equal(candidate->size, "SLURM_NTASKS") && ldr_equal(variable("SLURM_PROCID"), "0") &&
           *variable("SLURM_JOB_ID") && !*variable("SLURM_STEP_ID") && !*variable("SLURM_STEPID");
}

/* Some launchers leave the local rank to an outer one, which then gave this process its rank. */
static ldr_status read_local_rank(const launcher *found, ldr_launch *launch, ldr_error *error) {
    for (const launcher *outer = found; outer < launchers + LDR_COUNT(launchers); outer++)
        if (*variable(outer->local_rank) && ldr_equal(variable(outer->rank), variable(found->rank)))
            return read_number(outer->local_rank, 0, LDR_MAX_RANKS - 1, &launch->local_rank, error);
    return LDR_OK;
}

ldr_status ldr_launch_read(ldr_launch *launch, ldr_error *error) {
    *launch = (ldr_launch){.local_rank = -1, .size = 1};
    for (const launcher *found = launchers; found < launchers + LDR_COUNT(launchers); found++) {
        if (!*variable(found->rank) || !*variable(found->size) || is_batch_script(found))
            continue;
        launch->rank_variable = found->rank;
        launch->size_variable = found->size;
        LDR_TRY(read_number(found->size, 1, LDR_MAX_RANKS, &launch->size, error));
        if (launch->size == 1)
            return LDR_OK;
        LDR_TRY(read_number(found->rank, 0, launch->size - 1, &launch->rank, error));
        return read_local_rank(found, launch, error);
    }
    return LDR_OK;
}

ldr_status ldr_launch_require_local_rank(int *local_rank, ldr_error *error) {
    ldr_launch launch;
    LDR_TRY(ldr_launch_read(&launch, error));
    *local_rank = launch.local_rank;
    if (*local_rank < 0 && *variable(launchers[0].local_rank))
        return read_number(launchers[0].local_rank, 0, LDR_MAX_RANKS - 1, local_rank, error);
    if (*local_rank >= 0 || launch.size == 1)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "the device is local, but the launcher that set %s gives no local rank; set "
                    "LOCAL_RANK, or name a GPU as in --device cuda:0",
                    launch.rank_variable);
}
