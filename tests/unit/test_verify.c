#include "host/check/nonfinite.h"
#include "host/check/verify.h"
#include "tests/support/export_job.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

static ldr_info *verify(const char *path) {
    ldr_info *report;
    assert_ok(ldr_verify(path, NULL, NULL, NULL, &report, &test_error));
    return report;
}

/* How many of all bit patterns of 8 or 16 bits are NaN, and how many infinite. */
static const struct {
    ldr_dtype dtype;
    uint64_t nan, infinite;
} censuses[] = {{LDR_F16, 2046, 2},      {LDR_BF16, 254, 2},  {LDR_F8_E5M2, 6, 2},
                {LDR_F8_E4M3, 2, 0},     {LDR_F8_E8M0, 1, 0}, {LDR_F8_E4M3FNUZ, 1, 0},
                {LDR_F8_E5M2FNUZ, 1, 0}, {LDR_I16, 0, 0},     {LDR_F4, 0, 0}};

START_TEST(every_bit_pattern_is_classified) {
    ldr_dtype dtype = censuses[_i].dtype;
    size_t width = ldr_dtype_of(dtype)->block_bytes;
    ldr_nonfinite counts = {0};
    /* Each stands alone among zeros, where only the quick test of a block can find it. */
    for (uint32_t bits = 0; bits < 1U << 8 * width; bits++) {
        char block[1024] = {0};
        memcpy(block + bits * width % sizeof block, &bits, width);
        ldr_count_nonfinite(dtype, block, sizeof block, &counts);
    }
    ck_assert_uint_eq(counts.nan, censuses[_i].nan);
    ck_assert_uint_eq(counts.infinite, censuses[_i].infinite);
}
END_TEST

START_TEST(nan_and_infinity_are_counted_per_tensor) {
    float singles[1000] = {[3] = NAN, [300] = -INFINITY, [600] = 3.4e38F, [999] = -NAN};
    double doubles[300] = {[0] = INFINITY, [130] = NAN, [200] = 1.7e308};
    const test_tensor tensors[] = {
        {"singles", LDR_F32, 2, {10, 100}, singles}, {"integers", LDR_I32, 1, {1000}, singles},
        {"empty", LDR_F32, 2, {0, 4}, singles},      {"doubles", LDR_F64, 1, {300}, doubles},
        {"complex", LDR_C64, 1, {500}, singles},     {"scalar", LDR_F32, 0, {0}, singles}};
    ck_assert(write_safetensors("file.safetensors", tensors, LDR_COUNT(tensors), 1));
    ldr_info *report = verify("file.safetensors");
    ck_assert_int_eq(ldr_info_int(report, "ok", -1), 0);
    ck_assert_int_eq(ldr_info_int(report, "tensors", -1), 6);
    ck_assert_int_eq(ldr_info_int(report, "bytes", -1), 14404);
    ck_assert_int_eq(ldr_info_int(report, "checksums", -1), 0);
    ck_assert_str_eq(ldr_info_text(report, "findings.0.problem", ""),
                     "it holds 2 NaN and 1 infinity");
    ck_assert_str_eq(ldr_info_text(report, "findings.1.name", ""), "doubles");
    ck_assert_int_eq(ldr_info_int(report, "findings.1.nan", -1), 1);
    ck_assert_int_eq(ldr_info_int(report, "findings.1.infinite", -1), 1);
    ck_assert_str_eq(ldr_info_text(report, "findings.2.name", ""), "complex");
    ck_assert_ptr_null(ldr_info_text(report, "findings.3.name", NULL));
    ldr_info_free(report);
}
END_TEST

static void flip_first_bit(const ldr_stored *tensor) {
    size_t size;
    char *bytes = read_file(tensor->file, &size);
    bytes[tensor->pieces->offset] ^= 1;
    write_bytes(tensor->file, bytes, size);
}

START_TEST(one_changed_bit_is_found_even_in_a_replica) {
    const ldr_checkpoint *checkpoint;
    for (int rank = 0; rank < 4; rank++)
        assert_ok(EXPORT("out/", .paddle = _i, .tp = 2, .dp = 2, .one_rank = true, .rank = rank));
    ldr_info *report = verify("out");
    ck_assert_int_eq(ldr_info_int(report, "ok", -1), 1);
    ck_assert_int_eq(ldr_info_int(report, "checksums", -1), 16);
    ldr_info_free(report);
    assert_ok(open_test_checkpoint("out", &checkpoint));
    const ldr_stored *damaged[] = {&checkpoint->tensors.items[5],
                                   &checkpoint->exported.replicas[2]};
    flip_first_bit(damaged[0]);
    flip_first_bit(damaged[1]);
    report = verify("out");
    ck_assert_int_eq(ldr_info_int(report, "ok", -1), 0);
    for (int i = 0; i < 2; i++) {
        ck_assert_str_eq(ldr_info_text(report, text_of("findings.%d.name", i), ""),
                         damaged[i]->name);
        ck_assert_str_eq(ldr_info_text(report, text_of("findings.%d.file", i), ""),
                         damaged[i]->file);
        assert_contains(ldr_info_text(report, text_of("findings.%d.problem", i), ""), "checksum");
    }
    ldr_info_free(report);
}
END_TEST

