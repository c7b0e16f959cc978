/* Finding the model, and saying what is wrong where there is none. */
#include "tests/support/checkpoints.h"
#include "tests/support/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A file with one tensor. Formats are told by content, so any name will do. */
static void write_weights(const char *path, const char *tensor) {
    write_text(path, "");
    ck_assert(write_safetensors(path, &(test_tensor){tensor, LDR_F32, 1, {2}, NULL}, 1, 1));
}

static void write_sharded(void) {
    test_model model = SMALL_MODEL;
    model.shards = 4;
    ck_assert(write_model("m", &model));
}

#define SHARD(number) "model-0000" #number "-of-00004.safetensors"

START_TEST(takes_files_in_order_of_precedence) {
    static const char *const names[] = {"model.safetensors",   "model.safetensors.index.json",
                                        "pytorch_model.bin",   "pytorch_model.bin.index.json",
                                        "consolidated.00.pth", "last.ckpt"};
    write_weights("m/optimizer.pt", "no");
    write_weights("m/training_args.bin", "no");
    for (size_t i = LDR_COUNT(names); i-- > 0;) {
        bool index = strstr(names[i], "index");
        write_weights(index ? text_of("m/shard%zu", i) : text_of("m/%s", names[i]), names[i]);
        if (index)
            write_text(
                text_of("m/%s", names[i]),
                text_of("\xEF\xBB\xBF{\"weight_map\":\r\n{\"%s\":\"shard%zu\"}}", names[i], i));
        assert_ok(open_checkpoint("m"));
        ck_assert_uint_eq(opened.tensors.count, 1);
        stored_named(names[i]);
    }
}
END_TEST

START_TEST(finds_the_configuration) {
    write_text("m/config.json", "{\"a\": NaN}");
    assert_ok(open_checkpoint("m"));
    ck_assert(!opened.format && json_object_get(opened.config, "a"));

    write_text("m/params.json", "{}");
    write_weights("m/consolidated.safetensors", "t");
    assert_ok(open_checkpoint("m"));
    ck_assert_str_eq(opened.config_path, "m/params.json");

    write_weights("blob", "t");
    ck_assert_int_eq(symlink("../blob", "m/model.safetensors"), 0);
    assert_ok(open_checkpoint("m/model.safetensors"));
    ck_assert_str_eq(opened.config_path, "m/config.json");
    ck_assert_str_eq(opened.folder, "m");
}
END_TEST

START_TEST(keeps_the_error_of_a_broken_configuration) {
    write_text("m/config.json", "{\n\"a\": ");
    assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, "line 2");
    write_weights("m/model.safetensors", "t");
    assert_ok(open_checkpoint("m"));
    ck_assert_ptr_null(opened.config);
    assert_contains(opened.config_error, "m/config.json");
    write_text("m/config.json", "<!doctype html>");
    assert_ok(open_checkpoint("m"));
    assert_contains(opened.config_error, "web page");
}
END_TEST

START_TEST(names_all_missing_shards) {
    write_sharded();
    assert_ok(open_checkpoint("m"));
    size_t count = opened.tensors.count;
    rename("m/model.safetensors.index.json", "index");
    assert_ok(open_checkpoint("m"));
    assert_contains(last_warning, "index.json is missing");
    ck_assert_uint_eq(opened.tensors.count, count);

    remove("m/" SHARD(2));
    remove("m/" SHARD(4));
    ck_assert_int_eq(symlink("gone", "m/" SHARD(4)), 0);
    for (int with_index = 0; with_index < 2; with_index++) {
        assert_fails(open_checkpoint("m"), LDR_ERROR_NOT_FOUND,
                     "2 of its 4 shards are missing: " SHARD(2) ", " SHARD(4) " (a dangling link)");
        rename("index", "m/model.safetensors.index.json");
    }
}
END_TEST

START_TEST(checks_the_index_against_the_shards) {
    static const char *const cases[][2] = {
        {"{\"a\":\"1\",\"b\":\"1\"}", "b is missing from m/1"},
        {"{\"a\":\"2\",\"b\":\"1\"}", "a is missing from m/2"},
        {"{\"a\":\"1\",\"b\":\"3\"}", "a is stored twice"},
        {"{\"a\":\"../m/1\"}", "in the model's folder"},
        {"{\"a\":1}", "in the model's folder"},
        {"{}", "names no files"},
    };
    write_weights("m/1", "a");
    write_weights("m/2", "b");
    write_weights("m/3", "a");
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        write_text("m/model.safetensors.index.json", text_of("{\"weight_map\":%s}", cases[i][0]));
        assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, cases[i][1]);
    }
}
END_TEST

