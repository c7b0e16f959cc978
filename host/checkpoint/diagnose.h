/* What a folder holds in place of a model, or beside it. */
#ifndef LDR_CHECKPOINT_DIAGNOSE_H
#define LDR_CHECKPOINT_DIAGNOSE_H

#include "host/formats/checkpoint.h"

/* Each fails if the folder holds such weights, naming their kind and the remedy. */
ldr_status ldr_refuse_distributed(const ldr_folder *folder, ldr_error *error);
ldr_status ldr_refuse_unusable(const ldr_folder *folder, ldr_error *error);

/* `chosen` is the name of the file or index that is loaded. */
void ldr_mention_second_set(const ldr_folder *folder, const char *chosen,
                            const ldr_warnings *warnings);

/* Whether the folder promises weights, by an index or Git LFS pointers, and holds none. */
bool ldr_is_unfetched(const ldr_files *files, const ldr_folder *folder);

#endif
