/* ldr_load_slices into host memory. */
#include "tests/faults/faults.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/slices.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

#define AXES(...) ((int64_t[]){__VA_ARGS__})

enum { SIDE = 8 };

static ldr_model *model;
static float memory[SIDE * SIDE];

/* "counting" is [8, 8] and holds 0, 1, 2, ... */
static void open_counting(void) {
    float values[SIDE * SIDE], large = 1e9F;
    for (int i = 0; i < SIDE * SIDE; i++)
        values[i] = (float)i;
    test_tensor tensors[] = {{"counting", LDR_F32, 2, {SIDE, SIDE}, values},
                             {"large", LDR_F32, 0, {0}, &large},
                             {"integers", LDR_I32, 2, {SIDE, SIDE}, values}};
    ck_assert(write_safetensors("model.safetensors", tensors, LDR_COUNT(tensors), 1));
    assert_ok(try_open("model.safetensors", "layout=raw", &model));
}

static ldr_slice_copy slice_of(const char *name, const int64_t *shape, const int64_t *strides,
                               size_t at, const int64_t *data_strides) {
    return (ldr_slice_copy){.tensor = ldr_tensors_find(ldr_model_tensors(model), 0, name),
                            .ndim = shape ? 2 : 0,
                            .shape = shape,
                            .strides = strides,
                            .data_strides = data_strides,
                            .data = memory + at,
                            .bytes = sizeof memory - at * sizeof *memory,
                            .device = LDR_HOST};
}

static ldr_status run(const ldr_slice_copy *slices, size_t count, ldr_info **report) {
    return ldr_load_slices(ldr_model_tensors(model), NULL, slices, count, sizeof *slices, NULL,
                           NULL, report, &test_error);
}

static void assert_refused(const ldr_slice_copy *slices, size_t count, const char *words) {
    static const float zeros[LDR_COUNT(memory)];
    assert_fails(run(slices, count, NULL), LDR_ERROR_USAGE, words);
    ck_assert_mem_eq(memory, zeros, sizeof memory);
}

