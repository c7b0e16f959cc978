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
    MAX_BATCH = 32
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
    bool direct;
} batch;

typedef struct stream {
    ldr_pipeline_state *state;
    ldr_run_targets *written_to;
    ldr_progress *progress;
    LDR_LIST(planned_source) sources; /* in the schedule's order */
    uint64_t bytes;                   /* about how many there are to read */
    atomic_bool deep;                 /* reads wait for storage */

    uv_mutex_t lock; /* for all below */
    ldr_schedule schedule;
    size_t source_at;
    uint64_t scheduled_bytes;
    size_t free_slots[LDR_MAX_THREADS + LDR_SPARE_SLOTS], taken, returned; /* a queue */
    ldr_profile profile;                                                   /* summed over threads */
    size_t threads;
    ldr_status status;
    ldr_error *error;
} stream;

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

static bool plan_sources(stream *run) {
    const ldr_transfer *transfers = run->schedule.transfers;
    for (size_t first = 0, end = 0; first < run->schedule.count; first = end) {
        planned_source planned = {transfers[first].source, false};
        uint64_t bytes = 0;
        for (; end < run->schedule.count && transfers[end].source == planned.source; end++)
            bytes += ldr_source_span(&transfers[end].copy);
        planned.cold = bytes >= MIN_PROBED_BYTES && is_cold(transfers + first, end - first, bytes);
        if (!LDR_PUSH(&run->sources, planned))
            return false;
        run->bytes += bytes;
        if (planned.cold || run->state->options.io == LDR_IO_DIRECT)
            atomic_store(&run->deep, true);
    }
    return true;
}

static uint64_t window(stream *run) {
    if (run->state->options.chunk_bytes)
        return run->state->options.chunk_bytes;
    bool large = atomic_load(&run->deep) || run->written_to->uploader;
    return large ? run->schedule.capacity : LDR_MIN(CACHED_WINDOW, run->schedule.capacity);
}

static uint64_t next_window(stream *run) {
    const ldr_schedule *schedule = &run->schedule;
    uint64_t usual = window(run);
    if (usual != CACHED_WINDOW || schedule->first == schedule->count)
        return usual;
    const ldr_transfer *leading = &schedule->transfers[schedule->first];
    uint64_t in_place = ldr_in_place_window(run->written_to, leading);
    uint64_t wanted = in_place ? in_place : usual, rest = ldr_source_span(&leading->copy);
    /* A chunk that ends with its tensor lets a batch end there. */
    return rest >= CACHED_WINDOW / 16 ? LDR_MIN(wanted, rest) : wanted;
}

static bool reads_directly(stream *run, const ldr_chunk *chunk) {
    ldr_io_mode io = run->state->options.io;
    while (run->sources.items[run->source_at].source != chunk->source)
        run->source_at++;
    if (io != LDR_IO_AUTO)
        return io == LDR_IO_DIRECT && ldr_source_is_file(chunk->source);
    /* Of a sparse chunk, another rank or band wants the rest, and the page cache keeps that. */
    return run->sources.items[run->source_at].cold && chunk->wanted * 4 > chunk->length * 3;
}

/* Keeps the first failure. */
static void stop(stream *run, ldr_status status, const ldr_error *error) {
    uv_mutex_lock(&run->lock);
    if (run->status == LDR_OK && run->error)
        *run->error = *error;
    if (run->status == LDR_OK)
        run->status = status;
    atomic_store(&run->written_to->stopped, true);
    uv_mutex_unlock(&run->lock);
}

/* On the host a thread keeps its slot, which stays in its cache. With uploads it takes the slot
 * that has been out of use longest. */
static void change_slot(stream *run, ldr_worker *worker) {
    const ldr_pipeline_state *state = run->state;
    if (worker->buffer && !run->written_to->uploader)
        return;
    if (worker->buffer)
        run->free_slots[run->returned++ % state->slot_count] = worker->slot;
    worker->slot = run->free_slots[run->taken++ % state->slot_count];
    worker->buffer = state->ring + worker->slot * state->slot_bytes;
}

/* Threads that fill the same pages wait for each other's page faults. So from the page cache, a
 * thread takes the rest of a tensor, as long as the others have enough left. */
static bool takes_more(stream *run, const batch *taken) {
    uint64_t left = run->bytes - LDR_MIN(run->scheduled_bytes, run->bytes);
    return !atomic_load(&run->deep) && !run->written_to->uploader && taken->count < MAX_BATCH &&
           run->schedule.first < run->schedule.admitted &&
           taken->count * window(run) * run->state->cores < left;
}

static bool take_batch(stream *run, batch *taken) {
    taken->count = taken->done = 0;
    do {
        ldr_chunk *chunk = &taken->chunks[taken->count];
        if (!ldr_schedule_next(&run->schedule, next_window(run), chunk))
            return false;
        if (!chunk->source)
            break;
        run->scheduled_bytes += chunk->length;
        taken->direct = reads_directly(run, chunk);
        taken->count++;
    } while (takes_more(run, taken));
    return true;
}

