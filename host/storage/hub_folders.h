/* Where huggingface_hub keeps things on this machine. Each gives NULL when memory runs out. */
#ifndef LDR_STORAGE_HUB_FOLDERS_H
#define LDR_STORAGE_HUB_FOLDERS_H

#include "host/base/arena.h"

/* The folder in the cache for "org/name". */
const char *ldr_hub_repository_folder(ldr_arena *arena, const char *repository);
const char *ldr_hub_token_path(ldr_arena *arena);

#endif
