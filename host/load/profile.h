/* Where a load's time goes. */
#ifndef LDR_LOAD_PROFILE_H
#define LDR_LOAD_PROFILE_H

#include <jansson.h>
#include <stdint.h>
#include <uv.h>

typedef enum ldr_phase {
    LDR_PHASE_OPEN,
    LDR_PHASE_PLAN,
    LDR_PHASE_ALLOCATE,
    LDR_PHASE_COMPILE,
    LDR_PHASE_READ,
    LDR_PHASE_PAGE_FAULTS,
    LDR_PHASE_TRANSFORM,
    LDR_PHASE_UPLOAD,
    LDR_PHASE_COUNT
} ldr_phase;

/* Stages from reading on overlap, so the seconds of each are its mean over the threads. They then
 * add up to about the time that passed. */
typedef struct ldr_profile {
    double seconds[LDR_PHASE_COUNT];
    uint64_t bytes[LDR_PHASE_COUNT];
    uint64_t direct_bytes;  /* of those read */
    double processor_time;  /* seconds that the threads spent running, summed */
    double processor_limit; /* the most that the cores could have given them */
    double storage_seconds; /* of the read stage's, those in runs that waited for storage */
    size_t threads;
} ldr_profile;

/* `start` is a reading of uv_hrtime. */
static inline double ldr_seconds_since(uint64_t start) {
    return (double)(uv_hrtime() - start) / 1e9;
}

/* Adds one of a run's `threads` threads to the totals. */
void ldr_profile_add(ldr_profile *total, const ldr_profile *thread, size_t threads);
/* NULL when memory runs out. */
json_t *ldr_profile_json(const ldr_profile *profile);

#endif
