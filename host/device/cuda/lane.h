/* A lane is one stream with staging memory of its own. The stream's order alone keeps an upload
 * from overwriting staging that an earlier kernel still reads. */
#ifndef LDR_DEVICE_CUDA_LANE_H
#define LDR_DEVICE_CUDA_LANE_H

#include "host/base/list.h"
#include "host/device/cuda/driver.h"
#include "host/device/upload.h"

/* Bytes of a slot: `height` runs of `width`, which start `pitch` apart. */
typedef struct ldr_region {
    size_t start, width, height, pitch;
} ldr_region;

typedef struct ldr_lane {
    const ldr_gpu *gpu;
    CUstream stream;
    CUdeviceptr sources; /* as large as a slot */
    CUdeviceptr overflow_flags;
    LDR_LIST(ldr_region) regions; /* scratch */
} ldr_lane;

/* Queues those of the uploads that are for the lane's GPU, whose context is current. For one thread
 * at a time. */
ldr_status ldr_lane_queue(ldr_lane *lane, const char *slot, const ldr_upload *uploads, size_t count,
                          ldr_error *error);

#endif
