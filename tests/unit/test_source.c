#include "host/storage/source.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static ldr_files files;
static ldr_source *source;

static void close_files(void) {
    ldr_files_close(&files);
}

static ldr_status open_file(const char *path) {
    return ldr_files_open(&files, path, &source, &test_error);
}

START_TEST(reads_files_and_memory) {
    char *text, part[4] = "";
    write_text("file", "0123456789");
    assert_ok(_i ? open_file("file")
                 : ldr_files_add_memory(&files, "file", "0123456789", 10, &source, &test_error));
    assert_ok(ldr_source_read(source, 7, part, 3, &test_error));
    ck_assert_str_eq(part, "789");
    assert_fails(ldr_source_read(source, 8, part, 3, &test_error), LDR_ERROR_MODEL, "truncated");
    assert_fails(ldr_source_read(source, UINT64_MAX, part, 3, &test_error), LDR_ERROR_MODEL,
                 "file");
    assert_fails(ldr_source_read_all(source, 9, &text, &test_error), LDR_ERROR_MODEL, "too large");
    assert_ok(ldr_source_read_all(source, 10, &text, &test_error));
    ck_assert_str_eq(text, "0123456789");
    free(text);
}
END_TEST

START_TEST(names_what_is_not_a_file) {
    ck_assert(mkfifo("pipe", 0600) == 0 && symlink("gone", "link") == 0);
    assert_fails(open_file("absent"), LDR_ERROR_NOT_FOUND, "absent is missing");
    assert_fails(open_file("link"), LDR_ERROR_NOT_FOUND, "dangling link: its target gone");
    assert_fails(open_file("pipe"), LDR_ERROR_MODEL, "a pipe");
    assert_fails(open_file("."), LDR_ERROR_MODEL, "a folder");
}
END_TEST

START_TEST(roots_confine_files_wherever_links_lead) {
    static const char *const roots[] = {"elsewhere", "alias/"};
    static const char *const outside[] = {
        "root2/file",         "root/../root2/file",       "root/out", "root/dangling",
        "root/up/root2/file", "root/new/../../root2/new", "absent",   "root/loop",
    };
    write_text("root/inner/file", "in");
    write_text("root2/file", "out");
    ck_assert(!symlink("root", "alias") && !symlink("inner/file", "root/in") &&
              !symlink("../root2/file", "root/out") && !symlink("../gone", "root/dangling") &&
              !symlink("..", "root/up") && !symlink("loop", "root/loop"));
    files = (ldr_files){.roots = roots, .root_count = LDR_COUNT(roots)};
    assert_ok(open_file("root/in"));
    assert_ok(open_file("root/up/alias/./inner//file"));
    assert_ok(ldr_files_permit(&files, "root/new/folder", &test_error));
    assert_fails(open_file("root/absent"), LDR_ERROR_NOT_FOUND, "missing");
    for (size_t i = 0; i < LDR_COUNT(outside); i++)
        assert_fails(open_file(outside[i]), LDR_ERROR_DENIED, outside[i]);
}
END_TEST

static int leased;

static void give_up_lease(int signal_number) {
    (void)signal_number;
    fcntl(leased, F_SETLEASE, F_UNLCK);
}

START_TEST(waits_for_a_lease_to_be_given_up) {
    write_text("file", "0123456789");
    leased = open("file", O_RDWR);
    signal(SIGIO, give_up_lease);
    if (fcntl(leased, F_SETLEASE, F_WRLCK) != 0)
        puts("skipped: this file system gives no leases");
    assert_ok(open_file("file"));
    ck_assert_int_eq(fcntl(leased, F_GETLEASE), F_UNLCK);
    ck_assert_uint_eq(source->size, 10);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, NULL, close_files);
    tcase_add_loop_test(tests, reads_files_and_memory, 0, 2);
    tcase_add_test(tests, names_what_is_not_a_file);
    tcase_add_test(tests, roots_confine_files_wherever_links_lead);
    tcase_add_test(tests, waits_for_a_lease_to_be_given_up);
}
