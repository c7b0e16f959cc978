#include "host/api/model.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

typedef struct background_load {
    ldr_plan *plan;
    ldr_progress_fn progress;
    ldr_done_fn done;
    void *context;
} background_load;

static void *run_load(void *argument) {
    background_load load = *(background_load *)argument;
    free(argument);
    ldr_weights *weights;
    ldr_error error;
    ldr_status status = ldr_load(load.plan, load.progress, load.context, &weights, &error);
    ldr_plan_free(load.plan);
    load.done(load.context, weights, status == LDR_OK ? NULL : &error);
    return NULL;
}

/* Signals stay with the program's own threads. */
static int start_detached(background_load *load) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run_load, load);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failure)
        pthread_detach(thread);
    return failure;
}

ldr_status ldr_load_async(const ldr_plan *plan, ldr_progress_fn progress, ldr_done_fn done,
                          void *context, ldr_error *error) {
    if (!done)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "ldr_load_async needs a function to call when done");
    background_load *load = malloc(sizeof *load);
    if (!load)
        return ldr_out_of_memory(error);
    *load = (background_load){(ldr_plan *)plan, progress, done, context};
    atomic_fetch_add(&load->plan->references, 1);
    int failure = start_detached(load);
    if (!failure)
        return LDR_OK;
    ldr_plan_free(load->plan);
    free(load);
    return ldr_fail(error, LDR_ERROR_MEMORY, "cannot start a thread: %s", ldr_errno_text(failure));
}
