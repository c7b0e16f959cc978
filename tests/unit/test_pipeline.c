#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/json/info.h"
#include "host/load/pipeline.h"
#include "tests/faults/faults.h"
#include "tests/support/copies.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FILE_BYTES = 600000 };

static ldr_files files;
static ldr_source *file;
static char contents[FILE_BYTES], loaded[FILE_BYTES];
static json_t *profile;

static void open_file(void) {
    uint64_t seed = 1;
    fill_with_floats(&seed, contents, sizeof contents, 20000);
    write_bytes("weights", contents, sizeof contents);
    assert_ok(ldr_files_open(&files, "weights", &file, &test_error));
}

static void close_file(void) {
    ldr_files_close(&files);
    json_decref(profile);
}

static ldr_transfer bytes_of(const ldr_source *source, uint64_t offset, int64_t count) {
    ldr_copy copy = {.rows = 1, .columns = count};
    copy.source_strides = copy.destination_strides = (ldr_strides){count, 1};
    copy.source_type = copy.destination_type = LDR_ELEMENT_BITS8;
    return (ldr_transfer){.source = source, .source_offset = offset, .copy = copy};
}

/* Runs one transfer into one target, and keeps the profile. */
static ldr_status run_one(ldr_pipeline_options options, ldr_transfer transfer, ldr_target target,
                          ldr_progress *progress) {
    ldr_pipeline *pipeline;
    ldr_transfers transfers = {0};
    ck_assert(LDR_PUSH(&transfers, transfer));
    assert_ok(ldr_pipeline_new(&options, &pipeline, &test_error));
    ldr_status status = ldr_pipeline_run(pipeline, &transfers, &target, 1, progress, &test_error);
    json_decref(profile);
    profile = ldr_pipeline_profile(pipeline);
    ldr_pipeline_free(pipeline);
    free(transfers.items);
    return status;
}

/* All but the first byte of the file, in about twenty chunks. */
static ldr_status load_file(ldr_io_mode io, ldr_progress *progress) {
    return run_one((ldr_pipeline_options){.io = io, .threads = 2, .chunk_bytes = 30000},
                   bytes_of(file, 1, FILE_BYTES - 1),
                   (ldr_target){.data = loaded, .bytes = sizeof loaded, .device = LDR_HOST},
                   progress);
}

static void assert_file_loads(ldr_io_mode io) {
    assert_ok(load_file(io, NULL));
    ck_assert(memcmp(loaded, contents + 1, FILE_BYTES - 1) == 0);
}

static const char *mode(void) {
    return json_string_value(ldr_json_at(profile, "mode"));
}

static int64_t figure(const char *path) {
    return json_integer_value(ldr_json_at(profile, path));
}

static ldr_transfer random_transfer(uint64_t *seed, const ldr_source *memory, size_t target) {
    ldr_transfer transfer = {.source = random_between(seed, 0, 4) ? file : memory,
                             .target = target};
    ldr_copy *copy = &transfer.copy;
    *copy = random_copy(seed, 90);
    if (random_between(seed, 0, 9) == 0)
        transfer.copy = bytes_of(NULL, 0, random_between(seed, 1, 90000)).copy;
    else if (copy->rows <= 3 && copy->columns < 30)
        copy->source_strides.row = 30000; /* a strip narrow enough to gather */
    transfer.source_offset = random_next(seed) % (FILE_BYTES - ldr_source_span(copy) + 1);
    transfer.target_offset = (uint64_t)random_between(seed, 0, 3) * 8;
    return transfer;
}

static void run_random_transfers(ldr_pipeline *pipeline, const ldr_source *memory, uint64_t seed) {
    enum { TARGETS = 8 };
    ldr_target targets[TARGETS], expected[TARGETS];
    ldr_transfers transfers = {0};
    ldr_progress progress = {0};
    const char *what = text_of("seed %d", (int)seed);
    for (size_t i = 0; i < TARGETS; i++) {
        ldr_transfer transfer = random_transfer(&seed, memory, i);
        ldr_copy copy = transfer.copy;
        size_t bytes = transfer.target_offset + ldr_target_span(&copy);
        targets[i] = (ldr_target){.data = calloc(bytes, 1), .bytes = bytes, .device = LDR_HOST};
        expected[i].data = calloc(bytes, 1);
        copy.source = contents + transfer.source_offset;
        copy.destination = (char *)expected[i].data + transfer.target_offset;
        expected[i].overflowed = ldr_copy_reference(&copy);
        progress.total += ldr_bytes_written(&copy);
        ck_assert(LDR_PUSH(&transfers, transfer));
    }
    assert_ok(ldr_pipeline_run(pipeline, &transfers, targets, TARGETS, &progress, &test_error));
    ck_assert_uint_eq(progress.done, progress.total);
    for (size_t i = 0; i < TARGETS; i++) {
        ck_assert_msg(memcmp(targets[i].data, expected[i].data, targets[i].bytes) == 0 &&
                          targets[i].overflowed == expected[i].overflowed,
                      "%s, target %zu", what, i);
        free(targets[i].data);
        free(expected[i].data);
    }
    free(transfers.items);
}

