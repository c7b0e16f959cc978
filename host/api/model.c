#include "host/api/report.h"
#include "host/formats/export_record.h"
#include "host/options/table.h"
#include "host/placement/summary.h"
#include "host/storage/network.h"

#include <stdlib.h>

const char *ldr_version(void) {
    return LDR_VERSION;
}

/* What an open depends on, and does not reach through the model's files. */
static void stamp_plugins_and_options(ldr_model *model, const ldr_known_plugin *named) {
    const ldr_registry *registry = &model->registry;
    for (size_t i = 0; i < registry->searched.count; i++)
        ldr_stamp_add(&model->stamp, registry->searched.items[i]);
    for (size_t i = 0; i < registry->plugins.count; i++)
        ldr_stamp_add(&model->stamp, registry->plugins.items[i]->path);
    for (size_t i = 0; i < registry->skipped.count; i++)
        ldr_stamp_add(&model->stamp, registry->skipped.items[i].path);
    if (named)
        ldr_stamp_add(&model->stamp, named->path);
    for (size_t i = 0; i < ldr_option_count; i++) {
        const char *path = ldr_option_path(&ldr_option_table[i], &model->settings);
        if (path && ldr_option_table[i].effect == LDR_EFFECT_CONTENT)
            ldr_stamp_add(&model->stamp, path);
    }
}

static ldr_status bind_model(ldr_model *model, const ldr_known_plugin *named,
                             const ldr_warnings *warnings, ldr_error *error) {
    const ldr_settings *settings = &model->settings;
    const ldr_checkpoint *checkpoint = &model->checkpoint;
    if (checkpoint->beside_adapter && !settings->lora)
        ldr_warn(warnings,
                 "%s also holds a PEFT adapter, which transformers would apply. It is not merged "
                 "without --lora %s",
                 checkpoint->path, checkpoint->path);
    ldr_status status =
        ldr_bind(&model->checkpoint, settings->lora ? &model->adapter : NULL, &model->registry,
                 named, settings, warnings, &model->binding, error);
    if (!checkpoint->weights_error || status == LDR_ERROR_MEMORY)
        return status;
    /* Where the configuration is not enough, the absent weights are the first thing to mend. */
    if (status != LDR_OK)
        return ldr_checkpoint_need_weights(checkpoint, error);
    ldr_warn(warnings, "only the configuration is used: %s", checkpoint->weights_error->message);
    return LDR_OK;
}

static ldr_status open_model(ldr_model *model, const char *path, const ldr_options *options,
                             const ldr_warnings *warnings, ldr_error *error) {
    const ldr_settings *settings = &model->settings;
    const ldr_known_plugin *named;
    LDR_TRY(ldr_settings_resolve(options, warnings, &model->arena, &model->settings, error));
    if (settings->shareable) {
        ldr_stamp_start(&model->stamp);
        model->files.stamp = &model->stamp;
    }
    LDR_TRY(ldr_registry_choose(&model->registry, settings, &named, error));
    model->files.roots = settings->roots;
    model->files.root_count = settings->root_count;
    model->files.cache = settings->cache;
    LDR_TRY(ldr_checkpoint_open(&model->files, path, warnings, &model->checkpoint, error));
    if (settings->checksums != LDR_CHECKSUMS_NONE)
        LDR_TRY(ldr_records_check_headers(&model->checkpoint, error));
    if (settings->lora)
        LDR_TRY(ldr_adapter_open(&model->files, settings->lora, warnings, &model->adapter, error));
    LDR_TRY(bind_model(model, named, warnings, error));
    LDR_TRY(ldr_bind_outputs(&model->binding, settings, &model->registry, warnings, &model->bound,
                             error));
    stamp_plugins_and_options(model, named);
    model->files.stamp = NULL; /* from here on, threads share the model */
    LDR_TRY(ldr_tensors_init(&model->tensors, &model->bound.outputs, error));
    model->tensors.model = model;
    return LDR_OK;
}

ldr_status ldr_open(const char *path, const ldr_options *options, ldr_model **model,
                    ldr_error *error) {
    *model = NULL;
    if (!path || !*path)
        return ldr_fail(error, LDR_ERROR_USAGE, "no model was named");
    ldr_model *opened = calloc(1, sizeof *opened);
    if (!opened)
        return ldr_out_of_memory(error);
    atomic_init(&opened->references, 1);
    ldr_report report;
    ldr_report_start(&report, NULL, ldr_options_warnings(options));
    ldr_status status = open_model(opened, path, options, &report.warnings, error);
    ldr_files_rest(&opened->files);
    if (status == LDR_OK)
        ldr_report_add_model(&report, opened);
    status = ldr_report_finish(&report, status, &opened->info, error);
    opened->open_seconds = ldr_seconds_now() - report.started;
    if (status == LDR_OK)
        *model = opened;
    else
        ldr_model_free(opened);
    return status;
}

const ldr_info *ldr_model_info(const ldr_model *model) {
    return model->info;
}

const ldr_tensors *ldr_model_tensors(const ldr_model *model) {
    return &model->tensors;
}

const char *ldr_model_stamp(const ldr_model *model) {
    return ldr_stamp_text(&model->stamp);
}

ldr_status ldr_summary(const ldr_model *model, ldr_info **summary, ldr_error *error) {
    json_t *table;
    *summary = NULL;
    LDR_TRY(ldr_summarise(&model->bound, &model->settings, &table, error));
    return ldr_info_new(table, summary, error);
}

const ldr_file_identity *ldr_model_sources(const ldr_model *model, ldr_arena *arena) {
    ldr_file_identity *sources = LDR_NEW(arena, ldr_file_identity, model->files.sources.count);
    for (size_t i = 0; sources && i < model->files.sources.count; i++)
        sources[i] = model->files.sources.items[i]->identity;
    return sources;
}

/* Takes the first float's dtype if *sole has none yet. */
static bool agrees(ldr_dtype dtype, ldr_dtype *sole) {
    if (ldr_dtype_castable(dtype) && *sole == LDR_DTYPE_NONE)
        *sole = dtype;
    return !ldr_dtype_castable(dtype) || dtype == *sole;
}

ldr_dtype ldr_model_sole_dtype(const ldr_model *model) {
    ldr_dtype sole = model->settings.dtype;
    for (size_t i = 0; i < model->checkpoint.tensors.count; i++)
        if (!agrees(model->checkpoint.tensors.items[i].dtype, &sole))
            return LDR_DTYPE_NONE;
    for (size_t i = 0; i < model->bound.outputs.count; i++)
        if (!agrees(model->bound.outputs.items[i].dtype, &sole))
            return LDR_DTYPE_NONE;
    return sole;
}

ldr_status ldr_model_fingerprint(const ldr_model *model, ldr_fingerprint *fingerprint,
                                 ldr_error *error) {
    return ldr_fingerprint_of(&model->checkpoint, model->binding.adapter, &model->bound.outputs,
                              &model->settings, fingerprint, error);
}

void ldr_model_free(ldr_model *model) {
    if (!model || atomic_fetch_sub(&model->references, 1) > 1)
        return;
    ldr_info_free(model->info);
    ldr_tensors_release(&model->tensors);
    ldr_bound_outputs_free(&model->bound);
    ldr_binding_free(&model->binding);
    ldr_adapter_close(&model->adapter);
    ldr_checkpoint_close(&model->checkpoint);
    ldr_registry_free(&model->registry);
    ldr_files_close(&model->files);
    ldr_stamp_free(&model->stamp);
    ldr_arena_free(&model->arena);
    free(model);
}
