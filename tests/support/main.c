#include "tests/support/support.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { EXIT_SKIPPED = 77, TEST_SECONDS = 120 };

static char *scratch;

void skip_program(const char *why) {
    printf("skipped: %s\n", why);
    fflush(stdout);
    _exit(EXIT_SKIPPED);
}

static void enter_empty_folder(void) {
    char *folder = mkdtemp(text_of("%s/XXXXXX", scratch));
    ck_assert(folder && chdir(folder) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

int main(int argc, char **argv) {
    (void)argc;
    TCase *tests = tcase_create("tests");
    tcase_set_timeout(tests, TEST_SECONDS);
    tcase_add_checked_fixture(tests, enter_empty_folder, NULL);
    add_tests(tests);

    const char *temporary = getenv("TMPDIR");
    scratch = mkdtemp(text_of("%s/loader-test-XXXXXX", temporary ? temporary : "/tmp"));
    if (!scratch) {
        perror("cannot make a scratch folder");
        return EXIT_FAILURE;
    }
    Suite *suite = suite_create(argv[0]);
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
