#include "host/plan/coverage.h"
#include "tests/support/support.h"

#include <stdlib.h>

enum { ROWS = 3, COLUMNS = 4 };

static ldr_transfer box(int64_t row, int64_t column, int64_t rows, int64_t columns) {
    uint64_t offset = (uint64_t)(row * COLUMNS + column) * 2;
    return (ldr_transfer){.source_offset = offset,
                          .target_offset = offset,
                          .copy = {.rows = rows,
                                   .columns = columns,
                                   .source_strides = {COLUMNS, 1},
                                   .destination_strides = {COLUMNS, 1}}};
}

static ldr_status prove(ldr_transfer *boxes, size_t count) {
    ldr_transfers transfers = {boxes, count, count};
    return ldr_prove_coverage(&transfers, 0, (ldr_extent){ROWS, COLUMNS}, "matrix", &test_error);
}

static void count_writes(const ldr_transfer *transfer, int *writes) {
    for (int64_t row = 0; row < transfer->copy.rows; row++)
        for (int64_t column = 0; column < transfer->copy.columns; column++)
            writes[transfer->target_offset / 2 + row * COLUMNS + column]++;
}

START_TEST(the_proof_agrees_with_counting) {
    uint64_t random = 1;
    int exact_seen = 0;
    for (int round = 0; round < 100000; round++) {
        ldr_transfer boxes[3];
        int writes[ROWS * COLUMNS] = {0};
        size_t count = (size_t)random_between(&random, 1, 3);
        for (size_t i = 0; i < count; i++) {
            int64_t row = random_between(&random, 0, ROWS - 1);
            int64_t column = random_between(&random, 0, COLUMNS - 1);
            int64_t rows = random_between(&random, 1, ROWS - row);
            boxes[i] = box(row, column, rows, random_between(&random, 1, COLUMNS - column));
            count_writes(&boxes[i], writes);
        }
        bool exact = true;
        for (int i = 0; i < ROWS * COLUMNS; i++)
            exact &= writes[i] == 1;
        exact_seen += exact;
        if ((prove(boxes, count) == LDR_OK) != exact)
            ck_abort_msg("round %d", round);
    }
    ck_assert_int_gt(exact_seen, 100);
}
END_TEST

START_TEST(an_overlap_does_not_make_up_for_a_hole) {
    assert_fails(prove((ldr_transfer[]){box(0, 0, 2, 4), box(1, 0, 1, 4)}, 2), LDR_ERROR_MODEL,
                 "each byte of matrix");
    ck_assert_int_ne(prove((ldr_transfer[]){box(0, 0, 3, 4), box(3, 0, 1, 4)}, 2), LDR_OK);
    ck_assert_int_ne(prove(NULL, 0), LDR_OK);
}
END_TEST

START_TEST(a_clip_writes_just_its_range) {
    ldr_transfer boxes[] = {box(0, 0, 3, 1), box(0, 1, 1, 3), box(1, 1, 2, 3)};
    ldr_transfers whole = {boxes, 3, 3};
    for (int first = 0; first < ROWS * COLUMNS; first++) {
        for (int count = 1; first + count <= ROWS * COLUMNS; count++) {
            ldr_transfers clipped = {0};
            int writes[ROWS * COLUMNS] = {0};
            assert_ok(ldr_clip_transfers(&whole, first * 2, count * 2, 7, &clipped, &test_error));
            for (size_t i = 0; i < clipped.count; i++) {
                const ldr_transfer *slice = &clipped.items[i];
                ck_assert(slice->target == 7 &&
                          slice->source_offset == slice->target_offset + first * 2);
                count_writes(slice, writes);
            }
            for (int i = 0; i < ROWS * COLUMNS; i++)
                ck_assert_int_eq(writes[i], i < count);
            free(clipped.items);
        }
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_proof_agrees_with_counting);
    tcase_add_test(tests, an_overlap_does_not_make_up_for_a_hole);
    tcase_add_test(tests, a_clip_writes_just_its_range);
}
