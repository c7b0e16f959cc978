#include "host/formats/limits.h"
#include "host/formats/torch/pickle.h"
#include "tests/support/pickles.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

static ldr_files files;
static ldr_pickle pickle;
static ldr_pickled *value;

static ldr_status read_bytes(const void *bytes, size_t size) {
    ldr_source *source;
    ldr_cursor cursor;
    ldr_pickle_free(&pickle);
    assert_ok(ldr_files_add_memory(&files, "pickle", bytes, size, &source, &test_error));
    ldr_cursor_start(&cursor, source, 0, size);
    return ldr_pickle_read(&pickle, &cursor, &value, &test_error);
}

#define READ(literal) read_bytes((literal), sizeof(literal) - 1)

START_TEST(reads_every_form_of_number) {
    static const int64_t expected[] = {255, 65535, -2, -129, INT64_MIN, 0, -7, 5000000000, 1};
    int64_t found[16];
    int count;
    assert_ok(READ("(K\xFFM\xFF\xFFJ\xFE\xFF\xFF\xFF\x8A\2\x7F\xFF\x8A\10\0\0\0\0\0\0\0\x80\x8A\0"
                   "I-7\nL5000000000L\n\x8B\1\0\0\0\1t."));
    ck_assert(ldr_pickled_integers(value, found, 16, &count));
    ck_assert_int_eq(count, LDR_COUNT(expected));
    ck_assert_mem_eq(found, expected, sizeof expected);
    ck_assert(!ldr_pickled_integers(value, found, 8, &count));

    assert_ok(READ("(G\x3F\xF8\0\0\0\0\0\0F-0.25\nI01\n\x89L99999999999999999999L\nNl."));
    ck_assert(value->items[0]->real == 1.5 && value->items[1]->real == -0.25);
    ck_assert(value->items[2]->kind == LDR_PICKLED_BOOL && value->items[2]->integer == 1);
    ck_assert(value->items[3]->kind == LDR_PICKLED_BOOL && value->items[3]->integer == 0);
    ck_assert(value->items[4]->kind == LDR_PICKLED_OPAQUE);
    ck_assert(value->items[5]->kind == LDR_PICKLED_NONE);
}
END_TEST

START_TEST(reads_every_form_of_text) {
    assert_ok(READ("(X\3\0\0\0\xC3\xA9\n\x8C\3\xC3\xA9\n\x8D\3\0\0\0\0\0\0\0\xC3\xA9\nU\3\xC3\xA9\n"
                   "T\3\0\0\0\xC3\xA9\nV\xE9\\u000a\nS'\\xc3\\xa9\\n'\nt."));
    ck_assert_uint_eq(value->count, 7);
    for (size_t i = 0; i < value->count; i++)
        ck_assert_str_eq(ldr_pickled_text(value->items[i]), "\xC3\xA9\n");
}
END_TEST

START_TEST(leaves_bytes_in_the_file) {
    assert_ok(READ("\x80\5\x95\0\0\0\0\0\0\0\0C\3xyz\x96\1\0\0\0\0\0\0\0z\x86."));
    const ldr_pickled *bytes = value->items[0];
    ck_assert(bytes->kind == LDR_PICKLED_BYTES && !bytes->string.text);
    ck_assert(bytes->string.offset == 13 && bytes->string.length == 3);
    ck_assert_int_eq(value->items[1]->string.offset, 25);
}
END_TEST

START_TEST(records_calls_and_makes_none) {
    assert_ok(READ("cos\nmkdir\n(U\4madetR}U\1kK\7sb."));
    ck_assert(!file_exists("made"));
    ck_assert_str_eq(ldr_pickled_name(value), "os.mkdir");
    ck_assert_str_eq(ldr_pickled_text(ldr_pickled_argument(value, 0)), "made");
    ck_assert_int_eq(ldr_pickled_get(value->call.state, "k")->integer, 7);

    assert_ok(READ("(\x8C\1m\x8C\1C\x93\x94K\1\x85\x81h\0K\1\x85}\x92(h\0K\1o(K\1im\nC\nl."));
    ck_assert_uint_eq(value->count, 4);
    for (size_t i = 0; i < value->count; i++) {
        ck_assert_str_eq(ldr_pickled_name(value->items[i]), "m.C");
        ck_assert_int_eq(ldr_pickled_argument(value->items[i], 0)->integer, 1);
    }
}
END_TEST

