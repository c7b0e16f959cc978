#include "host/device/host_limits.h"

#include "host/base/checked.h"
#include "host/base/error.h"
#include "host/base/text.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysinfo.h>

enum { LINE_BYTES = 2 * PATH_MAX };

typedef struct cgroup_version {
    const char *filesystem;
    const char *controller; /* as /proc/self/cgroup lists it */
    /* Past the second limit a process is not killed, but stalled until it gives memory back. */
    const char *limits[2], *usage;
    const char *cache[2]; /* keys of memory.stat; neither counts shared memory */
} cgroup_version;

static const cgroup_version versions[] = {
    {"cgroup2",
     "",
     {"memory.max", "memory.high"},
     "memory.current",
     {"active_file ", "inactive_file "}},
    {"cgroup",
     "memory",
     {"memory.limit_in_bytes"},
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return NULL;
    return fopen(path, "re");
}

/* The number after `key` on the first line that starts with it. False for "max" too. */
static bool read_number(const char *folder, const char *name, const char *key, uint64_t *number) {
    FILE *file = open_in(folder, name);
    if (!file)
        return false;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        if (!ldr_starts_with(line, key))
            continue;
        const char *digits = line + strlen(key);
        digits += strspn(digits, " ");
        found = isdigit((unsigned char)*digits);
        if (found)
            *number = strtoull(digits, NULL, 10);
    }
    fclose(file);
    return found;
}

static bool lists(char *commas, const char *word) {
    for (const char *item; (item = strsep(&commas, ","));)
        if (ldr_equal(item, word))
            return true;
    return false;
}

/* This process's path in that hierarchy, from lines such as "4:memory:/a/b" and "0::/a/b". */
static bool find_group(const char *root, const cgroup_version *version, char group[PATH_MAX]) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return false;
    char line[LINE_BYTES];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        found = rest && lists(controllers, version->controller) &&
                snprintf(group, PATH_MAX, "%s", strsep(&rest, "\n")) < PATH_MAX;
    }
    fclose(file);
    return found;
}

static uint64_t room_in_group(const char *folder, const cgroup_version *version) {
    uint64_t limit = UINT64_MAX, used = 0, stated = 0;
    for (size_t i = 0; i < LDR_COUNT(version->limits) && version->limits[i]; i++)
        if (read_number(folder, version->limits[i], "", &stated))
            limit = LDR_MIN(limit, stated);
    if (limit == UINT64_MAX)
        return UINT64_MAX;
    read_number(folder, version->usage, "", &used);
    for (size_t i = 0; i < LDR_COUNT(version->cache); i++) {
        uint64_t cached = 0;
        read_number(folder, "memory.stat", version->cache[i], &cached);
        used -= LDR_MIN(used, cached);
    }
    return limit - LDR_MIN(limit, used);
}

/* The least room in the group at `below` and in each of its parents, up to the mount point. */
static uint64_t room_in_parents(const char *root, const char *mount, const char *below,
                                const cgroup_version *version) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s%s", root, mount, below) >= (int)sizeof folder)
        return UINT64_MAX;
    char *relative = folder + strlen(root) + strlen(mount);
    uint64_t least = UINT64_MAX;
    for (char *end = relative + strlen(relative); end; end = strrchr(relative, '/')) {
        *end = '\0';
        uint64_t room = room_in_group(folder, version);
        least = LDR_MIN(least, room);
    }
    return least;
}

/* A container often mounts only its own group, so that `top` is a prefix of the group's path. */
static const char *path_below(const char *top, const char *group) {
    if (ldr_equal(top, "/"))
        return group;
    const char *below = ldr_starts_with(group, top) ? group + strlen(top) : NULL;
    return below && (*below == '/' || *below == '\0') ? below : NULL;
}

/* A line of mountinfo is "ID PARENT DEVICE TOP MOUNT OPTIONS... - FILESYSTEM SOURCE OPTIONS". */
static uint64_t room_in_mount(const char *root, char *line, const char *group,
                              const cgroup_version *version) {
    char *tail = strstr(line, " - ");
    if (!tail)
        return UINT64_MAX;
    *tail = '\0';
    tail += strlen(" - ");
    for (int skipped = 0; skipped < 3; skipped++)
        strsep(&line, " ");
    const char *top = strsep(&line, " "), *mount = strsep(&line, " ");
    const char *filesystem = strsep(&tail, " ");
    strsep(&tail, " ");
    if (!mount || !ldr_equal(filesystem, version->filesystem) ||
        (*version->controller && !lists(strsep(&tail, "\n"), version->controller)))
        return UINT64_MAX;
    const char *below = path_below(top, group);
    return below ? room_in_parents(root, mount, below, version) : UINT64_MAX;
}

static uint64_t room_in_hierarchy(const char *root, const cgroup_version *version) {
    char group[PATH_MAX], line[LINE_BYTES];
    FILE *mounts = find_group(root, version, group) ? open_in(root, "proc/self/mountinfo") : NULL;
    if (!mounts)
        return UINT64_MAX;
    uint64_t least = UINT64_MAX;
    while (fgets(line, sizeof line, mounts)) {
        uint64_t room = room_in_mount(root, line, group, version);
        least = LDR_MIN(least, room);
    }
    fclose(mounts);
    return least;
}

static ldr_host_limits machine_limits(const char *root) {
    uint64_t available_kib = 0, swap_kib = 0;
    if (read_number(root, "proc/meminfo", "MemAvailable:", &available_kib)) {
        read_number(root, "proc/meminfo", "SwapFree:", &swap_kib);
        return (ldr_host_limits){available_kib * LDR_KIB, swap_kib * LDR_KIB};
    }
    /* Without /proc the page cache cannot be told from memory in use, so refuse nothing that the
     * machine could hold. */
    struct sysinfo machine = {0};
    sysinfo(&machine);
    return (ldr_host_limits){(uint64_t)machine.totalram * machine.mem_unit,
                             (uint64_t)machine.freeswap * machine.mem_unit};
}

ldr_host_limits ldr_host_limits_under(const char *root) {
    ldr_host_limits limits = machine_limits(root);
    for (size_t i = 0; i < LDR_COUNT(versions); i++) {
        uint64_t room = room_in_hierarchy(root, &versions[i]);
        limits.free_bytes = LDR_MIN(limits.free_bytes, room);
    }
    return limits;
}
