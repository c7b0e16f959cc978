#include "host/load/dispatch.h"

#include "host/base/checked.h"
#include "host/load/threads.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <uv.h>

enum {
    /* From the page cache, a chunk should still be in the core's cache when it is transformed. From
     * storage, reads should be large, and many at once. */
    CACHED_WINDOW = 1 << 20,
    /* Less of a file than this is read through the page cache without asking. */
    MIN_PROBED_BYTES = 8 << 20,
    PROBES = 15,
    /* After this many reads in a row that slept, storage is the limit whatever the probe said. */
    STALLS_TO_DEEPEN = 3,
    MAX_BATCH = 32,
    /* A request over the network may bring this part more than is wanted, to save further ones. */
    SKIPPED_PART = 32,
    /* The least that is added to a request to fill it up. */
    LAST_WINDOW = 256 << 10
};
#define STALL_SECONDS 0.001

typedef struct planned_source {
    const ldr_source *source;
    bool cold;
} planned_source;

/* Consecutive chunks for one thread. */
typedef struct batch {
    ldr_chunk chunks[MAX_BATCH];
    size_t count, done;
    uint64_t bytes, skipped; /* in its chunks, and between them */
    bool direct;
} batch;

typedef struct dispatcher {
    ldr_pipeline *pipeline;
    ldr_run_targets *run;
    ldr_progress *progress;
    LDR_LIST(planned_source) sources; /* in the schedule's order */
    uint64_t bytes;                   /* about how many there are to read */
    atomic_uint_fast64_t bytes_done;
    const ldr_source **files; /* those of `sources` */
    ldr_checks checks;
    bool ordered;     /* see ldr_checks_are_ordered */
    atomic_bool deep; /* reads wait for storage */

    uv_mutex_t lock; /* for all below */
    ldr_schedule schedule;
    size_t source_at;
    uint64_t scheduled_bytes;
    size_t free_slots[LDR_MAX_THREADS + LDR_SPARE_SLOTS], taken, returned; /* a queue */
    ldr_profile profile;                                                   /* summed over threads */
    size_t threads;
    ldr_status status;
    ldr_error *error;
} dispatcher;

/* Probes offsets spread over the bytes that the transfers read. They vary from run to run, because
 * a probe may bring its own page in. */
static bool is_cold(const ldr_transfer *transfers, size_t count, uint64_t bytes) {
    uint64_t offsets[PROBES], step = bytes / PROBES, position = uv_hrtime() % step;
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t span = ldr_source_span(&transfers[i].copy);
        for (; position < span && found < PROBES; position += step)
            offsets[found++] = transfers[i].source_offset + position;
        position -= span;
    }
    return ldr_source_is_cold(transfers->source, offsets, found);
}

static bool plan_sources(dispatcher *self) {
    const ldr_transfer *transfers = self->schedule.transfers;
    for (size_t first = 0, end = 0; first < self->schedule.count; first = end) {
        planned_source planned = {transfers[first].source, false};
        uint64_t bytes = 0;
        for (; end < self->schedule.count && transfers[end].source == planned.source; end++)
            bytes += ldr_source_span(&transfers[end].copy);
        planned.cold = bytes >= MIN_PROBED_BYTES && is_cold(transfers + first, end - first, bytes);
        if (!LDR_PUSH(&self->sources, planned))
            return false;
        self->bytes += bytes;
        if (planned.cold || self->pipeline->options.io == LDR_IO_DIRECT)
            atomic_store(&self->deep, true);
    }
    return true;
}

/* For a schedule that has only checks. */
static bool plan_checked_sources(dispatcher *self) {
    const ldr_check *checks = self->checks.items;
    for (size_t i = 0; i < self->checks.count; i++) {
        self->bytes += checks[i].length;
        if ((i == 0 || checks[i].source != checks[i - 1].source) &&
            !LDR_PUSH(&self->sources, (planned_source){checks[i].source, false}))
            return false;
    }
    return true;
}

static uint64_t window(dispatcher *self) {
    if (self->pipeline->options.chunk_bytes)
        return self->pipeline->options.chunk_bytes;
    bool large = atomic_load(&self->deep) || self->run->uploader;
    return large ? self->schedule.capacity : LDR_MIN(CACHED_WINDOW, self->schedule.capacity);
}

