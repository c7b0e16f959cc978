/* Damaged files, through loader.h and the command. */
#include "host/base/text.h"
#include "tests/support/checkpoints.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"
#include "tests/support/remote.h"

#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#define EMBEDDING "model.embed_tokens.weight"

static void flip(const char *path, uint64_t offset, unsigned char bits) {
    int file = open(path, O_RDWR);
    unsigned char byte;
    ck_assert_int_eq(pread(file, &byte, 1, (off_t)offset), 1);
    byte ^= bits;
    ck_assert_int_eq(pwrite(file, &byte, 1, (off_t)offset), 1);
    close(file);
}

static void damage(const char *model, const char *name, uint64_t offset) {
    assert_ok(open_checkpoint(model));
    flip(stored_named(name)->file, stored_named(name)->pieces->offset + offset, 1);
}

static void replace_text(const char *path, const char *old, const char *new) {
    size_t size;
    char *bytes = read_file(path, &size), *found = memmem(bytes, size, old, strlen(old));
    ck_assert_msg(found && strlen(old) == strlen(new), "%s has no %s", path, old);
    memcpy(found, new, strlen(old));
    write_bytes(path, bytes, size);
}

static int64_t reported(const char *model, const char *settings, const char *key) {
    ldr_weights *weights = load_on_host(model, settings);
    int64_t number = ldr_info_int(ldr_weights_info(weights), key, -1);
    ldr_weights_free(weights);
    return number;
}

static void assert_refused(const char *model, const char *settings, const char *words) {
    ldr_weights *weights;
    assert_fails(try_load(model, settings, &weights), LDR_ERROR_MODEL, words);
}

static const struct {
    const char *settings, *files[2];
} flipped_exports[] = {{"layout=fused", {"model.safetensors", "model.safetensors"}},
                       {"layout=hf dtype=fp16", {"model.safetensors", "model.safetensors"}},
                       {"tp=2", {"rank-00000.safetensors", "rank-00001.safetensors"}},
                       {"layout=hf max_shard_size=60KB",
                        {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}}};

static void assert_same_description(const ldr_weights *a, const ldr_weights *b) {
    json_t *first = json_loads(ldr_info_json(ldr_weights_info(a)), 0, NULL);
    json_t *second = json_loads(ldr_info_json(ldr_weights_info(b)), 0, NULL);
    ck_assert_uint_gt(json_object_size(json_object_get(first, "model")), 0);
    ck_assert(json_equal(json_object_get(first, "model"), json_object_get(second, "model")));
    json_decref(first);
    json_decref(second);
}

/* 1,000 flips in all. Two of three are in a header, where the bytes differ in kind. */
START_TEST(no_flipped_byte_changes_a_load_in_silence) {
    ck_assert(write_model("model", &SMALL_MODEL));
    export_to("model", flipped_exports[_i].settings, "out");
    ldr_weights *right = load_on_host("out", "");
    uint64_t seed = 16 + (uint64_t)_i, sizes[2], headers[2];
    const char *paths[2];
    for (int i = 0; i < 2; i++) {
        size_t size;
        paths[i] = text_of("out/%s", flipped_exports[_i].files[i]);
        memcpy(&headers[i], read_file(paths[i], &size), sizeof *headers);
        sizes[i] = size;
    }
    int refused = 0;
    for (int round = 0; round < 250; round++) {
        int file = round % 2;
        uint64_t offset = random_next(&seed) % (round % 3 ? 8 + headers[file] : sizes[file]);
        /* One bit leaves most text valid, which is the harder case. */
        int64_t bits = round % 5 ? 1 << random_between(&seed, 0, 4) : random_between(&seed, 1, 255);
        flip(paths[file], offset, (unsigned char)bits);
        ldr_weights *found = NULL;
        refused += try_load("out", "", &found) != LDR_OK;
        flip(paths[file], offset, (unsigned char)bits);
        if (!found || ldr_info_text(ldr_weights_info(found), "warnings.0", NULL)) {
            ldr_weights_free(found);
            continue;
        }
        assert_same_description(right, found);
        static const char *const keys[] = {"config", "plugin", "variant", "layout"};
        for (size_t i = 0; i < LDR_COUNT(keys); i++)
            ck_assert_str_eq(ldr_info_text(ldr_weights_info(found), keys[i], ""),
                             ldr_info_text(ldr_weights_info(right), keys[i], "none"));
        assert_same_weights(load_on_host("out", ""), found);
    }
    ck_assert_int_gt(refused, 150);
    ldr_weights_free(right);
}
END_TEST

