/* Plugins and engines that were built against other releases of the headers. */
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>

static void write_frozen_model(void) {
    static const float counting[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                     11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                     22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    const test_tensor tensors[] = {
        {"tokens", LDR_F32, 2, {3, 2}, counting + 1},
        {"0.first.weight", LDR_F32, 2, {8, 2}, counting},
        {"paired.0", LDR_F32, 2, {8, 2}, counting + 16},
        {"net.0.gains.1", LDR_F32, 1, {2}, counting + 7},
        {"net.0.mask", LDR_F32, 1, {2}, counting},
    };
    write_text("model/config.json",
               "{\"model_type\": \"frozen\", \"depth\": 1, \"width\": 2, \"words\": 3}");
    ck_assert(write_safetensors("model/model.safetensors", tensors, LDR_COUNT(tensors), 0));
}

static command_result run_client(const char *plugin) {
    write_frozen_model();
    return run_command("%s model %s", built("abi/abi-client"), plugin);
}

static const char *const compatible[] = {"abi/released.so", "abi/larger.so"};

START_TEST(an_old_engine_loads_through_old_and_larger_rows) {
    command_result result = run_client(built(compatible[_i]));
    ck_assert_str_eq(result.out,
                     "gains: 7 8\n"
                     "frozen, 8 tensors, vocabulary 3, finished 1\n"
                     "layers.0.pair F32 rank 1, 2 axes, 2 by 8, 64 bytes on -1, alias of none:"
                     " 8 10 12 14 24 28 26 30 9 11 13 15 25 29 27 31\n"
                     "lm_head F32 rank 1, 2 axes, 2 by 2, 16 bytes on -1, alias of embedding:"
                     " 5 6 0 0\n");

    const char *flags = text_of("model --plugin %s", built(compatible[_i]));
    result = run_command("loader summary %s --input-shape 1,5 --depth -1", flags);
    assert_contains(result.out, "live_head");
    assert_contains(result.out, "[1, 5, 3]");
    ck_assert_ptr_null(strstr(result.out, "Absent"));
    ck_assert_int_eq(run_command("loader export %s --layout hf --out out", flags).status, 0);
    assert_contains(read_file("out/config.json", NULL), "\"exported\": \"yes\"");
}
END_TEST

/* Named, it is an error; discovered, it is skipped; and both give the reason. */
static void assert_refused(const char *path, const char *reason) {
    command_result result = run_client(path);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.out, reason);
    assert_contains(result.out, path);

    result = run_command(
        "mkdir -p found && cp %s found/bad.so && loader plugins --plugin-dir found", path);
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.out, reason);
    assert_contains(result.out, "llama");

    result = run_command("loader plugins check %s", path);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, reason);
}

START_TEST(a_field_of_a_later_release_is_refused_if_it_is_used) {
    assert_refused(built("abi/newer.so"), "newer");
}
END_TEST

START_TEST(another_major_version_is_refused) {
    assert_refused(built("abi/major.so"), "version 3");
}
END_TEST

START_TEST(a_foreign_library_is_refused) {
    assert_refused(built("lib/libloader.so"), "ldr_plugin_v1");
    write_text("text.so",
               "This is no library, though it is longer than the header of one would be.");
    assert_refused("./text.so", "not a");
}
END_TEST

START_TEST(a_cut_off_file_is_refused) {
    size_t size;
    const char *bytes = read_file(built("abi/released.so"), &size);
    const size_t lengths[] = {40, 200, 4096, 9000};
    for (size_t i = 0; i < LDR_COUNT(lengths); i++) {
        ck_assert_uint_lt(lengths[i], size);
        write_bytes("cut.so", bytes, lengths[i]);
        assert_refused("./cut.so", "truncated");
    }
}
END_TEST

static const char *functions_of(const char *header) {
    return run_command("sed -n 's/^LDR_API.*[ *]\\(ldr_[a-z_]*\\)(.*/\\1/p' %s/%s | sort",
                       TEST_SOURCE_DIR, header)
        .out;
}

static const char *exports_of(const char *library) {
    /* AddressSanitizer adds a marker for each exported variable. */
    return run_command("nm -D --defined-only %s | cut -d' ' -f3 | grep -v ^__odr_asan | sort",
                       built(library))
        .out;
}

START_TEST(the_library_exports_its_header_and_nothing_else) {
    const char *exported = exports_of("lib/libloader.so");
    assert_contains(exported, "ldr_open\n");
    ck_assert_str_eq(exported, functions_of("sdk/include/loader/loader.h"));
    char *released = text_of("%s", functions_of("tests/compat/1.0/loader/loader.h"));
    for (char *name = strtok(released, "\n"); name; name = strtok(NULL, "\n"))
        assert_contains(exported, text_of("%s\n", name));
    assert_contains(run_command("readelf -d %s", built("lib/libloader.so")).out,
                    "[libloader.so.1]");
    ck_assert_str_eq(exports_of("lib/loader/plugins/llama.so"), "ldr_plugin_v2\n");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, an_old_engine_loads_through_old_and_larger_rows, 0,
                        LDR_COUNT(compatible));
    tcase_add_test(tests, a_field_of_a_later_release_is_refused_if_it_is_used);
    tcase_add_test(tests, another_major_version_is_refused);
    tcase_add_test(tests, a_foreign_library_is_refused);
    tcase_add_test(tests, a_cut_off_file_is_refused);
    tcase_add_test(tests, the_library_exports_its_header_and_nothing_else);
}
