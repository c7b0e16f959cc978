/* DeepSpeed's ZeRO checkpoints, stages 1 to 3: the weights that zero_to_fp32 would rebuild. */
#ifndef LDR_FORMATS_DEEPSPEED_ZERO_H
#define LDR_FORMATS_DEEPSPEED_ZERO_H

#include "host/formats/folder.h"

/* Adds the step that the folder's `latest` names, or that the folder is. If it is neither, this
 * succeeds and leaves checkpoint->format NULL. */
ldr_status ldr_zero_add(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                        const ldr_warnings *warnings, ldr_error *error);

/* ---- Between finding the files and reading them ---- */

typedef struct ldr_zero_set {
    int stage, ranks;
    const char *const *optimizer_paths; /* one per rank */
    const char *const *model_paths;     /* one per rank in stage 3; else one */
} ldr_zero_set;

/* Sets the stage and the number of ranks that an optimizer file states. */
ldr_status ldr_zero_describe(ldr_checkpoint *checkpoint, const char *path, ldr_zero_set *set,
                             ldr_error *error);
ldr_status ldr_zero_rebuild(ldr_checkpoint *checkpoint, const ldr_zero_set *set, ldr_error *error);

#endif
