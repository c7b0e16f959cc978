#include "host/load/factors.h"

#include "host/base/checked.h"
#include "host/plan/coverage.h"

#include <math.h>
#include <stdlib.h>

enum { BAND_ELEMENTS = 4 << 20 };

/* One run of the pipeline into host memory. */
typedef struct pass {
    ldr_pipeline *pipeline;
    ldr_progress progress;
    ldr_transfers transfers;
    LDR_LIST(ldr_target) targets;
} pass;

static size_t elements_of(const ldr_stored *stored) {
    ldr_extent extent = ldr_matrix_extent(stored->dtype, stored->shape, stored->ndim);
    return (size_t)(extent.rows * extent.columns);
}

ldr_status ldr_factors_want(ldr_factor_store *store, const ldr_layout_tensor *pack,
                            ldr_error *error) {
    const ldr_binding *binding = store->binding;
    for (size_t i = 0; pack && i < pack->count; i++) {
        const ldr_bound_delta *edit = ldr_origin_of(binding, pack->members[i])->edit;
        if (!edit || !edit->change->a)
            continue;
        if (!store->factors)
            store->factors = LDR_NEW(&store->arena, ldr_factors, binding->edit_count);
        if (!store->factors)
            return ldr_out_of_memory(error);
        size_t index = (size_t)(edit - binding->edits);
        ldr_factors *factors = &store->factors[index];
        if (factors->inputs)
            continue;
        factors->inputs = LDR_NEW(&store->arena, float, elements_of(edit->change->a));
        factors->outputs = LDR_NEW(&store->arena, float, elements_of(edit->change->b));
        if (!factors->inputs || !factors->outputs || !LDR_PUSH(&store->wanted, index))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status add_target(pass *run, const float *data, size_t count, ldr_error *error) {
    ldr_target target = {.data = (void *)data, .bytes = count * sizeof *data, .device = LDR_HOST};
    return LDR_PUSH(&run->targets, target) ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status add_read(pass *run, const ldr_stored *stored, bool transposed, const float *data,
                           ldr_error *error) {
    LDR_TRY(ldr_compile_stored(stored, LDR_F32, transposed, run->targets.count, &run->transfers,
                               error));
    return add_target(run, data, elements_of(stored), error);
}

static ldr_status finish_pass(pass *run, ldr_error *error) {
    ldr_status status = ldr_pipeline_run(run->pipeline, &run->transfers, run->targets.items,
                                         run->targets.count, &run->progress, error);
    run->transfers.count = run->targets.count = 0;
    return status;
}

/* Adds up the squares of the updated weight for each output. The weight is taken with its outputs
 * as rows, so the order of the sum does not depend on how it was stored. */
static ldr_status sum_squares(const ldr_transfers *weight, ldr_extent extent, float *band,
                              double *sums, pass *run, ldr_error *error) {
    int64_t band_rows = LDR_MAX(BAND_ELEMENTS / extent.columns, 1);
    for (int64_t top = 0; top < extent.rows; top += band_rows) {
        int64_t rows = LDR_MIN(band_rows, extent.rows - top);
        uint64_t row_bytes = (uint64_t)extent.columns * sizeof *band;
        LDR_TRY(ldr_clip_transfers(weight, (uint64_t)top * row_bytes, (uint64_t)rows * row_bytes, 0,
                                   &run->transfers, error));
        LDR_TRY(add_target(run, band, (size_t)(rows * extent.columns), error));
        LDR_TRY(finish_pass(run, error));
        for (int64_t row = 0; row < rows; row++) {
            const float *values = band + row * extent.columns;
            double sum = 0;
            for (int64_t column = 0; column < extent.columns; column++)
                sum += (double)values[column] * values[column];
            sums[top + row] = sum;
        }
    }
    return LDR_OK;
}

static ldr_status measure_gains(ldr_factor_store *store, size_t index, pass *run,
                                ldr_arena *scratch, ldr_transfers *weight, ldr_error *error) {
    const ldr_bound_delta *edit = &store->binding->edits[index];
    ldr_extent extent = {edit->change->b->shape[0], edit->change->a->shape[1]};
    ldr_layout_tensor by_output = *edit->pack;
    by_output.transposed = edit->outputs_are_columns;
    float *gains = LDR_NEW(&store->arena, float, (size_t)extent.rows);
    double *sums = LDR_NEW(scratch, double, (size_t)extent.rows);
    float *band = LDR_NEW(scratch, float, (size_t)LDR_MAX(BAND_ELEMENTS, extent.columns));
    if (!gains || !sums || !band)
        return ldr_out_of_memory(error);
    LDR_TRY(add_read(run, edit->change->magnitude, false, gains, error));
    LDR_TRY(finish_pass(run, error));
    LDR_TRY(ldr_compile_pack(store->binding, &by_output, LDR_UNSPLIT, LDR_F32, store->factors, 0,
                             weight, error));
    LDR_TRY(sum_squares(weight, extent, band, sums, run, error));
    for (int64_t row = 0; row < extent.rows; row++) {
        gains[row] /= (float)sqrt(sums[row]);
        if (!isfinite(gains[row]))
            return ldr_fail(
                error, LDR_ERROR_MODEL,
                "%s: DoRA cannot scale row %lld of %s: its length is zero or not finite",
                edit->change->magnitude->file, (long long)row, edit->change->name);
    }
    store->factors[index].gains = gains;
    return LDR_OK;
}

static ldr_status load_wanted(ldr_factor_store *store, pass *run, ldr_error *error) {
    for (size_t i = 0; i < store->wanted.count; i++) {
        const ldr_lora_delta *change = store->binding->edits[store->wanted.items[i]].change;
        const ldr_factors *factors = &store->factors[store->wanted.items[i]];
        LDR_TRY(add_read(run, change->a, false, factors->inputs, error));
        LDR_TRY(add_read(run, change->b, true, factors->outputs, error));
    }
    ldr_status status = finish_pass(run, error);
    for (size_t i = 0; status == LDR_OK && i < store->wanted.count; i++) {
        if (!store->binding->edits[store->wanted.items[i]].change->magnitude)
            continue;
        ldr_arena scratch = {0};
        ldr_transfers weight = {0};
        status = measure_gains(store, store->wanted.items[i], run, &scratch, &weight, error);
        free(weight.items);
        ldr_arena_free(&scratch);
    }
    return status;
}

static bool stand_still(void *outer, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return ldr_progress_add(outer, 0, NULL) == LDR_OK;
}

ldr_status ldr_factors_load(ldr_factor_store *store, ldr_pipeline *pipeline, ldr_progress *progress,
                            ldr_error *error) {
    if (store->wanted.count == 0)
        return LDR_OK;
    pass run = {.pipeline = pipeline, .progress = {.report = stand_still, .context = progress}};
    ldr_status status = load_wanted(store, &run, error);
    store->wanted.count = 0;
    free(run.transfers.items);
    free(run.targets.items);
    return status;
}

void ldr_factor_store_free(ldr_factor_store *store) {
    free(store->wanted.items);
    ldr_arena_free(&store->arena);
}
