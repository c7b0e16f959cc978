#include "tests/support/slices.h"

#include "host/base/checked.h"
#include "host/device/device.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

enum { AXES = 4, SLICES_PER_CALL = 40, CALLS = 12, BACKGROUND = 0xA5 };

typedef struct random_slice {
    int64_t shape[AXES], strides[AXES], data_strides[AXES];
    uint64_t start; /* of its bytes, in the memory of a call */
} random_slice;

static void write_plain(const char *path) {
    static int64_t counting[600];
    for (size_t i = 0; i < LDR_COUNT(counting); i++)
        counting[i] = (int64_t)(i * 0x9E3779B97F4A7C15);
    const test_tensor tensors[] = {
        {"experts", LDR_BF16, 3, {4, 12, 10}, NULL},  {"wide", LDR_F32, 2, {70, 130}, NULL},
        {"vector", LDR_F16, 1, {33}, NULL},           {"scalar", LDR_F32, 0, {0}, NULL},
        {"packed", LDR_I32, 2, {6, 20}, counting},    {"long", LDR_I64, 2, {9, 8}, counting},
        {"bytes", LDR_F8_E4M3, 2, {30, 18}, counting}};
    ck_assert(write_safetensors(path, tensors, LDR_COUNT(tensors), 1));
}

static void write_strided(const char *path) {
    const test_view views[] = {
        {0, 3, 2, {12, 10}, {1, 12}}, {0, 0, 2, {8, 6}, {20, 2}}, {0, 5, 3, {3, 4, 6}, {1, 30, 4}}};
    torch_writer writer = {0};
    add_storage(&writer, 200, NULL);
    PUT(&writer.object, "}(");
    for (size_t i = 0; i < LDR_COUNT(views); i++) {
        pickle_text(&writer.object, text_of("view%zu", i));
        pickle_view(&writer, views[i]);
    }
    PUT(&writer.object, "u");
    save_torch(&writer, path, 0);
}

const char *write_sliced_checkpoint(int number) {
    static const char *const paths[SLICED_CHECKPOINTS] = {"plain.safetensors", "strided.pt", "."};
    if (number == 0)
        write_plain(paths[number]);
    else if (number == 1)
        write_strided(paths[number]);
    else
        save_zero(paths[number], 3, 3, 0);
    return paths[number];
}

static ldr_element element_of(const char *dtype) {
    return ldr_dtype_of(ldr_dtype_named(dtype))->element;
}

/* Half of the strides are the tensor's own, and the others are anything that fits. */
static void choose_source(ldr_slice_copy *copy, random_slice *slice, uint64_t *seed) {
    const ldr_tensor *tensor = copy->tensor;
    int64_t elements = (int64_t)tensor->bytes / ldr_element_bytes(element_of(tensor->dtype));
    int64_t columns = tensor->ndim ? tensor->shape[tensor->ndim - 1] : 1;
    copy->offset = random_between(seed, 0, 1) ? 0 : random_between(seed, 0, elements - 1);
    int64_t left = elements - 1 - copy->offset, most = 3000;
    for (int i = 0; i < copy->ndim; i++) {
        int64_t choices[] = {1, columns, 1,           columns,
                             0, 2,       2 * columns, random_between(seed, 1, 40)};
        int64_t stride = choices[random_between(seed, 0, LDR_COUNT(choices) - 1)];
        int64_t longest = LDR_MIN(stride ? left / stride + 1 : 3, most);
        int64_t rows = longest / columns * columns;
        slice->strides[i] = stride;
        slice->shape[i] =
            rows && !random_between(seed, 0, 3) ? rows : random_between(seed, 1, longest);
        left -= (slice->shape[i] - 1) * stride;
        most /= slice->shape[i];
    }
}

/* The axes nest in a random order, with and without gaps. */
static void choose_destination(ldr_slice_copy *copy, random_slice *slice, bool casts,
                               uint64_t *seed) {
    static const char *const dtypes[] = {"F16", "BF16", "F32", NULL, NULL};
    if (casts && ldr_dtype_castable(ldr_dtype_named(copy->tensor->dtype)))
        copy->dtype = dtypes[random_between(seed, 0, LDR_COUNT(dtypes) - 1)];
    int64_t reach = 1, first = random_between(seed, 0, AXES);
    for (int64_t i = copy->ndim; i-- > 0;) {
        int64_t axis = (first + i) % copy->ndim;
        slice->data_strides[axis] = reach + !random_between(seed, 0, 3);
        reach += (slice->shape[axis] - 1) * slice->data_strides[axis];
    }
    const char *dtype = copy->dtype ? copy->dtype : copy->tensor->dtype;
    copy->bytes = (uint64_t)(reach * ldr_element_bytes(element_of(dtype)));
}