START_TEST(random_views_match_a_plain_loop) {
    const char *path = write_sliced_checkpoint(_i);
    ldr_weights *weights = load_on_host(path, "layout=raw");
    assert_ok(try_open(path, "layout=raw", &model));
    assert_random_slices(ldr_model_tensors(model), weights, LDR_HOST, true);
    assert_random_slices(ldr_weights_tensors(weights), weights, LDR_HOST, true);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(a_transposed_block_lands_where_the_formula_says) {
    open_counting();
    ldr_slice_copy slice = slice_of("counting", AXES(2, 3), AXES(SIDE, 2), 1, AXES(1, 4));
    slice.offset = 9;
    assert_ok(run(&slice, 1, NULL));
    const float expected[] = {0, 9, 17, 0, 0, 11, 19, 0, 0, 13, 21, 0};
    for (size_t i = 0; i < LDR_COUNT(expected); i++)
        ck_assert_float_eq(memory[i], expected[i]);
}
END_TEST

START_TEST(reads_only_what_the_views_need) {
    enum { ROWS = 512, COLUMNS = 1024, ROW_BYTES = COLUMNS * 2 };
    test_tensor tensors[] = {{"first", LDR_BF16, 2, {ROWS, COLUMNS}, NULL},
                             {"second", LDR_BF16, 2, {ROWS, COLUMNS}, NULL}};
    ck_assert(write_safetensors("model.safetensors", tensors, 2, 1));
    assert_ok(try_open("model.safetensors", "layout=raw", &model));
    ldr_slice_copy slice =
        slice_of("second", AXES(ROWS / 4, COLUMNS), AXES(COLUMNS, 1), 0, AXES(COLUMNS, 1));
    slice.offset = (int64_t)ROWS / 2 * COLUMNS;
    slice.bytes = (uint64_t)ROWS / 4 * ROW_BYTES;
    slice.data = malloc(slice.bytes);
    ldr_info *report;
    assert_ok(run(&slice, 1, &report));
    ck_assert_int_eq(ldr_info_int(report, "bytes_read", -1), (int64_t)slice.bytes);
    ldr_info_free(report);
    free(slice.data);
}
END_TEST

START_TEST(every_bound_is_checked) {
    open_counting();
    const ldr_slice_copy whole = slice_of("counting", AXES(8, 8), AXES(8, 1), 0, AXES(8, 1));
    ldr_slice_copy slices[2] = {slice_of("large", NULL, NULL, 0, NULL)}, *bad = &slices[1];
#define REFUSED(field, value, words) \
    (*bad = whole, bad->field = (value), assert_refused(slices, 2, (words)))
    REFUSED(offset, 1, "slice 1, of counting: it reaches outside the tensor's 64 elements");
    REFUSED(offset, -1, "outside the tensor");
    REFUSED(offset, INT64_MAX, "outside the tensor");
    REFUSED(strides, AXES(INT64_MAX, 1), "outside the tensor");
    REFUSED(strides, AXES(8, -1), "axis 1 has a negative");
    REFUSED(shape, AXES(-8, 8), "axis 0 has a negative");
    REFUSED(shape, AXES(INT64_MAX, INT64_MAX), "larger than any memory");
    REFUSED(shape, NULL, "are NULL");
    REFUSED(ndim, 33, "33 axes");
    REFUSED(ndim, -1, "-1 axes");
    REFUSED(data_strides, AXES(9, 1), "outside its destination's 256 bytes");
    REFUSED(data_strides, AXES((int64_t)1 << 62, 1), "outside its destination");
    REFUSED(bytes, sizeof memory - 1, "outside its destination");
    REFUSED(data, NULL, "NULL or not aligned");
    REFUSED(data, (char *)memory + 2, "NULL or not aligned");
    REFUSED(device, -2, "names no device");
    REFUSED(dtype, "I32", "F32 cannot be cast to I32");
    REFUSED(dtype, "float", "cannot be cast to float");
    REFUSED(tensor, NULL, "the tensor of slice 1");
    REFUSED(tensor, &(ldr_tensor){0}, "the tensor of slice 1");
#undef REFUSED
    *bad = slice_of("integers", NULL, NULL, 1, NULL);
    bad->dtype = "F32";
    assert_refused(slices, 2, "I32 cannot be cast to F32");

    *bad = slice_of("counting", AXES(0, 8), AXES(8, 1), 0, AXES(8, 1));
    bad->data = NULL;
    assert_ok(run(slices, 2, NULL));
    assert_ok(run(NULL, 0, NULL));
}
END_TEST

START_TEST(overlaps_are_found_exactly) {
    open_counting();
    uint64_t seed = 1;
    int refusals = 0;
    for (int round = 0; round < 600; round++) {
        int64_t shapes[3][2], strides[3][2];
        ldr_slice_copy slices[3];
        int writes[LDR_COUNT(memory)] = {0};
        bool overlaps = false;
        for (int i = 0; i < 3; i++) {
            int64_t at = random_between(&seed, 0, 20), *shape = shapes[i];
            for (int axis = 0; axis < 2; axis++) {
                shape[axis] = random_between(&seed, 1, 3);
                strides[i][axis] = random_between(&seed, 0, axis ? 3 : 16);
            }
            slices[i] = slice_of("counting", shape, shape, (size_t)at, strides[i]);
            for (int64_t k = 0; k < shape[0] * shape[1]; k++)
                overlaps |=
                    writes[at + k / shape[1] * strides[i][0] + k % shape[1] * strides[i][1]]++;
        }
        memset(memory, 0, sizeof memory);
        refusals += overlaps;
        if (overlaps)
            assert_refused(slices, 3, "a slice of counting overlaps");
        else
            assert_ok(run(slices, 3, NULL));
    }
    ck_assert(refusals > 60 && refusals < 540);
}
END_TEST

START_TEST(rows_state_their_size) {
    open_counting();
    struct {
        ldr_slice_copy known;
        int64_t later;
    } rows[] = {{slice_of("counting", NULL, NULL, 0, NULL), 0},
                {slice_of("large", NULL, NULL, 1, NULL), 0}};
    const ldr_tensors *tensors = ldr_model_tensors(model);
#define RUN(size) \
    ldr_load_slices(tensors, NULL, &rows[0].known, 2, (size), NULL, NULL, NULL, &test_error)
    assert_ok(RUN(sizeof *rows));
    ck_assert(memory[1] == 1e9F);
    assert_fails(RUN(sizeof(ldr_slice_copy) - 8), LDR_ERROR_USAGE, "sizeof(ldr_slice_copy)");
    rows[1].later = 1;
    assert_fails(RUN(sizeof *rows), LDR_ERROR_USAGE, "slice 1 uses a field");
#undef RUN
}
END_TEST

START_TEST(an_overflow_fails_unless_it_is_allowed) {
    open_counting();
    ldr_weights *weights = load_on_host("model.safetensors", "layout=raw");
    const ldr_tensors *tensors = _i ? ldr_weights_tensors(weights) : ldr_model_tensors(model);
    ldr_slice_copy slice = slice_of("large", NULL, NULL, 0, NULL);
    slice.tensor = ldr_tensors_find(tensors, 0, "large");
    slice.dtype = "F16";
    assert_fails(
        ldr_load_slices(tensors, NULL, &slice, 1, sizeof slice, NULL, NULL, NULL, &test_error),
        LDR_ERROR_MODEL, "large overflows float16");
    ldr_options *options;
    ldr_info *report;
    assert_ok(ldr_options_new(&options, &test_error));
    assert_ok(ldr_options_set(options, "allow_overflow", "true", &test_error));
    assert_ok(ldr_load_slices(tensors, options, &slice, 1, sizeof slice, NULL, NULL, &report,
                              &test_error));
    ck_assert_int_eq(ldr_info_int(report, "overflowed", -1), 1);
    ck_assert_int_eq(ldr_info_int(report, "bytes_read", -1), _i ? 0 : 4);
    ck_assert_mem_eq(memory, &(uint16_t){0x7C00}, 2);
    ldr_info_free(report);
    ldr_options_free(options);
    ldr_weights_free(weights);
}
END_TEST

START_TEST(only_a_raw_model_or_weights_have_slices) {
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_ok(try_open("model", "", &model));
    assert_fails(run(NULL, 0, NULL), LDR_ERROR_USAGE, "the layout raw");
    ldr_plan *plan;
    assert_ok(try_plan("model", "layout=raw device=cpu", &plan));
    assert_fails(ldr_load_slices(ldr_plan_tensors(plan), NULL, NULL, 0, sizeof(ldr_slice_copy),
                                 NULL, NULL, NULL, &test_error),
                 LDR_ERROR_USAGE, "a plan's tensors");
    ldr_plan_free(plan);
}
END_TEST

START_TEST(any_allocation_may_fail) {
    open_counting();
    ldr_weights *weights = load_on_host("model.safetensors", "layout=raw");
    const ldr_tensors *tensors = _i ? ldr_weights_tensors(weights) : ldr_model_tensors(model);
    ldr_slice_copy halves[] = {slice_of("counting", AXES(8, 4), AXES(8, 1), 0, AXES(8, 1)),
                               slice_of("counting", AXES(8, 4), AXES(8, 1), 4, AXES(8, 1))};
    halves[0].tensor = halves[1].tensor = ldr_tensors_find(tensors, 0, "counting");
    long number = 0;
    do {
        memset(memory, 0, sizeof memory);
        faults.injected = 0;
        faults.failing_allocation = faults.allocations + ++number;
        ldr_status status = ldr_load_slices(tensors, NULL, halves, 2, sizeof *halves, NULL, NULL,
                                            NULL, &test_error);
        faults.failing_allocation = 0;
        ck_assert(status == LDR_OK ? memory[63] == 59 : !!strstr(test_error.message, "memory"));
    } while (faults.injected);
    ck_assert_int_gt(number, 5);
    ldr_weights_free(weights);
}
END_TEST

static void close_model(void) {
    ldr_model_free(model);
}

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, NULL, close_model);
    tcase_add_loop_test(tests, random_views_match_a_plain_loop, 0, SLICED_CHECKPOINTS);
    tcase_add_test(tests, a_transposed_block_lands_where_the_formula_says);
    tcase_add_test(tests, reads_only_what_the_views_need);
    tcase_add_test(tests, every_bound_is_checked);
    tcase_add_test(tests, overlaps_are_found_exactly);
    tcase_add_test(tests, rows_state_their_size);
    tcase_add_loop_test(tests, an_overflow_fails_unless_it_is_allowed, 0, 2);
    tcase_add_test(tests, only_a_raw_model_or_weights_have_slices);
    tcase_add_loop_test(tests, any_allocation_may_fail, 0, 2);
}
