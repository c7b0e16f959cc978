#include "host/storage/staging.h"

#include "host/base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

/* A file without a name holds a descriptor, and a process may have as few as 1024. */
enum { MAX_UNNAMED_FILES = 128, WRITE_BEHIND_BYTES = 1 << 20 };

ldr_status ldr_write_failure(const char *path, ldr_error *error) {
    int number = errno;
    bool full = number == ENOSPC || number == EDQUOT;
    return ldr_fail(error, LDR_ERROR_IO, "cannot write %s: %s%s", path, ldr_errno_text(number),
                    full ? ". The disk is full: free some space, or choose another --out" : "");
}

int ldr_folder_open(const char *path) {
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int ldr_folder_lock(const char *folder) {
    int descriptor = ldr_folder_open(folder);
    while (descriptor >= 0 && flock(descriptor, LOCK_EX) != 0 && errno == EINTR)
        continue;
    return descriptor;
}

bool ldr_folder_flush(int folder) {
    return fsync(folder) == 0 || errno == EINVAL;
}

/* Takes no heap memory, unlike nftw, since that may be what ran out. It follows no link. */
static void remove_below(int parent, const char *name, int levels) {
    if (unlinkat(parent, name, 0) == 0 || levels == 0)
        return;
    int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return;
    _Alignas(struct dirent64) char entries[4096];
    for (ssize_t size; (size = getdents64(folder, entries, sizeof entries)) > 0;) {
        for (ssize_t at = 0; at < size;) {
            const char *entry = entries + at + offsetof(struct dirent64, d_name);
            if (!ldr_equal(entry, ".") && !ldr_equal(entry, ".."))
                remove_below(folder, entry, levels - 1);
            unsigned short length;
            memcpy(&length, entries + at + offsetof(struct dirent64, d_reclen), sizeof length);
            at += length;
        }
    }
    close(folder);
    unlinkat(parent, name, AT_REMOVEDIR);
}

static void remove_tree(const char *path) {
    enum { DEEPEST_WORK_FOLDER = 8 };
    remove_below(AT_FDCWD, path, DEEPEST_WORK_FOLDER);
}

static ldr_status create_folders(ldr_staging *staging, ldr_error *error) {
    const char *folder = staging->folder;
    for (size_t end = 1; end <= strlen(folder); end++) {
        if (folder[end] != '/' && folder[end] != '\0')
            continue;
        char *path = ldr_arena_text(&staging->arena, folder, end);
        if (!path || !LDR_PUSH(&staging->created, path))
            return ldr_out_of_memory(error);
        if (mkdir(path, 0777) == 0)
            continue;
        staging->created.count--;
        int number = errno;
        struct stat status;
        if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
            return ldr_fail(error, LDR_ERROR_IO, "cannot create the folder %s: %s", path,
                            number == EEXIST ? "a file has that name" : ldr_errno_text(number));
    }
    return LDR_OK;
}

/* Locks on folders are not seen across machines, so a work folder's name says whose it is. */
static ldr_text work_prefix(void) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    ldr_text prefix;
    snprintf(prefix.text, sizeof prefix.text, ".loader-work-%08x-", XXH32(host, strlen(host), 0));
    return prefix;
}

/* A work folder that nobody holds was left by a killed export. */
static void remove_abandoned_work(ldr_staging *staging) {
    ldr_text prefix = work_prefix();
    int turn = ldr_folder_lock(staging->folder);
    DIR *listing = opendir(staging->folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (!ldr_starts_with(entry->d_name, prefix.text))
            continue;
        char *path = ldr_arena_format(&staging->arena, "%s/%s", staging->folder, entry->d_name);
        int descriptor = path ? ldr_folder_open(path) : -1;
        if (descriptor < 0)
            continue;
        if (flock(descriptor, LOCK_EX | LOCK_NB) == 0)
            remove_tree(path);
        close(descriptor);
    }
    if (listing)
        closedir(listing);
    if (turn >= 0)
        close(turn);
}

static ldr_status create_work(ldr_staging *staging, ldr_error *error) {
    if (staging->work)
        return LDR_OK;
    /* Another rank that failed may have removed the folder, which looked empty. */
    LDR_TRY(create_folders(staging, error));
    ldr_arena *arena = &staging->arena;
    char *work = ldr_arena_format(arena, "%s/%sXXXXXX", staging->folder, work_prefix().text);
    if (!work)
        return ldr_out_of_memory(error);
    int turn = ldr_folder_lock(staging->folder);
    ldr_status status = mkdtemp(work) ? LDR_OK : ldr_write_failure(staging->folder, error);
    if (status == LDR_OK) {
        staging->work = work;
        staging->work_lock = ldr_folder_lock(work);
    }
    if (turn >= 0)
        close(turn);
    LDR_TRY(status);
    staging->new_folder = ldr_arena_format(arena, "%s/new", work);
    staging->old_folder = ldr_arena_format(arena, "%s/old", work);
    if (!staging->new_folder || !staging->old_folder)
        return ldr_out_of_memory(error);
    if (staging->work_lock < 0 || mkdir(staging->new_folder, 0777) != 0 ||
        mkdir(staging->old_folder, 0777) != 0)
        return ldr_write_failure(staging->folder, error);
    return LDR_OK;
}

