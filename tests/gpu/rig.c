#include "tests/gpu/rig.h"

#include "host/device/cuda/driver.h"
#include "tests/support/copies.h"

#include <stdlib.h>
#include <string.h>

rig *rig_new(uint64_t bytes, uint64_t seed) {
    static const int devices[RIG_GPUS] = {0, 1, 2};
    rig *bench = calloc(1, sizeof *bench);
    ck_assert_ptr_nonnull(bench);
    bench->seed = seed;
    bench->gpu_count = LDR_MIN(ldr_gpu_count(&test_error), RIG_GPUS);
    ck_assert_msg(bench->gpu_count > 0, "%s", test_error.message);
    bench->host_floats = malloc(RIG_FLOATS * sizeof(float));
    assert_ok(ldr_ring_take(RIG_SLOTS * RIG_SLOT_BYTES, &bench->ring, &test_error));
    assert_ok(ldr_ring_pin(&bench->ring, 0, &test_error));
    assert_ok(ldr_uploader_new(bench->ring.data, RIG_SLOT_BYTES, RIG_SLOTS, &bench->uploader,
                               &test_error));
    for (int gpu = 0; gpu < bench->gpu_count; gpu++) {
        bench->expected[gpu] = calloc(1, bytes);
        assert_ok(ldr_block_allocate(gpu, bytes, false, &bench->blocks[gpu], &test_error));
        assert_ok(ldr_block_allocate(gpu, RIG_FLOATS * sizeof(float), false, &bench->floats[gpu],
                                     &test_error));
        assert_ok(ldr_uploader_begin(bench->uploader, &gpu, 1, 0, &test_error));
        assert_ok(
            ldr_uploader_zero(bench->uploader, gpu, bench->blocks[gpu].data, bytes, &test_error));
        assert_ok(ldr_uploader_finish(bench->uploader, NULL, &test_error));
    }
    assert_ok(
        ldr_uploader_begin(bench->uploader, devices, bench->gpu_count, RIG_TARGETS, &test_error));
    return bench;
}

float *rig_floats(rig *bench, int64_t count) {
    float *floats = bench->host_floats + bench->floats_used;
    bench->floats_used += (size_t)count;
    ck_assert_uint_le(bench->floats_used, RIG_FLOATS);
    for (int64_t i = 0; i < count; i++)
        floats[i] = (float)(int32_t)random_next(&bench->seed) * 0x1p-31F;
    return floats;
}

static char *slot_bytes(const rig *bench) {
    return bench->ring.data + bench->slot * RIG_SLOT_BYTES;
}

char *rig_next_slot(rig *bench) {
    bench->slot = (bench->slot + 1) % RIG_SLOTS;
    assert_ok(ldr_uploader_reclaim(bench->uploader, bench->slot, &test_error));
    /* Wild values drown an update in rounding, and tame ones never overflow. */
    fill_with_floats(&bench->seed, slot_bytes(bench), RIG_SLOT_BYTES, bench->slot ? 400 : 1);
    return slot_bytes(bench);
}

static void send_floats(rig *bench) {
    size_t first = bench->floats_sent, bytes = (bench->floats_used - first) * sizeof(float);
    for (int gpu = 0; bytes > 0 && gpu < bench->gpu_count; gpu++) {
        CUdeviceptr to = ldr_cuda_address((float *)bench->floats[gpu].data + first);
        CUstream stream;
        assert_ok(ldr_gpu_enter(gpu, NULL, &test_error));
        ck_assert(!ldr_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) &&
                  !ldr_cuda.cuMemcpyHtoDAsync_v2(to, bench->host_floats + first, bytes, stream) &&
                  !ldr_cuda.cuStreamSynchronize(stream) && !ldr_cuda.cuStreamDestroy_v2(stream));
        ldr_gpu_leave();
    }
    bench->floats_sent = bench->floats_used;
}

static const float *on_gpu(const rig *bench, int gpu, const float *floats) {
    return floats ? (const float *)bench->floats[gpu].data + (floats - bench->host_floats) : NULL;
}

void rig_add(rig *bench, ldr_copy copy, size_t offset) {
    int gpu = (int)random_between(&bench->seed, 0, bench->gpu_count - 1);
    uint64_t element = (uint64_t)ldr_element_bytes(copy.destination_type);
    uint64_t start = ldr_round_up(bench->used[gpu] + 1, element);
    int64_t last = (copy.rows - 1) * copy.destination_strides.row +
                   (copy.columns - 1) * copy.destination_strides.column;
    bench->used[gpu] = start + (uint64_t)(last + 1) * element;
    ck_assert(bench->used[gpu] <= bench->blocks[gpu].bytes && bench->added < RIG_TARGETS);
    copy.source = slot_bytes(bench) + offset;
    copy.destination = bench->expected[gpu] + start;
    bench->overflows[bench->added] = ldr_copy_reference(&copy);
    copy.destination = (char *)bench->blocks[gpu].data + start;
    send_floats(bench);
    if (copy.update.rank > 0) {
        copy.update.row_factors = on_gpu(bench, gpu, copy.update.row_factors);
        copy.update.column_factors = on_gpu(bench, gpu, copy.update.column_factors);
        copy.update.row_gains = on_gpu(bench, gpu, copy.update.row_gains);
        copy.update.column_gains = on_gpu(bench, gpu, copy.update.column_gains);
    }
    bench->uploads[bench->added] = (ldr_upload){copy, gpu, bench->added};
    bench->added++;
}

void rig_submit(rig *bench) {
    assert_ok(ldr_uploader_submit(bench->uploader, bench->slot, bench->uploads + bench->submitted,
                                  bench->added - bench->submitted, &test_error));
    bench->submitted = bench->added;
}

static void check_gpu(const rig *bench, int gpu) {
    uint64_t bytes = LDR_MIN(bench->used[gpu] + LDR_MIB, bench->blocks[gpu].bytes), at = 0;
    char *found = malloc(bytes);
    assert_ok(ldr_device_read(gpu, bench->blocks[gpu].data, found, bytes, &test_error));
    while (at < bytes && found[at] == bench->expected[gpu][at])
        at++;
    ck_assert_msg(at == bytes, "byte %zu on cuda:%d differs from the reference", (size_t)at, gpu);
    free(found);
}

void rig_check_and_free(rig *bench) {
    bool overflowed[RIG_TARGETS] = {false};
    assert_ok(ldr_uploader_finish(bench->uploader, overflowed, &test_error));
    for (int gpu = 0; gpu < bench->gpu_count; gpu++)
        check_gpu(bench, gpu);
    ck_assert_msg(memcmp(overflowed, bench->overflows, sizeof overflowed) == 0,
                  "an overflow flag differs from the reference");
    rig_free(bench);
}

void rig_free(rig *bench) {
    ldr_uploader_free(bench->uploader);
    for (int gpu = 0; gpu < bench->gpu_count; gpu++) {
        ldr_block_free(&bench->blocks[gpu]);
        ldr_block_free(&bench->floats[gpu]);
        free(bench->expected[gpu]);
    }
    ldr_ring_give_back(&bench->ring);
    free(bench->host_floats);
    free(bench);
}
