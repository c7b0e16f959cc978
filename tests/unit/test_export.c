/* Writing exports, and opening them again. */
#include "host/base/text.h"
#include "tests/support/export_job.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static const ldr_checkpoint *opened;

#define assert_holds(path, seed)                           \
    do {                                                   \
        assert_ok(open_test_checkpoint((path), &opened));  \
        ck_assert_int_eq(assert_one_seed(opened), (seed)); \
    } while (0)
#define assert_refused(path, status, words) \
    assert_fails(open_test_checkpoint((path), &opened), (status), (words))

/* Replaces text with text of the same length. */
static void patch(const char *path, const char *from, const char *to) {
    size_t size;
    char *bytes = read_file(path, &size), *found = memmem(bytes, size, from, strlen(from));
    ck_assert_ptr_nonnull(found);
    for (size_t i = 0; to[i]; i++)
        found[i] = to[i];
    write_bytes(path, bytes, size);
}

START_TEST(a_whole_model_is_one_aligned_file) {
    assert_ok(EXPORT("a/b", .seed = 5));
    ck_assert_str_eq(folder_listing("a/b"), "model.safetensors");
    assert_holds("a/b", 5);
    ck_assert_int_eq(opened->exported.layout, LDR_LAYOUT_FUSED);
    ck_assert_int_eq(opened->sharding, LDR_WHOLE);
    ck_assert_str_eq(opened->exported.plugin, "made-up");
    ck_assert_uint_eq(opened->tensors.count, 4);
    for (size_t i = 0; i < opened->tensors.count; i++) {
        const ldr_stored *tensor = &opened->tensors.items[i];
        ck_assert_uint_eq(tensor->pieces->offset % ldr_dtype_of(tensor->dtype)->block_bytes, 0);
    }
}
END_TEST

START_TEST(a_tensor_larger_than_the_buffer_is_cut_into_bands) {
    ldr_info *report;
    assert_ok(EXPORT("out", .seed = 1, .long_rows = 5600001));
    assert_holds("out", 1);
    assert_ok(ldr_verify("out", NULL, NULL, NULL, &report, &test_error));
    ck_assert_int_eq(ldr_info_int(report, "ok", 0), 1);
    ck_assert_int_eq(ldr_info_int(report, "checksums", 0), 4);
    ldr_info_free(report);
}
END_TEST

START_TEST(shards_need_each_other) {
    assert_ok(EXPORT("out", .seed = 1, .max_shard_size = 60));
    ck_assert_str_eq(folder_listing("out"),
                     "model-00001-of-00003.safetensors model-00002-of-00003.safetensors "
                     "model-00003-of-00003.safetensors model.safetensors.index.json");
    assert_holds("out", 1);
    assert_refused("out/model-00002-of-00003.safetensors", LDR_ERROR_NOT_FOUND, "shards 1, 3 are");
    assert_ok(EXPORT("other", .seed = 2, .max_shard_size = 60));
    rename("other/model-00002-of-00003.safetensors", "out/model-00002-of-00003.safetensors");
    assert_refused("out", LDR_ERROR_MODEL, "fingerprint");
    assert_refused("other", LDR_ERROR_NOT_FOUND, "missing");
}
END_TEST

START_TEST(ranks_need_each_other) {
    assert_ok(EXPORT("out", .seed = 1, .tp = 2, .pp = 2));
    assert_holds("out/rank-00002.safetensors", 1);
    ck_assert_int_eq(opened->sharding, LDR_RANKS);
    ck_assert_int_eq(opened->shard_count, 4);
    ck_assert_ptr_nonnull(ldr_checkpoint_find(opened, "lm_head", 3));
    rename("out/rank-00000.safetensors", "renamed.safetensors");
    unlink("out/rank-00003.safetensors");
    assert_refused("out", LDR_ERROR_NOT_FOUND, "ranks 0, 3 are missing");
    assert_refused("renamed.safetensors", LDR_ERROR_NOT_FOUND, "ranks 1, 2, 3 are missing");
    rename("renamed.safetensors", "out/rank-00003.safetensors");
    assert_refused("out", LDR_ERROR_MODEL, "holds rank 0");
}
END_TEST

START_TEST(replicas_stand_in_for_each_other) {
    for (int rank = 1; rank < 4; rank++)
        assert_ok(EXPORT("out", .seed = 1, .tp = 2, .one_rank = true, .rank = rank));
    assert_holds("out", 1);
    ck_assert_uint_eq(opened->tensors.count, 8);
    ck_assert_uint_eq(opened->exported.replica_count, 4);
    assert_contains(opened->tensors.items[0].file, "rank-00002");
    assert_ok(EXPORT("out", .seed = 2, .tp = 2, .one_rank = true, .rank = 0));
    assert_refused("out", LDR_ERROR_MODEL, "mixes files of different exports");
}
END_TEST

START_TEST(more_ranks_than_descriptors_are_written) {
    struct rlimit limit, lowered;
    getrlimit(RLIMIT_NOFILE, &limit);
    lowered = (struct rlimit){150, limit.rlim_max};
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &lowered), 0);
    assert_ok(EXPORT("out", .seed = 1, .tp = 160));
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_holds("out", 1);
}
END_TEST

