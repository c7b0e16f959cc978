/* Which of a folder's files are the model. */
#ifndef LDR_CHECKPOINT_FIND_H
#define LDR_CHECKPOINT_FIND_H

#include "host/formats/folder.h"

/* The key of config.json that names the weights' file or index. */
#define LDR_WEIGHTS_KEY "transformers_weights"

/* Adds the weights in the folder at checkpoint->path. If it has none, usable or not, this succeeds
 * and leaves checkpoint->format NULL. */
ldr_status ldr_add_folder(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                          ldr_error *error);

#endif
