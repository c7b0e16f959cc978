#include "host/storage/direct.h"

#include "host/base/checked.h"
#include "host/storage/handle.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

bool ldr_source_is_file(const ldr_source *source) {
    return ldr_source_descriptor(source) >= 0;
}

/* mincore tells the truth only to those who own the file or may write it. */
static bool may_ask_mincore(int descriptor) {
    struct stat facts;
    return (fstat(descriptor, &facts) == 0 && facts.st_uid == geteuid()) ||
           access(ldr_descriptor_path_of(descriptor).text, W_OK) == 0;
}

/* The mapping is never touched, so a file that shrinks raises no SIGBUS. */
static bool absent_by_mincore(int descriptor, uint64_t offset) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    unsigned char resident = 1;
    void *mapped = mmap(NULL, 1, PROT_NONE, MAP_SHARED, descriptor, (off_t)(offset / page * page));
    if (mapped == MAP_FAILED)
        return false;
    mincore(mapped, 1, &resident);
    munmap(mapped, 1);
    return !(resident & 1);
}

/* Second choice, since it starts to bring the page in. */
static bool absent_by_reading(int descriptor, uint64_t offset) {
    char byte;
    struct iovec one = {&byte, 1};
    return preadv2(descriptor, &one, 1, (off_t)offset, RWF_NOWAIT) < 0 && errno == EAGAIN;
}

bool ldr_source_is_cold(const ldr_source *source, const uint64_t *offsets, size_t count) {
    int descriptor = ldr_source_descriptor(source);
    if (!ldr_source_is_file(source))
        return false;
    bool (*absent)(int, uint64_t) =
        may_ask_mincore(descriptor) ? absent_by_mincore : absent_by_reading;
    size_t cold = 0;
    for (size_t i = 0; i < count; i++)
        cold += absent(descriptor, offsets[i]);
    return cold * 2 > count;
}

void ldr_source_prefetch(const ldr_source *source, uint64_t offset, uint64_t length) {
    /* The kernel cuts each request to the device's read-ahead, which may be this small. */
    const uint64_t step = 128 * LDR_KIB;
    for (uint64_t done = 0; ldr_source_is_file(source) && done < length; done += step)
        posix_fadvise(ldr_source_descriptor(source), (off_t)(offset + done),
                      (off_t)LDR_MIN(step, length - done), POSIX_FADV_WILLNEED);
}

void ldr_direct_close(ldr_direct *direct) {
    if (direct->source && direct->descriptor >= 0)
        close(direct->descriptor);
    *direct = (ldr_direct){0};
}

ldr_status ldr_direct_read(ldr_direct *direct, const ldr_source *source, uint64_t offset,
                           size_t length, char *buffer, uint64_t *bytes_read, ldr_error *error) {
    *bytes_read = 0;
    if (direct->source != source) {
        ldr_direct_close(direct);
        /* Through the descriptor, so that it is the file that was checked and parsed. */
        ldr_descriptor_path path = ldr_descriptor_path_of(ldr_source_descriptor(source));
        *direct = (ldr_direct){source, open(path.text, O_RDONLY | O_CLOEXEC | O_DIRECT)};
    }
    if (direct->descriptor < 0)
        return LDR_OK;
    uint64_t start = offset - offset % LDR_DIRECT_ALIGNMENT, needed = offset + length - start;
    uint64_t whole = ldr_round_up(needed, LDR_DIRECT_ALIGNMENT);
    int failure = ldr_read_fully(direct->descriptor, start, buffer, needed, whole);
    if (failure == EINVAL || failure == EOPNOTSUPP || failure == EFAULT) {
        close(direct->descriptor);
        direct->descriptor = -1;
        return LDR_OK;
    }
    if (failure)
        return ldr_read_failure(source, offset, failure, error);
    *bytes_read = LDR_MIN(whole, source->size - start);
    return LDR_OK;
}
