/* The whole pipeline, from a file to several GPUs and the host at once. */
#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/load/pipeline.h"
#include "tests/gpu/child.h"
#include "tests/support/copies.h"
#include "tests/support/gpus.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <string.h>

enum { FILE_BYTES = 3 << 20, MOST_TARGETS = 60, TARGET_BYTES = 1 << 20 };

static ldr_files files;
static ldr_source *file;
static char contents[FILE_BYTES];

/* Target i is filled by transfer i, and lies on the host or on one of the GPUs. */
typedef struct job {
    ldr_pipeline_options options;
    ldr_transfer transfers[MOST_TARGETS];
    size_t count;
    bool shareable;
    ldr_block blocks[MOST_TARGETS];
    ldr_target targets[MOST_TARGETS];
} job;

static void open_file(void) {
    uint64_t seed = 1;
    fill_with_floats(&seed, contents, sizeof contents, 20000);
    write_bytes("weights", contents, sizeof contents);
    assert_ok(ldr_files_open(&files, "weights", &file, &test_error));
}

static void close_file(void) {
    ldr_files_close(&files);
}

static void add_transfer(job *work, const ldr_source *source, uint64_t offset, ldr_copy copy) {
    work->transfers[work->count] = (ldr_transfer){
        .source = source, .source_offset = offset, .target = work->count, .copy = copy};
    work->count++;
}

static ldr_copy column_of_bytes(int64_t count) {
    return (ldr_copy){.rows = count,
                      .columns = 1,
                      .source_strides = {1, 1},
                      .destination_strides = {1, 1},
                      .source_type = LDR_ELEMENT_BITS8,
                      .destination_type = LDR_ELEMENT_BITS8};
}

static ldr_status run_transfers(job *work, ldr_progress *progress) {
    ldr_transfers transfers = {0};
    ldr_pipeline *pipeline = NULL;
    for (size_t i = 0; i < work->count; i++)
        if (!LDR_PUSH(&transfers, work->transfers[i]))
            abort();
    ldr_status status = ldr_pipeline_new(&work->options, &pipeline, &test_error);
    if (status == LDR_OK)
        status = ldr_pipeline_run(pipeline, &transfers, work->targets, work->count, progress,
                                  &test_error);
    ldr_pipeline_free(pipeline);
    free(transfers.items);
    return status;
}

static ldr_status run_job(job *work, int most_gpus, ldr_progress *progress) {
    int gpus = ldr_gpu_count(&test_error);
    if (gpus == 0)
        return LDR_ERROR_DEVICE;
    for (size_t i = 0; i < work->count; i++) {
        int device = (int)((i + 1) % (size_t)(LDR_MIN(gpus, most_gpus) + 1)) - 1;
        ldr_block *block = &work->blocks[i];
        LDR_TRY(ldr_block_allocate(device, ldr_target_span(&work->transfers[i].copy),
                                   work->shareable && i == 0, block, &test_error));
        work->targets[i] =
            (ldr_target){.data = block->data, .bytes = block->bytes, .device = device};
    }
    return run_transfers(work, progress);
}

/* LDR_ERROR_MODEL for a wrong byte or flag. Bytes between a copy's elements are not compared. */
static ldr_status compare_target(const job *work, size_t i) {
    static _Alignas(8) char found[TARGET_BYTES], expected[TARGET_BYTES];
    const ldr_block *block = &work->blocks[i];
    ldr_copy copy = work->transfers[i].copy;
    LDR_TRY(ldr_device_read(block->device, block->data, found, block->bytes, &test_error));
    copy.source = contents + work->transfers[i].source_offset;
    copy.destination = memcpy(expected, found, block->bytes);
    bool overflows = work->transfers[i].source && ldr_copy_reference(&copy);
    if (!work->transfers[i].source)
        memset(expected, 0, block->bytes);
    if (memcmp(found, expected, block->bytes) != 0 || overflows != work->targets[i].overflowed)
        return ldr_fail(&test_error, LDR_ERROR_MODEL, "target %zu differs from the reference", i);
    return LDR_OK;
}

static ldr_status compare_targets(const job *work) {
    for (size_t i = 0; i < work->count; i++)
        LDR_TRY(compare_target(work, i));
    return LDR_OK;
}

static void free_blocks(job *work) {
    for (size_t i = 0; i < work->count; i++)
        ldr_block_free(&work->blocks[i]);
}

/* The transfers overlap in the file, so one slot feeds several devices. */
static job random_job(uint64_t seed) {
    size_t operand_bytes = seed % 3 ? 0 : 2000; /* that forces waves, and halved transfers */
    job work = {.options = {.operand_bytes = operand_bytes,
                            .io = seed % 2 ? LDR_IO_DIRECT : LDR_IO_BUFFERED,
                            .threads = (int)random_between(&seed, 1, 4),
                            .chunk_bytes = (size_t)random_between(&seed, 5000, 90000)}};
    add_transfer(&work, NULL, 0, column_of_bytes(1001));
    add_transfer(&work, file, 3, column_of_bytes(TARGET_BYTES));
    while (work.count < MOST_TARGETS)
        add_transfer(&work, file, random_next(&seed) % (FILE_BYTES - TARGET_BYTES),
                     random_copy(&seed, 140));
    return work;
}

START_TEST(random_transfers_match_on_every_device) {
    use_gpus("256MiB,128MiB,128MiB");
    job work = random_job((uint64_t)_i);
    assert_ok(run_job(&work, 3, NULL));
    assert_ok(compare_targets(&work));
    free_blocks(&work);
}
END_TEST

/* Three tensors of 100 by 400, each in ten chunks and with 8,000 bytes of factors. The second is
 * two transfers that share the factors of their columns. */