START_TEST(reads_subclasses_of_dict_as_dicts) {
    assert_ok(READ("(ccollections\nOrderedDict\nq\0)RU\1kK\7s}b"
                   "h\0((U\1kK\7ll\x85R"
                   "ccollections\ndefaultdict\n)R(U\1kK\6U\1kK\7u"
                   "ccopy_reg\n_reconstructor\n(NN(U\1kK\7dtRl."));
    ck_assert_uint_eq(value->count, 4);
    for (size_t i = 0; i < value->count; i++)
        ck_assert_int_eq(ldr_pickled_get(value->items[i], "k")->integer, 7);
}
END_TEST

START_TEST(shares_remembered_values) {
    assert_ok(READ("]p5\ng5\nar\0\1\0\0j\0\1\0\0a20(N1."));
    ck_assert(value->count == 2 && value->items[0] == value && value->items[1] == value);
}
END_TEST

START_TEST(refuses_malformed_pickles) {
    assert_fails(READ("."), LDR_ERROR_MODEL, "without its operands");
    assert_fails(READ("N(\x85."), LDR_ERROR_MODEL, "without its operands");
    assert_fails(READ("Nt."), LDR_ERROR_MODEL, "without its operands");
    assert_fails(READ("}(Nu."), LDR_ERROR_MODEL, "key without a value");
    assert_fails(READ("K\1Na."), LDR_ERROR_MODEL, "holds none");
    assert_fails(READ("h\1."), LDR_ERROR_MODEL, "reference to nothing");
    assert_fails(READ("Nr\xFF\xFF\xFF\x7F."), LDR_ERROR_MODEL, "memo index");
    assert_fails(READ("NNR."), LDR_ERROR_MODEL, "call without arguments");
    assert_fails(READ("I1x\n."), LDR_ERROR_MODEL, "malformed number");
    assert_fails(READ("\xFF"), LDR_ERROR_MODEL, "unknown opcode");
    assert_fails(READ("\x80\6N."), LDR_ERROR_MODEL, "protocol 6");
    assert_fails(READ("\x8E\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF."), LDR_ERROR_MODEL, "truncated");
    assert_fails(READ("]"), LDR_ERROR_MODEL, "truncated");
}
END_TEST

START_TEST(bounds_the_stack_and_memory) {
    byte_buffer out = {0};
    for (int i = 0; i < LDR_MAX_PICKLE_STACK + 2; i++)
        PUT(&out, "(");
    assert_fails(read_bytes(out.items, out.count), LDR_ERROR_MODEL, "limit of 2100000 nested");

    /* Each four bytes make a new copy of a long name. */
    static char name[60000];
    memset(name, 'n', sizeof name - 1);
    out.count = 0;
    pickle_text(&out, name);
    for (int i = 0; i < 3000; i++)
        PUT(&out, "22\x93"
                  "0");
    assert_fails(read_bytes(out.items, out.count), LDR_ERROR_MODEL, "bytes of memory");
    free(out.items);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, reads_every_form_of_number);
    tcase_add_test(tests, reads_every_form_of_text);
    tcase_add_test(tests, leaves_bytes_in_the_file);
    tcase_add_test(tests, records_calls_and_makes_none);
    tcase_add_test(tests, reads_subclasses_of_dict_as_dicts);
    tcase_add_test(tests, shares_remembered_values);
    tcase_add_test(tests, refuses_malformed_pickles);
    tcase_add_test(tests, bounds_the_stack_and_memory);
}