START_TEST(a_rank_checks_the_blocks_that_it_reads) {
    test_model model = SMALL_MODEL;
    model.vocab = 60000; /* 4.6 MiB in each of the embedding and the head */
    ck_assert(write_model("model", &model));
    export_to("model", "layout=hf", "out");
    int64_t bytes = reported("out", "", "bytes");
    ck_assert_int_eq(reported("model", "", "bytes_checked"), 0);
    ck_assert_int_eq(reported("out", "", "bytes_checked"), bytes);
    ck_assert_int_eq(reported("out", "", "bytes_read"), bytes);
    ck_assert_int_eq(reported("out", "checksums=none", "bytes_checked"), 0);
    damage("out", EMBEDDING, 4700000);
    int64_t checked = reported("out", "tp=4 rank=1", "bytes_checked");
    ck_assert(checked >= bytes / 4 && checked < bytes / 2);
    assert_refused("out", "tp=4 rank=3", "checksum of " EMBEDDING);
    ck_assert_int_eq(reported("out", "checksums=none", "bytes"), bytes);
}
END_TEST

START_TEST(damage_is_not_exported_with_fresh_checksums) {
    ck_assert(write_model("model", &SMALL_MODEL));
    export_to("model", _i ? "format=paddle" : "", "out/");
    damage("out", "embedding", 100);
    command_result result = run_command("loader export out --out again");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "checksum of embedding");
    ck_assert(!file_exists("again"));
}
END_TEST

START_TEST(an_export_without_blocks_is_checked_by_tensor) {
    ck_assert_int_eq(
        run_command("cp -r " TEST_SOURCE_DIR "/tests/compat/export-v1/fused old").status, 0);
    ck_assert_int_eq(reported("old", "", "bytes_checked"), reported("old", "", "bytes"));
    damage("old", "embedding", 5);
    assert_refused("old", "", "checksum of embedding");
}
END_TEST

START_TEST(the_configuration_and_the_dtypes_are_covered) {
    static const char *const edits[][2] = {{"\"dtype\":\"F16\"", "\"dtype\":\"I16\""},
                                           {"\\\"llama\\\"", "\\\"qwen2\\\""}};
    ck_assert(write_model("model", &SMALL_MODEL));
    export_to("model", "dtype=fp16", "out");
    replace_text("out/model.safetensors", edits[_i][0], edits[_i][1]);
    assert_refused("out", "layout=raw", "checksum of its header");
    ck_assert_int_gt(reported("out", "layout=raw checksums=none", "bytes"), 0);
    command_result result = run_command("loader verify out");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "checksum of its header");
}
END_TEST

START_TEST(the_config_file_of_an_export_stays_editable) {
    ck_assert(write_model("model", &SMALL_MODEL));
    export_to("model", "layout=hf", "out");
    replace_text("out/config.json", "\"silu\"", "\"gelu\"");
    ck_assert_int_eq(reported("out", "", "bytes_checked"), reported("out", "", "bytes"));
    assert_contains(run_command("loader out --json --device cpu").out, "\"gelu\"");
}
END_TEST

START_TEST(a_zip_is_checked_unless_it_has_no_crc) {
    torch_writer writer = {0};
    pickle_matrix(&writer, 30, 20, NULL);
    save_torch(&writer, "weights.pt", _i ? TORCH_NO_CRC : 0);
    ck_assert_int_eq(reported("weights.pt", "layout=raw", "bytes_checked"), _i ? 0 : 2400);
    damage("weights.pt", "tensor", 1000);
    if (_i)
        ck_assert_int_eq(reported("weights.pt", "layout=raw", "bytes"), 2400);
    else
        assert_refused("weights.pt", "layout=raw", "CRC checksum of root/data/0");
}
END_TEST

