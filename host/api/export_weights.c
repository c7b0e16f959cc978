/* Exporting weights that are in memory. */
#include "host/api/report.h"
#include "host/api/share.h"
#include "host/api/tokenizer_source.h"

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
    ldr_tokenizer_source tokenizer = {0};
    const char *path = ldr_info_text(weights->info, "path", job.source_folder);
    if (status == LDR_OK)
        status = ldr_tokenizer_source_pin(&tokenizer, path, &job, error);
    if (status == LDR_OK)
        status = write_files(&job, &result, error);
    ldr_tokenizer_source_close(&tokenizer);
    ldr_weights_free(described);
    ldr_report_set(
        &result, "seconds",
        json_real(ldr_info_real(weights->info, "seconds", 0) + ldr_seconds_now() - result.started));
    ldr_arena_free(&arena);
    return ldr_report_finish(&result, status, report, error);
}
