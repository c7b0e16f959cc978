/* Work that may block, on a thread of its own, so that the loop never waits and a long load never
 * holds up a short request as it would in a pool. */
#ifndef LDR_SERVER_JOB_H
#define LDR_SERVER_JOB_H

#include <stdbool.h>
#include <uv.h>

typedef void (*job_fn)(void *context);

typedef struct job {
    uv_async_t finished;
    uv_thread_t thread;
    bool has_thread;
    bool running; /* from job_start until `done` is called */
    job_fn work, done;
    void *context;
} job;

/* Runs `work`, and later `done` on the loop, which may free the job or start it again. */
void job_start(job *self, uv_loop_t *loop, job_fn work, job_fn done, void *context);

#endif