START_TEST(reads_consolidated_files_as_slices) {
    write_weights("m/consolidated.00.pth", "t");
    assert_ok(open_checkpoint("m"));
    ck_assert(opened.sharding == LDR_WHOLE && opened.shard_count == 1);
    write_weights("m/consolidated.02.pth", "t");
    assert_fails(open_checkpoint("m"), LDR_ERROR_NOT_FOUND, "missing: consolidated.01.pth");
    write_weights("m/consolidated.01.pth", "t");
    assert_ok(open_checkpoint("m"));
    ck_assert(opened.sharding == LDR_EVEN_SLICES && opened.shard_count == 3);
    ck_assert_str_eq(ldr_checkpoint_find(&opened, "t", 2)->file, "m/consolidated.02.pth");
}
END_TEST

START_TEST(says_what_a_file_is_instead) {
    static const char *const cases[][2] = {
        {"", "empty"},
        {"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull"},
        {"\n<!DOCTYPE html><html>", "web page"},
        {"GGUF\3", "truncated"},
        {"\x1F\x8B\x08 and more", "gzip"},
        {"{\"error\": \"Invalid token\"}\n", "starts with \"{\"error\": \"Invalid token\"}\""},
        {"\1\2\3\4\5\6\7\1\2\3", "unknown format"},
    };
    static const char zeros[600];
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        write_text("m/model.safetensors", cases[i][0]);
        assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, cases[i][1]);
        assert_contains(test_error.message, "m/model.safetensors");
    }
    write_bytes("m/model.safetensors", zeros, sizeof zeros);
    assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, "incomplete download");
    ck_assert_int_eq(symlink("gone", "link"), 0);
    assert_fails(open_checkpoint("link"), LDR_ERROR_NOT_FOUND, "dangling link");
}
END_TEST

START_TEST(says_what_a_folder_holds_instead) {
    write_text("m/README.md", "");
    assert_fails(open_checkpoint("m"), LDR_ERROR_NOT_FOUND, "holds no model");
    write_text("m/config.json", "{}");
    write_text("m/q4.ggml", "tjgg");
    assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, "q4.ggml is GGML");
    write_weights("m/a.pt", "t");
    write_weights("m/b.pt", "t");
    assert_fails(open_checkpoint("m"), LDR_ERROR_NOT_FOUND, "a.pt and b.pt");
    write_text("m/adapter_config.json", "{}");
    assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, "--lora m");
}
END_TEST

static void write_index(const char *path, const char *tensor, const char *shard) {
    write_text(path, text_of("{\"weight_map\": {\"%s\": \"%s\"}}", tensor, shard));
}

