#include "host/load/fill.h"

#include "host/base/text.h"
#include "host/checkpoint/repeats.h"
#include "host/load/encode.h"
#include "host/plan/coverage.h"
#include "host/storage/network.h"

#include <stdlib.h>
#include <uv.h>

ldr_status ldr_fill_init(ldr_fill *fill, const ldr_bound_outputs *bound,
                         const ldr_settings *settings, const ldr_warnings *warnings,
                         uint64_t ring_bytes, ldr_error *error) {
    *fill = (ldr_fill){.bound = bound,
                       .settings = settings,
                       .warnings = warnings,
                       .factors = {.binding = bound->binding, .warnings = warnings}};
    const ldr_checkpoint *checkpoint = bound->binding->checkpoint;
    LDR_TRY(ldr_checkpoint_need_weights(checkpoint, error));
    LDR_TRY(ldr_check_repeats(checkpoint, NULL, error));
    fill->overflowed = calloc(bound->outputs.count + 1, sizeof *fill->overflowed);
    if (!fill->overflowed)
        return ldr_out_of_memory(error);
    ldr_pipeline_options options = {.io = settings->io,
                                    .threads = settings->threads,
                                    .ring_bytes = ring_bytes,
                                    .warnings = warnings,
                                    .checksums = settings->checksums};
    return ldr_pipeline_new(&options, &fill->pipeline, error);
}

static ldr_status compile_request(const ldr_fill *fill, const ldr_request *request, size_t target,
                                  ldr_transfers *transfers, ldr_error *error) {
    const ldr_bound_outputs *bound = fill->bound;
    const ldr_factors *factors = fill->factors.factors;
    const ldr_output *output = &bound->outputs.items[request->output];
    if (!request->view && request->target.bytes == output->bytes &&
        !bound->made_of[request->output].encoded)
        return ldr_compile_output(bound, request->output, factors, target, transfers, error);
    ldr_transfers whole = {0};
    ldr_status status = ldr_compile_output(bound, request->output, factors, 0, &whole, error);
    if (status == LDR_OK && request->view) {
        int64_t columns = ldr_matrix_extent(output->dtype, output->shape, output->ndim).columns;
        if (!ldr_view_transfers(request->view, &whole, columns, target, transfers))
            status = ldr_out_of_memory(error);
    } else if (status == LDR_OK) {
        status = ldr_clip_transfers(&whole, request->offset, request->target.bytes, target,
                                    transfers, error);
    }
    free(whole.items);
    return status;
}

ldr_status ldr_fill_overflowed(ldr_fill *fill, const char *what, ldr_dtype dtype,
                               ldr_error *error) {
    ldr_error why;
    ldr_error_set(&why, LDR_ERROR_MODEL,
                  "%s overflows %s: a finite value is too large for it and becomes infinite", what,
                  ldr_dtype_of(dtype)->torch_name);
    fill->overflow_count++;
    if (!fill->settings->allow_overflow)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s. Choose a wider --dtype, or accept that with --allow-overflow",
                        why.message);
    ldr_warn(fill->warnings, "%s", why.message);
    return LDR_OK;
}

static ldr_status answer_overflow(ldr_fill *fill, const ldr_request *request, ldr_error *error) {
    size_t output = request->output;
    if (fill->overflowed[output])
        return LDR_OK;
    fill->overflowed[output] = true;
    const ldr_output_source *made_of = &fill->bound->made_of[output];
    const ldr_output *tensor = &fill->bound->outputs.items[output];
    ldr_error why;
    ldr_error_set(&why, LDR_ERROR_MODEL, "%s", tensor->name);
    const char *listed = tensor->name;
    for (size_t i = 0; made_of->tensor && i < made_of->tensor->count; i++) {
        const char *stored = made_of->tensor->members[i].weight->name;
        if (!stored || made_of->tensor->sheet > 0 || ldr_equal(stored, listed))
            continue;
        ldr_error_append(&why, "%s%s", listed == tensor->name ? " (from " : ", ", stored);
        listed = stored;
    }
    if (listed != tensor->name)
        ldr_error_append(&why, ")");
    return ldr_fill_overflowed(fill, why.message,
                               request->view ? request->view->dtype : tensor->dtype, error);
}

static ldr_status run_requests(ldr_fill *fill, const ldr_request *requests, size_t count,
                               ldr_target *targets, ldr_transfers *transfers,
                               ldr_progress *progress, ldr_error *error) {
    for (size_t i = 0; i < count; i++)
        LDR_TRY(ldr_factors_want(&fill->factors, &fill->bound->made_of[requests[i].output], error));
    LDR_TRY(ldr_factors_load(&fill->factors, fill->pipeline, progress, error));
    uint64_t start = uv_hrtime();
    for (size_t i = 0; i < count; i++) {
        targets[i] = requests[i].target;
        LDR_TRY(compile_request(fill, &requests[i], i, transfers, error));
    }
    ldr_pipeline_add_time(fill->pipeline, LDR_PHASE_COMPILE, ldr_seconds_since(start));
    LDR_TRY(ldr_pipeline_run(fill->pipeline, transfers, targets, count, progress, error));
    for (size_t i = 0; i < count; i++)
        if (targets[i].overflowed)
            LDR_TRY(answer_overflow(fill, &requests[i], error));
    return LDR_OK;
}

ldr_status ldr_fill_values(ldr_fill *fill, const ldr_request *requests, size_t count,
                           ldr_progress *progress, ldr_error *error) {
    ldr_target *targets = calloc(count + 1, sizeof *targets);
    if (!targets)
        return ldr_out_of_memory(error);
    ldr_transfers transfers = {0};
    ldr_status status = run_requests(fill, requests, count, targets, &transfers, progress, error);
    free(transfers.items);
    free(targets);
    return status;
}

ldr_status ldr_fill_run(ldr_fill *fill, const ldr_request *requests, size_t count,
                        ldr_progress *progress, ldr_error *error) {
    if (!fill->settings->quantize)
        return ldr_fill_values(fill, requests, count, progress, error);
    ldr_request *sorted = calloc(2 * count + 1, sizeof *sorted);
    if (!sorted)
        return ldr_out_of_memory(error);
    size_t plain = 0, encoded = 0;
    for (size_t i = 0; i < count; i++)
        sorted[fill->bound->made_of[requests[i].output].encoded ? count + encoded++ : plain++] =
            requests[i];
    ldr_status status = ldr_fill_values(fill, sorted, plain, progress, error);
    if (status == LDR_OK)
        status = ldr_fill_encoded(fill, sorted + count, encoded, progress, error);
    free(sorted);
    return status;
}

void ldr_fill_free(ldr_fill *fill) {
    for (size_t i = 0; fill->scales && i < fill->bound->outputs.count; i++)
        free(fill->scales[i].values);
    free(fill->scales);
    if (fill->bound)
        ldr_files_rest(fill->bound->binding->checkpoint->files);
    ldr_pipeline_free(fill->pipeline);
    ldr_factor_store_free(&fill->factors);
    free(fill->overflowed);
}
