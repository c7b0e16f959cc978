/* Files that point at other files. */
#ifndef LDR_FORMATS_FOLDER_H
#define LDR_FORMATS_FOLDER_H

#include "host/formats/checkpoint.h"

#define ldr_folder_list(checkpoint, ...) ldr_files_list((checkpoint)->files, __VA_ARGS__)
#define ldr_path_exists(path) ldr_files_exists(NULL, (path))
#define ldr_path_is_folder(path) ldr_files_is_folder(NULL, (path))

/* Reads a file that holds one short line, such as a name, into the arena without white space. */
ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error);

#endif
