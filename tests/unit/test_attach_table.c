/* The table that lists shared weights, and what a client makes of a damaged one. */
#include "host/attach/table.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

static char memory[1024];
static const ldr_block blocks[] = {{.device = 3},
                                   {.data = memory, .bytes = sizeof memory, .device = LDR_HOST}};
static const int64_t matrix[] = {4, 8}, empty[] = {0};
/* Not by designators, so that a field that is added to ldr_tensor is missed here. */
static ldr_tensor tensors[] = {
    {"embedding", "F32", matrix, 2, 1, 128, NULL, memory + 256, LDR_HOST},
    {"lm_head", "F32", matrix, 2, 1, 128, &tensors[0], memory + 256, LDR_HOST},
    {"scalar", "I64", matrix, 0, 0, 8, NULL, memory + 768, LDR_HOST},
    {"", "BF16", empty, 1, 7, 0, NULL, NULL, 3},
};

static ldr_block write_table(void) {
    ldr_block table = {0};
    json_t *message = json_pack("[i]", 1);
    assert_ok(ldr_table_write(&(ldr_listing){tensors, LDR_COUNT(tensors), blocks, 2}, message,
                              &table, &test_error));
    json_decref(message);
    return table;
}

START_TEST(a_table_gives_back_every_field) {
    ldr_block table = write_table();
    ldr_tensor found[LDR_COUNT(tensors)];
    ldr_listing listing = {found, 0, blocks, 2};
    assert_ok(ldr_table_check(&table, &listing.count, &test_error));
    ck_assert_uint_eq(listing.count, LDR_COUNT(tensors));
    assert_ok(ldr_table_read(&table, &listing, &test_error));
    for (size_t i = 0; i < listing.count; i++) {
        const ldr_tensor *a = &tensors[i], *b = &found[i];
        ck_assert_str_eq(b->name, a->name);
        ck_assert_str_eq(b->dtype, a->dtype);
        ck_assert(b->ndim == a->ndim && b->rank == a->rank && b->bytes == a->bytes);
        ck_assert_mem_eq(b->shape, a->shape, (size_t)a->ndim * sizeof(int64_t));
        ck_assert(b->data == a->data && b->device == a->device);
        ck_assert_ptr_eq(b->alias_of, a->alias_of ? found : NULL);
    }
    size_t length;
    const char *message = ldr_table_message(&table, &length);
    ck_assert(length == 4 && memcmp(message, "[1]\n", 4) == 0);
    ldr_block_free(&table);
}
END_TEST

START_TEST(a_damaged_table_points_nowhere_else) {
    ldr_block written = write_table(),
              table = {.data = malloc(written.bytes), .bytes = written.bytes};
    const char *start = table.data, *end = start + table.bytes;
    size_t refused = 0;
    for (size_t bit = 0; bit < table.bytes * 8; bit++) {
        memcpy(table.data, written.data, table.bytes);
        ((unsigned char *)table.data)[bit / 8] ^= 1U << bit % 8;
        ldr_tensor found[LDR_COUNT(tensors)];
        ldr_listing listing = {found, 0, blocks, 2};
        if (ldr_table_check(&table, &listing.count, NULL) != LDR_OK ||
            ldr_table_read(&table, &listing, NULL) != LDR_OK) {
            refused++;
            continue;
        }
        for (const ldr_tensor *tensor = found; tensor < found + listing.count; tensor++) {
            const char *data = tensor->data;
            ck_assert(tensor->name >= start && strchr(tensor->name, '\0') < end);
            ck_assert(tensor->dtype >= start && strchr(tensor->dtype, '\0') < end);
            ck_assert((const char *)(tensor->shape + tensor->ndim) <= end);
            ck_assert(!tensor->bytes ||
                      (data >= memory && data + tensor->bytes <= memory + sizeof memory));
            ck_assert(!tensor->alias_of || tensor->alias_of < found + listing.count);
        }
    }
    ck_assert_uint_gt(refused, table.bytes * 2);
    free(table.data);
    ldr_block_free(&written);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_table_gives_back_every_field);
    tcase_add_test(tests, a_damaged_table_points_nowhere_else);
}
