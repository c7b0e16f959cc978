/* Confines files to the permitted roots. */
#include "host/base/text.h"
#include "host/storage/handle.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_LINKS = 40 };

ldr_descriptor_path ldr_descriptor_path_of(int descriptor) {
    ldr_descriptor_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", descriptor);
    return path;
}

static bool read_link(const char *path, char target[PATH_MAX]) {
    ssize_t length = readlink(path, target, PATH_MAX);
    if (length <= 0 || length >= PATH_MAX)
        return false;
    target[length] = '\0';
    return true;
}

static void drop_last_name(char *resolved) {
    char *slash = strrchr(resolved, '/');
    if (slash)
        *slash = '\0';
}

/* Follows `path` from the folder in `resolved` as the kernel would, but goes on past names that do
 * not exist. The top folder is the empty string. */
static bool walk(char resolved[PATH_MAX], const char *path, int *links_left) {
    if (*path == '/')
        *resolved = '\0';
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (length == 2 && ldr_starts_with(path, "..")) {
            drop_last_name(resolved);
        } else if (length > 1 || (length == 1 && *path != '.')) {
            size_t end = strlen(resolved);
            if (end + length + 2 > PATH_MAX)
                return false;
            snprintf(resolved + end, length + 2, "/%s", path);
            char target[PATH_MAX];
            if (!read_link(resolved, target))
                continue;
            resolved[end] = '\0';
            if (--*links_left < 0 || !walk(resolved, target, links_left))
                return false;
        }
    }
    return true;
}

static bool resolve(const char *path, char resolved[PATH_MAX]) {
    int links_left = MAX_LINKS;
    if (*path != '/' && !getcwd(resolved, PATH_MAX))
        return false;
    if (*path != '/' && ldr_equal(resolved, "/"))
        *resolved = '\0';
    return walk(resolved, path, &links_left);
}

static bool under_a_root(const ldr_files *files, const char *resolved) {
    for (size_t i = 0; i < files->root_count; i++) {
        char root[PATH_MAX];
        if (ldr_is_url(files->roots[i]) || !resolve(files->roots[i], root) ||
            !ldr_starts_with(resolved, root))
            continue;
        char next = resolved[strlen(root)];
        if (next == '/' || next == '\0')
            return true;
    }
    return false;
}

ldr_status ldr_files_deny(const ldr_files *files, const char *path, ldr_error *error) {
    ldr_error_set(error, LDR_ERROR_DENIED, "%s leads outside the permitted roots:", path);
    for (size_t i = 0; i < files->root_count; i++)
        ldr_error_append(error, "%s %s", i ? "," : "", files->roots[i]);
    return LDR_ERROR_DENIED;
}

ldr_status ldr_local_permit(const ldr_files *files, const char *path, ldr_error *error) {
    char resolved[PATH_MAX];
    if (!files->root_count || (resolve(path, resolved) && under_a_root(files, resolved)))
        return LDR_OK;
    return ldr_files_deny(files, path, error);
}

ldr_status ldr_files_permit_opened(const ldr_files *files, int descriptor, const char *path,
                                   ldr_error *error) {
    char resolved[PATH_MAX];
    if (!files->root_count)
        return LDR_OK;
    if (!read_link(ldr_descriptor_path_of(descriptor).text, resolved))
        return ldr_fail(error, LDR_ERROR_DENIED,
                        "cannot check that %s lies under a permitted root (%s): mount /proc", path,
                        ldr_errno_text(errno));
    return under_a_root(files, resolved) ? LDR_OK : ldr_files_deny(files, path, error);
}
