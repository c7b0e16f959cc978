/* Names the GPUs, and times the first: a pinned upload, the uploader, and the kernel against a
 * device-to-device copy. With --list it only names them. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/device/cuda/driver.h"
#include "host/device/device.h"
#include "host/device/ring.h"
#include "host/device/upload.h"
#include "kernels/cuda/batch.h"

#include <stdio.h>
#include <stdlib.h>
#include <uv.h>

enum {
    ROUNDS = 9,
    COLUMNS = 8192,
    SLOTS = 16,
    SLOT_BYTES = 4 << 20,
    RING_BYTES = SLOTS * SLOT_BYTES
};

typedef struct bench {
    const ldr_gpu *gpu;
    CUstream stream;
    ldr_ring ring;
    ldr_block source, destination, flags;
    ldr_uploader *uploader;
    ldr_element to;
    bool transposes;
} bench;

static ldr_error error;

static void must(ldr_status status) {
    if (status == LDR_OK)
        return;
    fprintf(stderr, "gpu-speed: %s\n", error.message);
    exit(EXIT_FAILURE);
}

static void must_run(CUresult result) {
    must(ldr_cuda_check(result, 0, "run the benchmark", &error));
}

static void copy_on_device(const bench *run) {
    must_run(ldr_cuda.cuMemcpyDtoDAsync_v2(ldr_cuda_address(run->destination.data),
                                           ldr_cuda_address(run->source.data), run->source.bytes,
                                           run->stream));
}

static void launch_kernel(const bench *run) {
    int64_t rows = (int64_t)run->source.bytes / 2 / COLUMNS;
    ldr_cuda_batch batch = {.overflow_flags = ldr_cuda_address(run->flags.data)};
    batch.tile_ends[0] = (uint32_t)(rows / LDR_CUDA_TILE * (COLUMNS / LDR_CUDA_TILE));
    batch.jobs[0] =
        (ldr_cuda_job){.source = ldr_cuda_address(run->source.data),
                       .destination = ldr_cuda_address(run->destination.data),
                       .rows = rows,
                       .columns = COLUMNS,
                       .source_steps = {2 * COLUMNS, 2},
                       .destination_steps = run->transposes ? (ldr_strides){2, 2 * rows}
                                                            : (ldr_strides){2 * COLUMNS, 2},
                       .source_type = LDR_ELEMENT_BF16,
                       .destination_type = (uint8_t)run->to,
                       .flags = run->transposes ? LDR_JOB_TRANSPOSES : 0};
    void *arguments[] = {&batch};
    must_run(ldr_cuda.cuLaunchKernel(run->gpu->copy_kernel, batch.tile_ends[0], 1, 1,
                                     LDR_CUDA_THREADS, 1, 1, 0, run->stream, arguments, NULL));
}

static void upload_plainly(const bench *run) {
    for (uint64_t done = 0; done < run->source.bytes; done += RING_BYTES)
        must_run(ldr_cuda.cuMemcpyHtoDAsync_v2(ldr_cuda_address(run->source.data) + done,
                                               run->ring.data, RING_BYTES, run->stream));
}

static void upload_through_ring(const bench *run) {
    int device = 0;
    int64_t rows = SLOT_BYTES / 2 / COLUMNS;
    must(ldr_uploader_begin(run->uploader, &device, 1, 1, &error));
    for (uint64_t chunk = 0; chunk < run->source.bytes / SLOT_BYTES; chunk++) {
        ldr_upload upload = {.copy = {(char *)run->ring.data + chunk % SLOTS * SLOT_BYTES,
                                      (char *)run->destination.data + chunk * SLOT_BYTES,
                                      rows,
                                      COLUMNS,
                                      {COLUMNS, 1},
                                      {1, rows},
                                      LDR_ELEMENT_BF16,
                                      run->to,
                                      {0}}};
        must(ldr_uploader_reclaim(run->uploader, chunk % SLOTS, &error));
        must(ldr_uploader_submit(run->uploader, chunk % SLOTS, &upload, 1, &error));
    }
    must(ldr_uploader_finish(run->uploader, NULL, &error));
}

typedef void (*work_fn)(const bench *run);

static double gigabytes_per_second(const bench *run, work_fn work) {
    uint64_t start = uv_hrtime();
    work(run);
    must_run(ldr_cuda.cuStreamSynchronize(run->stream));
    return (double)run->source.bytes / (double)(uv_hrtime() - start);
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Medians of alternating runs. */
static void compare(const bench *run, const char *name, work_fn work, work_fn limit, int rounds) {
    double ours[ROUNDS], limits[ROUNDS];
    for (int round = 0; round < rounds; round++) {
        limits[round] = gigabytes_per_second(run, limit);
        ours[round] = gigabytes_per_second(run, work);
    }
    qsort(ours, (size_t)rounds, sizeof *ours, ascending);
    qsort(limits, (size_t)rounds, sizeof *limits, ascending);
    printf("%-32s %8.1f GB/s, %3.0f%% of a %s (%.1f GB/s)\n", name, ours[rounds / 2],
           100 * ours[rounds / 2] / limits[rounds / 2],
           limit == copy_on_device ? "device-to-device copy" : "pinned upload", limits[rounds / 2]);
}

