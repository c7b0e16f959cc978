/* The store of local files. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/handle.h"
#include "host/storage/pins.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uv.h>

typedef struct local_file {
    int descriptor;
    struct stat opened; /* as it was then */
} local_file;

int ldr_source_descriptor(const ldr_source *source) {
    const local_file *file = source->handle;
    return source->store == &ldr_local_store ? file->descriptor : ldr_remote_descriptor(source);
}

static bool means_missing(int number) {
    return number == ENOENT || number == ENOTDIR;
}

static ldr_entry find(ldr_files *files, const char *path) {
    ldr_place place = ldr_place_of(files, path);
    struct stat facts;
    if (fstatat(place.folder, place.path, &facts, 0) == 0)
        return S_ISDIR(facts.st_mode) ? LDR_ENTRY_FOLDER : LDR_ENTRY_OTHER;
    if (!means_missing(errno))
        return LDR_ENTRY_OTHER;
    return fstatat(place.folder, place.path, &facts, AT_SYMLINK_NOFOLLOW) == 0 ? LDR_ENTRY_DANGLING
                                                                               : LDR_ENTRY_NONE;
}

static ldr_status listing_failure(const char *path, int number, ldr_error *error) {
    if (number == ENOMEM)
        return ldr_out_of_memory(error);
    if (means_missing(number))
        return ldr_fail(error, LDR_ERROR_NOT_FOUND, "%s is missing: there is no such folder", path);
    return ldr_fail(error, LDR_ERROR_IO, "cannot list %s: %s", path, ldr_errno_text(number));
}

static ldr_status read_names(ldr_arena *arena, DIR *listing, ldr_folder *folder, ldr_error *error) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? listing_failure(folder->path, errno, error) : LDR_OK;
        if (ldr_equal(entry->d_name, ".") || ldr_equal(entry->d_name, ".."))
            continue;
        const char *name = ldr_arena_string(arena, entry->d_name);
        if (!name || !LDR_PUSH(&folder->names, name))
            return ldr_out_of_memory(error);
    }
}

