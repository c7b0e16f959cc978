/* Both pread and pread64 are defined here, so the headers must not rename one to the other. */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE

#include "tests/faults/faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define ALIAS_OF(name) EXPORTED __attribute__((alias(#name)))
/* Any other model of thread-local storage may allocate. */
#define THREAD_FLAG __thread __attribute__((tls_model("initial-exec"))) volatile bool

/* The function that this library hides. */
#define REAL(name)                               \
    ({                                           \
        static void *_Atomic found;              \
        if (!found)                              \
            found = dlsym(RTLD_NEXT, #name);     \
        (__typeof__(name) *)atomic_load(&found); \
    })

fault_settings faults;
static bool preloaded;

static long setting(const char *words, const char *key) {
    const char *found = strstr(words, key);
    return found ? strtol(found + strlen(key), NULL, 10) : 0;
}

__attribute__((constructor)) static void read_settings(void) {
    const char *words = getenv("FAULTS");
    if (!words)
        return;
    preloaded = true;
    faults.allocations = 0;
#define READ_SETTING(name) faults.name = setting(words, #name "=")
    READ_SETTING(failing_read);
    READ_SETTING(shrinking_read);
    READ_SETTING(interrupting_read);
    READ_SETTING(read_microseconds);
    READ_SETTING(short_reads);
    READ_SETTING(refuse_direct_open);
    READ_SETTING(refuse_direct_read);
    READ_SETTING(failing_allocation);
    READ_SETTING(disk_bytes);
    READ_SETTING(hanging_open);
    READ_SETTING(hanging_bytes);
}

static bool inject(bool due) {
    if (due && !faults.injected++ && preloaded)
        REAL(write)(STDERR_FILENO, FAULT_NOTICE "\n", sizeof FAULT_NOTICE);
    return due;
}

static int fail_with(int number) {
    errno = number;
    return -1;
}

/* Gives the file's path if it lies under the current folder. */
static bool is_below_here(int descriptor, char path[PATH_MAX]) {
    char link[32], here[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    return getcwd(here, sizeof here) && strncmp(path, here, strlen(here)) == 0;
}

static void hang(void) {
    while (access("hold", F_OK) == 0)
        usleep(10000);
}

EXPORTED ssize_t pread(int descriptor, void *buffer, size_t size, off_t offset) {
    char path[PATH_MAX];
    long number = is_below_here(descriptor, path) ? ++faults.reads : -1;
    if (faults.hanging_bytes && (long)size >= faults.hanging_bytes && strstr(path, "hung"))
        hang();
    if (faults.read_microseconds)
        usleep((useconds_t)faults.read_microseconds);
    if (inject(number == faults.failing_read))
        return fail_with(EIO);
    if (inject(number == faults.shrinking_read) && truncate(path, offset) != 0)
        abort();
    if (inject(number == faults.interrupting_read))
        kill(getpid(), SIGINT);
    if (inject(faults.refuse_direct_read && (fcntl(descriptor, F_GETFL) & O_DIRECT)))
        return fail_with(EINVAL);
    if (faults.short_reads && number % 2 > 0)
        return fail_with(EINTR);
    return REAL(pread)(descriptor, buffer, faults.short_reads ? size - size / 2 : size, offset);
}
ALIAS_OF(pread) ssize_t pread64(int, void *, size_t, off64_t);

static int open_in(int folder, const char *path, int flags, va_list arguments) {
    mode_t mode =
        (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    static atomic_long hung_opens;
    if (faults.hanging_open && strstr(path, "hung") && ++hung_opens >= faults.hanging_open)
        hang();
    if (inject(faults.refuse_direct_open && (flags & O_DIRECT)))
        return fail_with(EINVAL);
    return REAL(openat)(folder, path, flags, mode);
}

EXPORTED int openat(int folder, const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int descriptor = open_in(folder, path, flags, arguments);
    va_end(arguments);
    return descriptor;
}
ALIAS_OF(openat) int openat64(int, const char *, int, ...);

EXPORTED int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int descriptor = open_in(AT_FDCWD, path, flags, arguments);
    va_end(arguments);
    return descriptor;
}
ALIAS_OF(open) int open64(const char *, int, ...);

/* Cuts *size to the room that is left, as a full disk does. False if there is none. */
static bool find_room(int descriptor, size_t *size) {
    struct stat file;
    if (!faults.disk_bytes || descriptor <= STDERR_FILENO || fstat(descriptor, &file) != 0 ||
        !S_ISREG(file.st_mode))
        return true;
    long room = faults.disk_bytes - atomic_fetch_add(&faults.written_bytes, (long)*size);
    if (room > 0 && (size_t)room < *size)
        *size = (size_t)room;
    return !inject(room <= 0);
}

EXPORTED ssize_t write(int descriptor, const void *bytes, size_t size) {
    return find_room(descriptor, &size) ? REAL(write)(descriptor, bytes, size) : fail_with(ENOSPC);
}

EXPORTED ssize_t pwrite(int descriptor, const void *bytes, size_t size, off_t offset) {
    return find_room(descriptor, &size) ? REAL(pwrite)(descriptor, bytes, size, offset)
                                        : fail_with(ENOSPC);
}
ALIAS_OF(pwrite) ssize_t pwrite64(int, const void *, size_t, off64_t);

static THREAD_FLAG sparing;

/* AddressSanitizer calls this on each new thread, and aborts if the allocation inside it fails. */
EXPORTED int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes) {
    sparing = true;
    int failure = REAL(pthread_getattr_np)(thread, attributes);
    sparing = false;
    return failure;
}

/* libuv aborts if it cannot grow a loop's table of descriptors, and gives its callers no way to
 * prevent that. Its few bytes are therefore never refused. */
static bool allocation_fails(const void *caller) {
    Dl_info place;
    if (sparing || ++faults.allocations != faults.failing_allocation)
        return false;
    if (dladdr(caller, &place) && strstr(place.dli_fname, "libuv")) {
        faults.failing_allocation++;
        return false;
    }
    inject(true);
    errno = ENOMEM;
    return true;
}
#define ALLOCATION_FAILS allocation_fails(__builtin_return_address(0))

static void *counted(void *memory) {
    faults.live_allocations += memory != NULL;
    return memory;
}

EXPORTED void *malloc(size_t size) {
    return ALLOCATION_FAILS ? NULL : counted(REAL(malloc)(size));
}

EXPORTED void *calloc(size_t count, size_t size) {
    return ALLOCATION_FAILS ? NULL : counted(REAL(calloc)(count, size));
}

EXPORTED void *realloc(void *memory, size_t size) {
    if (ALLOCATION_FAILS)
        return NULL;
    return memory ? REAL(realloc)(memory, size) : counted(REAL(realloc)(NULL, size));
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return ALLOCATION_FAILS ? NULL : counted(REAL(aligned_alloc)(alignment, size));
}

EXPORTED int posix_memalign(void **memory, size_t alignment, size_t size) {
    int failure = ALLOCATION_FAILS ? ENOMEM : REAL(posix_memalign)(memory, alignment, size);
    faults.live_allocations += !failure;
    return failure;
}

EXPORTED void free(void *memory) {
    /* dlsym frees a message that an earlier failure left, and may do so while it looks for free. */
    static THREAD_FLAG looking;
    if (!memory || looking)
        return;
    looking = true;
    void (*real_free)(void *) = REAL(free);
    looking = false;
    faults.live_allocations--;
    real_free(memory);
}

EXPORTED void *mmap(void *address, size_t size, int protection, int flags, int descriptor,
                    off_t offset) {
    return ALLOCATION_FAILS ? MAP_FAILED
                            : REAL(mmap)(address, size, protection, flags, descriptor, offset);
}
ALIAS_OF(mmap) void *mmap64(void *, size_t, int, int, int, off64_t);

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                            void *(*start)(void *), void *argument) {
    return allocation_fails(NULL) ? EAGAIN
                                  : REAL(pthread_create)(thread, attributes, start, argument);
}
