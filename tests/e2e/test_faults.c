/* The command under injected faults: a clear message, and no crash, hang or partial output. In a
 * sanitizer build, a leak fails these tests too. */
#include "tests/faults/faults.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>

static const char *const commands[] = {
    "loader model --device cpu --dtype fp16",
    "loader export model --out out --dtype fp16 --tp 2",
};

static void write_tiny_model(void) {
    test_model model = SMALL_MODEL;
    model.layers = 1;
    ck_assert(write_model("model", &model));
}

static command_result run_with(const char *fault, long number, const char *command) {
    /* A sanitizer's own status must differ from the command's, and it must accept the preload. */
    return run_command("rm -rf out; timeout -s KILL 60 env LD_PRELOAD='%s' FAULTS=%s=%ld "
                       "ASAN_OPTIONS=verify_asan_link_order=0:exitcode=99 %s",
                       built("lib/libfaults.so"), fault, number, command);
}

/* A file that shrinks at its first read is opened again, and is then empty. */
static bool says(const char *message, const char *words) {
    return strcasestr(message, words) ||
           (strcmp(words, "truncated") == 0 && strstr(message, "is empty"));
}

static void assert_clean_failure(command_result result, long number, const char *words) {
    ck_assert_msg(result.status == 1 && says(result.err, words),
                  "fault %ld: status %d, and no \"%s\" in: %s", number, result.status, words,
                  result.err);
    ck_assert_msg(!file_exists("out"), "fault %ld left output behind: %s", number, result.err);
}

/* Moves the fault along the reads, until a run has too few to meet it. */
static void fail_each_read(const char *fault, const char *command, const char *words) {
    for (long number = 1;; number++) {
        write_tiny_model();
        command_result result = run_with(fault, number, command);
        if (!strstr(result.err, FAULT_NOTICE)) {
            ck_assert_msg(number > 3 && result.status == 0, "%ld: %s", number, result.err);
            return;
        }
        /* A file that shrinks at its first byte is opened again, and found so. */
        assert_clean_failure(result, number, strstr(result.err, "is empty") ? "0 bytes" : words);
    }
}

START_TEST(every_read_may_fail) {
    fail_each_read("failing_read", commands[_i], "Input/output error");
}
END_TEST

START_TEST(a_file_may_shrink_at_every_read) {
    fail_each_read("shrinking_read", commands[_i], "truncated");
}
END_TEST

START_TEST(the_disk_may_fill) {
    for (long bytes = 1; bytes < 40000; bytes += 9001)
        assert_clean_failure(run_with("disk_bytes", bytes, commands[1]), bytes, "space");
}
END_TEST

START_TEST(short_reads_give_the_same_export) {
    ck_assert_int_eq(run_command("%s && mv out expected", commands[1]).status, 0);
    ck_assert_int_eq(run_with("short_reads", 1, commands[1]).status, 0);
    ck_assert_int_eq(run_command("diff -r expected out").status, 0);
}
END_TEST

/* Memory may run out while the report is made, after the export is complete. */
static void assert_whole_or_absent(command_result result, long number, bool exports) {
    if (exports && (result.status == 0 || file_exists("out")))
        ck_assert_msg(run_command("diff -r expected out && rm -r out").status == 0, "fault %ld",
                      number);
    if (result.status != 0)
        assert_clean_failure(result, number, "memory");
}

/* test_allocations fails every allocation of the library's. This samples them with the command's
 * own, and takes each of the first and the last, which are the command's. */
START_TEST(an_allocation_may_fail) {
    enum { EDGE = 20, STEP = 67 };
    ck_assert_int_eq(run_command("%s && mv out expected", commands[1]).status, 0);
    for (long number = 1, step = STEP;; number += number < EDGE ? 1 : step) {
        command_result result = run_with("failing_allocation", number, commands[_i]);
        if (!strstr(result.err, FAULT_NOTICE) && step == 1)
            return;
        if (!strstr(result.err, FAULT_NOTICE))
            number -= step, step = 1;
        else
            assert_whole_or_absent(result, number, _i == 1);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_tiny_model, NULL);
    tcase_add_loop_test(tests, every_read_may_fail, 0, LDR_COUNT(commands));
    tcase_add_loop_test(tests, a_file_may_shrink_at_every_read, 0, LDR_COUNT(commands));
    tcase_add_test(tests, the_disk_may_fill);
    tcase_add_test(tests, short_reads_give_the_same_export);
    tcase_add_loop_test(tests, an_allocation_may_fail, 0, LDR_COUNT(commands));
}
