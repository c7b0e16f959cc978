#include "host/storage/stamp.h"

#include "host/storage/path.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <xxhash.h>

enum { STATE_DIGITS = 16 };
#define SECOND INT64_C(1000000000)
#define CLOCK_TICK (SECOND / 50) /* the kernel dates files by a clock with steps of up to 10 ms */

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* Like opening, and unlike stat, this asks a network file system and not its cache. */
static uint64_t state_of(const char *path, struct statx *facts) {
    int flags = AT_STATX_FORCE_SYNC, failure = 0;
    *facts = (struct statx){0};
    if (statx(AT_FDCWD, path, flags, STATX_BASIC_STATS, facts) != 0) {
        failure = errno;
        statx(AT_FDCWD, path, flags | AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, facts);
    }
    const uint64_t state[] = {(uint64_t)failure,        facts->stx_dev_major,
                              facts->stx_dev_minor,     facts->stx_ino,
                              facts->stx_size,          (uint64_t)facts->stx_mtime.tv_sec,
                              facts->stx_mtime.tv_nsec, (uint64_t)facts->stx_ctime.tv_sec,
                              facts->stx_ctime.tv_nsec};
    errno = failure;
    return XXH3_64bits(state, sizeof state);
}

/* A second change within one step of the file system's clock would leave the same times. */
static bool changed_just_now(const ldr_stamp *stamp, struct statx_timestamp changed) {
    int64_t step = changed.tv_nsec ? CLOCK_TICK : 2 * SECOND;
    if (changed.tv_sec < 0 || changed.tv_sec >= INT64_MAX / SECOND)
        return false;
    int64_t changed_ns = changed.tv_sec * SECOND + changed.tv_nsec;
    return changed_ns > stamp->started_ns - step && changed_ns < now_ns() + step;
}

void ldr_stamp_start(ldr_stamp *stamp) {
    stamp->sure = true;
    stamp->started_ns = now_ns();
}

static bool add_line(ldr_stamp *stamp, const char *path) {
    struct statx facts;
    uint64_t state = state_of(path, &facts);
    if ((errno != 0 && errno != ENOENT && errno != ENOTDIR) ||
        changed_just_now(stamp, facts.stx_ctime))
        return false;
    const char *kept = ldr_arena_string(&stamp->arena, path);
    char digits[STATE_DIGITS + sizeof " "];
    snprintf(digits, sizeof digits, "%016" PRIx64 " ", state);
    return kept && ldr_map_put(&stamp->seen, kept, 0, kept) &&
           ldr_characters_add(&stamp->text, digits, strlen(digits)) &&
           ldr_characters_add(&stamp->text, path, strlen(path)) &&
           ldr_characters_add(&stamp->text, "\n", 1);
}

void ldr_stamp_add(ldr_stamp *stamp, const char *path) {
    if (stamp && stamp->sure && !ldr_map_get(&stamp->seen, path, 0))
        stamp->sure = !ldr_is_url(path) && !strchr(path, '\n') && add_line(stamp, path);
}

const char *ldr_stamp_text(const ldr_stamp *stamp) {
    return stamp->sure ? stamp->text.items : NULL;
}

void ldr_stamp_free(ldr_stamp *stamp) {
    free(stamp->text.items);
    ldr_map_free(&stamp->seen);
    ldr_arena_free(&stamp->arena);
}

bool ldr_stamp_holds(const char *stamp) {
    if (!stamp || !*stamp)
        return false;
    while (*stamp) {
        char *rest, path[PATH_MAX];
        struct statx facts;
        uint64_t state = strtoull(stamp, &rest, 16);
        size_t length = strcspn(rest, "\n");
        if (*rest != ' ' || !rest[length] || length > sizeof path)
            return false;
        memcpy(path, rest + 1, length - 1);
        path[length - 1] = '\0';
        if (state_of(path, &facts) != state)
            return false;
        stamp = rest + length + 1;
    }
    return true;
}
