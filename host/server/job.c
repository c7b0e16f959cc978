#include "host/server/job.h"

static void run(void *context) {
    job *self = context;
    self->work(self->context);
    uv_async_send(&self->finished);
}

static void on_closed(uv_handle_t *handle) {
    job *self = handle->data;
    self->running = self->stalled = false;
    self->done(self->context);
}

static void on_finished(uv_async_t *handle) {
    job *self = handle->data;
    if (self->has_thread)
        uv_thread_join(&self->thread);
    uv_close((uv_handle_t *)handle, on_closed);
}

void job_start(job *self, uv_loop_t *loop, job_fn work, job_fn done, void *context) {
    *self = (job){.running = true, .work = work, .done = done, .context = context};
    job_note_progress(self);
    /* This cannot fail: a loop opens its wake-up descriptor when it is made. */
    uv_async_init(loop, &self->finished, on_finished);
    self->finished.data = self;
    self->has_thread = uv_thread_create(&self->thread, run, self) == 0;
    /* Stalling the loop is better than never freeing a model or never answering. */
    if (!self->has_thread)
        run(self);
}

void job_note_progress(job *self) {
    self->progressed_at = uv_hrtime();
}

bool job_check(job *self, unsigned seconds) {
    bool before = self->stalled;
    uint64_t progressed_at = self->progressed_at;
    self->stalled = self->running && (uv_hrtime() - progressed_at) / 1000000000 >= seconds;
    return self->stalled && !before;
}
