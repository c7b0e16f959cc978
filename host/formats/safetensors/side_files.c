/* What transformers needs beside the weights: the tokenizer, the model's code and config.json. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/safetensors/writer.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>

static const char *const data_patterns[] = {
    "tokenizer*.json",   "tokenizer.model*", "special_tokens_map.json",
    "added_tokens.json", "vocab.json",       "vocab.txt",
    "merges.txt",        "*.model",          "*.tiktoken",
    "tekken.json",       "chat_template.*",  "generation_config.json"};
static const char *const code_patterns[] = {"modeling_*.py", "configuration_*.py",
                                            "tokenization_*.py"};

/* For a folder that cannot be listed. */
static const char *const usual_names[] = {LDR_CONFIG_NAME,
                                          "tokenizer.json",
                                          "tokenizer_config.json",
                                          "tokenizer.model",
                                          "special_tokens_map.json",
                                          "added_tokens.json",
                                          "vocab.json",
                                          "vocab.txt",
                                          "merges.txt",
                                          "tekken.json",
                                          "chat_template.jinja",
                                          "chat_template.json",
                                          "generation_config.json",
                                          NULL};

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

static ldr_status declare(ldr_writer *writer, const char *name, uint64_t size, ldr_error *error) {
    if (json_array_append_new(writer->side_file_names, json_string(name)) != 0)
        return ldr_out_of_memory(error);
    return ldr_staging_add(&writer->staging, ldr_arena_string(&writer->staging.arena, name), size,
                           error);
}

static ldr_status add_copy(ldr_writer *writer, const char *name, ldr_error *error) {
    const char *path = ldr_path_join(&writer->staging.arena, writer->source_folder, name);
    if (!path)
        return ldr_out_of_memory(error);
    if (ldr_files_is_folder(&writer->side_file_sources, path))
        return LDR_OK;
    ldr_source *source = NULL;
    LDR_TRY(ldr_files_open(&writer->side_file_sources, path, &source, error));
    if (!LDR_PUSH(&writer->side_files, (ldr_side_file){source, writer->staging.files.count}))
        return ldr_out_of_memory(error);
    return declare(writer, name, source->size, error);
}

/* A model's code imports its neighbours, so all of it goes along; other scripts alone do not. */
static ldr_status add_copies(ldr_writer *writer, const ldr_folder *folder, ldr_error *error) {
    bool has_code = json_object_get(writer->outputs->config, "auto_map") != NULL;
    for (size_t i = 0; i < folder->names.count; i++)
        has_code |= matches_any(folder->names.items[i], code_patterns, LDR_COUNT(code_patterns));
    for (size_t i = 0; i < folder->names.count; i++) {
        const char *name = folder->names.items[i];
        if (ldr_is_side_file(name) && !ldr_equal(name, LDR_CONFIG_NAME) &&
            (has_code || !ldr_ends_with(name, ".py")))
            LDR_TRY(add_copy(writer, name, error));
    }
    return LDR_OK;
}

ldr_status ldr_side_files_lay_out(ldr_writer *writer, ldr_error *error) {
    writer->side_file_names = json_array();
    writer->side_file_sources.usual_names = usual_names;
    ldr_folder folder = {0};
    ldr_error failure;
    ldr_status status = LDR_OK;
    if (writer->source_folder)
        status =
            ldr_files_list(&writer->side_file_sources, writer->source_folder, &folder, &failure);
    const bool fatal = status == LDR_ERROR_MEMORY || status == LDR_ERROR_CANCELLED;
    if (status != LDR_OK && !fatal)
        ldr_warn(&writer->settings->warnings, "the tokenizer is not copied: %s", failure.message);
    status =
        fatal ? ldr_fail(error, status, "%s", failure.message) : add_copies(writer, &folder, error);
    free(folder.names.items);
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
                               json_incref(writer->outputs->config), error);
}
