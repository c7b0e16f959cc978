/* Files that point at other files, and sets of files. */
#ifndef LDR_FORMATS_FOLDER_H
#define LDR_FORMATS_FOLDER_H

#include "host/formats/checkpoint.h"

/* Reads a file that holds one short line, such as a name, into the arena without white space. */
ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error);

typedef LDR_LIST(const char *) ldr_paths;

/* Fails with every file of the set that is missing, at once. */
ldr_status ldr_check_file_set(const ldr_checkpoint *checkpoint, const ldr_paths *paths,
                              ldr_error *error);

#endif
