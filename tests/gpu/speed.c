/* Names the GPUs, times the opening of their contexts, and times the first: each kind of upload
 * against a pinned one, and the kernel against a device-to-device copy. With --list it only names
 * them. */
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
    MOST_GPUS = 16,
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
    ldr_copy upload; /* of one slot, with no addresses */
    size_t chunks;   /* uploads to a round */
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

/* Each of these queues work, and gives the bytes that it counts as. */
static uint64_t copy_on_device(const bench *run) {
    must_run(ldr_cuda.cuMemcpyDtoDAsync_v2(ldr_cuda_address(run->destination.data),
                                           ldr_cuda_address(run->source.data), run->source.bytes,
                                           run->stream));
    return run->source.bytes;
}

static uint64_t launch_kernel(const bench *run) {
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
    return run->source.bytes;
}

static uint64_t upload_plainly(const bench *run) {
    for (uint64_t done = 0; done < run->source.bytes; done += RING_BYTES)
        must_run(ldr_cuda.cuMemcpyHtoDAsync_v2(ldr_cuda_address(run->source.data) + done,
                                               run->ring.data, RING_BYTES, run->stream));
    return run->source.bytes;
}

static uint64_t upload_through_ring(const bench *run) {
    int device = 0;
    uint64_t written = ldr_target_span(&run->upload), places = run->destination.bytes / written;
    must(ldr_uploader_begin(run->uploader, &device, 1, 1, &error));
    for (size_t chunk = 0; chunk < run->chunks; chunk++) {
        ldr_upload upload = {.copy = run->upload};
        upload.copy.source = run->ring.data + chunk % SLOTS * SLOT_BYTES;
        upload.copy.destination = (char *)run->destination.data + chunk % places * written;
        must(ldr_uploader_reclaim(run->uploader, chunk % SLOTS, &error));
        must(ldr_uploader_submit(run->uploader, chunk % SLOTS, &upload, 1, &error));
    }
    must(ldr_uploader_finish(run->uploader, NULL, &error));
    return run->chunks * ldr_row_span(&run->upload) * (uint64_t)run->upload.rows;
}

typedef uint64_t (*work_fn)(const bench *run);

static double gigabytes_per_second(const bench *run, work_fn work) {
    uint64_t start = uv_hrtime(), bytes = work(run);
    must_run(ldr_cuda.cuStreamSynchronize(run->stream));
    return (double)bytes / (double)(uv_hrtime() - start);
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
    printf("%-40s %8.1f GB/s, %3.0f%% of a %s (%.1f GB/s)\n", name, ours[rounds / 2],
           100 * ours[rounds / 2] / limits[rounds / 2],
           limit == copy_on_device ? "device-to-device copy" : "pinned upload", limits[rounds / 2]);
}

/* The first `columns` of each row that a slot holds, transposed to fp16. */
static ldr_copy slot_of_rows(ldr_codec codec, int64_t columns) {
    ldr_cell cell = ldr_cell_of(codec);
    ldr_strides strides = {COLUMNS, 1};
    if (codec != LDR_CODEC_NONE)
        strides = (ldr_strides){(COLUMNS >> cell.input_shift) * cell.bytes, cell.bytes};
    ldr_element type = codec != LDR_CODEC_NONE ? LDR_ELEMENT_BITS8 : LDR_ELEMENT_BF16;
    int64_t rows = SLOT_BYTES / (strides.row * ldr_element_bytes(type));
    rows -= rows % LDR_CUDA_TILE;
    return (ldr_copy){.rows = rows,
                      .columns = columns,
                      .source_strides = strides,
                      .destination_strides = {1, rows},
                      .source_type = type,
                      .destination_type = LDR_ELEMENT_F16,
                      .decoding = {.codec = (uint8_t)codec, .output_step = 1}};
}

/* Rates are of the stored bytes that the GPU keeps. Any values serve as factors and scales. */
static void compare_uploads(bench *run, int rounds) {
    static const struct {
        const char *name;
        ldr_codec codec;
        int tp, rank;
    } cases[] = {
        {"upload, transpose and cast", LDR_CODEC_NONE, 1, 0},
        {"  a rank's columns, 2 KiB wide", LDR_CODEC_NONE, 8, 0},
        {"  a rank's columns, 256 bytes wide", LDR_CODEC_NONE, 64, 0},
        {"  with an adapter of rank 16", LDR_CODEC_NONE, 1, 16},
        {"  with an adapter of rank 128", LDR_CODEC_NONE, 1, 128},
        {"  decoding FP8", LDR_CODEC_E4M3, 1, 0},
        {"  decoding 4-bit groups", LDR_CODEC_WORDS_4, 1, 0},
        {"  decoding Q8_0", LDR_CODEC_Q8_0, 1, 0},
        {"  decoding Q4_K", LDR_CODEC_Q4_K, 1, 0},
    };
    const float *floats = run->source.data;
    const ldr_scales scales = {.scales = floats,
                               .block_outputs = 1,
                               .group_inputs = 128,
                               .block_stride = COLUMNS / 128,
                               .group_stride = 1};
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        ldr_copy *copy = &run->upload;
        *copy = slot_of_rows(cases[i].codec, COLUMNS / cases[i].tp);
        copy->update = (ldr_update){cases[i].rank, floats, floats, copy->rows, COLUMNS, .scale = 1};
        if (cases[i].codec != LDR_CODEC_NONE && !ldr_codec_has_blocks(cases[i].codec))
            copy->decoding.scales = &scales;
        compare(run, cases[i].name, upload_through_ring, upload_plainly, rounds);
    }
}

static void time_contexts(void) {
    int devices[MOST_GPUS], count = LDR_MIN(ldr_gpu_count(NULL), MOST_GPUS);
    for (int i = 0; i < count; i++)
        devices[i] = i;
    uint64_t start = uv_hrtime();
    ldr_gpus_open(devices, 1);
    uint64_t first_open = uv_hrtime();
    ldr_gpus_open(devices + 1, (size_t)count - 1);
    uint64_t all_open = uv_hrtime();
    ldr_gpus_close_unused(devices, 1);
    printf("the first context takes %.0f ms, and %d more together %.0f ms; closing those %.0f ms\n",
           (double)(first_open - start) / 1e6, count - 1, (double)(all_open - first_open) / 1e6,
           (double)(uv_hrtime() - all_open) / 1e6);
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

/* The simulated driver is slow, and gets just enough work to run each path. */
static void measure(bool simulated) {
    uint64_t bytes = simulated ? RING_BYTES : LDR_GIB;
    bench run = {.to = LDR_ELEMENT_F16, .chunks = simulated ? 1 : bytes / SLOT_BYTES};
    int device = 0, rounds = simulated ? 1 : ROUNDS;
    time_contexts();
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

    compare_uploads(&run, rounds);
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
        measure(simulated);
    return EXIT_SUCCESS;
}
