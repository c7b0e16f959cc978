#include "host/formats/folder.h"

#include "host/base/text.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static ldr_status listing_failure(const char *path, int number, ldr_error *error) {
    if (number == ENOMEM)
        return ldr_out_of_memory(error);
    if (number == ENOENT || number == ENOTDIR)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND, "%s is missing: there is no such folder", path);
    return ldr_fail(error, LDR_ERROR_IO, "cannot list %s: %s", path, ldr_errno_text(number));
}

static ldr_status read_names(ldr_arena *arena, DIR *listing, ldr_folder *folder, ldr_error *error) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? listing_failure(folder->path, errno, error) : LDR_OK;
        if (entry->d_name[0] == '.')
            continue;
        const char *name = ldr_arena_string(arena, entry->d_name);
        if (!name || !LDR_PUSH(&folder->names, name))
            return ldr_out_of_memory(error);
    }
}

ldr_status ldr_folder_list(ldr_checkpoint *checkpoint, const char *path, ldr_folder *folder,
                           ldr_error *error) {
    *folder = (ldr_folder){.path = ldr_arena_string(&checkpoint->arena, path)};
    if (!folder->path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_permit(checkpoint->files, path, error));
    DIR *listing = opendir(path);
    if (!listing)
        return listing_failure(path, errno, error);
    ldr_status status = read_names(&checkpoint->arena, listing, folder, error);
    closedir(listing);
    if (folder->names.count > 0)
        qsort(folder->names.items, folder->names.count, sizeof(char *), compare_names);
    return status;
}

bool ldr_folder_has(const ldr_folder *folder, const char *name) {
    return folder->names.count > 0 &&
           bsearch(&name, folder->names.items, folder->names.count, sizeof name, compare_names);
}

const char *ldr_path_join(ldr_arena *arena, const char *folder, const char *name) {
    return ldr_arena_format(arena, "%s%s%s", folder, ldr_ends_with(folder, "/") ? "" : "/", name);
}

const char *ldr_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *ldr_path_parent(ldr_arena *arena, const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && path[start - 1] != '/')
        start--;
    if (end - start <= 2 && strspn(path + start, ".") == end - start)
        return ldr_path_join(arena, path, "..");
    return start == 0 ? "." : ldr_arena_text(arena, path, start > 1 ? start - 1 : 1);
}

bool ldr_path_exists(const char *path) {
    struct stat facts;
    /* Any other failure, such as a permission's, is for the attempt to open it to explain. */
    return lstat(path, &facts) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

bool ldr_path_is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool ldr_path_stays_inside(const char *path) {
    return path[0] && path[0] != '/' && !ldr_equal(path, "..") && !ldr_starts_with(path, "../") &&
           !ldr_ends_with(path, "/..") && !strstr(path, "/../");
}

int ldr_numbered_name(const char *name, const char *prefix, const char *suffix) {
    if (!ldr_starts_with(name, prefix))
        return -1;
    name += strlen(prefix);
    size_t digits = strspn(name, "0123456789");
    if (digits == 0 || digits > 9 || !ldr_equal(name + digits, suffix))
        return -1;
    return (int)strtol(name, NULL, 10);
}

ldr_status ldr_read_line_file(ldr_checkpoint *checkpoint, const char *path, const char **line,
                              ldr_error *error) {
    /* It only points at the model. Among the model's files, it would make the same weights differ
     * by how they were named. */
    ldr_files apart = {.roots = checkpoint->files->roots,
                       .root_count = checkpoint->files->root_count};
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
