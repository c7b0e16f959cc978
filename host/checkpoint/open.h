/* The steps of ldr_checkpoint_open. */
#ifndef LDR_CHECKPOINT_OPEN_H
#define LDR_CHECKPOINT_OPEN_H

#include "host/formats/checkpoint.h"

/* Pins the folder that `path` is, or lies in. */
ldr_status ldr_pin_model(ldr_files *files, const char *path, ldr_error *error);
/* Opens the files as they are at this moment, whether or not they are being replaced. */
ldr_status ldr_checkpoint_open_once(ldr_files *files, const char *path,
                                    const ldr_warnings *warnings, ldr_checkpoint *checkpoint,
                                    ldr_error *error);

#endif
