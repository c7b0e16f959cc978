/* Paddle's files: pickles of NumPy arrays, alone or one per rank with how they are split. */
#ifndef LDR_FORMATS_PADDLE_PADDLE_H
#define LDR_FORMATS_PADDLE_PADDLE_H

#include "host/formats/folder.h"
#include "host/formats/identify.h"

#define LDR_PADDLE_FORMAT "paddle"
#define LDR_PADDLE_DEFAULT_PREFIX "saved_parameters"
#define LDR_PADDLE_NAME_TABLE "StructuredToParameterName@@"
/* A rank's files are PREFIX_distRANK and one of these. The map is our own. */
#define LDR_PADDLE_PARAMETERS ".pdparams"
#define LDR_PADDLE_ATTRIBUTES ".pdattr"
#define LDR_PADDLE_MAP ".loader.json"

/* The rank that a file of that prefix belongs to; else -1. */
int ldr_paddle_rank(const char *name, const char *prefix);
/* NumPy's code for how Paddle stores a dtype, such as "f4"; NULL if it cannot. */
const char *ldr_paddle_dtype_code(ldr_dtype dtype);

bool ldr_is_paddle(const ldr_file_head *head);
/* Adds the arrays of one file under `shard`. `names`, unless NULL, renames them. */
ldr_status ldr_paddle_add_file(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               const json_t *names, const ldr_warnings *warnings, ldr_error *error);
ldr_status ldr_paddle_add_unmapped(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                                   const ldr_warnings *warnings, ldr_error *error);

/* These two leave the format NULL if there is no set. The first takes a set's prefix or one of its
 * files; the second, checkpoint->folder. */
ldr_status ldr_paddle_open_set(ldr_checkpoint *checkpoint, const char *path,
                               const ldr_warnings *warnings, ldr_error *error);
ldr_status ldr_paddle_find_set(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                               const ldr_warnings *warnings, ldr_error *error);

/* Opens one file of a rank, in checkpoint->folder. */
ldr_status ldr_paddle_open_file(ldr_checkpoint *checkpoint, const char *prefix, int rank,
                                const char *suffix, ldr_source **source, ldr_error *error);
/* Adds whole tensors, joined as the .pdattr files say. present[r] tells if rank r has files; it
 * has LDR_MAX_RANKS entries. */
ldr_status ldr_paddle_merge(ldr_checkpoint *checkpoint, const char *prefix, const bool *present,
                            const ldr_warnings *warnings, ldr_error *error);

#endif
