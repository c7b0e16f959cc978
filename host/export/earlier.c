/* Decides which files of the output folder belong to an earlier set, and whether they may go. */
#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/export/writer.h"
#include "host/formats/export_record.h"
#include "host/formats/folder.h"
#include "host/formats/paddle/paddle.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

/* Enough for the start of a record, or of a configuration. */
enum { HEAD_BYTES = 1 << 20 };

typedef struct survey {
    ldr_writer *writer;
    bool whole_set;
    int folder;
    ldr_name_list present;
    ldr_map new_names;
    const char *side_files; /* the list in the earlier export's record, or NULL */
    char *head;
} survey;

/* Where `words` end in the first HEAD_BYTES of a file; NULL if they are not there. Searching,
 * unlike parsing, also works on a file that is cut off or of a later version. */
static const char *find_in_file(survey *self, const char *name, const char *words) {
    int descriptor = openat(self->folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return NULL;
    ssize_t size = read(descriptor, self->head, HEAD_BYTES);
    close(descriptor);
    if (size <= 0)
        return NULL;
    self->head[size] = '\0';
    const char *found = memmem(self->head, (size_t)size, words, strlen(words));
    return found ? found + strlen(words) : NULL;
}

static bool holds_whole_weights(const char *name) {
    return ldr_equal(name, LDR_WHOLE_NAME) ||
           fnmatch("model-" FIVE_DIGITS "-of-" FIVE_DIGITS ".safetensors", name, 0) == 0;
}

static ldr_status read_side_file_list(survey *self, ldr_error *error) {
    for (size_t i = 0; i < self->present.count; i++) {
        const char *name = self->present.items[i];
        const char *list =
            holds_whole_weights(name) ? find_in_file(self, name, "\"" LDR_KEY_FILES "\":") : NULL;
        const char *end = list ? strstr(list, "]\"") : NULL;
        if (!end)
            continue;
        self->side_files = ldr_arena_text(&self->writer->staging.arena, list, (size_t)(end - list));
        return self->side_files ? LDR_OK : ldr_out_of_memory(error);
    }
    return LDR_OK;
}

/* The list is JSON within a JSON string, and a side file's name needs no escapes. */
static bool is_earlier_side_file(const survey *self, const char *name) {
    char quoted[NAME_MAX + 8];
    snprintf(quoted, sizeof quoted, "\\\"%s\\\"", name);
    return self->side_files && ldr_is_side_file(name) && strstr(self->side_files, quoted);
}

/* A process that writes one rank leaves the files of the others to them: they may be writing now,
 * on other machines. If one of them never does, the set is refused for its fingerprints. */
static bool is_stale_rank(survey *self, const char *name, int rank) {
    const ldr_export_job *job = self->writer->job;
    int64_t ranks = (int64_t)job->outputs->tp * job->outputs->pp;
    if (self->whole_set)
        return true;
    if (!job->settings->force)
        return false;
    if (self->writer->prefix)
        return rank >= ranks * job->settings->dp;
    return rank >= ranks && !find_in_file(self, name, job->fingerprint.text);
}

static bool must_go(survey *self, const char *name) {
    const ldr_writer *writer = self->writer;
    if (ldr_map_get(&self->new_names, name, 0) || ldr_equal(name, writer->pending))
        return true;
    if (ldr_equal(name, writer->kept))
        return self->whole_set;
    int rank = writer->prefix ? ldr_paddle_rank(name, writer->prefix)
                              : ldr_numbered_name(name, "rank-", ".safetensors");
    if (rank >= 0)
        return is_stale_rank(self, name, rank);
    if (writer->prefix)
        return false;
    return holds_whole_weights(name) || ldr_equal(name, LDR_INDEX_NAME) ||
           is_earlier_side_file(self, name) ||
           (ldr_equal(name, LDR_CONFIG_NAME) && find_in_file(self, name, "\"model_type\""));
}

/* First goes what makes other programs take the folder for a model. */
static int removal_step(const char *name) {
    if (ldr_equal(name, LDR_CONFIG_NAME))
        return 0;
    if (ldr_is_side_file(name))
        return 1;
    return ldr_equal(name, LDR_INDEX_NAME) || ldr_ends_with(name, ".pdparams") ? 2 : 3;
}

static int compare_names(const void *left, const void *right) {
    const char *a = *(const char *const *)left, *b = *(const char *const *)right;
    int difference = removal_step(a) - removal_step(b);
    return difference ? difference : strcmp(a, b);
}

static bool is_same_file(const ldr_file_identity *identity, const struct stat *status) {
    return identity->device == status->st_dev && identity->inode == status->st_ino;
}

/* Follows links, so a link to the source counts as the source. */
static bool is_source(const ldr_writer *writer, int folder, const char *name) {
    struct stat status;
    if (fstatat(folder, name, &status, 0) != 0)
        return false;
    for (size_t i = 0; i < writer->job->source_count; i++)
        if (is_same_file(&writer->job->sources[i], &status))
            return true;
    for (size_t i = 0; i < writer->side_files.count; i++)
        if (is_same_file(&writer->side_files.items[i].source->identity, &status))
            return true;
    return false;
}

static bool holds_source(const survey *self, const char *name) {
    int folder = openat(self->folder, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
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
    if (our_folder ? holds_source(self, name) : is_source(writer, self->folder, name))
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s in %s belongs to the source, and an export never overwrites or removes "
                        "its own source. Choose another --out",
                        name, writer->staging.folder);
    struct stat status;
    if (!our_folder && fstatat(self->folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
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
        if (!name || !LDR_PUSH(&self->present, name))
            return ldr_out_of_memory(error);
    }
    return errno == 0 ? LDR_OK : ldr_write_failure(staging->folder, error);
}

static ldr_status select_earlier(survey *self, DIR *listing, ldr_name_list *earlier,
                                 ldr_error *error) {
    LDR_TRY(list_names(self, listing, error));
    LDR_TRY(read_side_file_list(self, error));
    for (size_t i = 0; i < self->present.count; i++) {
        const char *name = self->present.items[i];
        bool goes = must_go(self, name);
        if (goes || ldr_equal(name, self->writer->kept))
            LDR_TRY(check_removable(self, name, error));
        if (goes && !LDR_PUSH(earlier, name))
            return ldr_out_of_memory(error);
    }
    if (earlier->count == 0)
        return LDR_OK;
    qsort(earlier->items, earlier->count, sizeof *earlier->items, compare_names);
    if (!self->writer->job->settings->force)
        return refuse_without_force(self->writer->staging.folder, earlier, error);
    return LDR_OK;
}

ldr_status ldr_find_earlier(ldr_writer *writer, ldr_reach reach, ldr_name_list *earlier,
                            ldr_error *error) {
    DIR *listing = opendir(writer->staging.folder);
    if (!listing)
        return errno == ENOENT ? LDR_OK : ldr_write_failure(writer->staging.folder, error);
    survey self = {.writer = writer,
                   .whole_set = reach == LDR_EVERY_RANK || writer->job->outputs->rank < 0,
                   .folder = dirfd(listing),
                   .head = malloc(HEAD_BYTES + 1)};
    ldr_status status =
        self.head ? select_earlier(&self, listing, earlier, error) : ldr_out_of_memory(error);
    free(self.head);
    free(self.present.items);
    ldr_map_free(&self.new_names);
    closedir(listing);
    return status;
}
