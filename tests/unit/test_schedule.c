#include "host/base/checked.h"
#include "host/load/schedule.h"
#include "tests/support/copies.h"
#include "tests/support/support.h"

#include <stdlib.h>

static const ldr_source sources[] = {{.number = 0}, {.number = 1}};

typedef struct totals {
    uint64_t read, chunks, gathered, most_pieces, ragged_pieces;
} totals;

/* A block of a bf16 matrix that is `pitch` wide, transposed into its target. */
static void add_block(ldr_transfers *transfers, uint64_t offset, int64_t rows, int64_t columns,
                      int64_t pitch) {
    ldr_copy copy = {.rows = rows,
                     .columns = columns,
                     .source_strides = {pitch, 1},
                     .destination_strides = {1, rows},
                     .source_type = LDR_ELEMENT_BF16,
                     .destination_type = LDR_ELEMENT_BF16};
    if (!LDR_PUSH(transfers,
                  (ldr_transfer){.source = sources, .source_offset = offset, .copy = copy}))
        abort();
}

static totals run_schedule(ldr_transfers *transfers, uint64_t window) {
    ldr_schedule schedule;
    ldr_chunk chunk = {0};
    totals sum = {0};
    ck_assert(ldr_schedule_start(&schedule, transfers, 4 * LDR_MIB));
    while (ldr_schedule_next(&schedule, window, &chunk) && chunk.source) {
        sum.read += chunk.gather ? chunk.wanted : chunk.length;
        sum.chunks++;
        sum.gathered += chunk.gather;
        sum.most_pieces = LDR_MAX(sum.most_pieces, chunk.pieces.count);
        for (size_t i = 0; i < chunk.pieces.count; i++)
            sum.ragged_pieces += chunk.pieces.items[i].copy.rows % 32 != 0;
    }
    ldr_chunk_free(&chunk);
    free(transfers->items);
    return sum;
}

/* Notes, at each element's place in the target, where it comes from. */
static void trace(const ldr_transfer *transfer, uint64_t *origins) {
    const ldr_copy *copy = &transfer->copy;
    for (int64_t row = 0; row < copy->rows; row++) {
        for (int64_t column = 0; column < copy->columns; column++) {
            ldr_transfer one = ldr_transfer_slice(transfer, row, 1, column, 1);
            uint64_t *origin =
                &origins[one.target_offset / ldr_element_bytes(copy->destination_type)];
            if (*origin)
                ck_abort_msg("an element is written twice");
            *origin = 1 + one.source->number + 2 * one.source_offset;
        }
    }
}

START_TEST(chunks_hold_every_element_once) {
    enum { TRANSFERS = 6, SIDE = 40, ELEMENTS = SIDE * (3 * SIDE + 40) };
    static uint64_t expected[TRANSFERS][ELEMENTS], actual[TRANSFERS][ELEMENTS];
    for (uint64_t round = 0; round < 400; round++) {
        uint64_t seed = round;
        ldr_transfers transfers = {0};
        memset(expected, 0, sizeof expected);
        memset(actual, 0, sizeof actual);
        for (size_t i = 0; i < TRANSFERS; i++) {
            ldr_transfer transfer = {.source = &sources[random_between(&seed, 0, 1)], .target = i};
            transfer.source_offset = (uint64_t)random_between(&seed, 0, round % 2 ? 99 : 30000);
            transfer.copy = random_copy(&seed, SIDE);
            trace(&transfer, expected[i]);
            ck_assert(LDR_PUSH(&transfers, transfer));
        }
        uint64_t capacity = (uint64_t)LDR_MIN_CHUNK_CAPACITY << random_between(&seed, 0, 9);
        ldr_schedule schedule;
        ldr_chunk chunk = {0};
        ck_assert(ldr_schedule_start(&schedule, &transfers, capacity));
        while (ldr_schedule_next(&schedule, random_between(&seed, 1, 9000), &chunk) &&
               chunk.source) {
            bool sound = chunk.pieces.count && chunk.length <= capacity;
            for (size_t i = 0; i < chunk.pieces.count; i++) {
                const ldr_transfer *piece = &chunk.pieces.items[i];
                sound &= piece->source == chunk.source && piece->source_offset >= chunk.offset &&
                         piece->source_offset + ldr_source_span(&piece->copy) <=
                             chunk.offset + chunk.length;
                trace(piece, actual[piece->target]);
            }
            if (!sound)
                ck_abort_msg("seed %d: a chunk is empty, too long, or misses a piece", (int)round);
        }
        ck_assert_msg(memcmp(actual, expected, sizeof actual) == 0, "seed %d", (int)round);
        ldr_chunk_free(&chunk);
        free(transfers.items);
    }
}
END_TEST

