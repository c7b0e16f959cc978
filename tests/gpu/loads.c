#include "tests/gpu/loads.h"

#include "tests/support/loading.h"

#include <stdlib.h>
#include <string.h>

void write_checkpoint(void) {
    ck_assert(write_model("model", &MODEL));
}

ldr_options *options_from(const char *pairs) {
    ldr_options *options;
    assert_ok(ldr_options_new(&options, &test_error));
    for (char *rest = text_of("%s", pairs), *value; (value = strsep(&rest, " "));) {
        const char *key = strsep(&value, "=");
        assert_ok(ldr_options_set(options, key, value, &test_error));
    }
    return options;
}

void assert_holds(int device, const void *data, const ldr_tensor *expected) {
    char *found = malloc(expected->bytes);
    assert_ok(ldr_device_check_range(device, data, expected->bytes, &test_error));
    assert_ok(ldr_device_read(device, data, found, expected->bytes, &test_error));
    ck_assert_msg(memcmp(found, expected->data, expected->bytes) == 0, "%s differs",
                  expected->name);
    free(found);
}

int check_weights(const ldr_weights *weights, const char *what) {
    ldr_weights *reference = load_on_host("model", what);
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    ck_assert_uint_eq(ldr_tensors_count(tensors),
                      ldr_tensors_count(ldr_weights_tensors(reference)));
    int devices = 0;
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *tensor = ldr_tensors_at(tensors, i);
        ck_assert_uint_eq((uintptr_t)tensor->data % 256, 0);
        assert_holds(tensor->device, tensor->data,
                     ldr_tensors_at(ldr_weights_tensors(reference), i));
        devices |= 1 << (tensor->device + 1);
    }
    ldr_weights_free(reference);
    return devices;
}

ldr_weights *load_as_planned(const char *what, const char *where) {
    ldr_plan *plan;
    ldr_weights *weights;
    assert_ok(try_plan("model", text_of("%s %s", what, where), &plan));
    assert_ok(ldr_load(plan, NULL, NULL, &weights, &test_error));
    const ldr_tensors *planned = ldr_plan_tensors(plan);
    for (size_t i = 0; i < ldr_tensors_count(planned); i++)
        ck_assert_int_eq(ldr_tensors_at(ldr_weights_tensors(weights), i)->device,
                         ldr_tensors_at(planned, i)->device);
    ldr_plan_free(plan);
    return weights;
}

int devices_of_load(const char *what, const char *where) {
    ldr_weights *weights = load_as_planned(what, where);
    int devices = check_weights(weights, what);
    ldr_weights_free(weights);
    return devices;
}

uint64_t free_on(int device) {
    uint64_t bytes = 0;
    assert_ok(ldr_device_free_bytes(device, &bytes, &test_error));
    return bytes;
}
