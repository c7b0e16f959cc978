#include "host/base/text.h"
#include "tests/bench/bench.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: loader-bench suite MODEL [PAIRS]\n"
    "       loader-bench open|plan|summary|load|export MODEL [KEY=VALUE]...\n"
    "       loader-bench read FILE buffered|direct THREADS MIB_PER_READ [discard]\n"
    "       loader-bench upload\n"
    "suite judges loads to a GPU. The others print one measurement as JSON.\n";

static int number(const char *text) {
    long value = strtol(text, NULL, 10);
    if (value < 1 || value > 1024)
        die("%s is not a number from 1 to 1024", text);
    return (int)value;
}

static int print(measurement result) {
    printf("{\"seconds\": %.6f, \"bytes\": %" PRIu64 ", \"read_bytes\": %" PRIu64
           ", \"peak_bytes\": %" PRIu64 "}\n",
           result.seconds, result.bytes, result.read_bytes, result.peak_bytes);
    return EXIT_SUCCESS;
}

int main(int argc, const char **argv) {
    static const char *const actions[] = {"open", "plan", "summary", "load", "export"};
    if (argc >= 3 && ldr_equal(argv[1], "suite"))
        return run_suite(argv[2], argc > 3 ? number(argv[3]) : 5) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (argc >= 6 && ldr_equal(argv[1], "read")) {
        plain_read job = {argv[2], (size_t)number(argv[4]), (size_t)number(argv[5]) << 20,
                          ldr_equal(argv[3], "direct"), argc > 6};
        return print(measure(run_plain_read, &job));
    }
    if (argc == 2 && ldr_equal(argv[1], "upload"))
        return print(measure(run_pinned_upload, NULL));
    for (size_t i = 0; argc >= 3 && i < LDR_COUNT(actions); i++)
        if (ldr_equal(argv[1], actions[i]))
            return print(measure(run_library_job, &(library_job){argv[1], argv[2], argv + 3}));
    fputs(usage, stderr);
    return 2;
}
