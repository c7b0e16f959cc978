/* What a worker does with one chunk: reads it, and writes it to its targets. */
#ifndef LDR_LOAD_WORKER_H
#define LDR_LOAD_WORKER_H

#include "host/device/upload.h"
#include "host/load/checker.h"
#include "host/load/pages.h"
#include "host/load/profile.h"
#include "host/load/schedule.h"
#include "host/storage/direct.h"
#include "host/storage/network.h"

/* What the workers of one run share. */
typedef struct ldr_run_targets {
    const ldr_target *targets;
    atomic_bool *overflowed; /* for each target */
    ldr_uploader *uploader;  /* NULL if every target is in host memory */
    ldr_checker *checker;
    uv_sem_t free_cores; /* for transforms */
    ldr_pages pages;
    atomic_uint_fast64_t written; /* bytes that progress has yet to count */
    atomic_bool stopped;
} ldr_run_targets;

/* Start it zeroed but for `run`. */
typedef struct ldr_worker {
    ldr_run_targets *run;
    ldr_chunk *chunk; /* the one that it is doing */
    size_t slot;
    char *buffer; /* the slot's memory: the schedule's capacity and two direct blocks */
    ldr_direct direct;
    ldr_reader reader;
    LDR_LIST(ldr_upload) uploads;
    ldr_profile profile;
    uint64_t clock; /* when the last stage ended, in nanoseconds */
} ldr_worker;

/* For a scheduled transfer that can be read straight into its target, the bytes up to the end of
 * the target's huge page: one thread then zeroes the page and fills it while it is cached.
 * Otherwise 0. */
uint64_t ldr_in_place_window(const ldr_run_targets *run, const ldr_transfer *transfer);
/* It rewrites the chunk's pieces. */
ldr_status ldr_worker_do_chunk(ldr_worker *worker, ldr_chunk *chunk, bool direct, ldr_error *error);
void ldr_worker_release(ldr_worker *worker);

#endif