static void write_source(void) {
    static const char *const names[] = {"tokenizer.json", "generation_config.json", "train.py",
                                        "README.md",      "pytorch_model.bin",      "config.json"};
    for (size_t i = 0; i < LDR_COUNT(names); i++)
        write_text(text_of("source/%s", names[i]), names[i]);
}

#define WHOLE_HF .layout = LDR_LAYOUT_HF, .source_folder = "source"

START_TEST(only_a_whole_hf_export_takes_the_tokenizer_along) {
    write_source();
    assert_ok(EXPORT("whole", WHOLE_HF));
    ck_assert_str_eq(folder_listing("whole"),
                     "config.json generation_config.json model.safetensors tokenizer.json");
    ck_assert_str_eq(read_file("whole/tokenizer.json", NULL), "tokenizer.json");
    write_text("source/modeling_family.py", "");
    assert_ok(EXPORT("code", WHOLE_HF));
    assert_contains(folder_listing("code"), "modeling_family.py tokenizer.json train.py");
    assert_ok(EXPORT("split", WHOLE_HF, .tp = 2));
    ck_assert_str_eq(folder_listing("split"), "rank-00000.safetensors rank-00001.safetensors");
    assert_ok(EXPORT("fused", .source_folder = "source"));
    ck_assert_str_eq(folder_listing("fused"), "model.safetensors");
}
END_TEST

START_TEST(an_edited_configuration_counts_beside_hf_weights_only) {
    write_source();
    assert_ok(EXPORT("hf", WHOLE_HF));
    assert_ok(EXPORT("fused", .seed = 1));
    write_text("hf/config.json", "{\"edited\": 1}");
    write_text("fused/config.json", "{\"edited\": 1}");
    assert_ok(open_test_checkpoint("hf", &opened));
    ck_assert_ptr_nonnull(json_object_get(opened->config, "edited"));
    assert_holds("fused", 1);
    unlink("hf/config.json");
    assert_holds("hf", 0);
}
END_TEST

START_TEST(force_removes_the_earlier_set_and_nothing_else) {
    write_source();
    assert_ok(EXPORT("out", WHOLE_HF, .seed = 1, .max_shard_size = 60));
    write_text("out/notes.txt", "mine");
    write_text("out/vocab.txt", "mine");
    write_text("out/rank-best.safetensors", "mine");
    assert_fails(EXPORT("out", .seed = 2, .tp = 2), LDR_ERROR_IO, "--force");
    assert_holds("out", 1);
    assert_ok(EXPORT("out", .seed = 2, .tp = 2, .force = true));
    ck_assert_str_eq(folder_listing("out"),
                     "notes.txt rank-00000.safetensors "
                     "rank-00001.safetensors rank-best.safetensors vocab.txt");
    write_text("out/config.json", "{\"of\": \"another program\"}");
    assert_ok(EXPORT("out", .seed = 3, .force = true));
    ck_assert_str_eq(folder_listing("out"),
                     "config.json model.safetensors notes.txt rank-best.safetensors vocab.txt");
}
END_TEST

START_TEST(ranks_that_write_at_once_keep_each_others_files) {
    for (int round = 1; round <= 3; round++) {
        assert_ok(EXPORT("out", .tp = 4, .pp = 2, .force = true));
        for (int rank = 0; rank < 4; rank++)
            if (fork() == 0)
                _exit(EXPORT("out", .seed = round, .tp = 2, .one_rank = true, .rank = rank,
                             .force = true));
        for (int status; wait(&status) > 0;)
            ck_assert_int_eq(status, 0);
        ck_assert_str_eq(folder_listing("out"), "rank-00000.safetensors rank-00001.safetensors "
                                                "rank-00002.safetensors rank-00003.safetensors");
        assert_holds("out", round);
    }
}
END_TEST

START_TEST(the_source_is_never_replaced) {
    const char *source = "first/model.safetensors";
    assert_ok(EXPORT("first", .seed = 1));
    ck_assert_int_eq(symlink("first", "alias") | mkdir("soft", 0777) | mkdir("hard", 0777), 0);
    ck_assert_int_eq(symlink("../first/model.safetensors", "soft/model.safetensors"), 0);
    ck_assert_int_eq(link(source, "hard/model.safetensors"), 0);
    static const char *const folders[] = {"first", "alias", "soft", "hard", "soft/../first/."};
    for (size_t i = 0; i < LDR_COUNT(folders); i++)
        for (int tp = 1; tp <= 2; tp++)
            assert_fails(EXPORT(folders[i], .tp = tp, .source = source, .force = true),
                         LDR_ERROR_IO, "its own source");
    /* A link to anything else is replaced, not written through. */
    assert_ok(EXPORT("soft", .seed = 2, .force = true));
    assert_holds("first", 1);
}
END_TEST

