/* Digests in the pipeline, against zlib's CRC and one-shot XXH3. */
#include "host/load/bands.h"
#include "host/load/pipeline.h"
#include "host/storage/network.h"
#include "tests/support/remote.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#include <zlib.h>

enum { FILE_BYTES = 6 << 20, MOST_DIGESTS = 12 };

static unsigned char *content, *memory;
static ldr_files files;
static ldr_source *source;

static void open_content(uint64_t seed) {
    content = malloc(FILE_BYTES);
    memory = malloc(FILE_BYTES);
    for (size_t i = 0; i < FILE_BYTES; i += sizeof seed)
        memcpy(content + i, &(uint64_t){random_next(&seed)}, sizeof seed);
    write_bytes("file", content, FILE_BYTES);
    assert_ok(ldr_files_open(&files, "file", &source, &test_error));
}

static void close_content(void) {
    ldr_files_close(&files);
    free(content);
    free(memory);
}

static ldr_digest digest_over(ldr_digest_kind kind, uint64_t offset, uint64_t length) {
    return (ldr_digest){source,
                        "part",
                        offset,
                        length,
                        kind,
                        kind == LDR_DIGEST_TENSOR_XXH3 ? XXH3_64bits(content + offset, length)
                                                       : crc32_z(0, content + offset, length)};
}

/* Rows of `width` bytes, `step` apart, to the same place in `memory`. */
static ldr_transfer rows_of(uint64_t offset, int64_t rows, int64_t width, int64_t step) {
    return (ldr_transfer){.source = source,
                          .source_offset = offset,
                          .target_offset = offset,
                          .copy = {.rows = rows,
                                   .columns = width,
                                   .source_strides = {step, 1},
                                   .destination_strides = {step, 1},
                                   .source_type = LDR_ELEMENT_BITS8,
                                   .destination_type = LDR_ELEMENT_BITS8}};
}

static ldr_status run(ldr_pipeline *pipeline, const ldr_transfer *items, size_t count) {
    ldr_transfers transfers = {0};
    for (size_t i = 0; i < count; i++)
        ck_assert(LDR_PUSH(&transfers, items[i]));
    ldr_target target = {.data = memory, .bytes = FILE_BYTES, .device = LDR_HOST};
    ldr_status status = ldr_pipeline_run(pipeline, &transfers, &target, 1, NULL, &test_error);
    free(transfers.items);
    return status;
}

static ldr_pipeline *new_pipeline(ldr_pipeline_options options, const ldr_digest *digests,
                                  size_t count) {
    ldr_pipeline *pipeline;
    source->digest_count = 0;
    assert_ok(ldr_files_add_digests(&files, digests, count, &test_error));
    assert_ok(ldr_pipeline_new(&options, &pipeline, &test_error));
    return pipeline;
}

START_TEST(a_touched_digest_is_checked_however_it_is_cut) {
    uint64_t seed = 7;
    open_content(seed);
    for (int round = 0; round < 150; round++) {
        ldr_digest digests[MOST_DIGESTS];
        ldr_transfer transfers[MOST_DIGESTS];
        size_t count = (size_t)random_between(&seed, 1, MOST_DIGESTS);
        uint64_t offset = 0, total = 0;
        for (size_t i = 0; i < count; i++) {
            offset +=
                (uint64_t)random_between(&seed, 0, 1) * (uint64_t)random_between(&seed, 0, 9000);
            int64_t length = random_between(&seed, 1, 1 << random_between(&seed, 4, 18));
            int64_t start = random_between(&seed, 0, 1) * random_between(&seed, 0, length - 1);
            int64_t step = random_between(&seed, 1, length - start);
            int64_t width = random_between(&seed, 0, 1) ? step : random_between(&seed, 1, step);
            digests[i] = digest_over(random_between(&seed, 0, 2) ? LDR_DIGEST_ZIP_CRC
                                                                 : LDR_DIGEST_TENSOR_XXH3,
                                     offset, (uint64_t)length);
            transfers[i] = rows_of(offset + (uint64_t)start, (length - start) / step, width, step);
            offset += (uint64_t)length;
            total += (uint64_t)length;
        }
        bool damaged = round % 3 == 0;
        digests[random_between(&seed, 0, (int64_t)count - 1)].expected ^= damaged;
        ldr_pipeline_options options = {.io = round % 4 ? LDR_IO_BUFFERED : LDR_IO_DIRECT,
                                        .threads = 3,
                                        .chunk_bytes = (size_t)(round % 5) * 9001};
        ldr_pipeline *pipeline = new_pipeline(options, digests, count);
        memset(memory, 0, offset);
        if (damaged) {
            assert_fails(run(pipeline, transfers, count), LDR_ERROR_MODEL, "checksum of part");
        } else {
            assert_ok(run(pipeline, transfers, count));
            ck_assert_uint_eq(ldr_pipeline_checked(pipeline).bytes, total);
            for (const ldr_transfer *each = transfers; each < transfers + count; each++)
                ck_assert_mem_eq(memory + each->target_offset, content + each->source_offset,
                                 each->copy.columns);
        }
        ldr_pipeline_free(pipeline);
    }
    close_content();
}
END_TEST