START_TEST(random_transfers_match_the_reference_at_any_chunk_size) {
    static const ldr_pipeline_options options[] = {
        {.chunk_bytes = 101},
        {.chunk_bytes = 3000, .threads = 5},
        {.chunk_bytes = 20001, .io = LDR_IO_DIRECT},
        {.ring_bytes = 1},
        {.threads = 1000},
        {0},
    };
    ldr_pipeline *pipeline;
    ldr_source *memory;
    assert_ok(ldr_files_add_memory(&files, "memory", contents, FILE_BYTES, &memory, &test_error));
    assert_ok(ldr_pipeline_new(&options[_i], &pipeline, &test_error));
    for (int round = 0; round < 25; round++)
        run_random_transfers(pipeline, memory, (uint64_t)_i * 100 + round);
    ldr_pipeline_free(pipeline);
}
END_TEST

START_TEST(no_source_gives_zeros) {
    ldr_transfer zeros = bytes_of(NULL, 0, 3);
    char text[] = "abcde";
    zeros.target_offset = 1;
    assert_ok(run_one((ldr_pipeline_options){0}, zeros,
                      (ldr_target){.data = text, .bytes = 5, .device = LDR_HOST}, NULL));
    ck_assert_mem_eq(text, "a\0\0\0e", 5);
}
END_TEST

START_TEST(a_copy_out_of_range_is_refused) {
    ldr_target target = {.data = loaded, .bytes = 10, .device = LDR_HOST};
    assert_fails(run_one((ldr_pipeline_options){0}, bytes_of(file, 0, 11), target, NULL),
                 LDR_ERROR_MODEL, "leaves its tensor");
    assert_fails(run_one((ldr_pipeline_options){0}, bytes_of(file, FILE_BYTES, 1), target, NULL),
                 LDR_ERROR_MODEL, "truncated");
}
END_TEST

/* Rows of 64 KiB, in a hole but for one marked element in every 4096th row and in the last. */
/* Large enough for batches of chunks, and for huge pages that neighbours share. */
START_TEST(large_neighbours_match_the_reference_in_private_and_shared_memory) {
    enum { TENSORS = 6, COLUMNS = 1504, MOST_BYTES = 48 << 20 };
    static const int64_t heights[TENSORS] = {4000, 3, 2817, 300, 5000, 700};
    char *stored = malloc(MOST_BYTES), *expected = calloc(MOST_BYTES, 1);
    uint64_t seed = 1, offset = 0;
    ldr_source *source;
    ldr_block block;
    fill_with_floats(&seed, stored, MOST_BYTES, 0);
    write_bytes("large", stored, MOST_BYTES);
    assert_ok(ldr_files_open(&files, "large", &source, &test_error));
    assert_ok(ldr_block_allocate(LDR_HOST, MOST_BYTES, _i, &block, &test_error));
    ldr_target targets[TENSORS];
    ldr_transfers transfers = {0};
    for (size_t i = 0; i < TENSORS; offset += targets[i++].bytes) {
        const ldr_strides rows = {COLUMNS, 1}, columns = {1, heights[i]};
        ldr_copy copy = {.source = stored + offset,
                         .destination = expected + offset,
                         .rows = heights[i],
                         .columns = COLUMNS,
                         .source_strides = rows,
                         .destination_strides = i % 2 ? rows : columns,
                         .source_type = LDR_ELEMENT_F16,
                         .destination_type = i == 3 ? LDR_ELEMENT_F16 : LDR_ELEMENT_BF16};
        ldr_copy_reference(&copy);
        targets[i] = (ldr_target){(char *)block.data + offset, ldr_bytes_written(&copy), LDR_HOST,
                                  .shared = _i};
        ck_assert(LDR_PUSH(
            &transfers,
            (ldr_transfer){.source = source, .source_offset = offset, .target = i, .copy = copy}));
    }
    ldr_pipeline *pipeline;
    assert_ok(ldr_pipeline_new(&(ldr_pipeline_options){.threads = 4}, &pipeline, &test_error));
    assert_ok(ldr_pipeline_run(pipeline, &transfers, targets, TENSORS, NULL, &test_error));
    ck_assert_uint_eq(ldr_pipeline_bytes_read(pipeline), offset);
    if (_i)
        assert_ok(ldr_block_seal(&block, &test_error));
    ck_assert(memcmp(block.data, expected, MOST_BYTES) == 0);
    ldr_pipeline_free(pipeline);
    ldr_block_free(&block);
    free(transfers.items);
    free(expected);
    free(stored);
}
END_TEST

