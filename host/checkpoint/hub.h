/* Models in the local Hugging Face cache. A bare name never uses the network. */
#ifndef LDR_CHECKPOINT_HUB_H
#define LDR_CHECKPOINT_HUB_H

#include "host/formats/checkpoint.h"

/* Sets checkpoint->path: to `path` if that exists, else to the cached snapshot of
 * org/name[@revision]. A cache's models--org--name folder means its main revision. A URL is
 * one that ldr_files_locate gave. */
ldr_status ldr_locate(ldr_checkpoint *checkpoint, const char *path, ldr_error *error);

#endif
