#include "host/formats/limits.h"
#include "host/formats/safetensors/reader.h"
#include "tests/support/checkpoints.h"
#include "tests/support/pickles.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The data is `data_bytes` of the floats 0, 1, 2, ... */
static void write_file(const char *header, size_t data_bytes) {
    byte_buffer out = {0};
    put_number(&out, strlen(header), 8);
    put_bytes(&out, header, strlen(header));
    for (size_t i = 0; 4 * i < data_bytes; i++)
        put_bytes(&out, &(float){(float)i}, 4);
    write_bytes("file", out.items, 8 + strlen(header) + data_bytes);
    free(out.items);
}

#define ENTRY(name, shape, range) \
    "\"" name "\":{\"dtype\":\"F32\",\"shape\":[" shape "],\"data_offsets\":[" range "]}"

START_TEST(lists_tensors_in_the_order_of_their_bytes) {
    write_file(
        " {" ENTRY("last \\\"}\\u00e9", "2,3", "4,28") ",\n" ENTRY(
            "empty", "0,3", "4,4") ",\"__metadata__\":null," ENTRY("scalar", "", "0,4") "}  ",
        28);
    assert_ok(open_checkpoint("file"));
    ck_assert_str_eq(opened.format, "safetensors");
    ck_assert_uint_eq(opened.tensors.count, 3);
    ck_assert_str_eq(opened.tensors.items[0].name, "scalar");
    ck_assert_int_eq(stored_named("scalar")->ndim, 0);
    assert_counts_up("scalar", 0, 1);
    assert_counts_up("empty", 0, 0);
    assert_counts_up("last \"}\xC3\xA9", 1, 6);
}
END_TEST

START_TEST(reads_every_dtype) {
    static const struct {
        const char *name;
        size_t bits;
    } dtypes[] = {{"BOOL", 8},    {"F4", 4},   {"F6_E2M3", 6},     {"F6_E3M2", 6},
                  {"U8", 8},      {"I8", 8},   {"F8_E5M2", 8},     {"F8_E4M3", 8},
                  {"F8_E8M0", 8}, {"I16", 16}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
                  {"U16", 16},    {"F16", 16}, {"BF16", 16},       {"I32", 32},
                  {"U32", 32},    {"F32", 32}, {"C64", 64},        {"F64", 64},
                  {"I64", 64},    {"U64", 64}};
    ck_assert_uint_eq(LDR_COUNT(dtypes), LDR_Q8_0 - 1); /* ggml's blocks come last */
    for (size_t i = 0; i < LDR_COUNT(dtypes); i++) {
        write_file(text_of("{\"t\":{\"dtype\":\"%s\",\"shape\":[2,4],\"data_offsets\":[0,%zu]}}",
                           dtypes[i].name, dtypes[i].bits),
                   dtypes[i].bits);
        assert_ok(open_checkpoint("file"));
        const ldr_stored *tensor = stored_named("t");
        const ldr_dtype_info *info = ldr_dtype_of(tensor->dtype);
        ck_assert_str_eq(info->name, dtypes[i].name);
        ck_assert_int_eq(tensor->pieces->rows * tensor->pieces->columns *
                             ldr_element_bytes(info->element),
                         dtypes[i].bits);
    }
}
END_TEST

static ldr_status open_bytes_as(const char *dtype) {
    write_file(text_of("{\"t\":{\"dtype\":\"U8\",\"shape\":[3,36],\"data_offsets\":[0,108]},"
                       "\"__metadata__\":{\"loader.dtype.t\":\"%s\"}}",
                       dtype),
               108);
    return open_checkpoint("file");
}

START_TEST(metadata_gives_bytes_a_block_type) {
    assert_ok(open_bytes_as("Q4_0"));
    const ldr_stored *tensor = stored_named("t");
    ck_assert(tensor->dtype == LDR_Q4_0 && tensor->shape[0] == 3 && tensor->shape[1] == 64);
    assert_fails(open_bytes_as("Q8_0"), LDR_ERROR_MODEL, "do not fit");
    assert_fails(open_bytes_as("IQ1_S"), LDR_ERROR_MODEL, "IQ1_S, which is unknown");
}
END_TEST

