#include "host/load/profile.h"

#include "host/base/checked.h"

static const struct {
    const char *name, *as_bottleneck;
} phases[LDR_PHASE_COUNT] = {
    {"open", "opening: most time went to finding the files and reading their headers"},
    {"plan", "planning: most time went to measuring the devices and placing the tensors"},
    {"allocate", "allocating: most time went to getting memory"},
    {"compile", "compiling: most time went to turning the tensors into a list of copies"},
    {"read", "memory bandwidth: most time went to copying the files out of the page cache"},
    {"page_faults", "page faults: most time went to the kernel zeroing fresh host memory"},
    {"transform", "the processor: most time went to copying, transposing and casting"},
    {"upload", "the GPU: most time went to waiting for uploads and kernels"},
};

void ldr_profile_add(ldr_profile *total, const ldr_profile *thread, size_t threads) {
    for (int stage = 0; stage < LDR_PHASE_COUNT; stage++) {
        total->seconds[stage] += thread->seconds[stage] / (double)threads;
        total->bytes[stage] += thread->bytes[stage];
    }
    total->direct_bytes += thread->direct_bytes;
    total->processor_time += thread->processor_time;
    total->storage_seconds += thread->storage_seconds / (double)threads;
    total->threads = LDR_MAX(total->threads, threads);
}

static const char *mode(const ldr_profile *profile) {
    if (!profile->direct_bytes)
        return "buffered";
    return profile->direct_bytes == profile->bytes[LDR_PHASE_READ] ? "direct" : "mixed";
}

static const char *bottleneck(const ldr_profile *profile) {
    int longest = LDR_PHASE_READ;
    for (int stage = 0; stage < LDR_PHASE_COUNT; stage++)
        if (profile->seconds[stage] > profile->seconds[longest])
            longest = stage;
    if (longest != LDR_PHASE_READ || profile->storage_seconds * 2 <= profile->seconds[longest])
        return phases[longest].as_bottleneck;
    /* A reader that waits for a core looks like one that waits for storage. */
    if (profile->processor_time > 0.85 * profile->processor_limit)
        return "the processor: every core was busy, so reads waited for their turn";
    return "storage: most time went to waiting for reads";
}

json_t *ldr_profile_json(const ldr_profile *profile) {
    json_t *json = json_pack("{s:s, s:I, s:s}", "mode", mode(profile), "threads",
                             (json_int_t)profile->threads, "bottleneck", bottleneck(profile));
    for (int stage = 0; json && stage < LDR_PHASE_COUNT; stage++) {
        json_t *figures = json_pack("{s:f, s:I}", "seconds", profile->seconds[stage], "bytes",
                                    (json_int_t)profile->bytes[stage]);
        if (json_object_set_new(json, phases[stage].name, figures) != 0) {
            json_decref(json);
            return NULL;
        }
    }
    return json;
}
