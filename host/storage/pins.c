#include "host/storage/pins.h"

#include "host/storage/handle.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct ldr_pin {
    const struct ldr_pin *earlier;
    const char *folder; /* as it was named, without slashes at its end */
    int descriptor;
    struct stat pinned;
} pin;

ldr_place ldr_place_of(const ldr_files *files, const char *path) {
    for (const pin *next = files->pins; next; next = next->earlier) {
        size_t length = strlen(next->folder);
        if (strncmp(path, next->folder, length) != 0 || (path[length] && path[length] != '/'))
            continue;
        const char *rest = path + length + strspn(path + length, "/");
        return (ldr_place){next->descriptor, *rest ? rest : "."};
    }
    return (ldr_place){AT_FDCWD, path};
}

ldr_status ldr_files_pin(ldr_files *files, const char *folder, ldr_error *error) {
    size_t length = strlen(folder);
    while (length > 0 && folder[length - 1] == '/')
        length--;
    if (length == 0 || ldr_is_url(folder))
        return LDR_OK;
    pin *added = LDR_NEW(&files->arena, pin, 1);
    const char *name = ldr_arena_text(&files->arena, folder, length);
    if (!added || !name)
        return ldr_out_of_memory(error);
    ldr_place place = ldr_place_of(files, name);
    /* Whatever keeps it from being pinned is for the attempt to read it to explain. */
    int descriptor = openat(place.folder, place.path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return LDR_OK;
    *added = (pin){.earlier = files->pins, .folder = name, .descriptor = descriptor};
    if (fstat(descriptor, &added->pinned) == 0 &&
        ldr_files_permit_opened(files, descriptor, name, NULL) == LDR_OK)
        files->pins = added;
    else
        close(descriptor);
    return LDR_OK;
}

void ldr_files_unpin(ldr_files *files) {
    for (; files->pins != files->borrowed_pins; files->pins = files->pins->earlier)
        close(files->pins->descriptor);
}

const ldr_source *ldr_files_outdated(const ldr_files *files) {
    for (size_t i = 0; i < files->sources.count; i++) {
        const ldr_source *source = files->sources.items[i];
        ldr_place place = ldr_place_of(files, source->path);
        struct stat named;
        if (source->store == &ldr_local_store &&
            (fstatat(place.folder, place.path, &named, 0) != 0 ||
             named.st_dev != source->identity.device || named.st_ino != source->identity.inode ||
             ldr_source_check_unchanged(source, NULL) != LDR_OK))
            return source;
    }
    return NULL;
}

static bool is_locked(const pin *folder) {
    int descriptor = openat(folder->descriptor, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    bool locked = flock(descriptor, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(descriptor);
    return locked;
}

bool ldr_files_in_flux(const ldr_files *files) {
    for (const pin *next = files->pins; next; next = next->earlier) {
        const struct stat *then = &next->pinned;
        struct stat now;
        /* The lock first: an export that has let go of it has changed the folder. */
        if (is_locked(next) || stat(next->folder, &now) != 0 || now.st_dev != then->st_dev ||
            now.st_ino != then->st_ino || now.st_ctim.tv_sec != then->st_ctim.tv_sec ||
            now.st_ctim.tv_nsec != then->st_ctim.tv_nsec)
            return true;
    }
    return false;
}