START_TEST(a_tensor_over_2_gib_at_an_offset_past_4_gib) {
    const int64_t rows = 32768 + 33, columns = 32768, offset = ((int64_t)1 << 32) + 6;
    const uint64_t bytes = (uint64_t)(rows * columns * 2);
    ldr_source *sparse;
    ldr_block block;
    int descriptor = open("sparse", O_WRONLY | O_CREAT, 0600);
    for (int64_t row = rows - 1; row >= 0; row -= 4096) {
        uint16_t mark = (uint16_t)row;
        int64_t column = row == rows - 1 ? columns - 1 : row;
        ck_assert(pwrite(descriptor, &mark, 2, offset + (row * columns + column) * 2) == 2);
    }
    close(descriptor);
    assert_ok(ldr_files_open(&files, "sparse", &sparse, &test_error));
    assert_ok(ldr_block_allocate(LDR_HOST, bytes, false, &block, &test_error));
    const ldr_strides stored = {columns, 1}, layouts[] = {stored, {1, rows}};
    for (size_t i = 0; i < LDR_COUNT(layouts); i++) {
        ldr_strides wanted = layouts[i];
        ldr_copy copy = {.rows = rows,
                         .columns = columns,
                         .source_strides = stored,
                         .destination_strides = wanted,
                         .source_type = LDR_ELEMENT_F16,
                         .destination_type = LDR_ELEMENT_F16};
        assert_ok(run_one((ldr_pipeline_options){0},
                          (ldr_transfer){.source = sparse, .source_offset = offset, .copy = copy},
                          (ldr_target){.data = block.data, .bytes = bytes, .device = LDR_HOST},
                          NULL));
        for (int64_t row = rows - 1; row >= 0; row -= 4096) {
            int64_t column = row == rows - 1 ? columns - 1 : row;
            ck_assert_int_eq(((uint16_t *)block.data)[row * wanted.row + column * wanted.column],
                             row);
        }
        ck_assert_int_ge(figure("read.bytes"), bytes);
        ck_assert_int_le(figure("read.bytes"), bytes + bytes / 100);
    }
    ldr_block_free(&block);
}
END_TEST

START_TEST(a_failed_read_names_the_file) {
    faults.failing_read = faults.reads + 7;
    assert_fails(load_file((ldr_io_mode)_i, NULL), LDR_ERROR_IO, "cannot read weights");
    assert_contains(test_error.message, "Input/output error");
}
END_TEST

START_TEST(short_and_interrupted_reads_are_continued) {
    faults.short_reads = 1;
    assert_file_loads((ldr_io_mode)_i);
}
END_TEST

START_TEST(a_file_that_shrinks_is_truncated) {
    faults.shrinking_read = faults.reads + 7;
    assert_fails(load_file((ldr_io_mode)_i, NULL), LDR_ERROR_IO, "weights was truncated");
}
END_TEST

START_TEST(a_file_that_is_written_to_is_an_error) {
    ck_assert(utimensat(AT_FDCWD, "weights", (struct timespec[]){{1, 0}, {1, 0}}, 0) == 0);
    assert_fails(load_file(LDR_IO_AUTO, NULL), LDR_ERROR_IO, "weights changed");
}
END_TEST

START_TEST(refused_direct_reads_fall_back) {
    faults.refuse_direct_open = _i == 0;
    faults.refuse_direct_read = _i == 1;
    assert_file_loads(LDR_IO_DIRECT);
    ck_assert_str_eq(mode(), "buffered");
    ck_assert_int_eq(figure("read.bytes"), FILE_BYTES - 1);
}
END_TEST

static int count_call(void *calls) {
    return ++*(int *)calls;
}

static bool cancel_at_third_call(void *calls, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return count_call(calls) < 3;
}