static ldr_status choose_staged_path(ldr_staging *staging, ldr_staged *file, ldr_error *error) {
    LDR_TRY(create_work(staging, error));
    file->staged_path = ldr_arena_format(&staging->arena, "%s/%s", staging->new_folder, file->name);
    return file->staged_path ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_staging_add(ldr_staging *staging, const char *name, uint64_t size,
                           ldr_error *error) {
    const char *slash = ldr_ends_with(staging->folder, "/") ? "" : "/";
    const char *path =
        name ? ldr_arena_format(&staging->arena, "%s%s%s", staging->folder, slash, name) : NULL;
    if (!path || !LDR_PUSH(&staging->files, (ldr_staged){name, path, NULL, size, -1}))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static int acquire(const ldr_staged *file) {
    return file->staged_path ? open(file->staged_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)
                             : file->descriptor;
}

/* Ends a use of a descriptor from acquire. If it did not succeed, errno says why. */
static ldr_status release(const ldr_staged *file, int descriptor, bool succeeded,
                          ldr_error *error) {
    ldr_status status = succeeded ? LDR_OK : ldr_write_failure(file->path, error);
    if (file->staged_path && descriptor >= 0 && close(descriptor) != 0 && succeeded)
        status = ldr_write_failure(file->path, error);
    return status;
}

/* Finds a full disk before any work is done. Other failures only mean that it is not supported. */
static bool reserve(int descriptor, uint64_t size) {
    return size == 0 || fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, (off_t)size) == 0 ||
           (errno != ENOSPC && errno != EDQUOT);
}

ldr_status ldr_staging_create(ldr_staging *staging, ldr_error *error) {
    LDR_TRY(create_folders(staging, error));
    remove_abandoned_work(staging);
    bool can_name_later = access("/proc/self/fd", F_OK) == 0;
    for (size_t i = 0; i < staging->files.count; i++) {
        ldr_staged *file = &staging->files.items[i];
        if (can_name_later && i < MAX_UNNAMED_FILES)
            file->descriptor = open(staging->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
        if (file->descriptor < 0)
            LDR_TRY(choose_staged_path(staging, file, error));
        int descriptor = acquire(file);
        bool reserved = descriptor >= 0 && reserve(descriptor, file->size);
        LDR_TRY(release(file, descriptor, reserved, error));
    }
    return LDR_OK;
}

bool ldr_write_all(int descriptor, uint64_t offset, const char *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(descriptor, bytes + done, size - done, (off_t)(offset + done));
        if (count == 0)
            errno = ENOSPC;
        if (count <= 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

ldr_status ldr_staging_write(const ldr_staging *staging, size_t file, uint64_t offset,
                             const void *bytes, size_t size, ldr_error *error) {
    const ldr_staged *staged = &staging->files.items[file];
    int descriptor = acquire(staged);
    bool written = descriptor >= 0 && ldr_write_all(descriptor, offset, bytes, size);
    /* The disk works while the next band is read, which leaves little for the flush. */
    if (written && size >= WRITE_BEHIND_BYTES)
        sync_file_range(descriptor, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return release(staged, descriptor, written, error);
}

ldr_status ldr_staging_flush(const ldr_staging *staging, size_t file, ldr_error *error) {
    const ldr_staged *staged = &staging->files.items[file];
    int descriptor = acquire(staged);
    bool flushed = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
    return release(staged, descriptor, flushed, error);
}

ldr_status ldr_staging_name_all(ldr_staging *staging, ldr_error *error) {
    for (size_t i = 0; i < staging->files.count; i++) {
        ldr_staged *file = &staging->files.items[i];
        if (file->staged_path)
            continue;
        LDR_TRY(choose_staged_path(staging, file, error));
        char unnamed[32];
        int descriptor = file->descriptor;
        snprintf(unnamed, sizeof unnamed, "/proc/self/fd/%d", descriptor);
        file->descriptor = -1;
        int result = linkat(AT_FDCWD, unnamed, AT_FDCWD, file->staged_path, AT_SYMLINK_FOLLOW);
        LDR_TRY(release(file, descriptor, result == 0, error));
    }
    return LDR_OK;
}

void ldr_staging_close(ldr_staging *staging) {
    for (size_t i = 0; i < staging->files.count; i++)
        if (staging->files.items[i].descriptor >= 0)
            close(staging->files.items[i].descriptor);
    if (staging->work) {
        remove_tree(staging->work);
        if (staging->work_lock >= 0)
            close(staging->work_lock);
    }
    /* A folder with published files is not empty, and stays. */
    for (size_t i = staging->created.count; i-- > 0;)
        rmdir(staging->created.items[i]);
    free(staging->files.items);
    free(staging->created.items);
    ldr_arena_free(&staging->arena);
}
