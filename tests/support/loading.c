#include "tests/support/loading.h"

#include "tests/support/support.h"

#include <string.h>

ldr_status try_open(const char *path, const char *settings, ldr_model **model) {
    ldr_options *options;
    assert_ok(ldr_options_new(&options, &test_error));
    char *rest = text_of("%s", settings);
    for (char *value; (value = strsep(&rest, " "));) {
        const char *key = strsep(&value, "=");
        if (value)
            assert_ok(ldr_options_set(options, key, value, &test_error));
    }
    ldr_status status = ldr_open(path, options, model, &test_error);
    ldr_options_free(options);
    return status;
}

ldr_status try_plan(const char *path, const char *settings, ldr_plan **plan) {
    ldr_model *model;
    LDR_TRY(try_open(path, settings, &model));
    ldr_status status = ldr_plan_new(model, plan, &test_error);
    ldr_model_free(model);
    return status;
}

ldr_status try_load(const char *path, const char *settings, ldr_weights **weights) {
    ldr_plan *plan;
    LDR_TRY(try_plan(path, text_of("device=cpu %s", settings), &plan));
    ldr_status status = ldr_load(plan, NULL, NULL, weights, &test_error);
    ldr_plan_free(plan);
    return status;
}

ldr_weights *load_on_host(const char *path, const char *settings) {
    ldr_weights *weights = NULL;
    assert_ok(try_load(path, settings, &weights));
    return weights;
}

void export_to(const char *path, const char *settings, const char *out) {
    ldr_model *model;
    assert_ok(try_open(path, settings, &model));
    assert_ok(ldr_export(model, out, NULL, NULL, NULL, &test_error));
    ldr_model_free(model);
}

const ldr_tensor *tensor_of(const ldr_weights *weights, const char *name) {
    const ldr_tensor *tensor = ldr_tensors_find(ldr_weights_tensors(weights), LDR_FIRST_RANK, name);
    ck_assert_msg(tensor, "there is no %s", name);
    return tensor;
}

void assert_same_weights(ldr_weights *expected, ldr_weights *found) {
    const ldr_tensors *wanted = ldr_weights_tensors(expected), *got = ldr_weights_tensors(found);
    ck_assert_int_eq(ldr_tensors_count(got), ldr_tensors_count(wanted));
    for (size_t i = 0; i < ldr_tensors_count(wanted); i++) {
        const ldr_tensor *a = ldr_tensors_at(wanted, i);
        const ldr_tensor *b = ldr_tensors_find(got, a->rank, a->name);
        ck_assert_msg(b && strcmp(a->dtype, b->dtype) == 0 && a->ndim == b->ndim &&
                          memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof *a->shape) == 0 &&
                          (a->bytes == 0 || memcmp(a->data, b->data, a->bytes) == 0),
                      "%s differs", a->name);
    }
    ldr_weights_free(expected);
    ldr_weights_free(found);
}