/* Whether the driver is the simulated one. */
static bool list_gpus(void) {
    int count = ldr_gpu_count(&error);
    must(count > 0 ? LDR_OK : LDR_ERROR_DEVICE);
    char name[256] = "";
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice device = 0;
        must_run(ldr_cuda.cuDeviceGet(&device, ordinal));
        must_run(ldr_cuda.cuDeviceGetName(name, sizeof name, device));
        printf("cuda:%d  %s\n", ordinal, name);
    }
    return ldr_starts_with(name, "SIMULATED");
}

/* Values as in real weights: of both signs, near zero, and some below fp16's normal range. */
static void fill_ring(const bench *run) {
    uint16_t *values = (uint16_t *)run->ring.data;
    for (uint32_t i = 0; i < RING_BYTES / 2; i++) {
        uint32_t mixed = i * 0x9E3779B1U;
        int exponent = 122 - __builtin_clz(mixed | 1);
        values[i] = (uint16_t)((mixed & 0x807fU) | (uint32_t)exponent << 7);
    }
}

static void measure(uint64_t bytes, int rounds) {
    bench run = {.to = LDR_ELEMENT_F16};
    int device = 0;
    must(ldr_ring_take(RING_BYTES, &run.ring, &error));
    must(ldr_block_allocate(device, bytes, false, &run.source, &error));
    must(ldr_block_allocate(device, bytes, false, &run.destination, &error));
    must(ldr_block_allocate(device, sizeof(uint32_t), false, &run.flags, &error));
    fill_ring(&run);
    must(ldr_uploader_new(run.ring.data, SLOT_BYTES, SLOTS, &run.uploader, &error));
    uint64_t start = uv_hrtime();
    bool pinned = ldr_ring_pin(&run.ring, device, NULL) == LDR_OK;
    must(ldr_uploader_begin(run.uploader, &device, 1, 1, &error));
    printf("staging and pinning take %.1f ms%s\n", (double)(uv_hrtime() - start) / 1e6,
           pinned ? "" : "; PINNING WAS REFUSED");
    must(ldr_gpu_enter(device, &run.gpu, &error));
    must_run(ldr_cuda.cuStreamCreate(&run.stream, CU_STREAM_NON_BLOCKING));

    compare(&run, "upload, transpose and cast", upload_through_ring, upload_plainly, rounds);
    compare(&run, "kernel: cast bf16 to fp16", launch_kernel, copy_on_device, rounds);
    run.transposes = true;
    compare(&run, "kernel: transpose and cast", launch_kernel, copy_on_device, rounds);
    run.to = LDR_ELEMENT_BF16;
    compare(&run, "kernel: transpose", launch_kernel, copy_on_device, rounds);

    must_run(ldr_cuda.cuStreamDestroy_v2(run.stream));
    ldr_gpu_leave();
    ldr_uploader_free(run.uploader);
    ldr_ring_give_back(&run.ring);
    ldr_block *blocks[] = {&run.source, &run.destination, &run.flags};
    for (size_t i = 0; i < LDR_COUNT(blocks); i++)
        ldr_block_free(blocks[i]);
}

int main(int argc, char **argv) {
    bool simulated = list_gpus();
    if (simulated)
        puts("THE DRIVER IS SIMULATED: no GPU runs, and no time says anything about one.");
    if (argc < 2 || !ldr_equal(argv[1], "--list"))
        measure(simulated ? RING_BYTES : LDR_GIB, simulated ? 1 : ROUNDS);
    return EXIT_SUCCESS;
}
