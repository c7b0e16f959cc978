/* Files that point at other files. */
#ifndef LDR_FORMATS_FOLDER_H
#define LDR_FORMATS_FOLDER_H

#include "host/formats/checkpoint.h"

/* Reads a file that holds one short line, such as a name, into the arena without white space. */
ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error);

#endif