static uint64_t next_window(dispatcher *self) {
    const ldr_schedule *schedule = &self->schedule;
    uint64_t usual = window(self);
    if (usual != CACHED_WINDOW || schedule->first == schedule->count)
        return usual;
    const ldr_transfer *leading = &schedule->transfers[schedule->first];
    uint64_t in_place = ldr_in_place_window(self->run, leading);
    uint64_t wanted = in_place ? in_place : usual, rest = ldr_source_span(&leading->copy);
    /* A chunk that ends with its tensor lets a batch end there. */
    return rest >= CACHED_WINDOW / 16 ? LDR_MIN(wanted, rest) : wanted;
}

static bool reads_directly(dispatcher *self, const ldr_chunk *chunk) {
    ldr_io_mode io = self->pipeline->options.io;
    while (self->sources.items[self->source_at].source != chunk->source)
        self->source_at++;
    if (chunk->source->is_spool)
        return false;
    if (io != LDR_IO_AUTO)
        return io == LDR_IO_DIRECT && ldr_source_is_file(chunk->source);
    /* Of a sparse chunk, another rank or band wants the rest, and the page cache keeps that. */
    return self->sources.items[self->source_at].cold && ldr_is_dense(chunk->wanted, chunk->length);
}

/* Keeps the first failure. */
static void stop(dispatcher *self, ldr_status status, const ldr_error *error) {
    uv_mutex_lock(&self->lock);
    if (self->status == LDR_OK && self->error)
        *self->error = *error;
    if (self->status == LDR_OK)
        self->status = status;
    atomic_store(&self->run->stopped, true);
    uv_mutex_unlock(&self->lock);
}

/* On the host a thread keeps its slot, which stays in its cache. With uploads it takes the slot
 * that has been out of use longest. */
static void change_slot(dispatcher *self, ldr_worker *worker) {
    const ldr_pipeline *pipeline = self->pipeline;
    if (worker->buffer && !self->run->uploader)
        return;
    if (worker->buffer)
        self->free_slots[self->returned++ % pipeline->slot_count] = worker->slot;
    worker->slot = self->free_slots[self->taken++ % pipeline->slot_count];
    worker->buffer = ldr_slot_at(pipeline, worker->slot);
}

static size_t threads_wanted(dispatcher *self) {
    const ldr_pipeline *pipeline = self->pipeline;
    size_t most = pipeline->slot_count - (self->run->uploader ? LDR_SPARE_SLOTS : 0);
    if (pipeline->options.threads)
        most = LDR_MIN(most, (size_t)pipeline->options.threads);
    else if (!atomic_load(&self->deep))
        most = LDR_MIN(most, pipeline->cores);
    return LDR_MIN(most, self->sources.count + self->bytes / window(self));
}

/* Over the network a batch is one request, and each request first waits. So a thread takes its
 * share of all that is not yet read, up to a gap that is not worth reading through. It takes no
 * more, because the longest request ends the load. Gives the next chunk's window, or 0. */
static uint64_t request_goes_on(dispatcher *self, batch *taken) {
    const ldr_chunk *last = &taken->chunks[taken->count - 1];
    uint64_t next = ldr_schedule_peek(&self->schedule, last->source),
             end = last->offset + last->length;
    uint64_t left = self->bytes - LDR_MIN(atomic_load(&self->bytes_done), self->bytes);
    if (next < end || next - end > last->source->request_cost)
        return 0;
    taken->skipped += next - end;
    uint64_t share = left / threads_wanted(self);
    if (self->ordered || taken->count == MAX_BATCH || taken->bytes > share ||
        taken->skipped > taken->bytes / SKIPPED_PART)
        return 0;
    return LDR_MIN(next_window(self), LDR_MAX(share - taken->bytes, LAST_WINDOW));
}

/* Threads that fill the same pages wait for each other's page faults. So from the page cache, a
 * thread takes the rest of a tensor, as long as the others have enough left and need not wait for
 * it to hash its chunks. */
static bool takes_more(dispatcher *self, const batch *taken) {
    uint64_t left = self->bytes - LDR_MIN(self->scheduled_bytes, self->bytes);
    return !atomic_load(&self->deep) && !self->run->uploader && !self->ordered &&
           taken->count < MAX_BATCH && self->schedule.first < self->schedule.admitted &&
           taken->count * window(self) * self->pipeline->cores < left;
}

