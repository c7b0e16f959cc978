#include "host/base/text.h"
#include "host/device/device.h"
#include "tests/bench/bench.h"

#include <stdio.h>
#include <stdlib.h>

static ldr_error error;

static void check(ldr_status status) {
    if (status != LDR_OK)
        die("%s", error.message);
}

static const char *set_options(ldr_options *options, const char *const *words) {
    const char *out = NULL;
    for (; *words; words++) {
        char key[64];
        const char *value = strchr(*words, '=');
        if (!value)
            die("%s is not KEY=VALUE", *words);
        snprintf(key, sizeof key, "%.*s", (int)(value++ - *words), *words);
        if (ldr_equal(key, "out"))
            out = value;
        else
            check(ldr_options_set(options, key, value, &error));
    }
    return out;
}

/* A GPU's context is part of starting any program that uses one, as imports are in Python. */
static void start_gpu(const char *const *words) {
    uint64_t free_bytes;
    for (; *words; words++)
        if (ldr_starts_with(*words, "device=cuda"))
            check(ldr_device_free_bytes(0, &free_bytes, &error));
}

measurement run_library_job(const void *argument) {
    const library_job *job = argument;
    ldr_options *options;
    ldr_model *model;
    ldr_plan *plan = NULL;
    ldr_info *summary = NULL;
    ldr_weights *weights = NULL;
    start_gpu(job->options);
    double start = now();
    check(ldr_options_new(&options, &error));
    const char *out = set_options(options, job->options);
    check(ldr_open(job->model, options, &model, &error));
    if (ldr_equal(job->action, "summary")) {
        check(ldr_summary(model, &summary, &error));
    } else if (ldr_equal(job->action, "export")) {
        check(ldr_export(model, out, NULL, NULL, NULL, &error));
    } else if (!ldr_equal(job->action, "open")) {
        check(ldr_plan_new(model, &plan, &error));
        if (ldr_equal(job->action, "load"))
            check(ldr_load(plan, NULL, NULL, &weights, &error));
    }
    double seconds = now() - start;
    const ldr_info *info = weights ? ldr_weights_info(weights) : ldr_model_info(model);
    measurement result = {.seconds = seconds, .bytes = (uint64_t)ldr_info_int(info, "bytes", 0)};
    ldr_weights_free(weights);
    ldr_info_free(summary);
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(options);
    return result;
}
