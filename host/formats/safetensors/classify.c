/* Tells the files of an earlier export from others in the folder that a new one goes to. */
#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/folder.h"
#include "host/formats/safetensors/writer.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

/* Enough for the start of a record, or of a configuration. */
enum { HEAD_BYTES = 1 << 20 };

typedef struct classifier {
    ldr_writer *writer;
    const ldr_survey *survey;
    const char *side_files; /* the list in the earlier export's record, or NULL */
    char *head;
} classifier;

/* Where `words` end in the first HEAD_BYTES of a file; NULL if they are not there. Searching,
 * unlike parsing, also works on a file that is cut off or of a later version. */
static const char *find_in_file(classifier *self, const char *name, const char *words) {
    int descriptor = openat(self->survey->folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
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

static ldr_status read_side_file_list(classifier *self, ldr_error *error) {
    for (size_t i = 0; i < self->survey->files.count; i++) {
        const char *name = self->survey->files.items[i].name;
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
static bool is_earlier_side_file(const classifier *self, const char *name) {
    char quoted[NAME_MAX + 8];
    snprintf(quoted, sizeof quoted, "\\\"%s\\\"", name);
    return self->side_files && ldr_is_side_file(name) && strstr(self->side_files, quoted);
}

static ldr_found_kind kind_of(classifier *self, const char *name) {
    const ldr_writer *writer = self->writer;
    int rank = ldr_numbered_name(name, "rank-", ".safetensors");
    /* A rank past these with the new fingerprint is a replica. */
    if (rank >= writer->outputs->tp * writer->outputs->pp &&
        !find_in_file(self, name, writer->fingerprint))
        return LDR_FOUND_EXTRA_RANK;
    if (rank >= 0)
        return LDR_FOUND_RANK;
    bool earlier = holds_whole_weights(name) || ldr_equal(name, LDR_INDEX_NAME) ||
                   is_earlier_side_file(self, name) ||
                   (ldr_equal(name, LDR_CONFIG_NAME) && find_in_file(self, name, "\"model_type\""));
    return earlier ? LDR_FOUND_EARLIER : LDR_FOUND_FOREIGN;
}

static int removal_step(const char *name) {
    if (ldr_equal(name, LDR_CONFIG_NAME))
        return 0;
    if (ldr_is_side_file(name))
        return 1;
    return ldr_equal(name, LDR_INDEX_NAME) ? 2 : 3;
}

ldr_status ldr_safetensors_classify(ldr_writer *writer, ldr_survey *survey, ldr_error *error) {
    classifier self = {writer, survey, NULL, malloc(HEAD_BYTES + 1)};
    ldr_status status = self.head ? read_side_file_list(&self, error) : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < survey->files.count; i++) {
        ldr_found_file *file = &survey->files.items[i];
        file->kind = kind_of(&self, file->name);
        file->removal_step = removal_step(file->name);
    }
    free(self.head);
    return status;
}