static bool take_batch(dispatcher *self, batch *taken) {
    taken->count = taken->done = taken->bytes = taken->skipped = 0;
    for (uint64_t most = next_window(self); most > 0;) {
        ldr_chunk *chunk = &taken->chunks[taken->count];
        if (!ldr_schedule_next(&self->schedule, most, chunk))
            return false;
        if (!chunk->source)
            break;
        self->scheduled_bytes += chunk->length;
        taken->direct = reads_directly(self, chunk);
        chunk->prefetch = self->schedule.banded && self->sources.items[self->source_at].cold;
        taken->bytes += chunk->length;
        taken->count++;
        if (ldr_source_is_remote(taken->chunks->source))
            most = request_goes_on(self, taken);
        else
            most = takes_more(self, taken) ? next_window(self) : 0;
    }
    return true;
}

/* Leaves the batch empty once the schedule has no more. */
static ldr_status do_next_chunk(dispatcher *self, ldr_worker *worker, batch *taken,
                                ldr_error *error) {
    if (taken->done == taken->count) {
        uv_mutex_lock(&self->lock);
        bool scheduled = take_batch(self, taken);
        change_slot(self, worker);
        uv_mutex_unlock(&self->lock);
        if (!scheduled)
            return ldr_out_of_memory(error);
    }
    if (!taken->count)
        return LDR_OK;
    ldr_chunk *chunk = &taken->chunks[taken->done++];
    const ldr_chunk *last = &taken->chunks[taken->count - 1];
    worker->reader.until = last->offset + last->length;
    LDR_TRY(ldr_worker_do_chunk(worker, chunk, taken->direct, error));
    atomic_fetch_add(&self->bytes_done, chunk->length);
    return LDR_OK;
}

typedef struct stall_count {
    double read_seconds;
    long sleeps;
    int in_a_row;
} stall_count;

/* A network or FUSE mount may be slow although the probe found nothing cold. */
static bool keeps_stalling(stall_count *stalls, const ldr_worker *worker) {
    double read_seconds = worker->profile.seconds[LDR_PHASE_READ];
    struct rusage usage;
    bool stalled = read_seconds - stalls->read_seconds > STALL_SECONDS &&
                   getrusage(RUSAGE_THREAD, &usage) == 0 && usage.ru_nvcsw > stalls->sleeps;
    *stalls = (stall_count){read_seconds, stalled ? usage.ru_nvcsw : stalls->sleeps,
                            stalled ? stalls->in_a_row + 1 : 0};
    return stalls->in_a_row >= STALLS_TO_DEEPEN;
}

static void retire(dispatcher *self, ldr_worker *worker) {
    struct timespec used = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    worker->profile.processor_time = (double)used.tv_sec + (double)used.tv_nsec / 1e9;
    if (atomic_load(&self->deep))
        worker->profile.storage_seconds = worker->profile.seconds[LDR_PHASE_READ];
    uv_mutex_lock(&self->lock);
    ldr_profile_add(&self->profile, &worker->profile, 1);
    self->threads++;
    uv_mutex_unlock(&self->lock);
    ldr_worker_release(worker);
}

static bool goes_on(void *run, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return !atomic_load(&((ldr_run_targets *)run)->stopped);
}

static void work(void *context, ldr_threads *threads) {
    dispatcher *self = context;
    ldr_progress until_stopped = {.report = goes_on, .context = self->run};
    ldr_worker worker = {.run = self->run, .reader.progress = &until_stopped};
    batch taken = {0};
    stall_count stalls = {0};
    ldr_error error;
    do {
        ldr_status status = do_next_chunk(self, &worker, &taken, &error);
        if (status != LDR_OK)
            stop(self, status, &error);
        if (!atomic_load(&self->deep) && keeps_stalling(&stalls, &worker)) {
            atomic_store(&self->deep, true);
            ldr_threads_wake(threads);
        }
    } while (taken.count && !atomic_load(&self->run->stopped));
    for (size_t i = 0; i < MAX_BATCH; i++)
        ldr_chunk_free(&taken.chunks[i]);
    retire(self, &worker);
}

static size_t watch(void *context) {
    dispatcher *self = context;
    ldr_error error;
    if (atomic_load(&self->run->stopped))
        return 0;
    uint64_t written = atomic_exchange(&self->run->written, 0);
    ldr_status status = ldr_progress_add(self->progress, written, &error);
    if (status == LDR_OK)
        return threads_wanted(self);
    stop(self, status, &error);
    return 0;
}

