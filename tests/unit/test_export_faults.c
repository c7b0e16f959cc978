/* Kills an export at each call that changes the disk, and makes each such call fail. */
#include "host/base/text.h"
#include "tests/support/export_job.h"
#include "tests/support/support.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int countdown; /* the call that meets the fault, from 1; 0 for none */
static bool kills;
static bool simple_file_system; /* with no hard links, unnamed files or flags for a rename */

static bool fault(void) {
    if (countdown == 0 || --countdown > 0)
        return false;
    if (kills)
        raise(SIGKILL);
    errno = ENOSPC;
    return true;
}

static int unsupported(int number) {
    errno = number;
    return -1;
}

/* These take the place of the C library's for the code that this program links. */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
ssize_t pwrite(int file, const void *bytes, size_t size, off_t offset) {
    /* Short writes are legal, and must be continued. */
    return fault() ? -1 : syscall(SYS_pwrite64, file, bytes, size > 3000 ? 3000 : size, offset);
}

int fsync(int file) {
    (void)file;
    return fault() ? -1 : 0;
}

int renameat2(int from, const char *name, int to, const char *new_name, unsigned flags) {
    if (flags && simple_file_system)
        return unsupported(EINVAL);
    return fault() ? -1 : (int)syscall(SYS_renameat2, from, name, to, new_name, flags);
}

int renameat(int from, const char *name, int to, const char *new_name) {
    return renameat2(from, name, to, new_name, 0);
}

int linkat(int from, const char *name, int to, const char *new_name, int flags) {
    if (simple_file_system)
        return unsupported(EPERM);
    return fault() ? -1 : (int)syscall(SYS_linkat, from, name, to, new_name, flags);
}

