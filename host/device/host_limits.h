/* How much host memory this process can still take. */
#ifndef LDR_DEVICE_HOST_LIMITS_H
#define LDR_DEVICE_HOST_LIMITS_H

#include <stdint.h>

typedef struct ldr_host_limits {
    /* The least of the machine's available memory and the room in each enclosing cgroup. Page
     * cache counts as free, because the kernel drops it before it kills anything. */
    uint64_t free_bytes;
    uint64_t free_swap_bytes;
} ldr_host_limits;

/* Reads /proc and the cgroup mounts below `root`, which is "" outside tests. */
ldr_host_limits ldr_host_limits_under(const char *root);

#endif
