#include "tests/support/support.h"

#include "host/base/arena.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

_Thread_local ldr_error test_error;
static ldr_arena lasting;

void assert_contains(const char *text, const char *words) {
    ck_assert_msg(text && strstr(text, words), "expected \"%s\" in: %.1500s", words,
                  text ? text : "(null)");
}

static char *format_text(const char *format, va_list arguments) {
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0)
        abort();
    char *kept = ldr_arena_string(&lasting, text);
    free(text);
    if (!kept)
        abort();
    return kept;
}

char *text_of(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = format_text(format, arguments);
    va_end(arguments);
    return text;
}

const char *built(const char *path) {
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        abort();
    *strrchr(program, '/') = '\0';
    *strrchr(program, '/') = '\0';
    return text_of("%s/%s", program, path);
}

void write_bytes(const char *path, const void *bytes, size_t size) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));)
        mkdir(text_of("%.*s", (int)(slash - path), path), 0777);
    FILE *file = fopen(path, "wb");
    ck_assert_msg(file, "cannot create %s", path);
    ck_assert(size == 0 || fwrite(bytes, size, 1, file) == 1);
    ck_assert_int_eq(fclose(file), 0);
}

void write_text(const char *path, const char *text) {
    write_bytes(path, text, strlen(text));
}

char *read_file(const char *path, size_t *size) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    ck_assert_msg(file, "cannot open %s", path);
    ck_assert_int_eq(fstat(fileno(file), &status), 0);
    char *bytes = LDR_NEW(&lasting, char, (size_t)status.st_size + 1);
    ck_assert_ptr_nonnull(bytes);
    ck_assert_int_eq(fread(bytes, 1, (size_t)status.st_size, file), status.st_size);
    fclose(file);
    if (size)
        *size = (size_t)status.st_size;
    return bytes;
}

bool file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

command_result run_command(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *command = format_text(format, arguments);
    va_end(arguments);
    int status = system(text_of("export PATH='%s':\"$PATH\"; (%s) >.stdout 2>.stderr </dev/null",
                                built("bin"), command));
    return (command_result){WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                            read_file(".stdout", NULL), read_file(".stderr", NULL)};
}

/* SplitMix64. */
uint64_t random_next(uint64_t *state) {
    uint64_t mixed = *state += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBU;
    return mixed ^ mixed >> 31;
}

int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_next(state) % (uint64_t)(high - low + 1));
}
