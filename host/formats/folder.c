#include "host/formats/folder.h"

#include "host/base/text.h"

#include <stdlib.h>

ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error) {
    /* It only points at the model. Among the model's files, it would make the same weights differ
     * by how they were named. */
    ldr_files apart = ldr_files_beside(checkpoint->files);
    ldr_source *source;
    char *text = NULL;
    ldr_status status = ldr_files_open(&apart, path, &source, error);
    if (status == LDR_OK)
        status = ldr_source_read_all(source, 4096, &text, error);
    ldr_files_close(&apart);
    LDR_TRY(status);
    const char *start = text + (ldr_starts_with(text, "\xEF\xBB\xBF") ? 3 : 0);
    start += strspn(start, " \t\r\n");
    size_t length = strlen(start);
    while (length > 0 && strchr(" \t\r\n", start[length - 1]))
        length--;
    *line = ldr_arena_text(&checkpoint->arena, start, length);
    free(text);
    return *line ? LDR_OK : ldr_out_of_memory(error);
}
