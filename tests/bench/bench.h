/* Measurements for loader-bench. Each runs in a process of its own, so memory is fresh and its peak
 * is that job's alone. Any failure ends the program with a message. */
#ifndef TESTS_BENCH_BENCH_H
#define TESTS_BENCH_BENCH_H

#include "host/base/error.h"

typedef struct measurement {
    double seconds;
    uint64_t bytes;      /* what the job produced */
    uint64_t read_bytes; /* as /proc/self/io counts them */
    uint64_t peak_bytes;
} measurement;

typedef measurement (*job_fn)(const void *argument);

_Noreturn void die(const char *format, ...) LDR_PRINTF(1);
double now(void);

/* Runs the job in this process, or in a child, and adds its reads and its peak memory. */
measurement measure(job_fn job, const void *argument);
measurement measure_apart(job_fn job, const void *argument);
void evict_file(const char *path);

/* The limit: a threaded pread of a file, and nothing else. */
typedef struct plain_read {
    const char *path;
    size_t threads, chunk_bytes;
    bool direct;
    bool discard; /* each thread reuses one buffer, in place of filling fresh huge pages */
} plain_read;

measurement run_plain_read(const void *argument);

/* A job of the library's, timed from the options to the result. */
typedef struct library_job {
    const char *action; /* open, plan, summary, load or export */
    const char *model;
    const char *const *options; /* KEY=VALUE, up to a NULL; "out" is an export's folder */
} library_job;

measurement run_library_job(const void *argument);

/* Copies from pinned host memory to GPU 0, which it names on stderr. */
measurement run_pinned_upload(const void *unused);

/* Judges loads to GPU 0 of a model with one weights file. False if a target is missed. */
bool run_suite(const char *model, int pairs);

#endif
