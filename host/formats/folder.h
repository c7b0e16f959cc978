/* Paths and listings, within the permitted roots. */
#ifndef LDR_FORMATS_FOLDER_H
#define LDR_FORMATS_FOLDER_H

#include "host/formats/checkpoint.h"

typedef struct ldr_folder {
    const char *path;
    LDR_LIST(const char *) names; /* sorted; dangling links too, but no hidden files */
} ldr_folder;

/* Strings go in the checkpoint's arena. Free folder->names.items after a failure too. */
ldr_status ldr_folder_list(ldr_checkpoint *checkpoint, const char *path, ldr_folder *folder,
                           ldr_error *error);
bool ldr_folder_has(const ldr_folder *folder, const char *name);

/* Both give NULL when memory runs out. */
const char *ldr_path_join(ldr_arena *arena, const char *folder, const char *name);
const char *ldr_path_parent(ldr_arena *arena, const char *path);
const char *ldr_path_name(const char *path);
/* True for a dangling link too. */
bool ldr_path_exists(const char *path);
bool ldr_path_is_folder(const char *path);
/* True for a relative path without "..", as a file may name another by. */
bool ldr_path_stays_inside(const char *path);

/* The number in a name that is `prefix`, digits and `suffix`; else -1. */
int ldr_numbered_name(const char *name, const char *prefix, const char *suffix);

/* Reads a file that holds one short line, such as a name, into the arena without white space. */
ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error);

#endif
