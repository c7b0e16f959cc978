/* Exporting straight from a model's files. */
#include "host/api/report.h"
#include "host/base/checked.h"

#include <stdlib.h>

/* Leaves room for the bands under the same ceiling as a load's staging. */
#define EXPORT_RING_BYTES (32 * LDR_MIB)

typedef struct exporter {
    ldr_fill fill;
    ldr_block block; /* on a GPU that was asked for, where bands are made; else empty */
} exporter;

static ldr_status fill_bands(void *context, const ldr_band *bands, size_t count,
                             ldr_progress *progress, ldr_error *error) {
    exporter *out = context;
    ldr_request *requests = calloc(count + 1, sizeof *requests);
    if (!requests)
        return ldr_out_of_memory(error);
    uint64_t used = 0;
    for (size_t i = 0; i < count; i++) {
        ldr_target target = {.data = bands[i].data, .bytes = bands[i].bytes, .device = LDR_HOST};
        if (out->block.data && used + target.bytes <= out->block.bytes) {
            target.data = (char *)out->block.data + used;
            target.device = out->block.device;
            used += ldr_round_up(target.bytes, sizeof(double));
        }
        requests[i] =
            (ldr_request){.output = bands[i].output, .offset = bands[i].offset, .target = target};
    }
    ldr_status status = ldr_fill_run(&out->fill, requests, count, progress, error);
    for (size_t i = 0; status == LDR_OK && i < count; i++) {
        const ldr_target *target = &requests[i].target;
        if (target->device != LDR_HOST && target->bytes > 0)
            status =
                ldr_device_read(target->device, target->data, bands[i].data, target->bytes, error);
    }
    free(requests);
    return status;
}

static ldr_status confirm_bands(void *context, ldr_progress *progress, ldr_error *error) {
    return ldr_pipeline_end_bands(((exporter *)context)->fill.pipeline, progress, error);
}

/* The bits are the same on any device, so only an export that asks for a GPU takes the detour. */
static ldr_status choose_device(const ldr_model *model, ldr_arena *arena, ldr_block *block,
                                ldr_error *error) {
    if (model->settings.device != LDR_DEVICE_CUDA)
        return LDR_OK;
    ldr_budget *budgets;
    size_t count;
    LDR_TRY(ldr_choose_budgets(&model->settings, NULL, arena, &budgets, &count, error));
    uint64_t padding = model->bound.outputs.count * sizeof(double);
    return ldr_block_allocate(budgets[0].device,
                              LDR_MIN(model->bound.bytes + padding, LDR_MAX_BAND_BYTES), false,
                              block, error);
}

static ldr_status run_export(const ldr_model *model, ldr_export_job *job, ldr_arena *arena,
                             ldr_report *report, ldr_error *error) {
    exporter *out = job->fill_context;
    LDR_TRY(ldr_fill_init(&out->fill, &model->bound, &model->settings, &report->warnings,
                          EXPORT_RING_BYTES, error));
    if (!job->out || !*job->out)
        return ldr_fail(error, LDR_ERROR_USAGE, "an export needs a folder to write to");
    job->sources = ldr_model_sources(model, arena);
    if (!job->sources)
        return ldr_out_of_memory(error);
    LDR_TRY(choose_device(model, arena, &out->block, error));
    LDR_TRY(ldr_model_fingerprint(model, &job->fingerprint, error));
    json_t *written;
    ldr_pipeline_begin_bands(out->fill.pipeline);
    ldr_pipeline_spool_in(out->fill.pipeline, job->out);
    LDR_TRY(ldr_export_write(job, &written, error));
    ldr_report_set(report, "files", written);
    ldr_report_add_run(report, &out->fill, (ldr_phase_times){.open = model->open_seconds});
    return LDR_OK;
}

ldr_status ldr_export(const ldr_model *model, const char *out, ldr_progress_fn progress,
                      void *context, ldr_info **report, ldr_error *error) {
    exporter state = {0};
    ldr_arena arena = {0};
    ldr_progress counter = {progress, context, 0, 0};
    ldr_export_job job = {
        .outputs = &model->bound.outputs,
        .settings = &model->settings,
        .out = out,
        .source_folder = model->checkpoint.folder,
        .files = &model->files,
        .source_count = model->files.sources.count,
        .fill = fill_bands,
        .confirm = confirm_bands,
        .fill_context = &state,
        .progress = &counter,
    };
    ldr_report result;
    ldr_report_start(&result, model->info, model->settings.warnings);
    ldr_status status = run_export(model, &job, &arena, &result, error);
    ldr_fill_free(&state.fill);
    ldr_block_free(&state.block);
    ldr_arena_free(&arena);
    return ldr_report_finish(&result, status, report, error);
}
