/* Gives finished files their names. No call replaces several files at once, so the whole new set
 * first appears, by one rename, as the pending folder, which readers prefer. The earlier files
 * then move out, the new ones are linked in, and the pending folder goes. Wherever the process
 * dies, the folder opens as all of the earlier export or all of the new one. */
#include "host/base/text.h"
#include "host/export/steps.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct publisher {
    ldr_writer *writer;
    int folder, new_folder, old_folder;
    ldr_name_list earlier;
    size_t retired, placed; /* how far it has come, for undoing */
    bool pending, earlier_pending;
} publisher;

static bool rename_without_replacing(int from, const char *name, int to) {
    return renameat2(from, name, to, name, RENAME_NOREPLACE) == 0 ||
           ((errno == EINVAL || errno == ENOSYS) && renameat(from, name, to, name) == 0);
}

static bool announce(publisher *self) {
    const char *staged = self->writer->staging.new_folder, *name = self->writer->pending;
    if (!ldr_folder_flush(self->new_folder))
        return false;
    self->earlier_pending = faccessat(self->folder, name, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
    if (self->earlier_pending)
        self->pending = renameat2(AT_FDCWD, staged, self->folder, name, RENAME_EXCHANGE) == 0;
    if (self->earlier_pending && !self->pending)
        renameat(self->folder, name, self->old_folder, name);
    self->pending = self->pending || renameat(AT_FDCWD, staged, self->folder, name) == 0;
    return self->pending && ldr_folder_flush(self->folder);
}

static bool withdraw(const publisher *self) {
    return renameat(self->folder, self->writer->pending, self->old_folder, ".withdrawn") == 0;
}

/* Moving a file out is quick and can be undone; deleting a large one is neither. */
static bool retire(publisher *self, const char *kept) {
    for (; self->retired < self->earlier.count; self->retired++) {
        const char *name = self->earlier.items[self->retired];
        if (kept && ldr_equal(name, kept))
            continue;
        if (renameat(self->folder, name, self->old_folder, name) != 0 && errno != ENOENT)
            return false;
    }
    return true;
}

/* Where the file system has no hard links, the files leave the pending folder instead. */
static bool place(publisher *self) {
    const ldr_staging *staging = &self->writer->staging;
    for (; self->placed < staging->files.count; self->placed++) {
        const char *name = staging->files.items[self->placed].name;
        if (self->pending && linkat(self->new_folder, name, self->folder, name, 0) == 0)
            continue;
        if (!rename_without_replacing(self->new_folder, name, self->folder))
            return false;
    }
    return true;
}

/* True if the folder is as it was. */
static bool undo(publisher *self) {
    const ldr_staging *staging = &self->writer->staging;
    bool undone = true;
    while (self->placed > 0)
        undone &= unlinkat(self->folder, staging->files.items[--self->placed].name, 0) == 0;
    while (self->retired > 0) {
        const char *name = self->earlier.items[--self->retired];
        undone &= renameat(self->old_folder, name, self->folder, name) == 0 || errno == ENOENT;
    }
    return undone && (!self->pending || (!self->earlier_pending && withdraw(self)));
}

static ldr_status replace_set(publisher *self, bool whole_set, ldr_error *error) {
    if ((!whole_set || announce(self)) && retire(self, whole_set ? self->writer->pending : NULL) &&
        place(self) && ldr_folder_flush(self->folder) && (!whole_set || withdraw(self)))
        return LDR_OK;
    ldr_status status = ldr_write_failure(self->writer->staging.folder, error);
    if (!undo(self))
        ldr_error_append(error, ". Export again with --force to put the folder in order");
    return status;
}

static ldr_status replace_file(publisher *self, ldr_error *error) {
    const ldr_staged *file = &self->writer->staging.files.items[0];
    bool placed = self->earlier.count > 0
                      ? renameat(self->new_folder, file->name, self->folder, file->name) == 0
                      : place(self);
    if (placed && retire(self, file->name) && ldr_folder_flush(self->folder))
        return LDR_OK;
    ldr_status status = ldr_write_failure(file->path, error);
    undo(self);
    return status;
}

static ldr_status publish(publisher *self, ldr_error *error) {
    const ldr_staging *staging = &self->writer->staging;
    /* The folder may have changed while the files were written. */
    LDR_TRY(ldr_find_earlier(self->writer, LDR_OWN_RANKS, &self->earlier, error));
    bool whole_set = self->writer->outputs->rank < 0;
    bool replaces_others = false;
    for (size_t i = 0; i < self->earlier.count; i++)
        replaces_others |= !ldr_equal(self->earlier.items[i], staging->files.items[0].name);
    bool in_steps = !whole_set && self->writer->settings->force;
    if (in_steps)
        LDR_TRY(ldr_keep_earlier(self->writer, self->folder, error));
    ldr_status status = staging->files.count == 1 && !(whole_set && replaces_others)
                            ? replace_file(self, error)
                            : replace_set(self, whole_set, error);
    if (in_steps)
        ldr_release_earlier(self->writer, self->folder);
    return status;
}

ldr_status ldr_publish(ldr_writer *writer, ldr_error *error) {
    ldr_staging *staging = &writer->staging;
    LDR_TRY(ldr_staging_name_all(staging, error));
    publisher self = {.writer = writer};
    self.folder = ldr_folder_lock(staging->folder);
    self.new_folder = ldr_folder_open(staging->new_folder);
    self.old_folder = ldr_folder_open(staging->old_folder);
    ldr_status status = self.folder >= 0 && self.new_folder >= 0 && self.old_folder >= 0
                            ? publish(&self, error)
                            : ldr_write_failure(staging->folder, error);
    const int descriptors[] = {self.folder, self.new_folder, self.old_folder};
    for (size_t i = 0; i < LDR_COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    free(self.earlier.items);
    return status;
}
