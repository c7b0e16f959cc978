/* Reader threads, watched from a private libuv loop on the calling thread. They are the library's
 * own because libuv's pool is shared by the process, is sized once, and breaks a forked child. */
#ifndef LDR_LOAD_THREADS_H
#define LDR_LOAD_THREADS_H

#include "host/base/error.h"

enum { LDR_MAX_THREADS = 256 };

typedef struct ldr_threads ldr_threads;

typedef struct ldr_threads_job {
    /* The life of one thread, which has asynchronous signals blocked. */
    void (*work)(void *context, ldr_threads *readers);
    /* Runs on the calling thread: at the start, twenty times a second, and when woken. Gives the
     * number of threads that the job wants by now. */
    size_t (*watch)(void *context);
    void *context;
} ldr_threads_job;

/* Returns once every thread has ended. It makes do with fewer threads than are wanted, and fails
 * only if it can start none. */
ldr_status ldr_threads_run(const ldr_threads_job *job, ldr_error *error);
/* From a reader thread: has `watch` run soon. */
void ldr_threads_wake(ldr_threads *readers);

/* The cores that this process may really use, by its affinity and its control group's quota. */
size_t ldr_usable_cores(void);

#endif
