#include "host/base/loop.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* libuv aborts if it comes to close descriptor 0, 1 or 2, as it would in a daemon that has closed
 * its standard streams, or if it cannot open its first pipe. So the low numbers are held while the
 * loop starts, and room for its descriptors is tried first. */
int ldr_loop_start(uv_loop_t *loop) {
    enum { LOOP_DESCRIPTORS = 6 };
    int held[STDERR_FILENO + 1 + LOOP_DESCRIPTORS], count = 0, spare = 0, failure = 0;
    while (spare < LOOP_DESCRIPTORS && !failure) {
        held[count] = open("/", O_PATH | O_CLOEXEC);
        if (held[count] < 0)
            failure = -errno;
        else
            spare += held[count++] > STDERR_FILENO;
    }
    while (count && held[count - 1] > STDERR_FILENO)
        close(held[--count]);
    if (!failure)
        failure = uv_loop_init(loop);
    while (count)
        close(held[--count]);
    return failure;
}

ldr_status ldr_loop_failure(int failure, ldr_error *error) {
    bool memory = failure == UV_ENOMEM || failure == UV_EAGAIN;
    return ldr_fail(error, memory ? LDR_ERROR_MEMORY : LDR_ERROR_IO,
                    "cannot start reading: %s. Check this process's limits on memory, threads and "
                    "open files (ulimit -a)",
                    ldr_errno_text(-failure));
}
