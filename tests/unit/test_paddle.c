/* Paddle's files, written and read. tests/peers holds them against Paddle itself. */
#include "host/formats/paddle/pickler.h"
#include "tests/support/export_job.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const ldr_checkpoint *opened;

#define SET .paddle = true, .tp = 2, .pp = 2, .dp = 2

static void remove_rank_file(int rank, const char *suffix) {
    ck_assert_int_eq(unlink(text_of("out/m_dist%d%s", rank, suffix)), 0);
}

START_TEST(a_set_opens_by_its_folder_its_prefix_or_a_file) {
    static const char *const paths[] = {"out", "out/m", "out/m_dist5.pdparams"};
    assert_ok(EXPORT("out/m", SET, .seed = 4));
    for (size_t i = 0; i < LDR_COUNT(paths); i++) {
        assert_ok(open_test_checkpoint(paths[i], &opened));
        ck_assert_int_eq(assert_one_seed(opened), 4);
        ck_assert(opened->exported.layout == LDR_LAYOUT_PARTS && opened->sharding == LDR_RANKS);
        ck_assert_ptr_null(ldr_checkpoint_find(opened, "lm_head", 3));
        ck_assert_uint_eq(ldr_checkpoint_find(opened, "layers.1.up.bias", 3)->pieces->offset % 64,
                          0);
    }
    write_text("out/m/.hidden", "");
    assert_ok(open_test_checkpoint("out/m", &opened));
    assert_ok(EXPORT("out/", .paddle = true));
    ck_assert(file_exists("out/saved_parameters_dist0.pdattr"));
    assert_fails(open_test_checkpoint("out", &opened), LDR_ERROR_NOT_FOUND, "several sets");
}
END_TEST

START_TEST(a_rank_alone_writes_what_it_writes_among_all) {
    static const char *const suffixes[] = {".pdparams", ".pdattr"};
    assert_ok(EXPORT("all/m", SET));
    for (int rank = 0; rank < 8; rank++) {
        assert_ok(EXPORT("each/m", SET, .one_rank = true, .rank = rank));
        for (size_t i = 0; i < LDR_COUNT(suffixes); i++) {
            size_t size, expected_size;
            char *bytes = read_file(text_of("each/m_dist%d%s", rank, suffixes[i]), &size);
            char *expected =
                read_file(text_of("all/m_dist%d%s", rank, suffixes[i]), &expected_size);
            ck_assert(size == expected_size && memcmp(bytes, expected, size) == 0);
        }
    }
    /* But for what only a process that writes them all can know. */
    ck_assert_int_eq(
        run_command("for set in all each; do cat $set/*.json | "
                    "grep -Ev 'loader.(set|header)' >$set.txt; done; cmp all.txt each.txt")
            .status,
        0);
    const char *map = read_file("each/m_dist3.loader.json", NULL);
    assert_contains(map, "\"linear_1.w_0\": \"layers.1.up.weight\"");
    assert_contains(map, "\"linear_1.b_0\": \"layers.1.up.bias\"");
    assert_fails(EXPORT("each/m", SET, .one_rank = true, .rank = 8), LDR_ERROR_USAGE, "--dp");
}
END_TEST

START_TEST(a_mixed_or_incomplete_set_is_refused) {
    assert_ok(EXPORT("out/m", .paddle = true, .tp = 2, .one_rank = true, .rank = 1));
    assert_fails(open_test_checkpoint("out/m", &opened), LDR_ERROR_NOT_FOUND, "rank 0 is missing");
    assert_ok(EXPORT("out/m", .paddle = true, .tp = 2, .one_rank = true, .rank = 0, .seed = 1));
    assert_fails(open_test_checkpoint("out/m", &opened), LDR_ERROR_MODEL, "fingerprint");
    remove_rank_file(1, ".loader.json");
    assert_fails(open_test_checkpoint("out/m", &opened), LDR_ERROR_NOT_FOUND,
                 "m_dist1.loader.json");
}
END_TEST