START_TEST(progress_goes_on_while_reads_stall_and_can_cancel) {
    int calls = 0;
    ldr_progress progress = {cancel_at_third_call, &calls, 0, FILE_BYTES};
    long reads_before = faults.reads;
    faults.read_microseconds = 400000;
    assert_fails(load_file(LDR_IO_AUTO, &progress), LDR_ERROR_CANCELLED, "cancelled");
    ck_assert_int_eq(calls, 3);
    ck_assert_int_lt(faults.reads - reads_before, 20);
}
END_TEST

START_TEST(slow_reads_bring_more_threads_and_are_named) {
    faults.read_microseconds = 5000;
    assert_ok(run_one((ldr_pipeline_options){.chunk_bytes = 2000}, bytes_of(file, 0, FILE_BYTES),
                      (ldr_target){.data = loaded, .bytes = sizeof loaded, .device = LDR_HOST},
                      NULL));
    ck_assert_int_eq(figure("threads"), 28);
    assert_contains(json_string_value(ldr_json_at(profile, "bottleneck")), "storage");
}
END_TEST

static volatile sig_atomic_t handled;

static void note_signal(int number) {
    handled = number;
}

/* The first call comes before any reader starts, so they do not inherit what the second blocks. */
static bool signal_the_readers(void *calls, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    sigset_t user;
    sigemptyset(&user);
    sigaddset(&user, SIGUSR1);
    if (count_call(calls) == 2)
        return !pthread_sigmask(SIG_BLOCK, &user, NULL) && !kill(getpid(), SIGUSR1);
    return true;
}

START_TEST(readers_take_no_signals) {
    int calls = 0;
    signal(SIGUSR1, note_signal);
    faults.read_microseconds = 12000;
    assert_ok(load_file(LDR_IO_AUTO, &(ldr_progress){signal_the_readers, &calls, 0, 0}));
    ck_assert(calls >= 2 && !handled);
}
END_TEST

START_TEST(runs_with_the_standard_streams_closed) {
    int saved[3];
    for (int stream = 0; stream < 3; stream++)
        saved[stream] = fcntl(stream, F_DUPFD, 3), close(stream);
    assert_file_loads(LDR_IO_AUTO);
    for (int stream = 0; stream < 3; stream++)
        dup2(saved[stream], stream);
}
END_TEST

START_TEST(too_few_descriptors_give_an_error) {
    struct rlimit usual, few;
    int lowest_free = dup(STDERR_FILENO);
    ck_assert(close(lowest_free) == 0 && getrlimit(RLIMIT_NOFILE, &usual) == 0);
    few = (struct rlimit){(rlim_t)lowest_free + 2, usual.rlim_max};
    ck_assert(setrlimit(RLIMIT_NOFILE, &few) == 0);
    assert_fails(load_file(LDR_IO_AUTO, NULL), LDR_ERROR_IO, "Too many open files");
    setrlimit(RLIMIT_NOFILE, &usual);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, open_file, close_file);
    tcase_add_loop_test(tests, random_transfers_match_the_reference_at_any_chunk_size, 0, 6);
    tcase_add_test(tests, no_source_gives_zeros);
    tcase_add_test(tests, a_copy_out_of_range_is_refused);
    tcase_add_loop_test(tests, large_neighbours_match_the_reference_in_private_and_shared_memory, 0,
                        2);
    tcase_add_test(tests, a_tensor_over_2_gib_at_an_offset_past_4_gib);
    tcase_add_loop_test(tests, a_failed_read_names_the_file, LDR_IO_AUTO, LDR_IO_DIRECT + 1);
    tcase_add_loop_test(tests, short_and_interrupted_reads_are_continued, LDR_IO_AUTO,
                        LDR_IO_DIRECT + 1);
    tcase_add_loop_test(tests, a_file_that_shrinks_is_truncated, LDR_IO_AUTO, LDR_IO_DIRECT + 1);
    tcase_add_test(tests, a_file_that_is_written_to_is_an_error);
    tcase_add_loop_test(tests, refused_direct_reads_fall_back, 0, 2);
    tcase_add_test(tests, progress_goes_on_while_reads_stall_and_can_cancel);
    tcase_add_test(tests, slow_reads_bring_more_threads_and_are_named);
    tcase_add_test(tests, readers_take_no_signals);
    tcase_add_test(tests, runs_with_the_standard_streams_closed);
    tcase_add_test(tests, too_few_descriptors_give_an_error);
}