START_TEST(a_share_of_a_large_digest_is_completed_only_on_request) {
    open_content(1);
    ldr_digest digest = digest_over(LDR_DIGEST_ZIP_CRC, 0, FILE_BYTES);
    ldr_checksum_mode mode = _i < 3 ? LDR_CHECKSUMS_AUTO : LDR_CHECKSUMS_ALL;
    ldr_pipeline *pipeline = new_pipeline((ldr_pipeline_options){.checksums = mode}, &digest, 1);
    ldr_transfer third = rows_of((uint64_t)(_i % 3) * FILE_BYTES / 3, FILE_BYTES / 3, 1, 1);
    assert_ok(run(pipeline, &third, 1));
    ck_assert_uint_eq(ldr_pipeline_checked(pipeline).bytes, _i < 3 ? 0 : FILE_BYTES);
    ck_assert_uint_eq(ldr_pipeline_bytes_read(pipeline), _i < 3 ? FILE_BYTES / 3 : FILE_BYTES);
    ldr_pipeline_free(pipeline);
    close_content();
}
END_TEST

START_TEST(bands_share_a_digest_in_any_order) {
    open_content(2);
    bool backwards = _i & 1;
    ldr_digest digest =
        digest_over(_i & 2 ? LDR_DIGEST_TENSOR_XXH3 : LDR_DIGEST_ZIP_CRC, 0, FILE_BYTES);
    ldr_pipeline *pipeline = new_pipeline((ldr_pipeline_options){0}, &digest, 1);
    ldr_pipeline_begin_bands(pipeline);
    for (uint64_t i = 0; i < 3; i++) {
        ldr_transfer band = rows_of((backwards ? 2 - i : i) * FILE_BYTES / 3, FILE_BYTES / 3, 1, 1);
        assert_ok(run(pipeline, &band, 1));
    }
    assert_ok(ldr_pipeline_end_bands(pipeline, NULL, &test_error));
    ck_assert_uint_eq(ldr_pipeline_checked(pipeline).bytes, FILE_BYTES);
    ck_assert_uint_eq(ldr_pipeline_bytes_read(pipeline),
                      backwards ? FILE_BYTES / 3 * 5 : FILE_BYTES);
    ldr_pipeline_free(pipeline);
    close_content();
}
END_TEST

/* As an export takes a tensor that it transposes. With a digest, the first band reads it all. */
START_TEST(bands_of_columns_do_not_read_each_other) {
    enum { ROW_BYTES = 16384, BANDS = 8, WIDTH = ROW_BYTES / BANDS };
    open_content(3);
    ldr_digest digest = digest_over(LDR_DIGEST_ZIP_CRC, 0, FILE_BYTES);
    ldr_pipeline *pipeline = new_pipeline((ldr_pipeline_options){0}, &digest, (size_t)_i);
    ldr_pipeline_begin_bands(pipeline);
    for (uint64_t i = 0; i < BANDS; i++) {
        ldr_transfer band = rows_of(i * WIDTH, FILE_BYTES / ROW_BYTES, WIDTH, ROW_BYTES);
        assert_ok(run(pipeline, &band, 1));
    }
    assert_ok(ldr_pipeline_end_bands(pipeline, NULL, &test_error));
    ck_assert(memcmp(memory, content, FILE_BYTES) == 0);
    ck_assert_uint_eq(ldr_pipeline_checked(pipeline).bytes, (uint64_t)_i * FILE_BYTES);
    ck_assert_uint_eq(ldr_pipeline_bytes_read(pipeline),
                      FILE_BYTES + (uint64_t)_i * (FILE_BYTES - FILE_BYTES / BANDS));
    ldr_pipeline_free(pipeline);
    close_content();
}
END_TEST