START_TEST(without_maps_the_slices_are_merged) {
    size_t size;
    char *halves[2];
    assert_ok(EXPORT("out/m", SET));
    assert_ok(open_test_checkpoint("out", &opened));
    for (int i = 0; i < 2; i++)
        halves[i] = read_stored(ldr_checkpoint_find(opened, "layers.1.up.weight", 2 + i), &size);
    for (int rank = 0; rank < 8; rank++)
        remove_rank_file(rank, ".loader.json");
    write_text("out/config.json", "{}");
    assert_ok(open_test_checkpoint("out", &opened));
    ck_assert(opened->sharding == LDR_WHOLE && !opened->config && opened->tensors.count == 7);
    ck_assert_int_eq(ldr_checkpoint_find(opened, "embedding_0.w_0", 0)->shape[0], 14);
    ck_assert_int_eq(ldr_checkpoint_find(opened, "layer_norm_1.w_0", 0)->shape[0], 3);
    char *whole = read_stored(ldr_checkpoint_find(opened, "linear_1.w_0", 0), &size);
    for (size_t i = 0; i < 6; i++)
        ck_assert_mem_eq(whole + 40 * i, halves[i % 2] + 40 * (i / 2), 40);
    free(whole);
    free(halves[0]);
    free(halves[1]);

    remove_rank_file(7, ".pdattr");
    assert_fails(open_test_checkpoint("out", &opened), LDR_ERROR_NOT_FOUND, "m_dist7.pdattr");
    remove_rank_file(7, ".pdparams");
    assert_fails(open_test_checkpoint("out", &opened), LDR_ERROR_NOT_FOUND, "rank 7 is missing");
}
END_TEST

START_TEST(a_file_that_is_cut_off_anywhere_is_refused) {
    size_t size;
    assert_ok(EXPORT("m", .paddle = true));
    char *bytes = read_file("m_dist0.pdparams", &size);
    for (size_t kept = 0; kept < size; kept += 7) {
        write_bytes("lone.pdparams", bytes, kept);
        ck_assert_int_eq(open_test_checkpoint("lone.pdparams", &opened), LDR_ERROR_MODEL);
    }
    write_bytes("lone.pdparams", bytes, size);
    assert_ok(open_test_checkpoint("lone.pdparams", &opened));
    ck_assert_int_eq(ldr_checkpoint_find(opened, "embedding_0.w_0", 0)->dtype, LDR_BF16);
}
END_TEST

START_TEST(an_array_may_pass_4_gib) {
    const int64_t shape[] = {(int64_t)5 << 29};
    ldr_pickler pickler = {0};
    FILE *file = fopen("sparse.pdparams", "wb");
    ldr_pickler_begin(&pickler);
    ldr_pickler_array(&pickler, "f2", shape, 1, (uint64_t)5 << 30, 0);
    fwrite(pickler.bytes.items, 1, pickler.bytes.count, file);
    fseeko(file, (off_t)5 << 30, SEEK_CUR);
    pickler.bytes.count = 0;
    ldr_pickler_end_array(&pickler);
    ldr_pickler_stop(&pickler);
    fwrite(pickler.bytes.items, 1, pickler.bytes.count, file);
    ck_assert_int_eq(fclose(file), 0);
    free(pickler.bytes.items);
    assert_ok(open_test_checkpoint("sparse.pdparams", &opened));
    ck_assert_int_eq(ldr_checkpoint_find(opened, "tensor", 0)->pieces->rows, shape[0]);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_set_opens_by_its_folder_its_prefix_or_a_file);
    tcase_add_test(tests, a_rank_alone_writes_what_it_writes_among_all);
    tcase_add_test(tests, a_mixed_or_incomplete_set_is_refused);
    tcase_add_test(tests, without_maps_the_slices_are_merged);
    tcase_add_test(tests, a_file_that_is_cut_off_anywhere_is_refused);
    tcase_add_test(tests, an_array_may_pass_4_gib);
}
