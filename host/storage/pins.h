/* Keeps the files of a local model in one version while they are opened one by one. */
#ifndef LDR_STORAGE_PINS_H
#define LDR_STORAGE_PINS_H

#include "host/storage/source.h"

/* From now on, `files` finds every path under `folder` in the folder that has this name now, even
 * if a link to it is turned to another, or it is renamed. Anything but a local folder is ignored.
 */
ldr_status ldr_files_pin(ldr_files *files, const char *folder, ldr_error *error);

/* The first source that has been replaced or written to since it was opened; else NULL. */
const ldr_source *ldr_files_outdated(const ldr_files *files);
/* Whether a pinned folder has gained or lost names since, has lost its own, or is locked by an
 * export that is putting its files in place. */
bool ldr_files_in_flux(const ldr_files *files);

/* ---- Private to storage/ ---- */

/* A path in the form that openat and its kin take. */
typedef struct ldr_place {
    int folder;
    const char *path;
} ldr_place;

ldr_place ldr_place_of(const ldr_files *files, const char *path);
void ldr_files_unpin(ldr_files *files);

#endif
