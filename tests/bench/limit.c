/* The fastest plain read that we know how to write. It shares no code with the library. */
#include "host/base/checked.h"
#include "tests/bench/bench.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, MOST_THREADS = 256 };

typedef struct reading {
    const plain_read *job;
    int descriptor;
    uint64_t size;
    char *memory;
    atomic_uint_fast64_t next;
} reading;

static char *fresh_huge_pages(uint64_t bytes) {
    char *memory =
        mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        die("out of memory");
    memory += -(uintptr_t)memory % HUGE_PAGE;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void *read_chunks(void *argument) {
    reading *shared = argument;
    size_t chunk = shared->job->chunk_bytes;
    char *own = shared->job->discard ? fresh_huge_pages(chunk) : NULL;
    for (uint64_t start; (start = atomic_fetch_add(&shared->next, chunk)) < shared->size;) {
        char *buffer = own ? own : shared->memory + start;
        for (size_t done = 0; done < LDR_MIN(chunk, shared->size - start);) {
            ssize_t count =
                pread(shared->descriptor, buffer + done, chunk - done, (off_t)(start + done));
            if (count <= 0)
                die("cannot read %s: %s", shared->job->path, strerror(errno));
            done += (size_t)count;
        }
    }
    return NULL;
}

measurement run_plain_read(const void *argument) {
    const plain_read *job = argument;
    double start = now();
    reading shared = {job, open(job->path, O_RDONLY | (job->direct ? O_DIRECT : 0)), 0, NULL, 0};
    struct stat file;
    if (shared.descriptor < 0 || fstat(shared.descriptor, &file) != 0)
        die("cannot open %s: %s", job->path, strerror(errno));
    shared.size = (uint64_t)file.st_size;
    if (!job->discard)
        shared.memory = fresh_huge_pages(ldr_round_up(shared.size, job->chunk_bytes));
    pthread_t threads[MOST_THREADS];
    size_t count = LDR_MIN(job->threads, MOST_THREADS);
    for (size_t i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, read_chunks, &shared) != 0)
            die("cannot start a thread");
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    return (measurement){.seconds = now() - start, .bytes = shared.size};
}