static ldr_status run_threads(dispatcher *self, ldr_error *error) {
    ldr_pipeline *pipeline = self->pipeline;
    for (size_t slot = 0; slot < pipeline->slot_count; slot++)
        self->free_slots[slot] = slot;
    if (uv_mutex_init(&self->lock) != 0)
        return ldr_out_of_memory(error);
    uint64_t start = uv_hrtime();
    ldr_status status = LDR_OK;
    if (uv_sem_init(&self->run->free_cores, (unsigned)pipeline->cores) == 0) {
        status = ldr_threads_run(&(ldr_threads_job){work, watch, self}, error);
        uv_sem_destroy(&self->run->free_cores);
    } else {
        status = ldr_out_of_memory(error);
    }
    uv_mutex_destroy(&self->lock);
    if (self->threads)
        ldr_profile_add(&pipeline->profile, &self->profile, self->threads);
    pipeline->profile.processor_limit += ldr_seconds_since(start) * (double)pipeline->cores;
    return status != LDR_OK ? status : self->status;
}

static bool start_schedule(dispatcher *self, ldr_transfers *transfers) {
    const ldr_pipeline *pipeline = self->pipeline;
    uint64_t capacity = pipeline->slot_bytes - 2 * (size_t)LDR_DIRECT_ALIGNMENT;
    if (pipeline->options.chunk_bytes)
        capacity = LDR_MIN(capacity, 2 * pipeline->options.chunk_bytes + LDR_MIN_CHUNK_CAPACITY);
    if (!ldr_schedule_start(&self->schedule, transfers, capacity) ||
        !ldr_checker_claim(pipeline->checker, transfers, &self->checks))
        return false;
    ldr_schedule_add_checks(&self->schedule, &self->checks);
    self->schedule.banded = pipeline->band_depth > 0;
    self->ordered = ldr_checks_are_ordered(&self->checks);
    return transfers->count ? plan_sources(self) : plan_checked_sources(self);
}

static ldr_status prepare_files(dispatcher *self, ldr_error *error) {
    size_t count = self->sources.count;
    self->files = calloc(count + 1, sizeof(ldr_source *));
    if (!self->files)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++)
        self->files[i] = self->sources.items[i].source;
    LDR_TRY(ldr_sources_prepare(self->files, count, self->progress, error));
    for (size_t i = 0; i < count; i++)
        if (ldr_source_is_remote(self->files[i]))
            atomic_store(&self->deep, true);
    return LDR_OK;
}

/* A file that changed explains a wrong checksum, so that is asked first. */
static ldr_status dispatch(dispatcher *self, ldr_transfers *transfers, ldr_error *error) {
    self->run->checker = self->pipeline->checker;
    uint64_t start = uv_hrtime();
    if (!start_schedule(self, transfers))
        return ldr_out_of_memory(error);
    ldr_pipeline_add_time(self->pipeline, LDR_PHASE_COMPILE, ldr_seconds_since(start));
    LDR_TRY(prepare_files(self, error));
    if (self->sources.count)
        LDR_TRY(run_threads(self, error));
    LDR_TRY(ldr_sources_check_unchanged(self->files, self->sources.count, self->progress, error));
    return ldr_checker_settle(self->pipeline->checker, error);
}

static void release(dispatcher *self) {
    free(self->files);
    free(self->sources.items);
    free(self->checks.items);
}

ldr_status ldr_dispatch(ldr_pipeline *pipeline, ldr_transfers *transfers, ldr_run_targets *run,
                        ldr_progress *progress, ldr_error *error) {
    dispatcher self = {.pipeline = pipeline, .run = run, .progress = progress, .error = error};
    ldr_status status = dispatch(&self, transfers, error);
    release(&self);
    return status;
}

ldr_status ldr_dispatch_last_checks(ldr_pipeline *pipeline, ldr_progress *progress,
                                    ldr_error *error) {
    dispatcher self = {.pipeline = pipeline,
                       .run = calloc(1, sizeof *self.run),
                       .progress = progress,
                       .error = error};
    ldr_status status = self.run && ldr_checker_claim_rest(pipeline->checker, &self.checks)
                            ? dispatch(&self, &(ldr_transfers){0}, error)
                            : ldr_out_of_memory(error);
    free(self.run);
    release(&self);
    return status;
}