static bool cancel_after_reading(void *context, uint64_t done, uint64_t total) {
    (void)context;
    return done < total;
}

START_TEST(a_cancelled_or_impossible_export_leaves_nothing) {
    assert_fails(EXPORT("new/out", .progress = cancel_after_reading), LDR_ERROR_CANCELLED,
                 "cancel");
    ck_assert(!file_exists("new"));
    write_text("file", "");
    assert_fails(EXPORT("file", .force = true), LDR_ERROR_IO, "Not a directory");
    write_text("out/model.safetensors/inner", "");
    assert_fails(EXPORT("out", .force = true), LDR_ERROR_IO, "is a folder");
}
END_TEST

START_TEST(metadata_that_does_not_fit_is_not_believed) {
    assert_ok(EXPORT("renamed", .seed = 1));
    patch("renamed/model.safetensors", "\"embedding\":{", "\"Embedding\":{");
    assert_ok(open_test_checkpoint("renamed", &opened));
    ck_assert(opened->exported.layout == LDR_LAYOUT_UNSET && !opened->config);
    assert_ok(EXPORT("ranks", .tp = 2));
    patch("ranks/rank-00001.safetensors", "[7,3]", "[3,7]");
    assert_refused("ranks", LDR_ERROR_MODEL, "does not describe its tensors");
    assert_ok(EXPORT("newer", .seed = 1));
    patch("newer/model.safetensors", "version\": \"1\"", "version\": \"3\"");
    assert_refused("newer", LDR_ERROR_MODEL, "format version 3");
    assert_ok(EXPORT("damaged", .seed = 1));
    patch("damaged/model.safetensors", "tp\": \"1\"", "tp\": \"0\"");
    assert_refused("damaged", LDR_ERROR_MODEL, "loader.tp");
    assert_ok(EXPORT("path", .seed = 1));
    patch("path/model.safetensors", "plugin\": \"made-up", "plugin\": \"./up.so");
    assert_refused("path", LDR_ERROR_MODEL, "a plugin's name");
}
END_TEST

static const char *fingerprint(const char *path, ldr_outputs outputs, ldr_settings settings,
                               const ldr_adapter *adapter) {
    ldr_fingerprint result;
    assert_ok(open_test_checkpoint(path, &opened));
    assert_ok(ldr_fingerprint_of(opened, adapter, &outputs, &settings, &result, &test_error));
    return text_of("%s", result.text);
}

START_TEST(a_fingerprint_follows_every_tensor_and_no_rank) {
    ldr_outputs outputs = {.layout = LDR_LAYOUT_FUSED, .tp = 2, .pp = 1}, other = outputs;
    ldr_settings plain = {0};
    ck_assert(write_model("a", &SMALL_MODEL) && write_model("b", &SMALL_MODEL));
    const char *first = fingerprint("a", outputs, plain, NULL);
    other.rank = 1;
    ldr_settings elsewhere = {.rank = 1, .io = LDR_IO_DIRECT, .device = LDR_DEVICE_CPU};
    ck_assert_str_eq(fingerprint("b", other, elsewhere, NULL), first);
    other.tp = 4;
    ck_assert_str_ne(fingerprint("a", other, plain, NULL), first);
    ck_assert_str_ne(fingerprint("a", outputs, (ldr_settings){.dtype = LDR_F16}, NULL), first);
    ldr_adapter adapter = {.checkpoint.config = json_pack("{si}", "r", 1)};
    ck_assert_str_ne(fingerprint("a", outputs, plain, &adapter), first);
    json_decref(adapter.checkpoint.config);

    size_t size;
    char *bytes = read_file("a/model.safetensors", &size);
    for (size_t i = 0; i < opened->tensors.count; i++) {
        uint64_t offset = opened->tensors.items[i].pieces->offset;
        bytes[offset] ^= 1;
        write_bytes("b/model.safetensors", bytes, size);
        bytes[offset] ^= 1;
        ck_assert_str_ne(fingerprint("b", outputs, plain, NULL), first);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_whole_model_is_one_aligned_file);
    tcase_add_test(tests, a_tensor_larger_than_the_buffer_is_cut_into_bands);
    tcase_add_test(tests, shards_need_each_other);
    tcase_add_test(tests, ranks_need_each_other);
    tcase_add_test(tests, replicas_stand_in_for_each_other);
    tcase_add_test(tests, more_ranks_than_descriptors_are_written);
    tcase_add_test(tests, only_a_whole_hf_export_takes_the_tokenizer_along);
    tcase_add_test(tests, an_edited_configuration_counts_beside_hf_weights_only);
    tcase_add_test(tests, force_removes_the_earlier_set_and_nothing_else);
    tcase_add_test(tests, ranks_that_write_at_once_keep_each_others_files);
    tcase_add_test(tests, the_source_is_never_replaced);
    tcase_add_test(tests, a_cancelled_or_impossible_export_leaves_nothing);
    tcase_add_test(tests, metadata_that_does_not_fit_is_not_believed);
    tcase_add_test(tests, a_fingerprint_follows_every_tensor_and_no_rank);
}
