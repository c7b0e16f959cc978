/* The uploader and the CUDA kernel against the reference, bit for bit. */
#include "tests/gpu/rig.h"
#include "tests/support/copies.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

static ldr_update random_update(rig *bench, int64_t rank, int64_t rows, int64_t columns) {
    uint64_t *seed = &bench->seed;
    ldr_update update = {.rank = rank, .scale = 0.3F};
    update.row_pitch = random_between(seed, rows - 1, rows + 2);
    update.column_pitch = random_between(seed, columns, columns + 2);
    update.row_factors = rig_floats(bench, rank * update.row_pitch + rows);
    update.column_factors = rig_floats(bench, rank * update.column_pitch);
    update.row_gains = random_next(seed) % 2 ? rig_floats(bench, rows) : NULL;
    update.column_gains = random_next(seed) % 2 ? rig_floats(bench, columns) : NULL;
    return update;
}

/* Up to three tiles a side, with factors at every kind of pitch. */
static ldr_copy any_copy(rig *bench) {
    ldr_copy copy = random_copy(&bench->seed, 150);
    if (copy.update.rank > 0)
        copy.update = random_update(bench, copy.update.rank, copy.rows, copy.columns);
    return copy;
}

/* More copies than a launch holds, out of slots that are used again and again, on every GPU. */
START_TEST(random_copies_match_the_reference) {
    use_gpus("256MiB,256MiB,256MiB");
    rig *bench = rig_new(24 * LDR_MIB, _i);
    for (int filled = 0; filled < 7; filled++) {
        rig_next_slot(bench);
        for (int64_t left = random_between(&bench->seed, 1, filled ? 20 : 150); left > 0; left--)
            rig_add(bench, any_copy(bench), random_next(&bench->seed) % (RIG_SLOT_BYTES / 2));
        rig_submit(bench);
    }
    rig_check_and_free(bench);
}
END_TEST

/* The codecs with scales elsewhere need the pipeline's operands, and test_gpu_quantised has them.
 */
START_TEST(ggml_blocks_decode_alike) {
    use_gpus("256MiB");
    rig *bench = rig_new(8 * LDR_MIB, 3);
    for (ldr_codec codec = LDR_CODEC_Q8_0; codec < LDR_CODEC_COUNT; codec++) {
        rig_next_slot(bench);
        for (int i = 0; i < 4; i++) {
            ldr_copy copy = random_decoding_copy(&bench->seed, codec, 90);
            if (copy.update.rank > 0)
                copy.update = random_update(bench, copy.update.rank, copy.rows, copy.columns);
            rig_add(bench, copy, random_next(&bench->seed) % 1000);
        }
        rig_submit(bench);
    }
    rig_check_and_free(bench);
}
END_TEST

static ldr_copy matrix_copy(ldr_element from, ldr_element to, int64_t rows, int64_t columns,
                            bool transposing) {
    return (ldr_copy){.rows = rows,
                      .columns = columns,
                      .source_strides = {columns, 1},
                      .destination_strides =
                          transposing ? (ldr_strides){1, rows} : (ldr_strides){columns, 1},
                      .source_type = from,
                      .destination_type = to};
}

START_TEST(every_16_bit_value_casts_alike) {
    use_gpus("256MiB");
    rig *bench = rig_new(8 * LDR_MIB, 1);
    uint16_t *values = (uint16_t *)rig_next_slot(bench);
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++)
        values[bits] = (uint16_t)bits;
    for (ldr_element from = LDR_ELEMENT_F16; from <= LDR_ELEMENT_BF16; from++)
        for (ldr_element to = LDR_ELEMENT_F16; to <= LDR_ELEMENT_F64; to++) {
            rig_add(bench, matrix_copy(from, to, 256, 256, false), 0);
            rig_add(bench, matrix_copy(from, to, 256, 256, true), 0);
        }
    rig_submit(bench);
    rig_check_and_free(bench);
}
END_TEST

/* Flushing to zero would lose the source, the products and the sums. */
START_TEST(an_update_keeps_subnormals) {
    use_gpus("256MiB");
    rig *bench = rig_new(LDR_MIB, 2);
    uint32_t *values = (uint32_t *)rig_next_slot(bench);
    for (int i = 0; i < 70 * 70; i++)
        values[i] &= 0x807fffffU;
    ldr_copy copy = matrix_copy(LDR_ELEMENT_F32, LDR_ELEMENT_F32, 70, 70, true);
    float *tiny = rig_floats(bench, 3 * 70);
    for (int i = 0; i < 3 * 70; i++)
        tiny[i] = ldexpf(tiny[i], -66);
    copy.update = (ldr_update){3, tiny, tiny, 70, 70, rig_floats(bench, 70), NULL, 0.7F};
    rig_add(bench, copy, 0);
    rig_submit(bench);
    rig_check_and_free(bench);
}
END_TEST

/* Reads a few elements back, since the destination is larger than a test should hold. */
START_TEST(destinations_reach_past_4_gib) {
    use_gpus("6GiB");
    const int64_t pitch = ((int64_t)1 << 31) + 3;
    ldr_block far;
    rig *bench = rig_new(LDR_MIB, 5);
    assert_ok(ldr_block_allocate(0, 2 * (pitch + 2), false, &far, &test_error));
    const uint16_t *values = (uint16_t *)rig_next_slot(bench);
    ldr_upload upload = {.copy = matrix_copy(LDR_ELEMENT_BITS16, LDR_ELEMENT_BITS16, 2, 2, true)};
    upload.copy.source = values;
    upload.copy.destination = far.data;
    upload.copy.destination_strides.column = pitch;
    assert_ok(ldr_uploader_submit(bench->uploader, bench->slot, &upload, 1, &test_error));
    assert_ok(ldr_uploader_reclaim(bench->uploader, bench->slot, &test_error));
    uint16_t found[2];
    assert_ok(ldr_device_read(0, (uint16_t *)far.data + pitch, found, sizeof found, &test_error));
    ck_assert(found[0] == values[1] && found[1] == values[3]);
    ldr_block_free(&far);
    rig_check_and_free(bench);
}
END_TEST