START_TEST(gives_metadata_and_keeps_shards_apart) {
    json_t *metadata;
    write_file("{\"__metadata__\":{\"format\":\"pt\"}," ENTRY("t", "1", "0,4") "}", 4);
    assert_ok(open_checkpoint("file"));
    const ldr_source *source = opened_files.sources.items[0];
    assert_ok(ldr_safetensors_add(&opened, source, 1, &metadata, &test_error));
    ck_assert_str_eq(json_string_value(json_object_get(metadata, "format")), "pt");
    json_decref(metadata);
    ck_assert_int_eq(ldr_checkpoint_find(&opened, "t", 1)->shard, 1);
}
END_TEST

START_TEST(refuses_bad_headers) {
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *words;
    } cases[] = {
        {"{" ENTRY("a", "2", "0,8") "}", 7, "truncated"},
        {"{" ENTRY("a", "2", "0,8") "}", 9, "trailing"},
        {"{" ENTRY("a", "2", "4,12") "}", 12, "hole"},
        {"{" ENTRY("a", "2", "0,8") "," ENTRY("b", "2", "4,12") "}", 12, "overlaps"},
        {"{" ENTRY("a", "1", "0,4") "," ENTRY("a", "1", "4,8") "}", 8, "two tensors are named a"},
        {"{" ENTRY("a", "3", "0,8") "}", 8, "not the size of F32 [3]"},
        {"{" ENTRY("a", "4611686018427387904,4", "0,0") "}", 0, "not the size"},
        {"{" ENTRY("a", "-1", "0,4") "}", 4, "entry for a"},
        {"{" ENTRY("a", "1.5", "0,4") "}", 4, "entry for a"},
        {"{" ENTRY("a", "1", "4,0") "}", 4, "entry for a"},
        {"{" ENTRY("a", "0", "0") "}", 0, "entry for a"},
        {"{" ENTRY("a\\u0000b", "1", "0,4") "}", 4, "not valid JSON"},
        {"{\"a\":{\"dtype\":\"Q4\",\"shape\":[],\"data_offsets\":[0,1]}}", 1, "unknown dtype Q4"},
        {"{\"a\":{\"dtype\":\"F4\",\"shape\":[3],\"data_offsets\":[0,1]}}", 1, "not the size"},
        {"{\"__metadata__\":[]}", 0, "__metadata__"},
        {"{" ENTRY("a", "1", "0,4") ",}", 4, "not valid JSON"},
        {"{" ENTRY("a", "1", "0,4"), 4, "not valid JSON"},
        {"{} x", 0, "not valid JSON"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        write_file(cases[i].header, cases[i].data_bytes);
        assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, cases[i].words);
    }
}
END_TEST

START_TEST(names_a_cut_at_any_byte) {
    size_t size;
    write_file("{" ENTRY("a", "2", "0,8") "}", 8);
    read_file("file", &size);
    while (--size > 0) {
        ck_assert_int_eq(truncate("file", (off_t)size), 0);
        assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "truncated");
    }
}
END_TEST

START_TEST(bounds_the_header) {
    byte_buffer out = {0};
    put_number(&out, LDR_MAX_HEADER_BYTES + 1, 8);
    PUT(&out, "{}");
    write_bytes("file", out.items, out.count);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "limit is 100000000");

    out.count = 0;
    PUT(&out, "{\"a\":[");
    for (int i = 0; i < LDR_MAX_JSON_VALUES; i++)
        PUT(&out, "0,");
    PUT(&out, "0]}\0");
    write_file((const char *)out.items, 0);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "too many values");
    free(out.items);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, lists_tensors_in_the_order_of_their_bytes);
    tcase_add_test(tests, reads_every_dtype);
    tcase_add_test(tests, metadata_gives_bytes_a_block_type);
    tcase_add_test(tests, gives_metadata_and_keeps_shards_apart);
    tcase_add_test(tests, refuses_bad_headers);
    tcase_add_test(tests, names_a_cut_at_any_byte);
    tcase_add_test(tests, bounds_the_header);
}