START_TEST(column_blocks_and_replicas_share_their_reads) {
    ldr_transfers transfers = {0};
    for (uint64_t rank = 0; rank < 8; rank++)
        add_block(&transfers, 8 + rank % 4 * 1408 * 2, 2048, 1408, 5632);
    totals sum = run_schedule(&transfers, LDR_MIB / 2);
    ck_assert_uint_eq(sum.read, 2048 * 5632 * 2);
    ck_assert_uint_eq(sum.ragged_pieces, 0);
}
END_TEST

START_TEST(interleaved_rows_of_each_head_share_their_reads) {
    ldr_transfers transfers = {0};
    for (uint64_t head = 0; head < 32; head++)
        for (uint64_t half = 0; half < 2; half++)
            add_block(&transfers, (head * 128 + half) * 4096 * 2, 64, 4096, 2 * 4096);
    totals sum = run_schedule(&transfers, 300000);
    ck_assert_uint_eq(sum.read, 4096 * 4096 * 2);
    ck_assert_uint_eq(sum.ragged_pieces, 0);
}
END_TEST

START_TEST(a_tensor_that_starts_late_in_a_chunk_keeps_whole_tiles) {
    ldr_transfers transfers = {0};
    const uint64_t first_bytes = (uint64_t)(768 + 96 * _i) * 2048 * 2;
    add_block(&transfers, 0, 768 + 96 * _i, 2048, 2048);
    add_block(&transfers, first_bytes, 2048, 5632, 5632);
    totals sum = run_schedule(&transfers, 4 * LDR_MIB);
    ck_assert_uint_eq(sum.read, first_bytes + 2048 * 5632 * 2);
    ck_assert_uint_eq(sum.ragged_pieces, 0);
}
END_TEST

START_TEST(rows_wider_than_a_chunk_are_read_once) {
    ldr_transfers transfers = {0};
    add_block(&transfers, 0, 5, 10000000, 10000000);
    ck_assert_uint_eq(run_schedule(&transfers, LDR_MIB).read, 100000000);
}
END_TEST

START_TEST(large_gaps_are_skipped_and_small_ones_read) {
    ldr_transfers transfers = {0};
    add_block(&transfers, 100000, 1, 50, 50);
    add_block(&transfers, 0, 1, 50, 50);
    add_block(&transfers, 200, 1, 50, 50);
    totals sum = run_schedule(&transfers, LDR_MIB);
    ck_assert_uint_eq(sum.chunks, 2);
    ck_assert_uint_eq(sum.read, 400);
}
END_TEST

START_TEST(only_narrow_strips_are_gathered) {
    ldr_transfers narrow = {0}, quarter = {0};
    add_block(&narrow, 0, 4096, 512, 32768);
    add_block(&quarter, 0, 4096, 8192, 32768);
    ck_assert_uint_eq(run_schedule(&narrow, LDR_MIB).read, 4096 * 512 * 2);
    ck_assert_uint_eq(run_schedule(&quarter, LDR_MIB).gathered, 0);
}
END_TEST

START_TEST(tiny_tensors_share_chunks_of_bounded_size) {
    ldr_transfers transfers = {0};
    for (uint64_t i = 0; i < 200000; i++)
        add_block(&transfers, i * 4, 1, 2, 2);
    totals sum = run_schedule(&transfers, LDR_MIB);
    ck_assert_uint_eq(sum.read, 800000);
    ck_assert_uint_le(sum.chunks, 200);
    ck_assert_uint_le(sum.most_pieces, 1024);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, chunks_hold_every_element_once);
    tcase_add_test(tests, column_blocks_and_replicas_share_their_reads);
    tcase_add_test(tests, interleaved_rows_of_each_head_share_their_reads);
    tcase_add_loop_test(tests, a_tensor_that_starts_late_in_a_chunk_keeps_whole_tiles, 0, 3);
    tcase_add_test(tests, rows_wider_than_a_chunk_are_read_once);
    tcase_add_test(tests, large_gaps_are_skipped_and_small_ones_read);
    tcase_add_test(tests, only_narrow_strips_are_gathered);
    tcase_add_test(tests, tiny_tensors_share_chunks_of_bounded_size);
}
