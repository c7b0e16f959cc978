/* A folder through the public interface. The input's first line is one digit per option below. */
#include "tests/fuzz/harness.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { CHOICES = 4, LARGEST_LOAD = 1 << 20 };

static const struct {
    const char *key, *values[CHOICES];
} choices[] = {
    {"layout", {NULL, "vllm", "hf", "raw"}},
    {"dtype", {NULL, "fp16", "bf16", "fp32"}},
    {"tp", {NULL, "2", "3", "4"}},
    {"pp", {NULL, "2", "3", NULL}},
    {"rank", {NULL, "0", "1", "3"}},
    {"zero3", {NULL, "2", "7", NULL}},
    {"input_shape", {NULL, "2,3", NULL, NULL}},
    {"depth", {NULL, "-1", "1", NULL}},
    {"allow_unused", {NULL, "true", NULL, NULL}},
    {"context", {NULL, "100", NULL, NULL}},
    {"dequantize", {NULL, "true", NULL, NULL}},
    {"quantize", {NULL, "fp8", "q8_0", "q4_0"}},
    {"max_memory", {NULL, "0=1GiB", "0=2KiB,1=3KiB,cpu=1GiB", "0=600,1=600,2=600,3=600"}},
};

static void set(ldr_options *options, const char *key, const char *value) {
    REQUIRE(ldr_options_set(options, key, value, NULL) == LDR_OK);
}

/* Gives whether the plan is for host memory, and can therefore be loaded. */
static bool choose_options(ldr_options *options, const uint8_t *digits) {
    const char *value = NULL;
    for (size_t i = 0; i < LDR_COUNT(choices); i++) {
        value = choices[i].values[digits[i] % CHOICES];
        if (value)
            set(options, choices[i].key, value);
    }
    bool on_host = !value; /* the last choice is the GPUs' budgets */
    if (on_host)
        set(options, "device", "cpu");
    set(options, "threads", "1");
    return on_host;
}

static void load_if_small(const ldr_plan *plan) {
    const ldr_tensors *tensors = ldr_plan_tensors(plan);
    uint64_t bytes = 0;
    for (size_t i = 0; i < ldr_tensors_count(tensors) && bytes <= LARGEST_LOAD; i++)
        bytes += ldr_tensors_at(tensors, i)->bytes;
    ldr_weights *weights = NULL;
    ldr_error error;
    if (bytes <= LARGEST_LOAD && ldr_load(plan, NULL, NULL, &weights, &error) == LDR_OK)
        REQUIRE(ldr_tensors_count(ldr_weights_tensors(weights)) == ldr_tensors_count(tensors));
    ldr_weights_free(weights);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char adapter[] = "==> adapter_config.json", rules[] = "==> layout";
    static const char tokenizer[] = "==> tokenizer.json";
    ldr_options *options;
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;
    ldr_info *summary = NULL;
    ldr_error error;
    if (size < LDR_COUNT(choices))
        return 0;
    const char *folder = folder_from_input(data, size);
    REQUIRE(ldr_options_new(&options, NULL) == LDR_OK);
    bool on_host = choose_options(options, data);
    if (memmem(data, size, adapter, strlen(adapter)))
        set(options, "lora", folder);
    if (memmem(data, size, tokenizer, strlen(tokenizer)))
        set(options, "format", "gguf");
    char layout[PATH_MAX];
    snprintf(layout, sizeof layout, "%s/layout", folder);
    /* It is refused where the first digit has chosen another layout. */
    if (memmem(data, size, rules, strlen(rules)))
        ldr_options_set(options, "layout", layout, NULL);
    if (ldr_open(folder, options, &model, &error) == LDR_OK) {
        ldr_summary(model, &summary, &error);
        if (ldr_plan_new(model, &plan, &error) == LDR_OK && on_host)
            load_if_small(plan);
    }
    ldr_info_free(summary);
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(options);
    return 0;
}