START_TEST(a_blob_of_the_hub_is_checked_against_its_name) {
    ck_assert(write_model("model", &SMALL_MODEL));
    if (_i)
        export_to("model", "layout=hf", "exported");
    size_t size;
    const char *folder = _i ? "exported" : "model";
    read_file(text_of("%s/model.safetensors", folder), &size);
    ck_assert_int_eq(
        run_command("mkdir blobs && cd %s && name=$(sha256sum model.safetensors | cut -c1-64) && "
                    "mv model.safetensors ../blobs/$name && ln -s ../blobs/$name model.safetensors",
                    folder)
            .status,
        0);
    ck_assert_int_eq(reported(folder, "checksums=all", "bytes_checked"), (int64_t)size);
    ck_assert_int_eq(reported(folder, "checksums=all", "bytes_read"), (int64_t)size);
    ck_assert_int_eq(reported(folder, "checksums=all pp=3 rank=1", "bytes_checked"), (int64_t)size);
    ck_assert_int_eq(run_command("loader verify %s", folder).status, 0);
    damage(folder, EMBEDDING, 0);
    ck_assert_int_gt(reported(folder, "pp=3 rank=1", "bytes"), 0);
    assert_refused(folder, "checksums=all pp=3 rank=1", "SHA-256");
    command_result result = run_command("loader verify %s", folder);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "SHA-256");
}
END_TEST

START_TEST(remote_files_are_checked_like_local_ones) {
    const origin *server = start_services(NULL);
    ck_assert(write_model("model", &SMALL_MODEL));
    export_to("model", "", "m");
    torch_writer writer = {0};
    pickle_matrix(&writer, 30, 20, NULL);
    save_torch(&writer, "m/weights.pt", 0);
    const char *export = url_of(server, _i, "m"), *zip = url_of(server, _i, "m/weights.pt");
    ck_assert_int_eq(reported(export, "", "bytes_checked"), reported("m", "", "bytes"));
    ck_assert_int_eq(reported(zip, "layout=raw", "bytes_checked"), 2400);
    damage("m", "lm_head", 7);
    damage("m/weights.pt", "tensor", 7);
    assert_refused(export, "", "checksum of lm_head");
    assert_refused(zip, "layout=raw", "CRC checksum");
}
END_TEST

START_TEST(an_unfinished_download_is_warned_of) {
    ck_assert(write_model("model", &SMALL_MODEL));
    ck_assert_str_eq(run_command("loader model --device cpu").err, "");
    const char *path = "model/model.safetensors";
    size_t size;
    char *bytes = read_file(path, &size);
    if (_i) {
        write_text("model/model.safetensors.aria2", "");
    } else {
        write_bytes(path, bytes, 16384);
        ck_assert_int_eq(truncate(path, (off_t)size), 0);
    }
    static const char *const commands[] = {"model --device cpu", "verify model",
                                           "export model --out out"};
    for (size_t i = 0; i < LDR_COUNT(commands); i++) {
        command_result result = run_command("loader %s", commands[i]);
        ck_assert_int_eq(result.status, 0);
        assert_contains(result.err, "incomplete download");
    }
    ck_assert_str_eq(run_command("loader summary model").err, "");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, no_flipped_byte_changes_a_load_in_silence, 0,
                        LDR_COUNT(flipped_exports));
    tcase_add_test(tests, a_rank_checks_the_blocks_that_it_reads);
    tcase_add_loop_test(tests, damage_is_not_exported_with_fresh_checksums, 0, 2);
    tcase_add_test(tests, an_export_without_blocks_is_checked_by_tensor);
    tcase_add_loop_test(tests, the_configuration_and_the_dtypes_are_covered, 0, 2);
    tcase_add_test(tests, the_config_file_of_an_export_stays_editable);
    tcase_add_loop_test(tests, a_zip_is_checked_unless_it_has_no_crc, 0, 2);
    tcase_add_loop_test(tests, a_blob_of_the_hub_is_checked_against_its_name, 0, 2);
    tcase_add_loop_test(tests, remote_files_are_checked_like_local_ones, 0, URL_KINDS);
    tcase_add_loop_test(tests, an_unfinished_download_is_warned_of, 0, 2);
}
