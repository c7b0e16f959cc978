#include "host/api/report.h"

#include <stdlib.h>

static ldr_status make_plan(ldr_plan *plan, ldr_report *report, ldr_error *error) {
    const ldr_model *model = plan->model;
    const ldr_outputs *outputs = &model->bound.outputs;
    ldr_placement *placement = &plan->placement;
    LDR_TRY(ldr_choose_budgets(&model->settings, &report->warnings, &plan->arena,
                               &placement->budgets, &placement->budget_count, error));
    placement->locations = LDR_NEW(&plan->arena, ldr_location, outputs->count);
    if (!placement->locations)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_place(&model->bound, &model->settings, placement, error));
    for (size_t i = 0; i < placement->budget_count; i++)
        if (placement->budgets[i].device != LDR_HOST && placement->budgets[i].bytes > 0)
            plan->gpus[plan->gpu_count++] = placement->budgets[i].device;
    LDR_TRY(ldr_tensors_init(&plan->tensors, outputs, error));
    for (size_t i = 0; i < outputs->count; i++)
        plan->tensors.items[i].device = placement->budgets[placement->locations[i].budget].device;
    return ldr_report_placement(&model->bound, placement, model->settings.peft, report->root,
                                error);
}

ldr_status ldr_plan_new(const ldr_model *model, ldr_plan **plan, ldr_error *error) {
    *plan = NULL;
    ldr_plan *made = calloc(1, sizeof *made);
    if (!made)
        return ldr_out_of_memory(error);
    atomic_init(&made->references, 1);
    made->model = (ldr_model *)model;
    atomic_fetch_add(&made->model->references, 1);
    ldr_report report;
    ldr_report_start(&report, model->info, model->settings.warnings);
    ldr_status status =
        ldr_report_finish(&report, make_plan(made, &report, error), &made->info, error);
    ldr_gpus_close_unused(made->gpus, made->gpu_count);
    made->plan_seconds = ldr_seconds_now() - report.started;
    if (status == LDR_OK)
        *plan = made;
    else
        ldr_plan_free(made);
    return status;
}

const ldr_info *ldr_plan_info(const ldr_plan *plan) {
    return plan->info;
}

const ldr_tensors *ldr_plan_tensors(const ldr_plan *plan) {
    return &plan->tensors;
}

void ldr_plan_free(ldr_plan *plan) {
    if (!plan || atomic_fetch_sub(&plan->references, 1) > 1)
        return;
    if (plan->gpu_count > 0)
        ldr_gpus_close_unused(NULL, 0);
    ldr_info_free(plan->info);
    ldr_tensors_release(&plan->tensors);
    ldr_arena_free(&plan->arena);
    ldr_model_free(plan->model);
    free(plan);
}
