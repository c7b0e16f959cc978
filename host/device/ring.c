#include "host/device/ring.h"

#include "host/base/checked.h"
#include "host/device/backend.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

/* `idle_in` is 0 while no ring is kept, BUSY while a thread changes `idle`, and otherwise the
 * process that kept it. A forked child, which lacks the memory, therefore never takes it. */
enum { BUSY = -1 };
static _Atomic pid_t idle_in;
static ldr_ring idle;

static bool take_idle(ldr_ring *ring) {
    pid_t expected = getpid();
    if (!atomic_compare_exchange_strong(&idle_in, &expected, BUSY))
        return false;
    *ring = idle;
    idle_in = 0;
    return true;
}

static bool keep_idle(const ldr_ring *ring) {
    pid_t expected = 0;
    if (!atomic_compare_exchange_strong(&idle_in, &expected, BUSY))
        return false;
    idle = *ring;
    idle_in = getpid();
    return true;
}

static void unmap(const ldr_ring *ring) {
    if (ring->pinned_by != LDR_HOST)
        ldr_gpu_unpin(ring->pinned_by, ring->data);
    munmap(ring->data, ring->bytes);
}

ldr_status ldr_ring_take(size_t bytes, ldr_ring *ring, ldr_error *error) {
    if (take_idle(ring)) {
        if (ring->bytes >= bytes)
            return LDR_OK;
        unmap(ring);
    }
    *ring = (ldr_ring){ldr_host_map(bytes, PROT_READ | PROT_WRITE), bytes, LDR_HOST};
    if (!ring->data)
        return ldr_out_of_memory(error);
    /* Huge pages let a direct read be one request. A fork must not move pages under the disk or
     * the GPU. */
    madvise(ring->data, bytes, MADV_HUGEPAGE);
    madvise(ring->data, bytes, MADV_DONTFORK);
    return LDR_OK;
}

ldr_status ldr_ring_pin(ldr_ring *ring, int device, ldr_error *error) {
    if (ring->pinned_by == LDR_HOST) {
        LDR_TRY(ldr_gpu_pin(device, ring->data, ring->bytes, error));
        ring->pinned_by = device;
    }
    return LDR_OK;
}

void ldr_ring_give_back(ldr_ring *ring) {
    if (ring->data && (ring->pinned_by == LDR_HOST || !keep_idle(ring)))
        unmap(ring);
    ring->data = NULL;
}