/* Leaves the batch empty once the schedule has no more. */
static ldr_status do_next_chunk(stream *run, ldr_worker *worker, batch *taken, ldr_error *error) {
    if (taken->done == taken->count) {
        uv_mutex_lock(&run->lock);
        bool scheduled = take_batch(run, taken);
        change_slot(run, worker);
        uv_mutex_unlock(&run->lock);
        if (!scheduled)
            return ldr_out_of_memory(error);
    }
    if (!taken->count)
        return LDR_OK;
    return ldr_worker_do_chunk(worker, &taken->chunks[taken->done++], taken->direct, error);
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

static void retire(stream *run, ldr_worker *worker) {
    struct timespec used = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    worker->profile.processor_time = (double)used.tv_sec + (double)used.tv_nsec / 1e9;
    if (atomic_load(&run->deep))
        worker->profile.storage_seconds = worker->profile.seconds[LDR_PHASE_READ];
    uv_mutex_lock(&run->lock);
    ldr_profile_add(&run->profile, &worker->profile, 1);
    run->threads++;
    uv_mutex_unlock(&run->lock);
    ldr_worker_release(worker);
}

static void work(void *context, ldr_threads *readers) {
    stream *run = context;
    ldr_worker worker = {.run = run->written_to};
    batch taken = {0};
    stall_count stalls = {0};
    ldr_error error;
    do {
        ldr_status status = do_next_chunk(run, &worker, &taken, &error);
        if (status != LDR_OK)
            stop(run, status, &error);
        if (!atomic_load(&run->deep) && keeps_stalling(&stalls, &worker)) {
            atomic_store(&run->deep, true);
            ldr_threads_wake(readers);
        }
    } while (taken.count && !atomic_load(&run->written_to->stopped));
    for (size_t i = 0; i < MAX_BATCH; i++)
        free(taken.chunks[i].pieces.items);
    retire(run, &worker);
}

static size_t threads_wanted(stream *run) {
    const ldr_pipeline_state *state = run->state;
    size_t most = state->slot_count - (run->written_to->uploader ? LDR_SPARE_SLOTS : 0);
    if (state->options.threads)
        most = LDR_MIN(most, (size_t)state->options.threads);
    else if (!atomic_load(&run->deep))
        most = LDR_MIN(most, state->cores);
    return LDR_MIN(most, run->sources.count + run->bytes / window(run));
}

static size_t watch(void *context) {
    stream *run = context;
    ldr_error error;
    if (atomic_load(&run->written_to->stopped))
        return 0;
    uint64_t written = atomic_exchange(&run->written_to->written, 0);
    ldr_status status = ldr_progress_add(run->progress, written, &error);
    if (status == LDR_OK)
        return threads_wanted(run);
    stop(run, status, &error);
    return 0;
}

static ldr_status run_threads(stream *run, ldr_error *error) {
    ldr_pipeline_state *state = run->state;
    for (size_t slot = 0; slot < state->slot_count; slot++)
        run->free_slots[slot] = slot;
    if (uv_mutex_init(&run->lock) != 0)
        return ldr_out_of_memory(error);
    uint64_t start = uv_hrtime();
    ldr_status status = ldr_threads_run(&(ldr_threads_job){work, watch, run}, error);
    uv_mutex_destroy(&run->lock);
    if (run->threads)
        ldr_profile_add(&state->profile, &run->profile, run->threads);
    state->profile.processor_limit += (double)(uv_hrtime() - start) / 1e9 * (double)state->cores;
    return status != LDR_OK ? status : run->status;
}

ldr_status ldr_dispatch(ldr_pipeline_state *state, ldr_transfers *transfers,
                        ldr_run_targets *written_to, ldr_progress *progress, ldr_error *error) {
    stream run = {.state = state, .written_to = written_to, .progress = progress, .error = error};
    uint64_t capacity = state->slot_bytes - 2 * (size_t)LDR_DIRECT_ALIGNMENT;
    if (state->options.chunk_bytes)
        capacity = LDR_MIN(capacity, 2 * state->options.chunk_bytes + LDR_MIN_CHUNK_CAPACITY);
    ldr_status status = LDR_OK;
    if (!ldr_schedule_start(&run.schedule, transfers, capacity) || !plan_sources(&run))
        status = ldr_out_of_memory(error);
    if (status == LDR_OK && transfers->count)
        status = run_threads(&run, error);
    for (size_t i = 0; status == LDR_OK && i < run.sources.count; i++)
        status = ldr_source_check_unchanged(run.sources.items[i].source, error);
    free(run.sources.items);
    return status;
}