START_TEST(bands_of_columns_fetch_a_remote_tensor_once) {
    enum { ROW_BYTES = 16384, BANDS = 8, WIDTH = ROW_BYTES / BANDS, HALF = FILE_BYTES / 2 };
    const origin *server = start_services(NULL);
    const char *url;
    open_content(4);
    assert_ok(ldr_files_locate(&files, url_of(server, BY_HTTP, "file"), NULL, &url, &test_error));
    assert_ok(ldr_files_open(&files, url, &source, &test_error));
    ldr_digest digest = digest_over(LDR_DIGEST_ZIP_CRC, 0, FILE_BYTES);
    ldr_pipeline *pipeline = new_pipeline((ldr_pipeline_options){0}, &digest, 1);
    write_text("out/other", "");
    ldr_pipeline_spool_in(pipeline, _i ? "out" : "out/prefix");
    ldr_pipeline_begin_bands(pipeline);
    for (uint64_t i = 0; i < (uint64_t)2 * BANDS; i++) {
        ldr_transfer band =
            rows_of(i / BANDS * HALF + i % BANDS * WIDTH, HALF / ROW_BYTES, WIDTH, ROW_BYTES);
        assert_ok(run(pipeline, &band, 1));
    }
    ck_assert_str_eq(run_command("ls -A out").out, "other\n");
    assert_ok(ldr_pipeline_end_bands(pipeline, NULL, &test_error));
    ck_assert(memcmp(memory, content, FILE_BYTES) == 0);
    ck_assert_uint_eq(ldr_pipeline_checked(pipeline).bytes, FILE_BYTES);
    ck_assert_uint_le(ldr_pipeline_bytes_read(pipeline), FILE_BYTES + 2 * ROW_BYTES);
    ck_assert_uint_lt(server->sent, FILE_BYTES + FILE_BYTES / 10);
    ldr_pipeline_free(pipeline);
    close_content();
}
END_TEST

typedef struct band_log {
    const ldr_banded *tensors;
    uint64_t taken[4];
    int fills;
} band_log;

static ldr_status mark_bands(void *context, const ldr_band *bands, size_t count, ldr_error *error) {
    (void)error;
    ((band_log *)context)->fills++;
    for (size_t i = 0; i < count; i++)
        ((char *)bands[i].data)[bands[i].bytes - 1] = (char)bands[i].output;
    return LDR_OK;
}

static ldr_status log_band(void *context, const ldr_band *band, ldr_error *error) {
    (void)error;
    band_log *log = context;
    ck_assert_int_eq(((char *)band->data)[band->bytes - 1], (int)band->output);
    ck_assert_uint_eq(band->offset, log->taken[band->output]);
    ck_assert_uint_eq(band->bytes % log->tensors[band->output].unit, 0);
    log->taken[band->output] += band->bytes;
    return LDR_OK;
}

START_TEST(tensors_are_cut_into_bands_at_their_units) {
    const ldr_banded tensors[] = {
        {0, 30, 3}, {1, 0, 1}, {2, 70000000, 1000}, {3, 80000000, 40000000}};
    band_log log = {.tensors = tensors};
    assert_ok(
        ldr_run_bands(tensors, 4, &(ldr_band_steps){mark_bands, log_band, &log}, &test_error));
    for (size_t i = 0; i < 4; i++)
        ck_assert_uint_eq(log.taken[i], tensors[i].bytes);
    ck_assert_int_le(log.fills, 5);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_touched_digest_is_checked_however_it_is_cut);
    tcase_add_loop_test(tests, a_share_of_a_large_digest_is_completed_only_on_request, 0, 6);
    tcase_add_loop_test(tests, bands_share_a_digest_in_any_order, 0, 4);
    tcase_add_loop_test(tests, bands_of_columns_do_not_read_each_other, 0, 2);
    tcase_add_loop_test(tests, bands_of_columns_fetch_a_remote_tensor_once, 0, 2);
    tcase_add_test(tests, tensors_are_cut_into_bands_at_their_units);
}
