/* What transformers needs beside the weights: the tokenizer, the model's code and config.json. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/export/writer.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

static const char *const data_patterns[] = {
    "tokenizer*.json",   "tokenizer.model*", "special_tokens_map.json",
    "added_tokens.json", "vocab.json",       "vocab.txt",
    "merges.txt",        "*.model",          "*.tiktoken",
    "tekken.json",       "chat_template.*",  "generation_config.json"};
static const char *const code_patterns[] = {"modeling_*.py", "configuration_*.py",
                                            "tokenization_*.py"};

static bool matches_any(const char *name, const char *const *patterns, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (fnmatch(patterns[i], name, FNM_PERIOD) == 0)
            return true;
    return false;
}

bool ldr_is_side_file(const char *name) {
    for (const char *next = name; *next; next++)
        if (strchr("/\\\"", *next) || *next < ' ' || !isascii(*next))
            return false;
    return ldr_equal(name, LDR_CONFIG_NAME) || fnmatch("*.py", name, FNM_PERIOD) == 0 ||
           matches_any(name, data_patterns, LDR_COUNT(data_patterns));
}

static int is_copied(const struct dirent *entry) {
    return ldr_is_side_file(entry->d_name) && !ldr_equal(entry->d_name, LDR_CONFIG_NAME);
}

static int compare_entries(const struct dirent **left, const struct dirent **right) {
    return strcmp((*left)->d_name, (*right)->d_name);
}

static ldr_status declare(ldr_writer *writer, const char *name, uint64_t size, ldr_error *error) {
    if (json_array_append_new(writer->side_file_names, json_string(name)) != 0)
        return ldr_out_of_memory(error);
    return ldr_staging_add(&writer->staging, ldr_arena_string(&writer->staging.arena, name), size,
                           error);
}

static ldr_status add_copy(ldr_writer *writer, const char *name, ldr_error *error) {
    const ldr_export_job *job = writer->job;
    const char *path = ldr_arena_format(&writer->staging.arena, "%s/%s", job->source_folder, name);
    if (!path)
        return ldr_out_of_memory(error);
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return LDR_OK;
    ldr_source *source = NULL;
    LDR_TRY(ldr_files_open(&writer->side_file_sources, path, &source, error));
    if (!LDR_PUSH(&writer->side_files, (ldr_side_file){source, writer->staging.files.count}))
        return ldr_out_of_memory(error);
    return declare(writer, name, source->size, error);
}

/* A model's code imports its neighbours, so all of it goes along; other scripts alone do not. */
static ldr_status add_copies(ldr_writer *writer, struct dirent **entries, int count,
                             ldr_error *error) {
    bool has_code = json_object_get(writer->job->outputs->config, "auto_map") != NULL;
    for (int i = 0; i < count; i++)
        has_code |= matches_any(entries[i]->d_name, code_patterns, LDR_COUNT(code_patterns));
    for (int i = 0; i < count; i++)
        if (has_code || !ldr_ends_with(entries[i]->d_name, ".py"))
            LDR_TRY(add_copy(writer, entries[i]->d_name, error));
    return LDR_OK;
}

ldr_status ldr_side_files_lay_out(ldr_writer *writer, ldr_error *error) {
    writer->side_file_names = json_array();
    const char *folder = writer->job->source_folder;
    struct dirent **entries = NULL;
    int count = folder ? scandir(folder, &entries, is_copied, compare_entries) : 0;
    if (count < 0 && errno == ENOMEM)
        return ldr_out_of_memory(error);
    if (count < 0)
        ldr_warn(&writer->job->settings->warnings, "the tokenizer is not copied from %s: %s",
                 folder, ldr_errno_text(errno));
    ldr_status status = add_copies(writer, entries, count, error);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status == LDR_OK ? declare(writer, LDR_CONFIG_NAME, 0, error) : status;
}

static ldr_status copy(ldr_writer *writer, const ldr_side_file *side_file, ldr_error *error) {
    char bytes[32 * LDR_KIB];
    for (uint64_t offset = 0; offset < side_file->source->size; offset += sizeof bytes) {
        size_t size = LDR_MIN(sizeof bytes, side_file->source->size - offset);
        LDR_TRY(ldr_source_read(side_file->source, offset, bytes, size, error));
        LDR_TRY(ldr_staging_write(&writer->staging, side_file->file, offset, bytes, size, error));
    }
    return LDR_OK;
}

ldr_status ldr_side_files_finish(ldr_writer *writer, ldr_error *error) {
    for (size_t i = 0; i < writer->side_files.count; i++)
        LDR_TRY(copy(writer, &writer->side_files.items[i], error));
    /* config.json is the last of these files, which come before the weights. */
    return ldr_write_json_file(writer, writer->groups.items[0].file - 1,
                               json_incref(writer->job->outputs->config), error);
}
