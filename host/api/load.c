/* Loading into memory of the library's. */
#include "host/api/report.h"
#include "host/api/share.h"

#include <stdlib.h>
#include <unistd.h>

/* The copy shares the JSON, and has arrays and strings of its own. */
static bool copy_outputs(const ldr_outputs *outputs, ldr_arena *arena, ldr_outputs *copy) {
    *copy = *outputs;
    copy->items = ldr_arena_copy(arena, outputs->items, outputs->count, sizeof(ldr_output));
    copy->plugin = outputs->plugin ? ldr_arena_string(arena, outputs->plugin) : NULL;
    bool ok = copy->items && (copy->plugin || !outputs->plugin);
    for (size_t i = 0; ok && i < copy->count; i++) {
        ldr_output *output = &copy->items[i];
        output->name = ldr_arena_string(arena, output->name);
        output->shape = ldr_arena_copy(arena, output->shape, (size_t)output->ndim, sizeof(int64_t));
        ok = output->name && output->shape;
    }
    if (!ok || !outputs->all_ranks)
        return ok;
    ldr_outputs *all_ranks = LDR_NEW(arena, ldr_outputs, 1);
    copy->all_ranks = all_ranks;
    return all_ranks && copy_outputs(outputs->all_ranks, arena, all_ranks);
}

static ldr_status allocate(const ldr_plan *plan, ldr_weights *weights, ldr_error *error) {
    const ldr_placement *placement = &plan->placement;
    bool copied = copy_outputs(&plan->model->bound.outputs, &weights->arena, &weights->outputs);
    json_incref(weights->outputs.config);
    json_incref(weights->outputs.probes);
    json_incref(weights->outputs.rules);
    json_incref(weights->outputs.metadata);
    weights->blocks = LDR_NEW(&weights->arena, ldr_block, placement->budget_count);
    char **bases = LDR_NEW(&weights->arena, char *, placement->budget_count);
    bool *used = LDR_NEW(&weights->arena, bool, placement->budget_count);
    if (!copied || !weights->blocks || !bases || !used)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_tensors_init(&weights->tensors, &weights->outputs, error));
    for (size_t i = 0; i < weights->outputs.count; i++) {
        ldr_location location = placement->locations[i];
        const ldr_budget *budget = &placement->budgets[location.budget];
        if (!used[location.budget]) {
            ldr_block *block = &weights->blocks[weights->block_count];
            LDR_TRY(ldr_block_allocate(budget->device, budget->allocated,
                                       plan->model->settings.shareable, block, error));
            weights->block_count++;
            bases[location.budget] = block->data;
            used[location.budget] = true;
        }
        weights->tensors.items[i].device = budget->device;
        weights->tensors.items[i].data =
            bases[location.budget] ? bases[location.budget] + location.offset : NULL;
    }
    return LDR_OK;
}

static ldr_status fill_all(ldr_fill *fill, const ldr_tensors *tensors, ldr_progress *progress,
                           ldr_error *error) {
    ldr_request *requests = calloc(tensors->count + 1, sizeof *requests);
    if (!requests)
        return ldr_out_of_memory(error);
    size_t count = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const ldr_tensor *tensor = &tensors->items[i];
        ldr_target target = {.data = tensor->data,
                             .bytes = tensor->bytes,
                             .device = tensor->device,
                             .shared = fill->settings->shareable};
        if (!tensor->alias_of)
            requests[count++] = (ldr_request){.output = i, .target = target};
    }
    ldr_status status = ldr_fill_run(fill, requests, count, progress, error);
    free(requests);
    return status;
}

static ldr_status make_shareable(const ldr_model *model, ldr_weights *weights, ldr_error *error) {
    for (size_t i = 0; i < weights->block_count; i++)
        LDR_TRY(ldr_block_seal(&weights->blocks[i], error));
    weights->source_folder = ldr_arena_string(&weights->arena, model->checkpoint.folder);
    weights->sources = ldr_model_sources(model, &weights->arena);
    weights->source_count = model->files.sources.count;
    if (!weights->source_folder || !weights->sources)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_model_fingerprint(model, &weights->fingerprint, error));
    ldr_settings twin = model->settings;
    ldr_dtype sole = ldr_model_sole_dtype(model);
    if (sole == LDR_DTYPE_NONE)
        return LDR_OK;
    weights->twin_dtype = twin.dtype = twin.dtype == sole ? LDR_DTYPE_NONE : sole;
    return ldr_fingerprint_of(&model->checkpoint, model->binding.adapter, &model->bound.outputs,
                              &twin, &weights->twin, error);
}

static ldr_status load_weights(const ldr_plan *plan, ldr_progress *progress, ldr_fill *fill,
                               ldr_report *report, ldr_weights *weights, ldr_error *error) {
    const ldr_model *model = plan->model;
    LDR_TRY(ldr_fill_init(fill, &model->bound, &model->settings, &report->warnings, 0, error));
    LDR_TRY(ldr_progress_add(progress, 0, error));
    ldr_gpus_open(plan->gpus, plan->gpu_count);
    LDR_TRY(allocate(plan, weights, error));
    ldr_phase_times times = {model->open_seconds, plan->plan_seconds,
                             ldr_seconds_now() - report->started};
    LDR_TRY(fill_all(fill, &weights->tensors, progress, error));
    if (model->settings.shareable)
        LDR_TRY(make_shareable(model, weights, error));
    ldr_report_add_run(report, fill, times);
    return LDR_OK;
}

ldr_status ldr_load(const ldr_plan *plan, ldr_progress_fn progress, void *context,
                    ldr_weights **weights, ldr_error *error) {
    *weights = NULL;
    ldr_weights *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return ldr_out_of_memory(error);
    ldr_progress counter = {progress, context, 0, plan->model->bound.bytes};
    ldr_fill fill;
    ldr_report report;
    ldr_report_start(&report, plan->info, plan->model->settings.warnings);
    ldr_status status = load_weights(plan, &counter, &fill, &report, loaded, error);
    ldr_fill_free(&fill);
    status = ldr_report_finish(&report, status, &loaded->info, error);
    if (status == LDR_OK && plan->model->settings.shareable)
        status = ldr_weights_make_table(loaded, error);
    if (status == LDR_OK) {
        *weights = loaded;
        return LDR_OK;
    }
    for (size_t i = 0; i < loaded->block_count; i++)
        ldr_block_free_idle(&loaded->blocks[i]);
    ldr_weights_free(loaded);
    return status;
}

const ldr_info *ldr_weights_info(const ldr_weights *weights) {
    return weights->info;
}

const ldr_tensors *ldr_weights_tensors(const ldr_weights *weights) {
    return &weights->tensors;
}

void ldr_weights_free(ldr_weights *weights) {
    if (!weights)
        return;
    for (size_t i = 0; i < weights->block_count; i++)
        ldr_block_free(&weights->blocks[i]);
    ldr_block_free(&weights->table);
    if (weights->lease)
        close(weights->lease);
    ldr_info_free(weights->info);
    ldr_tensors_release(&weights->tensors);
    json_decref(weights->outputs.config);
    json_decref(weights->outputs.probes);
    json_decref(weights->outputs.rules);
    json_decref(weights->outputs.metadata);
    ldr_arena_free(&weights->arena);
    free(weights);
}