START_TEST(each_factor_is_sent_once_in_any_number_of_waves) {
    static float factors[3][2000];
    static const size_t spaces[] = {0, 16000, 15999, 8000};
    simulate_gpus("256MiB");
    job work = {.options = {.threads = 3, .chunk_bytes = 8000, .operand_bytes = spaces[_i]}};
    uint64_t seed = 4;
    for (size_t i = 0; i < 3; i++) {
        for (size_t k = 0; k < LDR_COUNT(factors[i]); k++)
            factors[i][k] = (float)random_between(&seed, -9, 9);
        ldr_copy copy = {.rows = 100,
                         .columns = 400,
                         .source_strides = {400, 1},
                         .destination_strides = {1, 100},
                         .source_type = LDR_ELEMENT_BF16,
                         .destination_type = LDR_ELEMENT_F32,
                         .update = {4, factors[i], factors[i] + 400, 100, 400, NULL, NULL, 0.5F}};
        add_transfer(&work, file, i * 80000, ldr_copy_part(&copy, 0, i == 1 ? 50 : 100, 0, 400));
        if (i == 1)
            add_transfer(&work, file, 120000, ldr_copy_part(&copy, 50, 50, 0, 400));
    }
    for (size_t i = 0; i < work.count; i++) {
        assert_ok(ldr_block_allocate(0, 160000, false, &work.blocks[i], &test_error));
        work.targets[i] = (ldr_target){.data = work.blocks[i].data, .bytes = 160000};
    }
    assert_ok(run_transfers(&work, NULL));
    assert_ok(compare_targets(&work));
    ck_assert_int_eq(simulated_count("bytes uploaded"), 3 * (80000 + 8000));
    ck_assert_int_eq(simulated_count("pageable bytes"), 0);
    free_blocks(&work);
}
END_TEST

static bool refuse(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)total;
    return done < 2000;
}

/* The simulator would report any work that still runs when the targets are freed. */
START_TEST(a_cancelled_run_leaves_no_work_queued) {
    use_gpus("256MiB,128MiB");
    job work = random_job(9);
    ck_assert_int_eq(run_job(&work, 2, &(ldr_progress){.report = refuse}), LDR_ERROR_CANCELLED);
    free_blocks(&work);
}
END_TEST

/* Replaces block 0 with an attachment to it. */
static ldr_status attach_first_block(job *work) {
    ldr_block owner = work->blocks[0];
    ldr_gpu_uuid uuid;
    uint64_t free_bytes;
    int descriptor;
    LDR_TRY(ldr_device_free_bytes(owner.device, &free_bytes, &test_error));
    LDR_TRY(ldr_device_check_range(owner.device, owner.data, owner.bytes, &test_error));
    LDR_TRY(ldr_gpu_uuid_of(owner.device, &uuid, &test_error));
    LDR_TRY(ldr_block_seal(&owner, &test_error));
    LDR_TRY(ldr_block_share(&owner, &descriptor, &test_error));
    ldr_status status =
        ldr_block_attach(owner.device, owner.bytes, descriptor, work->blocks, &test_error);
    close(descriptor);
    ldr_block_free(&owner);
    return status;
}

enum { SURVIVED = 10, REPORTED, NOTHING_FAILED };

static int run_with_a_failure(void *argument) {
    job *work = argument;
    ldr_status status = run_job(work, 2, NULL);
    if (status == LDR_OK)
        status = attach_first_block(work);
    if (status == LDR_OK)
        status = compare_targets(work);
    free_blocks(work);
    if (status == LDR_OK)
        return simulated_count("failures") ? SURVIVED : NOTHING_FAILED;
    bool names_the_gpu = strstr(test_error.message, "cuda:") || strstr(test_error.message, "CUDA");
    if ((status == LDR_ERROR_DEVICE || status == LDR_ERROR_MEMORY) && names_the_gpu)
        return REPORTED;
    fprintf(stderr, "%s\n", test_error.message);
    return EXIT_FAILURE;
}

/* Each run ends with the right bytes or a clear error, and the simulator checks for leaks. */
START_TEST(any_driver_call_may_fail) {
    static const float factors[24] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17};
    simulate_gpus("64MiB,64MiB");
    job work = {.options = {.threads = 1, .ring_bytes = 1, .chunk_bytes = 4096}, .shareable = true};
    ldr_copy merging = {.rows = 8,
                        .columns = 8,
                        .source_strides = {8, 1},
                        .destination_strides = {1, 8},
                        .source_type = LDR_ELEMENT_BF16,
                        .destination_type = LDR_ELEMENT_F16,
                        .update = {2, factors, factors, 9, 8, factors, NULL, 0.5F}};
    add_transfer(&work, file, 1, merging);
    add_transfer(&work, file, 0, column_of_bytes(20000));
    add_transfer(&work, file, 0, column_of_bytes(100));
    add_transfer(&work, NULL, 0, column_of_bytes(100));
    int outcome = 0, calls = 0, reported = 0;
    while (outcome != NOTHING_FAILED) {
        simulated_fail(text_of("*:%d", ++calls));
        outcome = in_child(run_with_a_failure, &work);
        ck_assert_msg(outcome >= SURVIVED && outcome <= NOTHING_FAILED,
                      "failing driver call %d ends the process with %d", calls, outcome);
        reported += outcome == REPORTED;
    }
    ck_assert_int_gt(reported, 80);
    printf("each of %d driver calls failed in turn, and %d ended the run\n", calls - 1, reported);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, open_file, close_file);
    tcase_add_loop_test(tests, random_transfers_match_on_every_device, 0, 6);
    tcase_add_test(tests, a_cancelled_run_leaves_no_work_queued);
    add_simulated_loop_test(tests, each_factor_is_sent_once_in_any_number_of_waves, 4);
    add_simulated_test(tests, any_driver_call_may_fail);
}