static void copy_plainly(const ldr_slice_copy *slice, int axis, const char *from, char *to) {
    ldr_element source = element_of(slice->tensor->dtype);
    ldr_element target = slice->dtype ? element_of(slice->dtype) : source;
    if (axis == slice->ndim)
        ldr_copy_reference(&(ldr_copy){.source = from,
                                       .destination = to,
                                       .rows = 1,
                                       .columns = 1,
                                       .source_type = source,
                                       .destination_type = target});
    for (int64_t i = 0; axis < slice->ndim && i < slice->shape[axis]; i++)
        copy_plainly(slice, axis + 1, from + i * slice->strides[axis] * ldr_element_bytes(source),
                     to + i * slice->data_strides[axis] * ldr_element_bytes(target));
}

/* The library is the only way to write to a GPU here. */
static void write_background(const ldr_block *block) {
    static const uint8_t byte = BACKGROUND;
    ck_assert(
        write_safetensors("byte.safetensors", &(test_tensor){"byte", LDR_U8, 1, {1}, &byte}, 1, 1));
    ldr_model *model;
    assert_ok(try_open("byte.safetensors", "layout=raw", &model));
    ldr_slice_copy fill = {.tensor = ldr_tensors_at(ldr_model_tensors(model), 0),
                           .ndim = 1,
                           .shape = (int64_t[]){(int64_t)block->bytes},
                           .strides = (int64_t[]){0},
                           .data_strides = (int64_t[]){1},
                           .data = block->data,
                           .bytes = block->bytes,
                           .device = block->device};
    assert_ok(ldr_load_slices(ldr_model_tensors(model), NULL, &fill, 1, sizeof fill, NULL, NULL,
                              NULL, &test_error));
    ldr_model_free(model);
}

static void check_one_call(const ldr_tensors *tensors, const ldr_weights *loaded, int device,
                           bool casts, uint64_t seed) {
    random_slice slices[SLICES_PER_CALL];
    ldr_slice_copy copies[SLICES_PER_CALL];
    uint64_t bytes = 0;
    for (size_t i = 0; i < SLICES_PER_CALL; i++) {
        copies[i] = (ldr_slice_copy){
            .tensor = ldr_tensors_at(tensors, random_next(&seed) % ldr_tensors_count(tensors)),
            .ndim = random_between(&seed, 0, AXES),
            .shape = slices[i].shape,
            .strides = slices[i].strides,
            .data_strides = slices[i].data_strides,
            .device = device};
        choose_source(&copies[i], &slices[i], &seed);
        choose_destination(&copies[i], &slices[i], casts, &seed);
        slices[i].start = bytes;
        bytes += ldr_round_up(copies[i].bytes, 8);
    }
    ldr_block block;
    assert_ok(ldr_block_allocate(device, bytes, false, &block, &test_error));
    write_background(&block);
    char *expected = memset(malloc(bytes), BACKGROUND, bytes), *found = malloc(bytes);
    for (size_t i = 0; i < SLICES_PER_CALL; i++) {
        const ldr_tensor *whole = tensor_of(loaded, copies[i].tensor->name);
        int64_t first = copies[i].offset * ldr_element_bytes(element_of(whole->dtype));
        copy_plainly(&copies[i], 0, (char *)whole->data + first, expected + slices[i].start);
        copies[i].data = (char *)block.data + slices[i].start;
    }
    assert_ok(ldr_load_slices(tensors, NULL, copies, SLICES_PER_CALL, sizeof *copies, NULL, NULL,
                              NULL, &test_error));
    assert_ok(ldr_device_read(device, block.data, found, bytes, &test_error));
    ck_assert(memcmp(found, expected, bytes) == 0);
    ldr_block_free(&block);
    free(expected);
    free(found);
}

void assert_random_slices(const ldr_tensors *tensors, const ldr_weights *expected, int device,
                          bool casts) {
    for (uint64_t call = 1; call <= CALLS; call++)
        check_one_call(tensors, expected, device, casts, call);
}
