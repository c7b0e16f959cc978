#include "host/load/fill.h"

#include "host/plan/coverage.h"

#include <stdlib.h>

ldr_status ldr_filler_init(ldr_filler *filler, const ldr_blueprint *blueprint,
                           const ldr_settings *settings, const ldr_warnings *warnings,
                           uint64_t ring_bytes, ldr_error *error) {
    *filler = (ldr_filler){.blueprint = blueprint,
                           .settings = settings,
                           .warnings = warnings,
                           .factors = {.binding = blueprint->binding}};
    const ldr_checkpoint *checkpoint = blueprint->binding->checkpoint;
    if (!checkpoint->format)
        return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                        "%s has a configuration, but its weights are missing: no "
                        "model.safetensors, pytorch_model.bin or index of either was found",
                        checkpoint->path);
    filler->overflowed = calloc(blueprint->manifest.count + 1, sizeof *filler->overflowed);
    if (!filler->overflowed)
        return ldr_out_of_memory(error);
    ldr_runner_options options = {settings->io, settings->threads, ring_bytes, 0};
    return ldr_runner_new(&options, &filler->runner, error);
}

static ldr_status compile_request(const ldr_filler *filler, const ldr_request *request,
                                  size_t target, ldr_transfers *transfers, ldr_error *error) {
    const ldr_blueprint *blueprint = filler->blueprint;
    const ldr_factors *factors = filler->factors.factors;
    if (request->target.bytes == blueprint->manifest.outputs[request->output].bytes)
        return ldr_compile_output(blueprint, request->output, factors, target, transfers, error);
    ldr_transfers whole = {0};
    ldr_status status = ldr_compile_output(blueprint, request->output, factors, 0, &whole, error);
    if (status == LDR_OK)
        status = ldr_clip_transfers(&whole, request->offset, request->target.bytes, target,
                                    transfers, error);
    free(whole.items);
    return status;
}

static ldr_status answer_overflow(ldr_filler *filler, size_t output, ldr_error *error) {
    if (filler->overflowed[output])
        return LDR_OK;
    filler->overflowed[output] = true;
    filler->overflow_count++;
    const ldr_recipe *recipe = &filler->blueprint->recipes[output];
    const ldr_output *tensor = &filler->blueprint->manifest.outputs[output];
    ldr_error why;
    ldr_error_set(&why, LDR_ERROR_MODEL, "%s", tensor->name);
    const ldr_origin *origin =
        recipe->pack ? ldr_origin_of(filler->blueprint->binding, recipe->pack->members[0]) : NULL;
    for (size_t i = 0; origin && i < recipe->pack->count; i++) {
        const char *source = recipe->pack->members[i]->source;
        if (source && source != tensor->name)
            ldr_error_append(&why, "%s%s", i ? ", " : " (from ", source);
        if (source && source != tensor->name && i + 1 == recipe->pack->count)
            ldr_error_append(&why, ")");
    }
    ldr_error_append(&why, " overflows %s: a finite value is too large for it and becomes infinite",
                     ldr_dtype_of(tensor->dtype)->torch_name);
    if (!filler->settings->allow_overflow)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s. Choose a wider --dtype, or accept that with --allow-overflow",
                        why.message);
    ldr_warn(filler->warnings, "%s", why.message);
    return LDR_OK;
}

static ldr_status run_requests(ldr_filler *filler, const ldr_request *requests, size_t count,
                               ldr_target *targets, ldr_transfers *transfers,
                               ldr_progress *progress, ldr_error *error) {
    for (size_t i = 0; i < count; i++)
        LDR_TRY(ldr_factors_want(&filler->factors,
                                 filler->blueprint->recipes[requests[i].output].pack, error));
    LDR_TRY(ldr_factors_load(&filler->factors, filler->runner, progress, error));
    for (size_t i = 0; i < count; i++) {
        targets[i] = requests[i].target;
        LDR_TRY(compile_request(filler, &requests[i], i, transfers, error));
    }
    LDR_TRY(ldr_runner_run(filler->runner, transfers, targets, count, progress, error));
    for (size_t i = 0; i < count; i++)
        if (targets[i].overflowed)
            LDR_TRY(answer_overflow(filler, requests[i].output, error));
    return LDR_OK;
}

ldr_status ldr_fill(ldr_filler *filler, const ldr_request *requests, size_t count,
                    ldr_progress *progress, ldr_error *error) {
    ldr_target *targets = calloc(count + 1, sizeof *targets);
    if (!targets)
        return ldr_out_of_memory(error);
    ldr_transfers transfers = {0};
    ldr_status status = run_requests(filler, requests, count, targets, &transfers, progress, error);
    free(transfers.items);
    free(targets);
    return status;
}

void ldr_filler_free(ldr_filler *filler) {
    ldr_runner_free(filler->runner);
    ldr_factor_store_free(&filler->factors);
    free(filler->overflowed);
}