START_TEST(takes_the_file_that_the_configuration_names) {
    write_weights("m/model.safetensors", "usual");
    write_weights("m/sub/tuned.safetensors", "tuned");
    write_index("m/tuned.safetensors.index.json", "tuned", "sub/tuned.safetensors");
    static const char *const cases[][3] = {
        {"\"sub/tuned.safetensors\"", "tuned", ""},
        {"\"tuned.safetensors.index.json\"", "tuned", ""},
        {"null", "usual", ""},
        {"\"gone.safetensors\"", "usual", "gone.safetensors is not in the folder"},
        {"\"../m/sub/tuned.safetensors\"", "usual", "is not in the folder"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        write_text("m/config.json", text_of("{\"transformers_weights\": %s}", cases[i][0]));
        assert_ok(open_checkpoint("m"));
        stored_named(cases[i][1]);
        assert_contains(last_warning, cases[i][2]);
        ck_assert(!*last_warning == !*cases[i][2]);
        ck_assert_uint_eq(json_object_size(opened.config), 0);
    }
}
END_TEST

START_TEST(mentions_shards_that_a_single_file_hides) {
    write_weights("m/model.safetensors", "old");
    write_weights("m/pytorch_model.bin", "same");
    write_weights("m/model-00001-of-00002.fp16.safetensors", "variant");
    write_index("m/model.safetensors.index.json", "old", "model.safetensors");
    assert_ok(open_checkpoint("m"));
    ck_assert_str_eq(last_warning, "");
    write_sharded();
    assert_ok(open_checkpoint("m"));
    stored_named("old");
    assert_contains(last_warning, "two sets of weights");
    assert_ok(open_checkpoint("m/model.safetensors.index.json"));
    ck_assert_str_eq(last_warning, "");
}
END_TEST

START_TEST(finds_the_only_variant) {
    write_weights("m/pytorch_model.fp16.bin", "pickled");
    assert_ok(open_checkpoint("m"));
    stored_named("pickled");
    write_weights("m/model.fp16-00001-of-00002.safetensors", "a");
    write_weights("m/model.fp16-00002-of-00002.safetensors", "b");
    write_text("m/model.safetensors.index.fp16.json",
               "{\"weight_map\": {\"a\": \"model.fp16-00001-of-00002.safetensors\", "
               "\"b\": \"model.fp16-00002-of-00002.safetensors\"}}");
    assert_ok(open_checkpoint("m"));
    ck_assert_uint_eq(opened.tensors.count, 2);
    write_weights("m/model.fp32.safetensors", "wide");
    assert_fails(open_checkpoint("m"), LDR_ERROR_NOT_FOUND,
                 "model.fp32.safetensors and model.safetensors.index.fp16.json");
    assert_ok(open_checkpoint("m/model.safetensors.index.fp16.json"));
    stored_named("b");
}
END_TEST

START_TEST(names_distributed_checkpoints) {
    static const char *const cases[][3] = {
        {"model_world_size_2_rank_0.pt", "model_world_size_2_rank_1.pt", "verl.model_merger"},
        {"pytorch_model_fsdp_rank0.bin", "pytorch_model_fsdp_rank1.bin", "FULL_STATE_DICT"},
        {"pytorch_model_fsdp_0/.metadata", "scheduler.pt", "accelerate merge-weights"},
        {".metadata", "__0_0.distcp", "dcp_to_torch"},
    };
    write_weights(text_of("m/%s", cases[_i][0]), "t");
    write_weights(text_of("m/%s", cases[_i][1]), "t");
    assert_fails(open_checkpoint("m"), LDR_ERROR_MODEL, cases[_i][2]);
    write_text("m/config.json", "{}");
    assert_ok(open_checkpoint("m"));
    assert_fails(ldr_checkpoint_need_weights(&opened, &test_error), LDR_ERROR_MODEL, cases[_i][2]);
}
END_TEST

static void write_cache(const char *cache) {
    write_text(text_of("%s/models--org--name/refs/main", cache), "c1\n");
    write_text(text_of("%s/models--org--name/refs/refs/pr/1", cache), "c2");
    write_weights(text_of("%s/models--org--name/snapshots/c1/model.safetensors", cache), cache);
    write_weights(text_of("%s/models--org--name/snapshots/c2/model.safetensors", cache), "other");
}

START_TEST(finds_names_in_the_hub_cache) {
    static const char *const places[][3] = {
        {"HOME", "a", "a/.cache/huggingface/hub"},
        {"XDG_CACHE_HOME", "b", "b/huggingface/hub"},
        {"HF_HOME", "~/c", "a/c/hub"},
        {"HF_HOME", "$HOME/${XDG_CACHE_HOME}c/$UNSET/${HOME/$/~", "a/bc/$UNSET/${HOME/$/~/hub"},
        {"HF_HUB_CACHE", "d", "d"}};
    ck_assert_int_eq(clearenv(), 0);
    for (size_t i = 0; i < LDR_COUNT(places); i++) {
        setenv(places[i][0], places[i][1], 1);
        write_cache(places[i][2]);
        assert_ok(open_checkpoint("org/name"));
        stored_named(places[i][2]);
    }
    assert_ok(open_checkpoint("org/name@refs/pr/1"));
    stored_named("other");
    assert_ok(open_checkpoint("org/name@c2"));
    stored_named("other");
    assert_ok(open_checkpoint("d/models--org--name"));
    stored_named("d");
    assert_fails(open_checkpoint("org/name@v9"), LDR_ERROR_NOT_FOUND,
                 "hf download org/name --revision v9");
    assert_fails(open_checkpoint("./org/name"), LDR_ERROR_NOT_FOUND, "no such file or folder");
    write_weights("org/name/model.safetensors", "local");
    assert_ok(open_checkpoint("org/name"));
    stored_named("local");
}
END_TEST

START_TEST(stays_inside_the_roots) {
    static const char *roots[1];
    write_cache("inside");
    write_weights("outside/model.safetensors", "t");
    write_text("inside/m/config.json", "{}");
    ck_assert_int_eq(symlink("../../outside/model.safetensors", "inside/m/model.safetensors"), 0);
    roots[0] = realpath("inside", NULL);
    opened_files = (ldr_files){.roots = roots, .root_count = 1};
    setenv("HF_HUB_CACHE", "inside", 1);
    assert_ok(open_checkpoint("org/name"));
    assert_fails(open_checkpoint("outside"), LDR_ERROR_DENIED, "outside");
    assert_fails(open_checkpoint("absent"), LDR_ERROR_DENIED, "absent");
    assert_fails(open_checkpoint("inside/m"), LDR_ERROR_DENIED, "model.safetensors");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, takes_files_in_order_of_precedence);
    tcase_add_test(tests, finds_the_configuration);
    tcase_add_test(tests, keeps_the_error_of_a_broken_configuration);
    tcase_add_test(tests, names_all_missing_shards);
    tcase_add_test(tests, checks_the_index_against_the_shards);
    tcase_add_test(tests, reads_consolidated_files_as_slices);
    tcase_add_test(tests, says_what_a_file_is_instead);
    tcase_add_test(tests, says_what_a_folder_holds_instead);
    tcase_add_test(tests, takes_the_file_that_the_configuration_names);
    tcase_add_test(tests, mentions_shards_that_a_single_file_hides);
    tcase_add_test(tests, finds_the_only_variant);
    tcase_add_loop_test(tests, names_distributed_checkpoints, 0, 4);
    tcase_add_test(tests, finds_names_in_the_hub_cache);
    tcase_add_test(tests, stays_inside_the_roots);
}
