/* The pipeline: reads each needed byte once, through a fixed staging ring, and transforms it into
 * its targets while other reads are in flight. */
#ifndef LDR_LOAD_PIPELINE_H
#define LDR_LOAD_PIPELINE_H

#include "host/base/progress.h"
#include "host/load/checker.h"
#include "host/load/profile.h"

/* Is shown the parts of a target's copies, from any thread, in place of their being run. */
typedef struct ldr_inspector {
    void (*inspect)(struct ldr_inspector *inspector, const ldr_copy *part);
} ldr_inspector;

typedef struct ldr_target {
    void *data;
    uint64_t bytes;
    int device;
    bool overflowed;          /* set by a run if a finite value became infinite */
    bool shared;              /* it lies in a shareable block of the library's */
    ldr_inspector *inspector; /* for a target on the host that has no data; else NULL */
} ldr_target;

/* Keeps its ring and its GPU resources from one run to the next. For one thread at a time. */
typedef struct ldr_pipeline ldr_pipeline;

typedef struct ldr_pipeline_options {
    ldr_io_mode io;
    int threads;          /* 0 for automatic */
    uint64_t ring_bytes;  /* a cap, for callers with buffers of their own; 0 for the default */
    size_t chunk_bytes;   /* 0 for automatic; tests force small chunks */
    size_t operand_bytes; /* a GPU's space for operands; 0 for the default, as outside tests */
    size_t scale_bytes;   /* of one wave of scales; likewise */
    const ldr_warnings *warnings; /* may be NULL */
    ldr_checksum_mode checksums;
    ldr_mismatch_handler on_mismatch; /* may be empty */
} ldr_pipeline_options;

ldr_status ldr_pipeline_new(const ldr_pipeline_options *options, ldr_pipeline **pipeline,
                            ldr_error *error);
/* Runs the transfers, which it may reorder and rewrite, and checks their sources' digests. Progress
 * counts bytes written to targets. When it returns, for whatever reason, nothing touches the
 * targets any more. */
ldr_status ldr_pipeline_run(ldr_pipeline *pipeline, ldr_transfers *transfers, ldr_target *targets,
                            size_t target_count, ldr_progress *progress, ldr_error *error);
/* Around runs that take tensors band by band. Between the two, a run skips the columns that other
 * bands will read, and leaves unfinished checksums to the next; so what was read is known to be
 * right only at the end. They may nest. */
void ldr_pipeline_begin_bands(ldr_pipeline *pipeline);
ldr_status ldr_pipeline_end_bands(ldr_pipeline *pipeline, ldr_progress *progress, ldr_error *error);
/* Lets bands keep remote tensors on disk there; see spool.h. */
void ldr_pipeline_spool_in(ldr_pipeline *pipeline, const char *place);
/* Has all digests of a source checked, even those that no transfer touches. */
ldr_status ldr_pipeline_check_whole(ldr_pipeline *pipeline, const ldr_source *source,
                                    ldr_error *error);

/* For the profile: time that the caller spent on a stage outside the runs. */
void ldr_pipeline_add_time(ldr_pipeline *pipeline, ldr_phase phase, double seconds);

/* Totals over all runs so far. */
ldr_check_totals ldr_pipeline_checked(const ldr_pipeline *pipeline);
uint64_t ldr_pipeline_bytes_read(const ldr_pipeline *pipeline);
/* "seconds" and "bytes" under each stage's name; the read "mode", the "threads", and a sentence
 * that names the "bottleneck". NULL without memory. */
json_t *ldr_pipeline_profile(const ldr_pipeline *pipeline);
void ldr_pipeline_free(ldr_pipeline *pipeline);

#endif
