#include "host/load/factors.h"

#include "host/load/bands.h"
#include "host/plan/coverage.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

static ldr_status want_delta(ldr_factor_store *store, const ldr_bound_delta *delta,
                             ldr_error *error) {
    if (!store->factors)
        store->factors = LDR_NEW(&store->arena, ldr_factors, store->binding->delta_count);
    if (!store->factors)
        return ldr_out_of_memory(error);
    size_t index = (size_t)(delta - store->binding->deltas);
    ldr_factors *factors = &store->factors[index];
    if (factors->inputs)
        return LDR_OK;
    factors->inputs = LDR_NEW(&store->arena, float, elements_of(delta->lora->a));
    factors->outputs = LDR_NEW(&store->arena, float, elements_of(delta->lora->b));
    return factors->inputs && factors->outputs && LDR_PUSH(&store->wanted, index)
               ? LDR_OK
               : ldr_out_of_memory(error);
}

ldr_status ldr_factors_want(ldr_factor_store *store, const ldr_output_source *output,
                            ldr_error *error) {
    if (!output->tensor || store->binding->delta_count == 0)
        return LDR_OK;
    ldr_geometry geometry = ldr_geometry_of(output->tensor, output->position);
    for (size_t i = 0; i < output->tensor->count; i++) {
        const ldr_origin *origins =
            ldr_origin_of(store->binding, output->tensor->members[i].weight, geometry.first_sheet);
        for (int64_t sheet = 0; sheet < geometry.sheets; sheet++)
            if (origins[sheet].delta && origins[sheet].delta->lora->a)
                LDR_TRY(want_delta(store, origins[sheet].delta, error));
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

/* The updated weight is taken with its outputs as rows, so the order of a sum does not depend on
 * how it was stored. */
typedef struct row_lengths {
    pass *run;
    const ldr_transfers *weight;
    uint64_t row_bytes;
    double *sums; /* of the squares in each row */
} row_lengths;

static ldr_status fill_rows(void *context, const ldr_band *bands, size_t count, ldr_error *error) {
    const row_lengths *self = context;
    for (size_t i = 0; i < count; i++) {
        LDR_TRY(ldr_clip_transfers(self->weight, bands[i].offset, bands[i].bytes, i,
                                   &self->run->transfers, error));
        LDR_TRY(add_target(self->run, bands[i].data, bands[i].bytes / sizeof(float), error));
    }
    return finish_pass(self->run, error);
}

static ldr_status add_squares(void *context, const ldr_band *band, ldr_error *error) {
    (void)error;
    const row_lengths *self = context;
    for (uint64_t done = 0; done < band->bytes; done += self->row_bytes) {
        const float *values = (const float *)band->data + done / sizeof *values;
        double sum = 0;
        for (size_t column = 0; column < self->row_bytes / sizeof *values; column++)
            sum += (double)values[column] * values[column];
        self->sums[(band->offset + done) / self->row_bytes] = sum;
    }
    return LDR_OK;
}

static ldr_status sum_squares(const ldr_transfers *weight, ldr_extent extent, double *sums,
                              pass *run, ldr_error *error) {
    row_lengths lengths = {run, weight, (uint64_t)extent.columns * sizeof(float), sums};
    ldr_banded tensor = {0, (uint64_t)extent.rows * lengths.row_bytes, lengths.row_bytes};
    ldr_pipeline_begin_bands(run->pipeline);
    LDR_TRY(ldr_run_bands(&tensor, 1, &(ldr_band_steps){fill_rows, add_squares, &lengths}, error));
    return ldr_pipeline_end_bands(run->pipeline, &run->progress, error);
}

static ldr_status measure_gains(ldr_factor_store *store, size_t index, pass *run,
                                ldr_arena *scratch, ldr_transfers *weight, ldr_error *error) {
    const ldr_bound_delta *delta = &store->binding->deltas[index];
    ldr_extent extent = {delta->lora->b->shape[0], delta->lora->a->shape[1]};
    ldr_layout_tensor by_output = *delta->tensor;
    by_output.transposed = delta->outputs_are_columns;
    float *gains = LDR_NEW(&store->arena, float, (size_t)extent.rows);
    double *sums = LDR_NEW(scratch, double, (size_t)extent.rows);
    if (!gains || !sums)
        return ldr_out_of_memory(error);
    LDR_TRY(add_read(run, delta->lora->magnitude, false, gains, error));
    LDR_TRY(finish_pass(run, error));
    LDR_TRY(ldr_compile_tensor(store->binding, &by_output, LDR_UNSPLIT, LDR_F32, store->factors, 0,
                               weight, error));
    LDR_TRY(sum_squares(weight, extent, sums, run, error));
    for (int64_t row = 0; row < extent.rows; row++) {
        gains[row] /= (float)sqrt(sums[row]);
        if (!isfinite(gains[row]))
            return ldr_fail(
                error, LDR_ERROR_MODEL,
                "%s: DoRA cannot scale row %lld of %s: its length is zero or not finite",
                delta->lora->magnitude->file, (long long)row, delta->lora->name);
    }
    store->factors[index].gains = gains;
    return LDR_OK;
}

static void mention_divergence(ldr_factor_store *store, const ldr_stored *stored,
                               const float *values) {
    bool finite = true;
    for (size_t i = 0, count = store->warned ? 0 : elements_of(stored); i < count; i++)
        finite &= isfinite(values[i]) != 0;
    if (finite)
        return;
    store->warned = true;
    ldr_warn(store->warnings,
             "%s: %s holds NaN or infinity, and so will the merged weights. The training may have "
             "diverged: try an earlier checkpoint of the adapter",
             stored->file, stored->name);
}

/* Puts the factor that runs along an interleaved stack's rows in the order of its members. */
static ldr_status join_rows(const ldr_bound_delta *delta, const ldr_factors *factors,
                            ldr_error *error) {
    ldr_geometry whole = ldr_geometry_of(delta->tensor, LDR_UNSPLIT);
    size_t bytes = (size_t)whole.extent.rows * sizeof(float);
    float *next = (float *)(delta->outputs_are_columns ? factors->inputs : factors->outputs);
    float *interleaved = malloc(bytes);
    if (!interleaved)
        return ldr_out_of_memory(error);
    for (int64_t run = 0; run < delta->lora->a->shape[0]; run++) {
        memcpy(interleaved, next, bytes);
        ldr_geometry geometry = whole;
        for (size_t i = 0; i < delta->tensor->count; i++) {
            ldr_slice slice = ldr_next_slice(&geometry);
            for (int64_t row = 0, one = 1; row < slice.rows; row++)
                *next++ = interleaved[ldr_slice_rows(&slice, row, 1, &one).first];
        }
    }
    free(interleaved);
    return LDR_OK;
}

static ldr_status load_wanted(ldr_factor_store *store, pass *run, ldr_error *error) {
    for (size_t i = 0; i < store->wanted.count; i++) {
        const ldr_lora_delta *lora = store->binding->deltas[store->wanted.items[i]].lora;
        const ldr_factors *factors = &store->factors[store->wanted.items[i]];
        LDR_TRY(add_read(run, lora->a, false, factors->inputs, error));
        LDR_TRY(add_read(run, lora->b, true, factors->outputs, error));
    }
    ldr_status status = finish_pass(run, error);
    for (size_t i = 0; status == LDR_OK && i < store->wanted.count; i++) {
        const ldr_bound_delta *delta = &store->binding->deltas[store->wanted.items[i]];
        const ldr_lora_delta *lora = delta->lora;
        const ldr_factors *factors = &store->factors[store->wanted.items[i]];
        mention_divergence(store, lora->a, factors->inputs);
        mention_divergence(store, lora->b, factors->outputs);
        if (lora->sheets > 1 && delta->tensor->interleaved)
            status = join_rows(delta, factors, error);
        if (!lora->magnitude)
            continue;
        ldr_arena scratch = {0};
        ldr_transfers weight = {0};
        status = measure_gains(store, store->wanted.items[i], run, &scratch, &weight, error);
        free(weight.items);
        ldr_arena_free(&scratch);
    }
    return status;
}

ldr_status ldr_factors_load(ldr_factor_store *store, ldr_pipeline *pipeline, ldr_progress *progress,
                            ldr_error *error) {
    if (store->wanted.count == 0)
        return LDR_OK;
    pass run = {.pipeline = pipeline, .progress = ldr_progress_still(progress)};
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