int open(const char *path, int flags, ...) {
    bool unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = unnamed || flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if (unnamed && simple_file_system)
        return unsupported(EOPNOTSUPP);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

#define WHOLE_HF .layout = LDR_LAYOUT_HF, .source_folder = "source"

static const struct {
    test_export earlier, later;
} replacements[] = {
    {{.tp = 1}, {.tp = 1}},
    {{WHOLE_HF}, {WHOLE_HF}},
    {{WHOLE_HF, .max_shard_size = 100}, {.tp = 2}},
    {{.tp = 2, .pp = 2}, {WHOLE_HF, .max_shard_size = 100}},
    {{.tp = 4}, {.tp = 2}},
    {{WHOLE_HF}, {.tp = 1}},
    {{.paddle = true, .tp = 2}, {.paddle = true}},
};

static const char *new_folder(void) {
    static int count;
    write_text("source/tokenizer.json", "{}");
    return text_of("out%d/", count++);
}

static test_export forced(test_export what, int seed) {
    what.seed = seed;
    what.force = true;
    return what;
}

/* False if the export ended before that call. */
static bool kill_at(int call, const char *out, test_export what) {
    pid_t child = fork();
    if (child == 0) {
        countdown = call;
        kills = true;
        _exit(run_test_export(out, what) != LDR_OK);
    }
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert(WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 0);
    return WIFSIGNALED(status);
}

static int seed_in(const char *out) {
    const ldr_checkpoint *checkpoint;
    assert_ok(open_test_checkpoint(out, &checkpoint));
    return assert_one_seed(checkpoint);
}

START_TEST(a_kill_leaves_the_earlier_export_or_the_new_one) {
    test_export earlier = forced(replacements[_i].earlier, 1);
    test_export later = forced(replacements[_i].later, 2);
    const char *clean = new_folder();
    assert_ok(run_test_export(clean, later));
    int call = 1, last_seed = 1;
    for (bool killed = true; killed; call++) {
        const char *out = new_folder();
        assert_ok(run_test_export(out, earlier));
        killed = kill_at(call, out, later);
        ck_assert_int_ge(seed_in(out), last_seed);
        last_seed = seed_in(out);
        /* The next export removes whatever the killed one left. */
        assert_ok(run_test_export(out, forced(later, 3)));
        ck_assert_int_eq(seed_in(out), 3);
        ck_assert_str_eq(folder_listing(out), folder_listing(clean));
    }
    ck_assert_int_eq(last_seed, 2);
    ck_assert_int_gt(call, 8);
}
END_TEST

START_TEST(a_kill_in_a_new_folder_leaves_all_or_nothing) {
    const ldr_checkpoint *checkpoint;
    int refused = 0;
    for (int call = 1;; call++) {
        const char *out = new_folder();
        if (!kill_at(call, out, replacements[_i].later))
            break;
        if (open_test_checkpoint(out, &checkpoint) == LDR_OK)
            assert_one_seed(checkpoint);
        else
            refused++;
        if (call <= 4)
            ck_assert_str_eq(folder_listing(out), "");
    }
    ck_assert_int_gt(refused, 4);
}
END_TEST

START_TEST(a_second_kill_still_leaves_a_whole_export) {
    test_export what = {.tp = 2};
    for (int second = 1, killed = true; killed; second++) {
        const char *out = new_folder();
        assert_ok(run_test_export(out, forced(what, 1)));
        for (int first = 1; seed_in(out) == 1; first++)
            kill_at(first, out, forced(what, 2));
        assert_contains(folder_listing(out), ".loader-pending");
        killed = kill_at(second, out, forced(what, 3));
        ck_assert_int_ge(seed_in(out), killed ? 2 : 3);
    }
}
END_TEST

static const struct {
    test_export earlier, later;
} rank_by_rank[] = {
    {{.tp = 3}, {.tp = 3}},
    {{.tp = 2, .pp = 2}, {.tp = 2}},
    {{.tp = 2}, {.tp = 3}},
    {{WHOLE_HF, .max_shard_size = 100}, {.tp = 2}},
    {{.paddle = true, .tp = 2}, {.paddle = true, .tp = 2}},
};

static test_export as_rank(test_export what, int rank, int seed) {
    what.one_rank = true;
    what.rank = rank;
    return forced(what, seed);
}

/* The seed of the export in that folder, or else of the one that its refusal points to. */
static int surviving_seed(const char *out) {
    const ldr_checkpoint *checkpoint;
    if (open_test_checkpoint(out, &checkpoint) == LDR_OK && checkpoint->exported.layout)
        return assert_one_seed(checkpoint);
    assert_contains(test_error.message, "is whole in ");
    return seed_in(text_of("%s", strrchr(test_error.message, ' ') + 1));
}

START_TEST(a_job_of_separate_ranks_that_dies_leaves_the_earlier_export) {
    test_export later = rank_by_rank[_i].later;
    const char *clean = new_folder();
    assert_ok(run_test_export(clean, later));
    for (int dying = 0; dying < later.tp; dying++)
        for (int call = 1, killed = true; killed; call++) {
            const char *out = new_folder();
            assert_ok(run_test_export(out, forced(rank_by_rank[_i].earlier, 1)));
            for (int rank = 0; rank < dying; rank++)
                assert_ok(run_test_export(out, as_rank(later, rank, 2)));
            killed = kill_at(call, out, as_rank(later, dying, 2));
            int seed = surviving_seed(out);
            ck_assert(dying < later.tp - 1 ? seed == 1 : killed || seed == 2);
            /* A second job that dies loses no more, and one that finishes tidies up. */
            for (int rank = 0; rank < later.tp; rank++) {
                assert_ok(run_test_export(out, as_rank(later, rank, 3)));
                ck_assert_int_eq(surviving_seed(out), rank < later.tp - 1 ? seed : 3);
            }
            ck_assert_str_eq(folder_listing(out), folder_listing(clean));
        }
}
END_TEST

START_TEST(a_kept_export_goes_only_by_force_and_never_as_a_source) {
    const char *kept = "out/.loader-earlier/rank-00000.safetensors";
    assert_ok(EXPORT("out", .tp = 2, .seed = 1));
    assert_ok(run_test_export("out", as_rank((test_export){.tp = 2}, 0, 2)));
    assert_fails(EXPORT("out", .seed = 3), LDR_ERROR_IO, ".loader-earlier");
    assert_fails(EXPORT("out", .force = true, .source = kept), LDR_ERROR_IO, "its own source");
    assert_fails(run_test_export("out", as_rank((test_export){.tp = 2, .source = kept}, 1, 2)),
                 LDR_ERROR_IO, "its own source");
    ck_assert_int_eq(surviving_seed("out"), 1);
    assert_ok(EXPORT("out", .seed = 3, .force = true));
    ck_assert_str_eq(folder_listing("out"), "model.safetensors");
}
END_TEST

START_TEST(a_full_disk_leaves_the_folder_as_it_was) {
    size_t row = (size_t)_i / 2;
    simple_file_system = _i % 2;
    const char *out = new_folder();
    int failures = 0;
    for (int call = 1; countdown == 0; call++) {
        assert_ok(run_test_export(out, forced(replacements[row].earlier, 1)));
        const char *before = folder_listing(out);
        countdown = call;
        if (run_test_export(out, forced(replacements[row].later, 2)) == LDR_OK) {
            ck_assert_int_eq(seed_in(out), 2);
            continue;
        }
        failures++;
        assert_contains(test_error.message, "disk is full");
        ck_assert_str_eq(folder_listing(out), before);
        /* One file is replaced at once, and only making that last can fail afterwards. */
        ck_assert(seed_in(out) == 1 || row == 0);
    }
    ck_assert_int_gt(failures, 5);
}
END_TEST

START_TEST(a_full_disk_leaves_no_new_folder) {
    new_folder();
    for (int call = 1; countdown == 0; call++) {
        countdown = call;
        const char *top = text_of("new%d", call);
        if (run_test_export(text_of("%s/inner/", top), replacements[_i].later) != LDR_OK)
            ck_assert_str_eq(folder_listing(top), "(no folder)");
    }
}
END_TEST

/* Sanitizers bring an allocator of their own, which this would bypass. */
#ifndef LDR_SANITIZED
static int allocations_left;
static bool counting;

static void count_allocations(bool inside) {
    counting = inside;
}

static bool allocation_fails(void) {
    if (!counting || allocations_left == 0 || --allocations_left > 0)
        return false;
    errno = ENOMEM;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
/* NOLINTEND(bugprone-reserved-identifier) */

void *malloc(size_t size) {
    return allocation_fails() ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    return allocation_fails() ? NULL : __libc_calloc(count, size);
}

void *realloc(void *memory, size_t size) {
    return allocation_fails() ? NULL : __libc_realloc(memory, size);
}

START_TEST(a_failed_allocation_leaves_the_earlier_export) {
    test_export earlier = forced(replacements[_i].earlier, 1);
    test_export later = forced(replacements[_i].later, 2);
    later.on_call = count_allocations;
    const char *out = new_folder();
    assert_ok(run_test_export(out, earlier));
    const char *before = folder_listing(out);
    int failures = 0;
    for (int call = 1; allocations_left == 0; call++) {
        allocations_left = call;
        if (run_test_export(out, later) == LDR_OK) {
            ck_assert_int_eq(seed_in(out), 2);
            assert_ok(run_test_export(out, earlier));
        } else {
            failures++;
            assert_contains(test_error.message, "memory");
            ck_assert_int_eq(seed_in(out), 1);
        }
        ck_assert_str_eq(folder_listing(out), before);
    }
    ck_assert_int_gt(failures, 20);
}
END_TEST
#endif

void add_tests(TCase *tests) {
    int count = LDR_COUNT(replacements);
#ifndef LDR_SANITIZED
    /* The last two: with the tokenizer of an earlier export to remove, and Paddle's files. */
    tcase_add_loop_test(tests, a_failed_allocation_leaves_the_earlier_export, count - 2, count);
#endif
    tcase_add_loop_test(tests, a_kill_leaves_the_earlier_export_or_the_new_one, 0, count);
    tcase_add_loop_test(tests, a_kill_in_a_new_folder_leaves_all_or_nothing, 0, count);
    tcase_add_test(tests, a_second_kill_still_leaves_a_whole_export);
    tcase_add_loop_test(tests, a_job_of_separate_ranks_that_dies_leaves_the_earlier_export, 0,
                        LDR_COUNT(rank_by_rank));
    tcase_add_test(tests, a_kept_export_goes_only_by_force_and_never_as_a_source);
    tcase_add_loop_test(tests, a_full_disk_leaves_the_folder_as_it_was, 0, 2 * count);
    tcase_add_loop_test(tests, a_full_disk_leaves_no_new_folder, 0, count);
}
