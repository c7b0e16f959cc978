/* Fails each allocation, mapping and new thread of a call in turn. The call must then say that
 * memory ran out or give the usual result, and must hold nothing afterwards. */
#include "tests/faults/faults.h"
#include "tests/support/gguf.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

/* What a job gives when it succeeds. */
static uint64_t digest;

static void add_to_digest(const void *bytes, size_t size) {
    digest += XXH3_64bits(bytes, size);
}

static ldr_status open_model(ldr_model **model) {
    static const char *const settings[][2] = {
        {"dtype", "fp16"}, {"config", "{loader: {tp: 2}}"}, {"device", "cpu"}};
    ldr_options *options;
    ldr_status status = ldr_options_new(&options, &test_error);
    for (size_t i = 0; status == LDR_OK && i < LDR_COUNT(settings); i++)
        status = ldr_options_set(options, settings[i][0], settings[i][1], &test_error);
    if (status == LDR_OK)
        status = ldr_open("model", options, model, &test_error);
    ldr_options_free(options);
    return status;
}

static ldr_status load(void) {
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    ldr_status status = open_model(&model);
    if (status == LDR_OK)
        status = ldr_plan_new(model, &plan, &test_error);
    if (status == LDR_OK)
        status = ldr_load(plan, NULL, NULL, &weights, &test_error);
    for (size_t i = 0; weights && i < ldr_tensors_count(ldr_weights_tensors(weights)); i++) {
        const ldr_tensor *tensor = ldr_tensors_at(ldr_weights_tensors(weights), i);
        add_to_digest(tensor->data, tensor->bytes);
    }
    if (weights)
        add_to_digest(ldr_info_json(ldr_model_info(model)),
                      strlen(ldr_info_json(ldr_model_info(model))));
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    return status;
}

static int digest_and_remove(const char *path, const struct stat *facts, int type,
                             struct FTW *walk) {
    (void)facts, (void)walk;
    static char contents[1 << 16];
    FILE *file = type == FTW_F ? fopen(path, "rb") : NULL;
    if (file) {
        add_to_digest(contents, fread(contents, 1, sizeof contents, file));
        fclose(file);
    }
    return remove(path);
}

static ldr_model *opened;

static ldr_status export(void) {
    ldr_status status = ldr_export(opened, "out", NULL, NULL, NULL, &test_error);
    faults.failing_allocation = 0;
    if (status == LDR_OK)
        nftw("out", digest_and_remove, 4, FTW_DEPTH);
    return status;
}

static int open_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static ldr_status run_failing(ldr_status (*job)(void), long number) {
    digest = 0;
    faults.injected = 0;
    faults.failing_allocation = faults.allocations + number;
    ldr_status status = job();
    faults.failing_allocation = 0;
    return status;
}

static void fail_each_allocation(ldr_status (*job)(void)) {
    digest = 0;
    assert_ok(job());
    const uint64_t expected = digest;
    const int descriptors = open_descriptors();
    for (long number = 1, refused = 0;; number++) {
        long live = faults.live_allocations;
        ldr_status status = run_failing(job, number);
        /* The C library keeps some memory for good, such as the last message of dlopen. A leak
         * grows. */
        for (int repeat = 0; faults.live_allocations > live; repeat++) {
            if (repeat == 5)
                ck_abort_msg("allocation %ld leaks: %s", number, test_error.message);
            live = faults.live_allocations;
            status = run_failing(job, number);
        }
        refused += status != LDR_OK;
        if (status == LDR_OK ? digest != expected : !strstr(test_error.message, "memory"))
            ck_abort_msg("allocation %ld gives %s", number,
                         status ? test_error.message : "another result");
        if (open_descriptors() != descriptors || file_exists("out"))
            ck_abort_msg("allocation %ld leaves a descriptor or a file", number);
        if (!faults.injected) {
            ck_assert(status == LDR_OK && refused > number / 2);
            return;
        }
    }
}

static void write_tiny_model(void) {
    test_model model = SMALL_MODEL;
    model.layers = 1;
    ck_assert(write_model("model", &model));
}

START_TEST(in_opening_planning_and_loading) {
    fail_each_allocation(load);
}
END_TEST

START_TEST(in_exporting) {
    assert_ok(open_model(&opened));
    fail_each_allocation(export);
    ldr_model_free(opened);
}
END_TEST

static ldr_status convert(void) {
    ldr_options *options;
    ldr_status status = ldr_options_new(&options, &test_error);
    opened = NULL;
    if (status == LDR_OK)
        status = ldr_options_set(options, "format", "gguf", &test_error);
    if (status == LDR_OK)
        status = ldr_open("model.gguf", options, &opened, &test_error);
    ldr_options_free(options);
    if (status == LDR_OK)
        status = export();
    ldr_model_free(opened);
    return status;
}

START_TEST(in_writing_and_reading_gguf) {
    write_text("model/tokenizer.json", BYTE_LEVEL_TOKENIZER);
    write_text("model/chat_template.jinja", "text");
    assert_ok(try_open("model", "format=gguf", &opened));
    fail_each_allocation(export);
    ldr_model_free(opened);
    export_to("model", "format=gguf", "model.gguf");
    fail_each_allocation(convert);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_tiny_model, NULL);
    tcase_add_test(tests, in_opening_planning_and_loading);
    tcase_add_test(tests, in_exporting);
    tcase_add_test(tests, in_writing_and_reading_gguf);
}
