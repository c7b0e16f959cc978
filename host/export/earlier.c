/* Decides which files of the output folder belong to an earlier set, and whether they may go. */
#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/export/steps.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct survey {
    ldr_writer *writer;
    bool whole_set;
    ldr_survey found;
    ldr_map new_names;
} survey;

static bool must_go(const survey *self, const ldr_found_file *file) {
    const ldr_writer *writer = self->writer;
    if (ldr_map_get(&self->new_names, file->name, 0) || ldr_equal(file->name, writer->pending))
        return true;
    /* A process that writes one rank leaves the files of the others to them: they may be writing
     * now, on other machines. If one of them never does, the set is refused for its fingerprints.
     */
    if (ldr_equal(file->name, writer->kept) || file->kind == LDR_FOUND_RANK)
        return self->whole_set;
    if (file->kind == LDR_FOUND_EXTRA_RANK)
        return self->whole_set || writer->settings->force;
    return file->kind == LDR_FOUND_EARLIER;
}

static int compare_files(const void *left, const void *right) {
    const ldr_found_file *a = left, *b = right;
    int difference = a->removal_step - b->removal_step;
    return difference ? difference : strcmp(a->name, b->name);
}

static bool is_same_file(const ldr_file_identity *identity, const struct stat *status) {
    return identity->device == status->st_dev && identity->inode == status->st_ino;
}

/* Follows links, so a link to the source counts as the source. */
static bool is_source(const ldr_writer *writer, int folder, const char *name) {
    struct stat status;
    if (fstatat(folder, name, &status, 0) != 0)
        return false;
    for (size_t i = 0; i < writer->source_count; i++)
        if (is_same_file(&writer->sources[i], &status))
            return true;
    for (size_t i = 0; i < writer->side_files.count; i++)
        if (is_same_file(&writer->side_files.items[i].source->identity, &status))
            return true;
    return false;
}

static bool holds_source(const survey *self, const char *name) {
    int folder = openat(self->found.folder, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = folder >= 0 ? fdopendir(folder) : NULL;
    if (!listing) {
        if (folder >= 0)
            close(folder);
        return folder >= 0;
    }
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = is_source(self->writer, folder, entry->d_name);
    closedir(listing);
    return found;
}

static ldr_status check_removable(const survey *self, const char *name, ldr_error *error) {
    const ldr_writer *writer = self->writer;
    bool our_folder = ldr_equal(name, writer->pending) || ldr_equal(name, writer->kept);
    if (our_folder ? holds_source(self, name) : is_source(writer, self->found.folder, name))
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s in %s belongs to the source, and an export never overwrites or removes "
                        "its own source. Choose another --out",
                        name, writer->staging.folder);
    struct stat status;
    if (!our_folder && fstatat(self->found.folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISDIR(status.st_mode))
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s in %s is a folder, where an export has a file. Move it, or choose "
                        "another --out",
                        name, writer->staging.folder);
    return LDR_OK;
}

static ldr_status refuse_without_force(const char *folder, const ldr_name_list *earlier,
                                       ldr_error *error) {
    size_t shown = LDR_MIN(earlier->count, 8);
    ldr_error_set(error, LDR_ERROR_IO, "%s already exists and holds ", folder);
    for (size_t i = 0; i < shown; i++)
        ldr_error_append(error, "%s%s", i ? ", " : "", earlier->items[i]);
    if (shown < earlier->count)
        ldr_error_append(error, " and %zu more", earlier->count - shown);
    ldr_error_append(error, ". Give --force to replace %s, or choose another --out",
                     shown > 1 ? "them" : "it");
    return LDR_ERROR_IO;
}

static ldr_status list_names(survey *self, DIR *listing, ldr_error *error) {
    ldr_staging *staging = &self->writer->staging;
    for (size_t i = 0; i < staging->files.count; i++)
        if (!ldr_map_put(&self->new_names, staging->files.items[i].name, 0, self))
            return ldr_out_of_memory(error);
    for (const struct dirent *entry; errno = 0, (entry = readdir(listing));) {
        const char *name = ldr_arena_string(&staging->arena, entry->d_name);
        if (!name || !LDR_PUSH(&self->found.files, (ldr_found_file){.name = name}))
            return ldr_out_of_memory(error);
    }
    return errno == 0 ? LDR_OK : ldr_write_failure(staging->folder, error);
}

static ldr_status select_earlier(survey *self, DIR *listing, ldr_name_list *earlier,
                                 ldr_error *error) {
    LDR_TRY(list_names(self, listing, error));
    LDR_TRY(self->writer->format->classify(self->writer, &self->found, error));
    if (self->found.files.count > 0)
        qsort(self->found.files.items, self->found.files.count, sizeof(ldr_found_file),
              compare_files);
    for (size_t i = 0; i < self->found.files.count; i++) {
        const char *name = self->found.files.items[i].name;
        bool goes = must_go(self, &self->found.files.items[i]);
        if (goes || ldr_equal(name, self->writer->kept))
            LDR_TRY(check_removable(self, name, error));
        if (goes && !LDR_PUSH(earlier, name))
            return ldr_out_of_memory(error);
    }
    if (earlier->count > 0 && !self->writer->settings->force)
        return refuse_without_force(self->writer->staging.folder, earlier, error);
    return LDR_OK;
}

ldr_status ldr_find_earlier(ldr_writer *writer, ldr_reach reach, ldr_name_list *earlier,
                            ldr_error *error) {
    DIR *listing = opendir(writer->staging.folder);
    if (!listing)
        return errno == ENOENT ? LDR_OK : ldr_write_failure(writer->staging.folder, error);
    survey self = {.writer = writer,
                   .whole_set = reach == LDR_EVERY_RANK || writer->outputs->rank < 0,
                   .found.folder = dirfd(listing)};
    ldr_status status = select_earlier(&self, listing, earlier, error);
    free(self.found.files.items);
    ldr_map_free(&self.new_names);
    closedir(listing);
    return status;
}
