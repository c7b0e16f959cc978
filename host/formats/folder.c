#include "host/formats/folder.h"

#include "host/base/text.h"
#include "host/formats/cursor.h"
#include "host/formats/limits.h"
#include "host/storage/network.h"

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

/* Of the formats, only safetensors states it. */
static uint64_t header_length(const unsigned char *front, size_t length) {
    uint64_t stated = length > 8 && front[8] == '{' ? ldr_little_endian(front, 8) : 0;
    return stated <= LDR_MAX_HEADER_BYTES ? 8 + stated : 0;
}

ldr_status ldr_check_file_set(const ldr_checkpoint *checkpoint, const ldr_paths *paths,
                              ldr_error *error) {
    /* The rest of an error's room is for the folder and the remedy. */
    enum { LIST_BYTES = 3400 };
    size_t missing = 0, listed = 0, used = 0;
    ldr_error names = {0};
    LDR_TRY(
        ldr_files_open_ahead(checkpoint->files, paths->items, paths->count, header_length, error));
    for (size_t i = 0; i < paths->count; i++) {
        const char *path = paths->items[i];
        if (!path)
            return ldr_out_of_memory(error);
        LDR_TRY(ldr_files_permit(checkpoint->files, path, error));
        bool dangling = ldr_files_is_dangling(checkpoint->files, path);
        if (!dangling && ldr_files_exists(checkpoint->files, path))
            continue;
        missing++;
        if (used < LIST_BYTES) {
            ldr_error_append(&names, "%s%s%s", listed++ ? ", " : "", ldr_path_name(path),
                             dangling ? " (a dangling link)" : "");
            used = strlen(names.message);
        }
    }
    if (missing == 0)
        return LDR_OK;
    if (listed < missing)
        ldr_error_append(&names, " and %zu more", missing - listed);
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "%s is incomplete: %zu of its %zu shards %s missing: %s. Download or copy %s "
                    "again",
                    checkpoint->path, missing, paths->count, missing == 1 ? "is" : "are",
                    names.message, missing == 1 ? "it" : "them");
}
