/* What is in use on each GPU, over all processes of a simulation. An allocation is a file named
 * "gpu-PHYSICAL-BYTES-RANDOM" with a lock on it. The kernel drops a lock with the last copy of its
 * descriptor, also when a process is killed, which is how a real driver counts references. */
#include "tests/gpu/simulator/simulator.hpp"

#include <cinttypes>
#include <climits>
#include <cstring>
#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

/* Fresh memory is not zero. Filling all of a large model would only cost time. */
constexpr uint64_t POISONED_BYTES = 4 << 20;

namespace {
struct Ledger {
    DIR *folder = opendir(driver().folder.c_str());
    Ledger() {
        REQUIRE(folder, "cannot open %s: %s", driver().folder.c_str(), strerror(errno));
        while (flock(dirfd(folder), LOCK_EX) != 0 && errno == EINTR) {
        }
    }
    Ledger(const Ledger &) = delete;
    ~Ledger() {
        flock(dirfd(folder), LOCK_UN);
        closedir(folder);
    }
};
} // namespace

static bool parse_name(const char *name, int *physical, uint64_t *bytes) {
    return sscanf(name, "gpu-%d-%" SCNu64 "-", physical, bytes) == 2;
}

static uint64_t room_on(const Ledger &ledger, int physical) {
    uint64_t room = driver().cards[physical].capacity;
    while (const dirent *entry = readdir(ledger.folder)) {
        int holder = 0;
        uint64_t bytes = 0;
        if (!parse_name(entry->d_name, &holder, &bytes) || holder != physical)
            continue;
        int file = openat(dirfd(ledger.folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (flock(file, LOCK_EX | LOCK_NB) == 0)
            unlinkat(dirfd(ledger.folder), entry->d_name, 0);
        else
            room -= std::min(room, bytes);
        close(file);
    }
    return room;
}

uint64_t free_bytes_of(int physical) {
    return room_on(Ledger(), physical);
}

static bool map_backing(Allocation &allocation) {
    int flags = allocation.exportable ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *backing = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE, flags,
                         allocation.exportable ? allocation.descriptor : -1, 0);
    if (backing == MAP_FAILED)
        return false;
    allocation.backing = (char *)backing;
    madvise(backing, allocation.bytes, MADV_DONTFORK);
    madvise(backing, allocation.bytes, MADV_HUGEPAGE);
    return true;
}

std::shared_ptr<Allocation> allocate_on(int physical, uint64_t bytes, bool exportable) {
    auto allocation = std::make_shared<Allocation>();
    allocation->physical = physical;
    allocation->bytes = (bytes + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
    allocation->exportable = exportable;
    Ledger ledger;
    if (allocation->bytes > room_on(ledger, physical))
        return nullptr;
    std::string path = driver().folder + "/gpu-" + std::to_string(physical) + "-" +
                       std::to_string(allocation->bytes) + "-XXXXXX";
    allocation->descriptor = mkostemp(&path[0], O_CLOEXEC);
    if (allocation->descriptor < 0 || flock(allocation->descriptor, LOCK_SH) != 0 ||
        (exportable && ftruncate(allocation->descriptor, (off_t)allocation->bytes) != 0) ||
        !map_backing(*allocation))
        return nullptr;
    memset(allocation->backing, 0xA5, std::min(bytes, POISONED_BYTES));
    return allocation;
}

std::shared_ptr<Allocation> allocation_behind(int descriptor) {
    char path[PATH_MAX] = "";
    std::string link = "/proc/self/fd/" + std::to_string(descriptor);
    auto allocation = std::make_shared<Allocation>();
    const char *name = readlink(link.c_str(), path, sizeof path - 1) > 0 ? strrchr(path, '/') : "";
    if (!name || !*name || !parse_name(name + 1, &allocation->physical, &allocation->bytes))
        return nullptr;
    allocation->exportable = true;
    allocation->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    return map_backing(*allocation) ? allocation : nullptr;
}

Allocation::~Allocation() {
    if (backing)
        munmap(backing, bytes);
    if (descriptor >= 0)
        close(descriptor);
}
