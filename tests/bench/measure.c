#include "tests/bench/bench.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <uv.h>

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("loader-bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

double now(void) {
    return (double)uv_hrtime() / 1e9;
}

static uint64_t process_figure(const char *path, const char *key) {
    char text[8192];
    int descriptor = open(path, O_RDONLY);
    ssize_t length = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    text[length > 0 ? length : 0] = '\0';
    const char *found = strstr(text, key);
    if (!found)
        die("%s has no %s", path, key);
    return strtoull(found + strlen(key), NULL, 10);
}

measurement measure(job_fn job, const void *argument) {
    uint64_t read_before = process_figure("/proc/self/io", "rchar:");
    measurement result = job(argument);
    result.read_bytes = process_figure("/proc/self/io", "rchar:") - read_before;
    result.peak_bytes = process_figure("/proc/self/status", "VmHWM:") * 1024;
    return result;
}

measurement measure_apart(job_fn job, const void *argument) {
    int channel[2];
    measurement result;
    fflush(stdout);
    pid_t child = pipe(channel) == 0 ? fork() : -1;
    if (child < 0)
        die("cannot start a process");
    if (child == 0) {
        result = measure(job, argument);
        _exit(write(channel[1], &result, sizeof result) != sizeof result);
    }
    close(channel[1]);
    if (read(channel[0], &result, sizeof result) != sizeof result)
        die("a measurement failed");
    close(channel[0]);
    waitpid(child, NULL, 0);
    return result;
}

void evict_file(const char *path) {
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0 || fsync(descriptor) != 0 ||
        posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED) != 0)
        die("cannot evict %s from the page cache", path);
    close(descriptor);
}
