/* Work that may block, on a thread of its own, so that the loop never waits and a long load never
 * holds up a short request as it would in a pool. */
#ifndef LDR_SERVER_JOB_H
#define LDR_SERVER_JOB_H

#include <stdatomic.h>
#include <stdbool.h>
#include <uv.h>

typedef void (*job_fn)(void *context);

typedef struct job {
    uv_async_t finished;
    uv_thread_t thread;
    bool has_thread;
    bool running;                   /* from job_start until `done` is called */
    bool stalled;                   /* as job_check last found */
    _Atomic uint64_t progressed_at; /* by uv_hrtime */
    job_fn work, done;
    void *context;
} job;

/* Runs `work`, and later `done` on the loop, which may free the job or start it again. */
void job_start(job *self, uv_loop_t *loop, job_fn work, job_fn done, void *context);

/* A read from storage that hangs cannot be interrupted. All that can be done is to stop waiting for
 * its job: one that has shown no progress for `seconds` is stalled. True if it has just become so.
 */
bool job_check(job *self, unsigned seconds);
/* For the job's thread. */
void job_note_progress(job *self);

#endif
