#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/load/threads.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool read_text(const char *folder, const char *name, char *text, size_t size) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    ssize_t length = read(descriptor, text, size - 1);
    close(descriptor);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static size_t within_quota(size_t cores, const char *quota_text, const char *period_text) {
    long long quota = strtoll(quota_text, NULL, 10), period = strtoll(period_text, NULL, 10);
    if (quota <= 0 || period <= 0)
        return cores;
    return LDR_MIN(cores, ldr_divide_up((uint64_t)quota, (uint64_t)period));
}

/* In version 2 of control groups, this process's group and each above it may set a quota. */
static size_t within_group_quotas(size_t cores) {
    static const char top[] = "/sys/fs/cgroup";
    char groups[PATH_MAX], folder[PATH_MAX + sizeof top], quota[64];
    const char *own =
        read_text("/proc/self", "cgroup", groups, sizeof groups) ? strstr(groups, "0::/") : NULL;
    own = own ? own + strlen("0::") : "";
    snprintf(folder, sizeof folder, "%s%.*s", top, (int)strcspn(own, "\n"), own);
    for (; ldr_starts_with(folder, top); *strrchr(folder, '/') = '\0')
        if (read_text(folder, "cpu.max", quota, sizeof quota))
            cores = within_quota(cores, quota, quota + strcspn(quota, " "));
    return cores;
}

size_t ldr_usable_cores(void) {
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    size_t cores = within_group_quotas((size_t)LDR_MAX(count, 1));
    char quota[64], period[64];
    if (read_text("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", quota, sizeof quota) &&
        read_text("/sys/fs/cgroup/cpu", "cpu.cfs_period_us", period, sizeof period))
        cores = within_quota(cores, quota, period);
    return cores;
}
