/* Exporting weights that are in memory. */
#include "host/api/report.h"
#include "host/api/share.h"
#include "host/base/text.h"
#include "host/formats/checkpoint.h"
#include "host/storage/network.h"

#include <stdlib.h>

static ldr_status copy_bands(void *context, const ldr_band *bands, size_t count,
                             ldr_progress *progress, ldr_error *error) {
    const ldr_weights *weights = context;
    for (size_t i = 0; i < count; i++) {
        const ldr_tensor *tensor = &weights->tensors.items[bands[i].output];
        if (bands[i].bytes > 0)
            LDR_TRY(ldr_device_read(tensor->device, (const char *)tensor->data + bands[i].offset,
                                    bands[i].data, bands[i].bytes, error));
        LDR_TRY(ldr_progress_add(progress, bands[i].bytes, error));
    }
    return LDR_OK;
}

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
static bool is_same_model(const ldr_export_job *job, const ldr_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->files->sources.count; i++) {
        const ldr_source *source = checkpoint->files->sources.items[i];
        bool counts = !checkpoint->format || !ldr_ends_with(source->path, ".json");
        if (counts && !was_read(job, source))
            return false;
    }
    return true;
}

/* A relative path may be the server's, and not this process's. It named either the model's folder,
 * or something in that folder, such as one GGUF file among several. NULL when memory runs out. */
static const char *path_from_here(ldr_arena *arena, const char *path, const char *folder) {
    if (path[0] == '/' || folder[0] != '/')
        return path;
    const char *name = ldr_path_name(path);
    return ldr_equal(name, ldr_path_name(folder)) ? folder : ldr_path_join(arena, folder, name);
}

static ldr_status open_again(ldr_files *files, const char *path, const ldr_export_job *job,
                             ldr_error *error) {
    if (!ldr_is_url(path)) {
        path = path_from_here(&files->arena, path, job->source_folder);
        if (!path)
            return ldr_out_of_memory(error);
        if (!ldr_files_exists(files, path))
            path = job->source_folder;
    }
    ldr_checkpoint checkpoint;
    ldr_status status = ldr_checkpoint_open(files, path, &(ldr_warnings){0}, &checkpoint, error);
    if (status == LDR_OK && !is_same_model(job, &checkpoint))
        status = ldr_fail(error, LDR_ERROR_IO,
                          "%s no longer holds the files that these weights were read from. Load "
                          "the model again",
                          job->source_folder);
    ldr_checkpoint_close(&checkpoint);
    ldr_files_rest(files);
    return status;
}

/* Weights outlive their files, so the folder may by now have another model's tokenizer. That of a
 * commit of the hub cannot. */
static ldr_status pin_tokenizer(ldr_files *files, const char *path, ldr_export_job *job,
                                ldr_error *error) {
    const ldr_outputs *outputs = job->outputs;
    bool required = job->settings->format == LDR_FORMAT_GGUF;
    bool wanted = outputs->layout == LDR_LAYOUT_HF && outputs->tp * outputs->pp == 1;
    if (!(required || wanted) || !job->source_folder ||
        ldr_starts_with(job->source_folder, "hf://"))
        return LDR_OK;
    ldr_error why;
    ldr_status status = open_again(files, path, job, &why);
    if (status == LDR_OK) {
        job->files = files;
        return LDR_OK;
    }
    if (required || status == LDR_ERROR_MEMORY)
        return ldr_fail(error, status, "the tokenizer is not copied: %s", why.message);
    ldr_warn(&job->settings->warnings, "the tokenizer is not copied: %s", why.message);
    job->source_folder = NULL;
    return LDR_OK;
}

static ldr_status write_files(const ldr_export_job *job, ldr_report *report, ldr_error *error) {
    if ((job->settings->format == LDR_FORMAT_PADDLE) != (job->outputs->layout == LDR_LAYOUT_PARTS))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the format decides how weights are held, so give the export the format "
                        "that they were loaded with");
    json_t *written;
    LDR_TRY(ldr_export_write(job, &written, error));
    ldr_report_set(report, "files", written);
    return LDR_OK;
}

ldr_status ldr_weights_export(const ldr_weights *weights, const ldr_options *options,
                              const char *out, ldr_progress_fn progress, void *context,
                              ldr_info **report, ldr_error *error) {
    if (report)
        *report = NULL;
    if (!weights || !weights->fingerprint.text[0])
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "only attached or shareable weights can be exported; ldr_export writes a "
                        "model without loading it");
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_progress counter = {progress, context, 0, 0};
    ldr_export_job job = {
        .outputs = &weights->outputs,
        .settings = &settings,
        .out = out,
        .fingerprint = weights->fingerprint,
        .source_folder = weights->source_folder,
        .sources = weights->sources,
        .source_count = weights->source_count,
        .fill = copy_bands,
        .fill_context = (void *)weights,
        .progress = &counter,
    };
    ldr_report result;
    ldr_report_start(&result, weights->info, ldr_options_warnings(options));
    /* The configuration's warnings came with the load. */
    ldr_status status = ldr_settings_resolve(options, NULL, &arena, &settings, error);
    ldr_weights *described = NULL;
    if (status == LDR_OK && !weights->outputs.items) {
        described = calloc(1, sizeof *described);
        status = described ? ldr_weights_read_outputs(weights, described, error)
                           : ldr_out_of_memory(error);
        job.outputs = described ? &described->outputs : NULL;
    }
    ldr_files files = {0};
    const char *path = ldr_info_text(weights->info, "path", job.source_folder);
    if (status == LDR_OK)
        status = pin_tokenizer(&files, path, &job, error);
    if (status == LDR_OK)
        status = write_files(&job, &result, error);
    ldr_files_close(&files);
    ldr_weights_free(described);
    ldr_report_set(
        &result, "seconds",
        json_real(ldr_info_real(weights->info, "seconds", 0) + ldr_seconds_now() - result.started));
    ldr_arena_free(&arena);
    return ldr_report_finish(&result, status, report, error);
}
