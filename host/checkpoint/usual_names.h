/* The files to ask for in a folder that cannot be listed, as ldr_files.usual_names takes them. */
#ifndef LDR_CHECKPOINT_USUAL_NAMES_H
#define LDR_CHECKPOINT_USUAL_NAMES_H

#include "host/base/arena.h"

/* For the model that the user named by `url`. NULL when memory runs out. */
const char *const *ldr_usual_model_names(ldr_arena *arena, const char *url);
extern const char *const ldr_usual_adapter_names[];

#endif
