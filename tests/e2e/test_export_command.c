/* `loader export` and `loader verify` on a model, and the files that every release must open. */
#include "host/base/text.h"
#include "tests/support/export_job.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <stdlib.h>

#define FROZEN TEST_SOURCE_DIR "/tests/compat/export-v1"

#define assert_command(expected, words, ...)                                                       \
    do {                                                                                           \
        command_result result = run_command(__VA_ARGS__);                                          \
        ck_assert_msg(result.status == (expected), "exit %d: %.1000s", result.status, result.err); \
        assert_contains(text_of("%s%s", result.out, result.err), (words));                         \
    } while (0)

/* FNV-1a of each tensor's name and bytes, summed, so that their order does not matter. */
static uint64_t digest_as_hf(const char *model) {
    const ldr_checkpoint *checkpoint;
    assert_command(0, "", "loader export '%s' --layout hf --out digested --force", model);
    assert_ok(open_test_checkpoint("digested", &checkpoint));
    uint64_t sum = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        size_t size, length = strlen(tensor->name);
        uint8_t *bytes = read_stored(tensor, &size);
        uint64_t hash = 0xCBF29CE484222325U;
        for (size_t k = 0; k < length + size; k++)
            hash = (hash ^ (k < length ? (uint8_t)tensor->name[k] : bytes[k - length])) *
                   0x100000001B3U;
        sum += hash;
        free(bytes);
    }
    return sum;
}

/* One tiny model, exported five ways by the first release. Never write these files again. */
static const char *const frozen_sets[] = {"fused", "hf-shards", "raw", "ranks", "paddle"};

START_TEST(version_1_files_load_to_known_bits) {
    const char *path = text_of(FROZEN "/%s", frozen_sets[_i]);
    ck_assert_uint_eq(digest_as_hf(path), 0x8BB0D08D25605711U);
    assert_command(0, "", "loader verify '%s'", path);
}
END_TEST

START_TEST(a_raw_export_of_an_export_is_a_model) {
    assert_command(0, "", "loader export '" FROZEN "/%s' --layout raw --out raw && loader raw",
                   frozen_sets[_i]);
}
END_TEST

static void write_fine_tunes(void) {
    const ldr_checkpoint *checkpoint;
    size_t size;
    ck_assert(write_model("a", &SMALL_MODEL) && write_model("b", &SMALL_MODEL));
    assert_ok(open_test_checkpoint("a", &checkpoint));
    const ldr_stored *changed =
        ldr_checkpoint_find(checkpoint, "model.layers.1.mlp.up_proj.weight", 0);
    char *bytes = read_file("a/model.safetensors", &size);
    bytes[changed->pieces->offset + 2000] ^= 1;
    write_bytes("b/model.safetensors", bytes, size);
}

static const char *const formats[] = {"", "--format paddle"};

START_TEST(ranks_of_two_fine_tunes_are_not_merged) {
    write_fine_tunes();
    assert_command(0, "", "loader export a --out set/ --tp 2 --rank 0 %s", formats[_i]);
    assert_command(1, "rank 1 is missing", "loader set");
    assert_command(0, "", "loader export b --out set/ --tp 2 --rank 1 %s", formats[_i]);
    assert_command(1, "fingerprint", "loader set");
    assert_command(0, "",
                   "cp -r a copy && loader export copy --out set/ --tp 2 --rank 1 --force %s",
                   formats[_i]);
    ck_assert_uint_eq(digest_as_hf("set"), digest_as_hf("a"));
}
END_TEST

START_TEST(separate_ranks_of_a_tied_model_give_it_back) {
    test_model model = SMALL_MODEL;
    model.tied = model.biases = true;
    ck_assert(write_model("model", &model));
    assert_command(0, "",
                   "for rank in 0 1 2 3 4 5 6 7; do "
                   "loader export model --out set/ --tp 4 --pp 2 --rank $rank %s || exit; done",
                   formats[_i]);
    ck_assert_uint_eq(digest_as_hf("set"), digest_as_hf("model"));
}
END_TEST

START_TEST(an_export_keeps_its_source_and_an_earlier_set) {
    write_fine_tunes();
    uint64_t digest = digest_as_hf("a");
    assert_command(1, "its own source", "loader export a --out a --layout hf --force");
    assert_command(1, "its own source",
                   "ln -s a link && loader export a --out link --tp 2 --force");
    assert_command(0, "", "loader export a --out out --max-shard-size 20KB");
    assert_command(1, "its own source", "loader export out --out out --force");
    assert_command(1, "--force", "loader export b --out out");
    assert_command(1, "cannot write", "ulimit -f 20; loader export b --out out --force");
    ck_assert_uint_eq(digest_as_hf("out"), digest);
    ck_assert_uint_eq(digest_as_hf("a"), digest);
    assert_command(0, "", "loader export b --out out --force");
    ck_assert_str_eq(folder_listing("out"), "model.safetensors");
    ck_assert_uint_ne(digest_as_hf("out"), digest);
}
END_TEST

START_TEST(verify_names_a_damaged_tensor) {
    size_t size;
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_command(0, "", "loader export model --out out && loader verify out");
    char *bytes = read_file("out/model.safetensors", &size);
    bytes[size - 2] ^= 1;
    write_bytes("out/model.safetensors", bytes, size);
    assert_command(1, "lm_head", "loader verify out");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, version_1_files_load_to_known_bits, 0, LDR_COUNT(frozen_sets));
    tcase_add_loop_test(tests, a_raw_export_of_an_export_is_a_model, 0, LDR_COUNT(frozen_sets));
    tcase_add_loop_test(tests, ranks_of_two_fine_tunes_are_not_merged, 0, LDR_COUNT(formats));
    tcase_add_loop_test(tests, separate_ranks_of_a_tied_model_give_it_back, 0, LDR_COUNT(formats));
    tcase_add_test(tests, an_export_keeps_its_source_and_an_earlier_set);
    tcase_add_test(tests, verify_names_a_damaged_tensor);
}
