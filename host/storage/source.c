#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/handle.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uv.h>

static ldr_file_identity identity_of(const struct stat *facts) {
    /* Unsigned, since a file may claim any date. */
    uint64_t modified_ns =
        (uint64_t)facts->st_mtim.tv_sec * 1000000000 + (uint64_t)facts->st_mtim.tv_nsec;
    return (ldr_file_identity){facts->st_dev, facts->st_ino, (uint64_t)facts->st_size,
                               (int64_t)modified_ns};
}

static ldr_status open_failure(const char *path, int number, ldr_error *error) {
    char target[PATH_MAX];
    if (number == ENOENT || number == ENOTDIR) {
        ssize_t length = readlink(path, target, sizeof target);
        if (length > 0)
            return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                            "%s is a dangling link: its target %.*s is missing. Download the model "
                            "again, or copy it with its links followed (cp -L)",
                            path, (int)length, target);
        return ldr_fail(error, LDR_ERROR_NOT_FOUND, "%s is missing: there is no such file", path);
    }
    return ldr_fail(error, number == ENOMEM ? LDR_ERROR_MEMORY : LDR_ERROR_IO,
                    "cannot open %s: %s%s", path, ldr_errno_text(number),
                    number == EMFILE ? ". Raise the limit with `ulimit -n`" : "");
}

static ldr_status add_source(ldr_files *files, const char *path, ldr_file_identity identity,
                             struct ldr_source_handle handle, ldr_source **source,
                             ldr_error *error) {
    ldr_source *added = LDR_NEW(&files->arena, ldr_source, 1);
    if (!added)
        return ldr_out_of_memory(error);
    *added = (ldr_source){
        .path = ldr_arena_string(&files->arena, path),
        .size = identity.size,
        .number = (uint32_t)files->sources.count,
        .identity = identity,
        .handle = ldr_arena_copy(&files->arena, &handle, 1, sizeof handle),
    };
    if (!added->path || !added->handle || !LDR_PUSH(&files->sources, added))
        return ldr_out_of_memory(error);
    *source = added;
    return LDR_OK;
}

static ldr_status adopt_file(ldr_files *files, const char *path, int descriptor,
                             ldr_source **source, ldr_error *error) {
    /* Again on the descriptor: a link may have been swapped since the name was checked. */
    LDR_TRY(ldr_files_permit_opened(files, descriptor, path, error));
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return open_failure(path, errno, error);
    if (!S_ISREG(facts.st_mode))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is %s, not a regular file", path,
                        S_ISDIR(facts.st_mode) ? "a folder" : "a pipe or a device");
    if (fcntl(descriptor, F_SETFL, 0) != 0)
        return open_failure(path, errno, error);
    return add_source(files, path, identity_of(&facts),
                      (struct ldr_source_handle){descriptor, NULL}, source, error);
}

ldr_status ldr_files_open(ldr_files *files, const char *path, ldr_source **source,
                          ldr_error *error) {
    *source = NULL;
    LDR_TRY(ldr_files_permit(files, path, error));
    int descriptor;
    do /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
        descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    while (descriptor < 0 && errno == EINTR);
    if (descriptor < 0)
        return open_failure(path, errno, error);
    ldr_status status = adopt_file(files, path, descriptor, source, error);
    if (status != LDR_OK)
        close(descriptor);
    return status;
}

ldr_status ldr_files_add_memory(ldr_files *files, const char *name, const void *bytes, size_t size,
                                ldr_source **source, ldr_error *error) {
    *source = NULL;
    const char *copy = size ? ldr_arena_copy(&files->arena, bytes, size, 1) : "";
    if (!copy)
        return ldr_out_of_memory(error);
    return add_source(files, name, (ldr_file_identity){.size = size},
                      (struct ldr_source_handle){-1, copy}, source, error);
}

void ldr_files_close(ldr_files *files) {
    for (size_t i = 0; i < files->sources.count; i++)
        if (files->sources.items[i]->handle->descriptor >= 0)
            close(files->sources.items[i]->handle->descriptor);
    free(files->sources.items);
    ldr_arena_free(&files->arena);
    *files = (ldr_files){.roots = files->roots, .root_count = files->root_count};
}

int ldr_read_fully(int descriptor, uint64_t offset, char *buffer, size_t needed, size_t length) {
    for (size_t done = 0; done < needed;) {
        uv_fs_t request;
        uv_buf_t rest = uv_buf_init(buffer + done, (unsigned)LDR_MIN(length - done, LDR_GIB));
        /* With no callback the read runs on this thread, and libuv's shared pool never starts. */
        int count =
            uv_fs_read(NULL, &request, descriptor, &rest, 1, (int64_t)(offset + done), NULL);
        uv_fs_req_cleanup(&request);
        if (count > 0)
            done += (size_t)count;
        else if (count != UV_EINTR)
            return count ? -count : LDR_END_OF_FILE;
    }
    return 0;
}

static ldr_status shrank(const ldr_source *source, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "%s was truncated while it was being read: it had %" PRIu64
                    " bytes when it was opened. Try again once nothing is writing to it",
                    source->path, source->size);
}

ldr_status ldr_read_failure(const ldr_source *source, uint64_t offset, int failure,
                            ldr_error *error) {
    if (failure == LDR_END_OF_FILE)
        return shrank(source, error);
    return ldr_fail(error, LDR_ERROR_IO, "cannot read %s near byte %" PRIu64 ": %s", source->path,
                    offset, ldr_errno_text(failure));
}

ldr_status ldr_source_check_range(const ldr_source *source, uint64_t offset, uint64_t length,
                                  ldr_error *error) {
    if (offset <= source->size && length <= source->size - offset)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is truncated: expected %" PRIu64 " bytes at byte %" PRIu64
                    ", but it has only %" PRIu64 " in all. Download or copy it again",
                    source->path, length, offset, source->size);
}

ldr_status ldr_source_check_unchanged(const ldr_source *source, ldr_error *error) {
    struct stat facts;
    if (source->handle->bytes)
        return LDR_OK;
    if (fstat(source->handle->descriptor, &facts) != 0)
        return ldr_read_failure(source, 0, errno, error);
    ldr_file_identity now = identity_of(&facts);
    if (now.size < source->size)
        return shrank(source, error);
    if (now.size != source->size || now.modified_ns != source->identity.modified_ns)
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s changed after it was opened, so the weights could mix two versions. "
                        "Try again once nothing is writing to it",
                        source->path);
    return LDR_OK;
}

ldr_status ldr_source_read(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                           ldr_error *error) {
    LDR_TRY(ldr_source_check_range(source, offset, length, error));
    if (source->handle->bytes) {
        if (length)
            memcpy(buffer, source->handle->bytes + offset, length);
        return LDR_OK;
    }
    int failure = ldr_read_fully(source->handle->descriptor, offset, buffer, length, length);
    return failure ? ldr_read_failure(source, offset, failure, error) : LDR_OK;
}

ldr_status ldr_source_read_all(const ldr_source *source, uint64_t limit, char **text,
                               ldr_error *error) {
    *text = NULL;
    if (source->size > limit)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is too large: it has %s, and the limit is %s",
                        source->path, ldr_size_text(source->size).text, ldr_size_text(limit).text);
    char *bytes = malloc(source->size + 1);
    if (!bytes)
        return ldr_out_of_memory(error);
    ldr_status status = ldr_source_read(source, 0, bytes, source->size, error);
    if (status != LDR_OK) {
        free(bytes);
        return status;
    }
    bytes[source->size] = '\0';
    *text = bytes;
    return LDR_OK;
}
