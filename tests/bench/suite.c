/* Loads to GPUs beside their two limits, storage and a pinned upload. It needs no Python. */
#include "host/base/checked.h"
#include "host/load/threads.h"
#include "tests/bench/bench.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_PAIRS = 99, TARGET_SHARE = 90 };

typedef struct side {
    job_fn job;
    const void *argument;
} side;

typedef struct pair_medians {
    double first_rate, second_rate; /* bytes a second */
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
    double first_rates[MOST_PAIRS], second_rates[MOST_PAIRS];
    for (int i = 0; i < pairs; i++) {
        measurement a = measure_side(first, evicted), b = measure_side(second, evicted);
        first_rates[i] = rate(a);
        second_rates[i] = rate(b);
    }
    return (pair_medians){median(first_rates, pairs), median(second_rates, pairs)};
}

/* The best of several thread counts and read sizes, each tried twice. */
static plain_read best_read(const char *path, bool cold) {
    size_t cores = ldr_usable_cores();
    int direct = open(path, O_RDONLY | O_DIRECT);
    const plain_read choices[] = {
        {path, cores, 2 * LDR_MIB, false, true},
        {path, cores, 16 * LDR_MIB, false, true},
        {path, 16, 4 * LDR_MIB, cold && direct >= 0, true},
        {path, 32, 8 * LDR_MIB, cold && direct >= 0, true},
        {path, 64, 16 * LDR_MIB, cold && direct >= 0, true},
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

/* With stated threads the ring holds fewer and with many it holds smaller reads, which shows
 * whether its size is what limits a cold load. */
static bool race_limits(const char *model, const char *path, int pairs, bool cold) {
    static const struct {
        const char *what, *options[4];
        bool judged;
    } loads[] = {
        {"raw", {"device=cuda:0", "layout=raw"}, true},
        {"fused fp16", {"device=cuda:0", "dtype=fp16"}, true},
        {"fused fp16, 12 threads", {"device=cuda:0", "dtype=fp16", "threads=12"}, false},
        {"fused fp16, 64 threads", {"device=cuda:0", "dtype=fp16", "threads=64"}, false},
    };
    plain_read storage = best_read(path, cold);
    double upload = rate(measure_apart(run_pinned_upload, NULL));
    bool held = true;
    printf("To cuda:0, %s, medians of %d; a pinned upload runs at %.2f GB/s\n",
           cold ? "cold" : "cached", pairs, upload / 1e9);
    for (size_t i = 0; i < LDR_COUNT(loads); i++) {
        side load = {run_library_job, &(library_job){"load", model, loads[i].options}};
        pair_medians found =
            alternate((side){run_plain_read, &storage}, load, pairs, cold ? path : NULL);
        double share = 100 * found.second_rate / LDR_MIN(found.first_rate, upload);
        printf("  %-24s %6.2f GB/s beside storage's %.2f, %3.0f%% of the slower limit%s\n",
               loads[i].what, found.second_rate / 1e9, found.first_rate / 1e9, share,
               !loads[i].judged        ? ""
               : share >= TARGET_SHARE ? ", at least 90%: holds"
                                       : ", at least 90%: MISSED");
        held &= !loads[i].judged || share >= TARGET_SHARE;
    }
    return held;
}

bool run_suite(const char *model, int pairs) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.safetensors", model);
    pairs = LDR_MAX(LDR_MIN(pairs, MOST_PAIRS), 1);
    bool held = race_limits(model, path, pairs, false);
    return race_limits(model, path, pairs, true) && held;
}
