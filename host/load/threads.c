#include "host/load/threads.h"

#include "host/base/checked.h"
#include "host/base/loop.h"

#include <signal.h>
#include <stdatomic.h>
#include <uv.h>

enum { WATCH_MILLISECONDS = 50, STACK_BYTES = 1 << 20 };

struct ldr_threads {
    const ldr_threads_job *job;
    uv_loop_t loop;
    uv_async_t wake;
    uv_timer_t timer;
    size_t started;
    atomic_size_t ended;
    int failure; /* why the last thread could not start */
    uv_thread_t threads[LDR_MAX_THREADS];
};

void ldr_threads_wake(ldr_threads *readers) {
    uv_async_send(&readers->wake);
}

static void reader_main(void *argument) {
    ldr_threads *readers = argument;
    readers->job->work(readers->job->context, readers);
    atomic_fetch_add(&readers->ended, 1);
    ldr_threads_wake(readers);
}

/* Threads inherit the mask, so the embedding program's handlers never run on them. */
static void start_threads(ldr_threads *readers, size_t wanted) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS};
    const uv_thread_options_t options = {UV_THREAD_HAS_STACK_SIZE, STACK_BYTES};
    sigset_t blocked, earlier;
    sigfillset(&blocked);
    for (size_t i = 0; i < LDR_COUNT(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &earlier);
    while (readers->started < wanted && !readers->failure) {
        uv_thread_t *next = &readers->threads[readers->started];
        readers->failure = uv_thread_create_ex(next, &options, reader_main, readers);
        readers->started += !readers->failure;
    }
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
}

static void watch(ldr_threads *readers) {
    if (uv_is_closing((uv_handle_t *)&readers->wake))
        return;
    size_t wanted = readers->job->watch(readers->job->context);
    if (wanted > readers->started && !atomic_load(&readers->ended))
        start_threads(readers, LDR_MIN(wanted, LDR_MAX_THREADS));
    if (atomic_load(&readers->ended) < readers->started)
        return;
    /* First the threads: the last of them may still be inside uv_async_send. */
    for (size_t i = 0; i < readers->started; i++)
        uv_thread_join(&readers->threads[i]);
    uv_close((uv_handle_t *)&readers->wake, NULL);
    uv_close((uv_handle_t *)&readers->timer, NULL);
}

static void on_wake(uv_async_t *wake) {
    watch(wake->loop->data);
}

static void on_timer(uv_timer_t *timer) {
    watch(timer->loop->data);
}

ldr_status ldr_threads_run(const ldr_threads_job *job, ldr_error *error) {
    ldr_threads readers = {.job = job};
    int failure = ldr_loop_start(&readers.loop);
    if (failure)
        return ldr_loop_failure(failure, error);
    readers.loop.data = &readers;
    failure = uv_async_init(&readers.loop, &readers.wake, on_wake);
    if (!failure) {
        uv_timer_init(&readers.loop, &readers.timer);
        uv_timer_start(&readers.timer, on_timer, 0, WATCH_MILLISECONDS);
        uv_run(&readers.loop, UV_RUN_DEFAULT);
        failure = readers.started ? 0 : readers.failure;
    }
    uv_loop_close(&readers.loop);
    return failure ? ldr_loop_failure(failure, error) : LDR_OK;
}