START_TEST(each_of_millions_of_targets_has_its_own_flag) {
    enum { TARGETS = 3000001 };
    static const size_t overflowing[] = {0, 31, 32, 131072, TARGETS - 1};
    static bool flags[TARGETS];
    use_gpus("256MiB");
    rig *bench = rig_new(LDR_MIB, 6);
    int device = 0;
    for (size_t run = 0; run < 2; run++) {
        assert_ok(ldr_uploader_begin(bench->uploader, &device, 1, TARGETS, &test_error));
        float *values = (float *)rig_next_slot(bench);
        values[0] = run == 0 ? 65520 : INFINITY;
        ldr_upload upload = {.copy = matrix_copy(LDR_ELEMENT_F32, LDR_ELEMENT_F16, 1, 1, false)};
        upload.copy.source = values;
        for (size_t i = 0; i < LDR_COUNT(overflowing); i++) {
            upload.copy.destination = (uint16_t *)bench->blocks[0].data + i;
            upload.target = overflowing[i];
            assert_ok(ldr_uploader_submit(bench->uploader, bench->slot, &upload, 1, &test_error));
        }
        memset(flags, 0, sizeof flags);
        assert_ok(ldr_uploader_finish(bench->uploader, flags, &test_error));
        for (size_t i = 0; run == 0 && i < LDR_COUNT(overflowing); i++) {
            ck_assert(flags[overflowing[i]]);
            flags[overflowing[i]] = false;
        }
        ck_assert_ptr_null(memchr(flags, true, sizeof flags));
    }
    rig_free(bench);
}
END_TEST

static bool direct_reads_work(void) {
    int file = open("/proc/self/exe", O_RDONLY | O_DIRECT);
    close(file);
    return file >= 0;
}

START_TEST(direct_reads_land_in_pinned_memory) {
    use_gpus("256MiB");
    rig *bench = rig_new(LDR_MIB, 7);
    const char *path = "/proc/self/exe";
    char *slot = rig_next_slot(bench);
    int file = open(path, O_RDONLY | O_DIRECT);
    ck_assert_int_eq(pread(file, slot, 65536, 0), 65536);
    close(file);
    ck_assert(memcmp(slot, read_file(path, NULL), 65536) == 0);
    rig_add(bench, matrix_copy(LDR_ELEMENT_BITS8, LDR_ELEMENT_BITS8, 256, 256, false), 0);
    rig_add(bench, matrix_copy(LDR_ELEMENT_BF16, LDR_ELEMENT_F16, 128, 256, true), 0);
    rig_submit(bench);
    rig_check_and_free(bench);
}
END_TEST

START_TEST(plain_copies_need_no_kernel_and_others_share_uploads_and_launches) {
    simulate_gpus("256MiB");
    rig *bench = rig_new(LDR_MIB, 8);
    rig_next_slot(bench);
    rig_add(bench, matrix_copy(LDR_ELEMENT_F16, LDR_ELEMENT_F16, 10, 10, false), 1);
    rig_submit(bench);
    ck_assert_int_eq(simulated_count("cuLaunchKernel"), 0);
    ck_assert_int_eq(simulated_count("bytes uploaded"), 200);
    rig_next_slot(bench);
    for (int i = 0; i < 20; i++)
        rig_add(bench, matrix_copy(LDR_ELEMENT_F16, LDR_ELEMENT_F32, 10, 10, true), 1000);
    rig_submit(bench);
    ck_assert_int_eq(simulated_count("cuLaunchKernel"), 2);
    ck_assert_int_eq(simulated_count("bytes uploaded"), 400);
    rig_check_and_free(bench);
}
END_TEST

START_TEST(an_upload_outside_its_slot_or_run_is_refused) {
    use_gpus("256MiB");
    rig *bench = rig_new(LDR_MIB, 10);
    ldr_upload upload = {.copy = matrix_copy(LDR_ELEMENT_F16, LDR_ELEMENT_F32, 1, 2, false)};
    upload.copy.source = rig_next_slot(bench) + RIG_SLOT_BYTES - 3;
    assert_fails(ldr_uploader_submit(bench->uploader, bench->slot, &upload, 1, &test_error),
                 LDR_ERROR_USAGE, "outside its slot");
    upload.copy.columns = 1;
    upload.device = 63;
    assert_fails(ldr_uploader_submit(bench->uploader, bench->slot, &upload, 1, &test_error),
                 LDR_ERROR_USAGE, "cuda:63 is not part");
    rig_check_and_free(bench);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, random_copies_match_the_reference, 0, 6);
    tcase_add_test(tests, ggml_blocks_decode_alike);
    tcase_add_test(tests, every_16_bit_value_casts_alike);
    tcase_add_test(tests, an_update_keeps_subnormals);
    tcase_add_test(tests, destinations_reach_past_4_gib);
    tcase_add_test(tests, each_of_millions_of_targets_has_its_own_flag);
    tcase_add_test(tests, an_upload_outside_its_slot_or_run_is_refused);
    if (direct_reads_work())
        tcase_add_test(tests, direct_reads_land_in_pinned_memory);
    else
        say_skipped(direct_reads_land_in_pinned_memory, "this file system refuses O_DIRECT");
    add_simulated_test(tests, plain_copies_need_no_kernel_and_others_share_uploads_and_launches);
}
