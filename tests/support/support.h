/* What every Check program shares. Each test runs in its own process and its own empty folder,
 * which is the current one and is removed afterwards. */
#ifndef TESTS_SUPPORT_SUPPORT_H
#define TESTS_SUPPORT_SUPPORT_H

#include "host/base/error.h"

#include <check.h>

/* Each program defines this, and adds its tests to `tests`. */
void add_tests(TCase *tests);

/* Ends the whole program as skipped; call it from add_tests. */
_Noreturn void skip_program(const char *why);

/* Asserts that a call succeeds, or fails with that status and words in its message. The call
 * passes `&test_error`. */
extern _Thread_local ldr_error test_error;
#define assert_ok(call) ck_assert_msg((call) == LDR_OK, "%s: %s", #call, test_error.message)
#define assert_fails(call, expected, words)           \
    do {                                              \
        ck_assert_int_eq((call), (expected));         \
        assert_contains(test_error.message, (words)); \
    } while (0)

void assert_contains(const char *text, const char *words);

/* Formatted text that lasts until the test ends. */
char *text_of(const char *format, ...) LDR_PRINTF(1);
/* A path under the build folder, such as "bin/loader". */
const char *built(const char *path);

/* Both create the folders above the file. */
void write_bytes(const char *path, const void *bytes, size_t size);
void write_text(const char *path, const char *text);
/* The file and a NUL, until the test ends. `size` may be NULL. */
char *read_file(const char *path, size_t *size);
bool file_exists(const char *path);

typedef struct command_result {
    int status; /* the exit status, or 128 plus the signal */
    const char *out, *err;
} command_result;

/* Runs a shell command with the built programs first on PATH. */
command_result run_command(const char *format, ...) LDR_PRINTF(1);

/* A seeded generator, so that a failure repeats. */
uint64_t random_next(uint64_t *state);
/* From low to high, both included. */
int64_t random_between(uint64_t *state, int64_t low, int64_t high);

#endif
