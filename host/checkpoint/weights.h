/* Weights files, one or a set, of whichever format their bytes show. */
#ifndef LDR_CHECKPOINT_WEIGHTS_H
#define LDR_CHECKPOINT_WEIGHTS_H

#include "host/formats/folder.h"

/* By their names: model.safetensors.index.json, or with a variant
 * model.safetensors.index.fp16.json; and a file with a format's ending that is not one of a
 * trainer's. */
bool ldr_is_index(const char *name);
bool ldr_may_be_weights(const char *name);

/* A NULL path, as from a failed ldr_path_join, is out of memory in each of these. */
ldr_status ldr_add_weights_file(ldr_checkpoint *checkpoint, const char *path, int shard,
                                const ldr_warnings *warnings, ldr_error *error);
/* The files of an .index.json, which must hold what it says they do. */
ldr_status ldr_add_indexed_files(ldr_checkpoint *checkpoint, const char *index_path,
                                 const ldr_warnings *warnings, ldr_error *error);
/* Under LDR_EVEN_SLICES each file is a shard; otherwise all are shard 0. */
ldr_status ldr_add_file_set(ldr_checkpoint *checkpoint, const ldr_paths *paths,
                            const ldr_warnings *warnings, ldr_error *error);

#endif
