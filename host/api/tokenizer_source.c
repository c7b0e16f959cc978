#include "host/api/tokenizer_source.h"

#include "host/base/text.h"
#include "host/storage/network.h"

/* Devices are not compared, since another process may know the file through another mount. */
static bool was_read(const ldr_export_job *job, const ldr_source *source) {
    const ldr_file_identity *now = &source->identity;
    for (size_t i = 0; i < job->source_count; i++)
        if (now->inode == job->sources[i].inode && now->size == job->sources[i].size &&
            now->modified_ns == job->sources[i].modified_ns)
            return true;
    return false;
}

/* The JSON files may be edited, or stay as they are for another model. They count only where the
 * weights have been deleted. */
static ldr_status require_same_files(const ldr_export_job *job, const ldr_checkpoint *checkpoint,
                                     ldr_error *error) {
    for (size_t i = 0; i < checkpoint->files->sources.count; i++) {
        const ldr_source *source = checkpoint->files->sources.items[i];
        bool counts = !checkpoint->format || !ldr_ends_with(source->path, ".json");
        if (counts && !was_read(job, source))
            return ldr_fail(error, LDR_ERROR_IO,
                            "%s no longer holds the files that these weights were read from. Load "
                            "the model again",
                            checkpoint->path);
    }
    return LDR_OK;
}

/* A folder on the hub is that of one commit. */
static bool cannot_change(const char *folder) {
    return !folder || ldr_starts_with(folder, "hf://");
}

/* The load that made the metadata may have been another client's, through other paths. */
static ldr_status replace_path(ldr_tokenizer_source *self, const char *key, const char *path,
                               ldr_error *error) {
    json_t *metadata = self->outputs.metadata;
    if (json_object_get(metadata, key) &&
        json_object_set_new(metadata, key, path ? json_string_nocheck(path) : json_null()) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}

/* A relative path may be the server's, and not this process's. It named either the model's folder,
 * or something in that folder, such as one GGUF file among several. NULL when memory runs out. */
static const char *path_from_here(ldr_arena *arena, const char *path, const char *folder) {
    if (path[0] == '/' || folder[0] != '/')
        return path;
    const char *name = ldr_path_name(path);
    return ldr_equal(name, ldr_path_name(folder)) ? folder : ldr_path_join(arena, folder, name);
}

static ldr_status pin_model(ldr_tokenizer_source *self, const char *path, const ldr_export_job *job,
                            ldr_error *error) {
    if (cannot_change(job->source_folder))
        return LDR_OK;
    if (!ldr_is_url(path)) {
        path = path_from_here(&self->files.arena, path, job->source_folder);
        if (!path)
            return ldr_out_of_memory(error);
        if (!ldr_files_exists(&self->files, path))
            path = job->source_folder;
    }
    ldr_checkpoint checkpoint;
    ldr_status status =
        ldr_checkpoint_open(&self->files, path, &(ldr_warnings){0}, &checkpoint, error);
    if (status == LDR_OK)
        status = require_same_files(job, &checkpoint, error);
    if (status == LDR_OK)
        status = replace_path(self, "source", checkpoint.metadata ? checkpoint.config_path : NULL,
                              error);
    ldr_checkpoint_close(&checkpoint);
    return status;
}

/* Only GGUF takes an adapter's tokenizer, and only its metadata names one. */
static ldr_status pin_adapter(ldr_tokenizer_source *self, const ldr_export_job *job,
                              ldr_error *error) {
    const json_t *metadata = self->outputs.metadata;
    const char *path = json_string_value(json_object_get(metadata, "adapter"));
    if (cannot_change(json_string_value(json_object_get(metadata, "adapter_folder"))))
        return LDR_OK;
    ldr_adapter adapter;
    ldr_status status =
        ldr_adapter_open(&self->files, job->settings->lora ? job->settings->lora : path,
                         &(ldr_warnings){0}, &adapter, error);
    if (status == LDR_OK)
        status = require_same_files(job, &adapter.checkpoint, error);
    if (status == LDR_OK)
        status = replace_path(self, "adapter_folder", adapter.checkpoint.folder, error);
    ldr_adapter_close(&adapter);
    return status;
}

ldr_status ldr_tokenizer_source_pin(ldr_tokenizer_source *self, const char *path,
                                    ldr_export_job *job, ldr_error *error) {
    const ldr_outputs *outputs = job->outputs;
    bool required = job->settings->format == LDR_FORMAT_GGUF;
    bool wanted = outputs->layout == LDR_LAYOUT_HF && outputs->tp * outputs->pp == 1;
    if (!required && !wanted)
        return LDR_OK;
    self->outputs = *outputs;
    self->outputs.metadata = json_copy(outputs->metadata);
    if (outputs->metadata && !self->outputs.metadata)
        return ldr_out_of_memory(error);
    ldr_error why;
    ldr_status status = pin_model(self, path, job, &why);
    if (status == LDR_OK)
        status = pin_adapter(self, job, &why);
    ldr_files_rest(&self->files);
    if (status == LDR_OK) {
        job->files = &self->files;
        job->outputs = &self->outputs;
        return LDR_OK;
    }
    if (required || status == LDR_ERROR_MEMORY)
        return ldr_fail(error, status, "the tokenizer is not copied: %s", why.message);
    ldr_warn(&job->settings->warnings, "the tokenizer is not copied: %s", why.message);
    job->source_folder = NULL;
    return LDR_OK;
}

void ldr_tokenizer_source_close(ldr_tokenizer_source *self) {
    ldr_files_close(&self->files);
    json_decref(self->outputs.metadata);
}
