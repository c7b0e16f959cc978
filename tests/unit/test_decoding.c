/* Packed matrices through the pipeline: any rectangle of them, in small chunks and small waves. */
#include "host/load/pipeline.h"
#include "host/quant/unpack.h"
#include "tests/support/checkpoints.h"
#include "tests/support/quantised.h"

#include <stdlib.h>

enum { TARGETS = 24 };

typedef struct request {
    const char *name;
    int64_t row, column, step;
    ldr_copy copy;
} request;

static ldr_transfer random_part(uint64_t *seed, const ldr_stored *stored, request *wanted) {
    int64_t rows = stored->shape[0], columns = stored->shape[1],
            unit = random_next(seed) % 2 ? 16 : 1;
    *wanted = (request){.name = text_of("%s", stored->name), .step = random_next(seed) % 5 ? 1 : 2};
    wanted->row = random_between(seed, 0, rows - 2) / unit * unit;
    wanted->column = random_between(seed, 0, columns - 1) / unit * unit;
    rows = random_between(seed, 1, (rows - wanted->row) / wanted->step);
    columns = random_between(seed, 1, columns - wanted->column);
    ldr_transfer part = ldr_transfer_of_piece(stored, stored->pieces);
    part = ldr_transfer_slice(&part, wanted->row, rows, wanted->column, columns);
    part.copy = ldr_copy_stepped(&part.copy, wanted->step, rows);
    part.copy.destination_type = LDR_ELEMENT_F32;
    part.copy.destination_strides =
        random_next(seed) % 2 ? (ldr_strides){columns, 1} : (ldr_strides){1, rows};
    wanted->copy = part.copy;
    return part;
}

static void compare_with_twin(const request *wanted, const float *found) {
    const ldr_stored *twin = stored_named(wanted->name);
    const float *values = stored_values(twin);
    const ldr_strides strides = wanted->copy.destination_strides;
    for (int64_t i = 0; i < wanted->copy.rows; i++) {
        for (int64_t j = 0; j < wanted->copy.columns; j++) {
            float expected =
                values[(wanted->row + i * wanted->step) * twin->shape[1] + wanted->column + j];
            float value = found[i * strides.row + j * strides.column];
            if (value != expected || __builtin_signbit(value) != __builtin_signbit(expected))
                ck_abort_msg("%s (%d, %d) is %a, not %a", wanted->name, (int)i, (int)j, value,
                             expected);
        }
    }
}

START_TEST(any_rectangle_decodes_to_the_formats_values) {
    uint64_t seed = (uint64_t)_i;
    write_quantised(_i, &QUANTISED_MODEL, NULL);
    assert_ok(open_checkpoint("model"));
    ldr_unpacked unpacked;
    bool quantised;
    assert_ok(ldr_is_quantised(&opened, &unpacked, &quantised, &test_error));
    assert_ok(ldr_unpack(&opened, &unpacked, &test_error));
    ck_assert(quantised && unpacked.matrices == 14 && unpacked.view.tensors.count == 21);

    request requests[TARGETS];
    ldr_target targets[TARGETS];
    ldr_transfers transfers = {0};
    ldr_arena memory = {0};
    while (transfers.count < TARGETS) {
        const ldr_stored *stored = &unpacked.view.tensors.items[random_next(&seed) % 21];
        if (!stored->packed)
            continue;
        ldr_transfer part = random_part(&seed, stored, &requests[transfers.count]);
        uint64_t bytes = ldr_bytes_written(&part.copy);
        part.target = transfers.count;
        targets[part.target] = (ldr_target){
            .data = ldr_arena_alloc(&memory, 1, bytes), .bytes = bytes, .device = LDR_HOST};
        ck_assert(LDR_PUSH(&transfers, part));
    }
    ldr_pipeline *pipeline;
    ldr_pipeline_options options = {.threads = 3, .chunk_bytes = 700, .scale_bytes = 12 << 10};
    assert_ok(ldr_pipeline_new(&options, &pipeline, &test_error));
    assert_ok(ldr_pipeline_run(pipeline, &transfers, targets, TARGETS, NULL, &test_error));
    ldr_pipeline_free(pipeline);
    ldr_unpacked_free(&unpacked);
    free(transfers.items);

    assert_ok(open_checkpoint("twin"));
    for (size_t i = 0; i < TARGETS; i++)
        compare_with_twin(&requests[i], targets[i].data);
    ldr_arena_free(&memory);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, any_rectangle_decodes_to_the_formats_values, 0, TEST_ENCODINGS);
}
