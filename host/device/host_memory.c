/* Blocks of host memory. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/device/backend.h"
#include "host/device/host_limits.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Below this, asking the kernel what is free costs more than the block. */
#define CHECKED_BYTES (16 * LDR_MIB)
#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW)
#define COPY_ON_WRITE (MAP_PRIVATE | MAP_NORESERVE)

static ldr_status system_failure(const char *action, ldr_error *error) {
    return ldr_fail(error, errno == ENOMEM ? LDR_ERROR_MEMORY : LDR_ERROR_IO, "cannot %s: %s",
                    action, ldr_errno_text(errno));
}

static uint64_t mapped_size(uint64_t bytes) {
    return ldr_round_up(bytes,
                        bytes < LDR_HUGE_PAGE ? (uint64_t)sysconf(_SC_PAGESIZE) : LDR_HUGE_PAGE);
}

void *ldr_host_map(uint64_t bytes, int protection) {
    uint64_t slack = bytes < LDR_HUGE_PAGE ? 0 : LDR_HUGE_PAGE;
    char *start = mmap(NULL, bytes + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (slack == 0)
        return start;
    uint64_t head = ldr_round_up((uintptr_t)start, LDR_HUGE_PAGE) - (uintptr_t)start;
    if (head > 0)
        munmap(start, head);
    munmap(start + head + bytes, slack - head);
    return start + head;
}

static bool map_file_over(const ldr_block *block, int descriptor, int flags) {
    return mmap(block->data, block->handle->mapped_bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED,
                descriptor, 0) != MAP_FAILED;
}

static ldr_status back_with_memfd(ldr_block *block, ldr_error *error) {
    struct ldr_block_handle *handle = block->handle;
    /* A memfd counts as a file, and growing one past this limit raises SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < handle->mapped_bytes)
        return ldr_fail(error, LDR_ERROR_MEMORY,
                        "cannot share %s of host memory under a file size limit of %s; raise "
                        "`ulimit -f`",
                        ldr_size_text(block->bytes).text, ldr_size_text(limit.rlim_cur).text);
    handle->descriptor = memfd_create("loader-weights", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (handle->descriptor < 0 || ftruncate(handle->descriptor, (off_t)handle->mapped_bytes) != 0 ||
        !map_file_over(block, handle->descriptor, MAP_SHARED))
        return system_failure("create shared host memory", error);
    /* A child's copy of this writable mapping would keep the memory from being sealed. */
    madvise(block->data, handle->mapped_bytes, MADV_DONTFORK);
    return LDR_OK;
}

/* The kernel grants more than it has, and kills the process when the pages are touched. */
static ldr_status check_room(uint64_t bytes, ldr_error *error) {
    if (bytes < CHECKED_BYTES)
        return LDR_OK;
    ldr_host_limits limits = ldr_host_limits_under("");
    if (bytes > limits.free_bytes + limits.free_swap_bytes)
        return ldr_device_full(LDR_HOST, bytes, limits.free_bytes, error);
    return LDR_OK;
}

static ldr_status reserve(ldr_block *block, int protection, ldr_error *error) {
    block->handle->mapped_bytes = mapped_size(block->bytes);
    block->data = ldr_host_map(block->handle->mapped_bytes, protection);
    if (block->data)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MEMORY,
                    "out of host memory: the system refused to map %s, and %s is free now. Check "
                    "`ulimit -v` and vm.overcommit_memory",
                    ldr_size_text(block->bytes).text,
                    ldr_size_text(ldr_host_limits_under("").free_bytes).text);
}

ldr_status ldr_host_allocate(ldr_block *block, ldr_error *error) {
    bool shareable = block->handle->shareable;
    LDR_TRY(check_room(block->bytes, error));
    LDR_TRY(reserve(block, shareable ? PROT_NONE : PROT_READ | PROT_WRITE, error));
    ldr_status status = shareable ? back_with_memfd(block, error) : LDR_OK;
    if (status == LDR_OK)
        madvise(block->data, block->handle->mapped_bytes, MADV_HUGEPAGE);
    else
        ldr_host_free(block);
    return status;
}

ldr_status ldr_host_seal(ldr_block *block, ldr_error *error) {
    /* The kernel seals only once no writable shared mapping is left. */
    int descriptor = block->handle->descriptor;
    if (!map_file_over(block, descriptor, COPY_ON_WRITE) ||
        fcntl(descriptor, F_ADD_SEALS, SEALS | F_SEAL_SEAL) != 0)
        return system_failure("seal shared host memory", error);
    return LDR_OK;
}

ldr_status ldr_host_share(const ldr_block *block, int *descriptor, ldr_error *error) {
    *descriptor = fcntl(block->handle->descriptor, F_DUPFD_CLOEXEC, 0);
    return *descriptor < 0 ? system_failure("share host memory", error) : LDR_OK;
}

ldr_status ldr_host_attach(ldr_block *block, int descriptor, ldr_error *error) {
    struct stat file;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(descriptor, &file) != 0)
        return ldr_fail(error, LDR_ERROR_IO,
                        "the shared host memory is not sealed, so it could change or shrink");
    if ((uint64_t)file.st_size < block->bytes)
        return ldr_fail(error, LDR_ERROR_IO, "the shared host memory holds %s, but %s is expected",
                        ldr_size_text((uint64_t)file.st_size).text,
                        ldr_size_text(block->bytes).text);
    LDR_TRY(reserve(block, PROT_NONE, error));
    if (map_file_over(block, descriptor, COPY_ON_WRITE))
        return LDR_OK;
    ldr_status status = system_failure("map shared host memory", error);
    ldr_host_free(block);
    return status;
}

void ldr_host_free(ldr_block *block) {
    munmap(block->data, block->handle->mapped_bytes);
    if (block->handle->descriptor >= 0)
        close(block->handle->descriptor);
}
