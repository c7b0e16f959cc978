/* The benchmark that needs no Python: a fused load with a cast, beside the limits. */
#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/load/threads.h"
#include "tests/bench/bench.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_PAIRS = 99 };

typedef struct side {
    job_fn job;
    const void *argument;
} side;

typedef struct pair_medians {
    double first_rate, second_rate; /* bytes a second */
    double ratio;                   /* of the second's time per byte to the first's */
    uint64_t most_overhead;         /* the second's peak memory beyond what it produced */
} pair_medians;

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static measurement measure_side(side which, const char *evicted) {
    if (evicted)
        evict_file(evicted);
    return measure_apart(which.job, which.argument);
}

static double rate(measurement result) {
    return (double)result.bytes / result.seconds;
}

static pair_medians alternate(side first, side second, int pairs, const char *evicted) {
    double first_rates[MOST_PAIRS], second_rates[MOST_PAIRS], ratios[MOST_PAIRS];
    uint64_t overhead = 0;
    for (int i = 0; i < pairs; i++) {
        measurement a = measure_side(first, evicted), b = measure_side(second, evicted);
        first_rates[i] = rate(a);
        second_rates[i] = rate(b);
        ratios[i] = rate(a) / rate(b);
        overhead = LDR_MAX(overhead, b.peak_bytes - LDR_MIN(b.bytes, b.peak_bytes));
    }
    return (pair_medians){median(first_rates, pairs), median(second_rates, pairs),
                          median(ratios, pairs), overhead};
}

/* The best of several thread counts and read sizes, each tried twice. */
static plain_read best_read(const char *path, bool cold, bool discard) {
    size_t cores = ldr_usable_cores();
    int direct = open(path, O_RDONLY | O_DIRECT);
    const plain_read choices[] = {
        {path, cores, 2 * LDR_MIB, false, discard},
        {path, cores, 16 * LDR_MIB, false, discard},
        {path, 16, 4 * LDR_MIB, cold && direct >= 0, discard},
        {path, 32, 8 * LDR_MIB, cold && direct >= 0, discard},
    };
    close(direct);
    plain_read best = choices[0];
    double best_rate = 0;
    for (size_t i = 0; i < 2 * LDR_COUNT(choices); i++) {
        const plain_read *choice = &choices[i % LDR_COUNT(choices)];
        double found = rate(measure_side((side){run_plain_read, choice}, cold ? path : NULL));
        if (found > best_rate)
            best = *choice, best_rate = found;
    }
    return best;
}

static bool verdict(const char *what, double figure, bool at_most, double target,
                    const char *unit) {
    bool held = at_most ? figure <= target : figure >= target;
    printf("  %-52s %7.2f%-4s %s %g%s: %s\n", what, figure, unit, at_most ? "at most" : "at least",
           target, unit, held ? "holds" : "MISSED");
    return held;
}

static bool host_suite(const char *model, const char *path, int pairs) {
    const char *const options[] = {"layout=fused", "dtype=fp16", "device=cpu", NULL};
    plain_read limit = best_read(path, false, false);
    pair_medians found =
        alternate((side){run_plain_read, &limit},
                  (side){run_library_job, &(library_job){"load", model, options}}, pairs, NULL);
    printf("Host memory, file cached, %zu cores, medians of %d pairs: plain read %.2f GB/s, fused "
           "fp16 load %.2f GB/s\n",
           ldr_usable_cores(), pairs, found.first_rate / 1e9, found.second_rate / 1e9);
    bool fast = verdict("time over the plain read's", found.ratio, true, 2.5, "x");
    double overhead = (double)found.most_overhead / LDR_MIB;
    return verdict("peak memory above the weights", overhead, true, 128, " MiB") && fast;
}

static bool gpu_suite(const char *model, const char *path, int pairs, bool cold) {
    const char *const options[] = {"layout=fused", "dtype=fp16", "device=cuda:0", NULL};
    plain_read storage = best_read(path, cold, true);
    side load = {run_library_job, &(library_job){"load", model, options}};
    pair_medians found =
        alternate((side){run_plain_read, &storage}, load, pairs, cold ? path : NULL);
    double upload = rate(measure_apart(run_pinned_upload, NULL));
    printf("GPU, file %s: storage %.2f GB/s, pinned upload %.2f GB/s, fused fp16 load %.2f GB/s "
           "with pinning\n",
           cold ? "cold" : "cached", found.first_rate / 1e9, upload / 1e9, found.second_rate / 1e9);
    double share = 100 * found.second_rate / LDR_MIN(found.first_rate, upload);
    return verdict("speed over the slower of storage and upload", share, false, 90, "%");
}

/* In a child, since a process that has started the driver cannot fork usable ones. */
static measurement count_gpus(const void *unused) {
    (void)unused;
    return (measurement){.bytes = (uint64_t)ldr_gpu_count(NULL)};
}

bool run_suite(const char *model, int pairs) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.safetensors", model);
    pairs = LDR_MAX(LDR_MIN(pairs, MOST_PAIRS), 1);
    bool held = host_suite(model, path, pairs);
    if (!measure_apart(count_gpus, NULL).bytes) {
        puts("GPU: skipped, because there is none");
        return held;
    }
    held &= gpu_suite(model, path, LDR_MIN(pairs, 5), false);
    return gpu_suite(model, path, LDR_MIN(pairs, 5), true) && held;
}