/* NULL, with errno, if it fails. */
static DIR *open_listing(ldr_place place) {
    int descriptor = openat(place.folder, place.path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return NULL;
    DIR *listing = fdopendir(descriptor);
    if (!listing) {
        close(descriptor);
        errno = ENOMEM;
    }
    return listing;
}

static ldr_status list(ldr_files *files, ldr_folder *folder, ldr_error *error) {
    DIR *listing = open_listing(ldr_place_of(files, folder->path));
    if (!listing)
        return listing_failure(folder->path, errno, error);
    ldr_status status = read_names(&files->arena, listing, folder, error);
    /* A folder that was deleted after it was pinned would pass for an empty one. */
    struct stat facts;
    if (status == LDR_OK && folder->names.count == 0 && fstat(dirfd(listing), &facts) == 0 &&
        facts.st_nlink == 0)
        status = listing_failure(folder->path, ENOENT, error);
    closedir(listing);
    return status;
}

static int64_t nanoseconds_of(struct timespec time) {
    /* Unsigned, since a file may claim any date. */
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

static ldr_file_identity identity_of(const struct stat *facts) {
    return (ldr_file_identity){facts->st_dev, facts->st_ino, (uint64_t)facts->st_size,
                               nanoseconds_of(facts->st_mtim), nanoseconds_of(facts->st_ctim)};
}

/* The hub's cache names a large file blobs/DIGEST, and Ollama's, blobs/sha256-DIGEST. */
static void find_sha256(ldr_source *source, int descriptor) {
    char path[PATH_MAX];
    ssize_t length = readlink(ldr_descriptor_path_of(descriptor).text, path, sizeof path - 1);
    size_t digits = sizeof source->sha256 - 1;
    if (length <= (ssize_t)digits)
        return;
    path[length] = '\0';
    char *name = path + length - digits;
    if (strspn(name, "0123456789abcdef") != digits)
        return;
    memcpy(source->sha256, name, digits);
    *name = '\0';
    if (!ldr_ends_with(path, "/blobs/") && !ldr_ends_with(path, "/blobs/sha256-"))
        source->sha256[0] = '\0';
}

static ldr_status open_failure(const char *path, int number, ldr_error *error) {
    char target[PATH_MAX];
    if (means_missing(number)) {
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

static ldr_status adopt_file(ldr_files *files, ldr_source *source, int descriptor,
                             ldr_error *error) {
    const char *path = source->path;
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
    source->identity = identity_of(&facts);
    source->size = source->identity.size;
    source->request_cost = LDR_LOCAL_READ_COST;
    find_sha256(source, descriptor);
    source->handle =
        ldr_arena_copy(&files->arena, &(local_file){descriptor, facts}, 1, sizeof(local_file));
    return source->handle ? LDR_OK : ldr_out_of_memory(error);
}

/* Without O_NONBLOCK, opening a pipe would wait for a writer. With it, a regular file that another
 * process has leased, as Samba and the NFS server do, gives EWOULDBLOCK. That one is waited for:
 * the kernel has asked for the lease, and takes it after lease-break-time. */
static int open_for_reading(ldr_place place) {
    for (int mode = O_NONBLOCK;;) {
        int descriptor = openat(place.folder, place.path, O_RDONLY | O_CLOEXEC | O_NOCTTY | mode);
        if (descriptor < 0 && errno == EWOULDBLOCK && mode == O_NONBLOCK)
            mode = 0;
        else if (descriptor >= 0 || errno != EINTR)
            return descriptor;
    }
}

static ldr_status open_file(ldr_files *files, ldr_source *source, ldr_error *error) {
    int descriptor = open_for_reading(ldr_place_of(files, source->path));
    if (descriptor < 0)
        return open_failure(source->path, errno, error);
    ldr_status status = adopt_file(files, source, descriptor, error);
    if (status != LDR_OK)
        close(descriptor);
    return status;
}

static void close_file(const ldr_source *source) {
    close(ldr_source_descriptor(source));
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

static ldr_status read_file(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                            ldr_error *error) {
    int failure = ldr_read_fully(ldr_source_descriptor(source), offset, buffer, length, length);
    return failure ? ldr_read_failure(source, offset, failure, error) : LDR_OK;
}

/* `cp -p` sets the time of modification back, which leaves only the inode's time to show a write.
 * That also moves when the file gains or loses a name, or gets another mode or owner; a file that
 * is replaced by a rename stays whole for those who have it open. */
static bool was_rewritten(const ldr_source *source, const struct stat *now) {
    const struct stat *then = &((const local_file *)source->handle)->opened;
    struct stat named;
    return nanoseconds_of(now->st_ctim) != source->identity.changed_ns &&
           now->st_nlink == then->st_nlink && now->st_mode == then->st_mode &&
           now->st_uid == then->st_uid && now->st_gid == then->st_gid &&
           stat(source->path, &named) == 0 && named.st_dev == now->st_dev &&
           named.st_ino == now->st_ino;
}

static ldr_status check_unchanged(const ldr_source *source, ldr_error *error) {
    struct stat facts;
    if (fstat(ldr_source_descriptor(source), &facts) != 0)
        return ldr_read_failure(source, 0, errno, error);
    ldr_file_identity now = identity_of(&facts);
    if (now.size < source->size)
        return shrank(source, error);
    if (now.size != source->size || now.modified_ns != source->identity.modified_ns ||
        was_rewritten(source, &facts))
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s changed after it was opened, so the weights could mix two versions. "
                        "Try again once nothing is writing to it",
                        source->path);
    return LDR_OK;
}

void ldr_source_warn_if_unfinished(const ldr_source *source, const ldr_warnings *warnings) {
    int descriptor = ldr_source_descriptor(source);
    if (descriptor < 0)
        return;
    off_t hole = lseek(descriptor, 0, SEEK_HOLE);
    char control[PATH_MAX];
    if (hole >= 0 && (uint64_t)hole < source->size)
        ldr_warn(warnings,
                 "%s has holes, the first at byte %" PRIu64 ", which read as zeros. Unless it was "
                 "stored sparse on purpose, it is an incomplete download: let that finish, or "
                 "download it again",
                 source->path, (uint64_t)hole);
    else if (snprintf(control, sizeof control, "%s.aria2", source->path) < (int)sizeof control &&
             access(control, F_OK) == 0)
        ldr_warn(warnings,
                 "%s may be an incomplete download: aria2's control file is still beside it. Let "
                 "the download finish",
                 source->path);
}

const ldr_store ldr_local_store = {
    .permit = ldr_local_permit,
    .find = find,
    .list = list,
    .open = open_file,
    .read = read_file,
    .check_unchanged = check_unchanged,
    .close = close_file,
};
