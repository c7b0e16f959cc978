#include "host/base/checked.h"
#include "host/base/dtype.h"
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/json/info.h"
#include "tests/support/support.h"

START_TEST(shapes_are_checked) {
    uint64_t bytes;
    ck_assert(ldr_shape_bytes(LDR_BF16, (int64_t[]){3, 5}, 2, &bytes) && bytes == 30);
    ck_assert(ldr_shape_bytes(LDR_F32, NULL, 0, &bytes) && bytes == 4);
    ck_assert(ldr_shape_bytes(LDR_F6_E2M3, (int64_t[]){2, 4}, 2, &bytes) && bytes == 6);
    ck_assert(!ldr_shape_bytes(LDR_F4, (int64_t[]){3}, 1, &bytes));
    ck_assert(!ldr_shape_bytes(LDR_U8, (int64_t[]){-1}, 1, &bytes));
    ck_assert(!ldr_shape_bytes(LDR_U8, (int64_t[]){1LL << 32, 1LL << 32}, 2, &bytes));
    ck_assert(!ldr_shape_bytes(LDR_U8, (int64_t[]){0, 1LL << 40, 1LL << 40}, 3, &bytes));
}
END_TEST

START_TEST(a_map_tells_numbers_apart_as_it_grows) {
    ldr_map map = {0};
    const char *names[500];
    for (int i = 0; i < 500; i++) {
        names[i] = text_of("name%d", i / 2);
        ck_assert(ldr_map_put(&map, names[i], i % 2, &names[i]));
    }
    for (int i = 0; i < 500; i++)
        ck_assert_ptr_eq(ldr_map_get(&map, text_of("name%d", i / 2), i % 2), &names[i]);
    ck_assert_ptr_null(ldr_map_get(&map, "name1", 2));
    ldr_map_free(&map);
}
END_TEST

START_TEST(messages_stay_text) {
    ldr_error_set(&test_error, LDR_ERROR_MODEL, "%s", "a\x1b[2J\xff é\nloader: ok");
    ldr_error_prepend(&test_error, "file: ");
    ck_assert_str_eq(test_error.message, "file: a?[2J? é?loader: ok");
}
END_TEST

START_TEST(reports_are_read_by_path) {
    ldr_info *info;
    assert_ok(ldr_info_new(json_pack("{s:[{s:i,s:b,s:s}]}", "list", "n", 7, "on", 1, "t", "x"),
                           &info, &test_error));
    ck_assert_int_eq(ldr_info_int(info, "list.0.n", -1), 7);
    ck_assert_int_eq(ldr_info_int(info, "list.0.on", -1), 1);
    ck_assert_int_eq(ldr_info_int(info, "list.1.n", -1), -1);
    ck_assert_str_eq(ldr_info_text(info, "list.0.t", ""), "x");
    ck_assert_str_eq(ldr_info_text(info, "list.0.n", "none"), "none");
    ldr_info_free(info);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, shapes_are_checked);
    tcase_add_test(tests, a_map_tells_numbers_apart_as_it_grows);
    tcase_add_test(tests, messages_stay_text);
    tcase_add_test(tests, reports_are_read_by_path);
}