/* One range is exactly a tensor, and one holds a transposed view and more. */
START_TEST(crcs_are_checked_whatever_views_their_bytes) {
    float values[10] = {[5] = NAN};
    ldr_files files = {0};
    ldr_source *source;
    write_bytes("storages", values, sizeof values);
    assert_ok(ldr_files_open(&files, "storages", &source, &test_error));
    ldr_piece pieces[] = {{source, 0, 0, 0, 2, 2, {2, 1}}, {source, 16, 0, 0, 2, 2, {1, 2}}};
    int64_t shape[] = {2, 2};
    ldr_stored tensors[2];
    for (int i = 0; i < 2; i++)
        tensors[i] = (ldr_stored){.name = i ? "view" : "whole",
                                  .file = "storages",
                                  .dtype = LDR_F32,
                                  .ndim = 2,
                                  .shape = shape,
                                  .pieces = &pieces[i],
                                  .piece_count = 1};
    ldr_digest ranges[] = {
        {source, "data/0", 0, 16, LDR_DIGEST_ZIP_CRC, crc32(0, (Bytef *)values, 16) + _i},
        {source, "data/1", 16, 24, LDR_DIGEST_ZIP_CRC, crc32(0, (Bytef *)&values[4], 24) + _i}};
    ldr_checkpoint checkpoint = {.format = "pytorch", .tensors = {tensors, 2, 2}, .files = &files};
    assert_ok(ldr_files_add_digests(&files, ranges, 2, &test_error));
    ldr_progress progress = {0};
    json_t *report;
    assert_ok(ldr_verify_checkpoint(&checkpoint, &(ldr_settings){0}, NULL, &progress, &report,
                                    &test_error));
    ck_assert_uint_eq(progress.done, 16 + 16);
    ck_assert_uint_eq(progress.total, progress.done);
    ck_assert_int_eq(json_integer_value(json_object_get(report, "checksums")), 2);
    const json_t *findings = json_object_get(report, "findings");
    ck_assert_uint_eq(json_array_size(findings), _i ? 2 : 1);
    const json_t *last = json_array_get(findings, json_array_size(findings) - 1);
    ck_assert_str_eq(json_string_value(json_object_get(last, "name")), "view");
    assert_contains(json_string_value(json_object_get(last, "problem")), _i ? "data/1" : "1 NaN");
    json_decref(report);
    ldr_files_close(&files);
}
END_TEST

START_TEST(a_row_longer_than_a_chunk_is_read_whole) {
    enum { COLUMNS = 4200000 };
    float *values = calloc(COLUMNS, sizeof *values);
    values[0] = values[COLUMNS - 1] = INFINITY;
    ck_assert(write_safetensors("wide.safetensors",
                                &(test_tensor){"wide", LDR_F32, 2, {1, COLUMNS}, values}, 1, 1));
    free(values);
    ldr_info *report = verify("wide.safetensors");
    ck_assert_int_eq(ldr_info_int(report, "findings.0.infinite", -1), 2);
    ldr_info_free(report);
}
END_TEST

static bool cancel(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)total;
    return done == 0;
}

START_TEST(it_can_be_cancelled_and_needs_weights) {
    ldr_info *report;
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_fails(ldr_verify("model", NULL, cancel, NULL, &report, &test_error), LDR_ERROR_CANCELLED,
                 "cancel");
    write_text("bare/config.json", "{}");
    assert_fails(ldr_verify("bare", NULL, NULL, NULL, &report, &test_error), LDR_ERROR_NOT_FOUND,
                 "weights are missing");
    ck_assert_ptr_null(report);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, every_bit_pattern_is_classified, 0, LDR_COUNT(censuses));
    tcase_add_test(tests, nan_and_infinity_are_counted_per_tensor);
    tcase_add_loop_test(tests, one_changed_bit_is_found_even_in_a_replica, 0, 2);
    tcase_add_loop_test(tests, crcs_are_checked_whatever_views_their_bytes, 0, 2);
    tcase_add_test(tests, a_row_longer_than_a_chunk_is_read_whole);
    tcase_add_test(tests, it_can_be_cancelled_and_needs_weights);
}
