/* Makes the C library fail on demand. Preload libfaults.so and set FAULTS to words such as
 * "failing_read=3 short_reads=1", or link the faults_linked objects and set these fields. Each is
 * off at 0. Counts start at 1, and the reads that count are preads of files under the current
 * folder, which spares the plugins. */
#ifndef TESTS_FAULTS_FAULTS_H
#define TESTS_FAULTS_FAULTS_H

#include <stdatomic.h>

typedef struct fault_settings {
    atomic_long failing_read;       /* this read gives EIO */
    atomic_long shrinking_read;     /* before this read, its file is cut off at its offset */
    atomic_long interrupting_read;  /* at this read, the process gets SIGINT */
    atomic_long read_microseconds;  /* every read takes this much longer */
    atomic_long short_reads;        /* reads give EINTR or half of their bytes, in turn */
    atomic_long refuse_direct_open; /* opening with O_DIRECT gives EINVAL */
    atomic_long refuse_direct_read; /* reading with it does */
    atomic_long failing_allocation; /* this malloc, calloc, realloc, mmap or new thread fails */
    atomic_long disk_bytes;         /* writes to files give ENOSPC past this many bytes in all */

    /* These wait for as long as a file named "hold" exists, on files with "hung" in their paths. */
    atomic_long hanging_open;  /* this open of such a file, and all later ones */
    atomic_long hanging_bytes; /* reads of at least this size */

    /* What has happened so far. A preloaded library also writes FAULT_NOTICE to stderr when it
     * injects a counted fault. */
    atomic_long reads, allocations, written_bytes, live_allocations, injected;
} fault_settings;

#define FAULT_NOTICE "[fault injected]"

extern fault_settings faults;

#endif
