/* A load holds one version of its files, or fails. */
#include "host/base/text.h"
#include "host/storage/pins.h"
#include "tests/support/checkpoints.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define EMBEDDING "model.embed_tokens.weight"
#define shell(...) ck_assert_int_eq(run_command(__VA_ARGS__).status, 0)

static void write_versions(int shards) {
    test_model model = SMALL_MODEL;
    model.shards = shards;
    ck_assert(write_model("v1", &model));
    model.seed++;
    ck_assert(write_model("v2", &model));
}

/* v2 differs from v1 in two rows, one for each half of the vocabulary, that no sample covers. */
static void write_fine_tunes(void) {
    test_model model = SMALL_MODEL;
    model.vocab = 4000;
    ck_assert(write_model("v1", &model) && write_model("v2", &model));
    assert_ok(open_checkpoint("v2"));
    int file = open("v2/model.safetensors", O_WRONLY);
    for (uint64_t row = 100; row < 4000; row += 2200)
        ck_assert_int_eq(
            pwrite(file, "@@@@", 4, (off_t)(stored_named(EMBEDDING)->pieces->offset + row * 80)),
            4);
    close(file);
}

static void assert_refused(const char *model, const char *words) {
    ldr_weights *weights;
    assert_fails(try_load(model, "", &weights), LDR_ERROR_MODEL, words);
}

static void assert_holds(const char *model, const char *version) {
    assert_same_weights(load_on_host(version, "layout=hf"), load_on_host(model, "layout=hf"));
}

START_TEST(a_pinned_folder_stays_what_it_was) {
    write_text("v1/a", "1");
    write_text("v2/a", "22");
    write_text("v2/b", "22");
    shell(_i ? "mv v1 current" : "ln -s v1 current");
    ldr_files files = {0};
    ldr_source *source;
    assert_ok(ldr_files_pin(&files, "current/", &test_error));
    ck_assert(!ldr_files_in_flux(&files));
    shell(_i ? "mv current v1 && mv v2 current" : "ln -sfn v2 current");
    assert_ok(ldr_files_open(&files, "current/a", &source, &test_error));
    ck_assert(source->size == 1 && !ldr_files_exists(&files, "current/b"));
    ck_assert(ldr_files_in_flux(&files) && !ldr_files_outdated(&files));
    shell("cp v1/a v1/new && mv v1/new v1/a");
    ck_assert_ptr_eq(ldr_files_outdated(&files), source);
    ldr_files_close(&files);
}
END_TEST

static atomic_bool finished;

static void *turn_link(void *unused) {
    for (int i = 0; !atomic_load(&finished); i++)
        if (symlink(i % 2 ? "v1" : "v2", "next") != 0 || rename("next", "current") != 0)
            abort();
    return unused;
}

static uint64_t digest_of(ldr_weights *weights) {
    uint64_t digest = 0;
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++)
        digest = digest * 31 + *(const uint64_t *)ldr_tensors_at(tensors, i)->data;
    ldr_weights_free(weights);
    return digest;
}

START_TEST(a_link_that_is_turned_never_mixes_two_models) {
    write_versions(8);
    shell("ln -s v1 current");
    uint64_t v1 = digest_of(load_on_host("v1", "")), v2 = digest_of(load_on_host("v2", ""));
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, turn_link, NULL), 0);
    for (int i = 0; i < 100; i++) {
        uint64_t found =
            digest_of(load_on_host(i % 2 ? "current" : "current/model.safetensors.index.json", ""));
        ck_assert(found == v1 || found == v2);
    }
    atomic_store(&finished, true);
    pthread_join(thread, NULL);
}
END_TEST

START_TEST(loads_go_on_while_an_export_is_replaced) {
    write_versions(1);
    const char *split = _i ? "--tp 4" : "--layout hf --max-shard-size 30KB";
    command_result result =
        run_command("loader export v1 %s --out live >/dev/null || exit 2\n"
                    "(for i in $(seq 20); do loader export v$((i %% 2 + 1)) %s --out live --force "
                    "|| break; done; touch done) >/dev/null &\n"
                    "until [ -e done ]; do loader live --device cpu >/dev/null; done; wait",
                    split, split);
    ck_assert_str_eq(result.err, "");
}
END_TEST

static const struct {
    const char *command;
    bool harmless;
} changes[] = {{"cp -p v2/model.safetensors v1/", false}, {"chmod 600 v1/model.safetensors", true},
               {"ln v1/model.safetensors other", true},   {"mv v1/model.safetensors other", true},
               {"mv v2/model.safetensors v1/", true},     {"rm -r v1", true}};

START_TEST(a_rewrite_is_noticed_though_size_and_time_are_the_same) {
    write_versions(1);
    /* The pause lets a coarse clock move on. */
    shell("touch -d @1 v1/* v2/* && cp -r v1 original && sleep 0.02");
    ldr_plan *plan;
    ldr_weights *weights;
    assert_ok(try_plan("v1", "device=cpu", &plan));
    shell("%s", changes[_i].command);
    ldr_status status = ldr_load(plan, NULL, NULL, &weights, &test_error);
    if (changes[_i].harmless) {
        assert_ok(status);
        assert_same_weights(load_on_host("original", ""), weights);
    } else {
        assert_fails(status, LDR_ERROR_IO, "changed after it was opened");
        /* The server tells loads apart by this. */
        weights = load_on_host("v1", "");
        ck_assert_str_ne(ldr_info_text(ldr_weights_info(weights), "identity", ""),
                         ldr_info_text(ldr_plan_info(plan), "identity", ""));
        ldr_weights_free(weights);
    }
    ldr_plan_free(plan);
}
END_TEST

START_TEST(files_of_two_fine_tunes_do_not_mix) {
    write_fine_tunes();
    const char *split = _i ? "tp=2" : "layout=hf max_shard_size=400KB";
    export_to("v1", split, "first");
    export_to("v2", split, "second");
    if (_i) {
        shell("cp second/rank-00000.safetensors first/");
    } else {
        assert_ok(open_checkpoint("second"));
        shell("cp %s first/", stored_named(EMBEDDING)->file);
    }
    assert_refused("first", "fingerprints agree");
}
END_TEST

START_TEST(the_earlier_export_stays_until_every_rank_is_replaced) {
    write_fine_tunes();
    const char *format = _i & 2 ? "format=paddle tp=2" : "tp=2";
    const char *kept = _i & 2 ? "out/.loader-earlier-saved_parameters" : "out/.loader-earlier";
    if (_i & 1)
        export_to("v1", format, "out/");
    for (int rank = 0; rank < 2 && !(_i & 1); rank++)
        export_to("v1", text_of("%s rank=%d", format, rank), "out/");
    export_to("v1", text_of("%s rank=0 force=true", format), "out/");
    ck_assert(!file_exists(kept));
    assert_holds("out", "v1");
    for (int again = 0; again < 2; again++) {
        export_to("v2", text_of("%s rank=0 force=true", format), "out/");
        assert_refused("out", "mixes files of different exports");
        assert_contains(test_error.message, ".loader-earlier");
        assert_holds(kept, "v1");
    }
    export_to("v2", text_of("%s rank=1 force=true", format), "out/");
    ck_assert(!file_exists(kept));
    assert_holds("out", "v2");
}
END_TEST

static void write_meta_shard(int shard, float norm, int flags) {
    const float values[4] = {1, 1, 1, norm};
    static const struct {
        const char *name;
        int64_t rows, columns;
    } matrices[] = {
        {"tok_embeddings.weight", 6, 2},           {"output.weight", 3, 4},
        {"layers.0.attention.wq.weight", 2, 4},    {"layers.0.attention.wk.weight", 2, 4},
        {"layers.0.attention.wv.weight", 2, 4},    {"layers.0.attention.wo.weight", 4, 2},
        {"layers.0.feed_forward.w1.weight", 6, 4}, {"layers.0.feed_forward.w3.weight", 6, 4},
        {"layers.0.feed_forward.w2.weight", 4, 6}, {"layers.0.attention_norm.weight", 4, 0},
        {"layers.0.ffn_norm.weight", 4, 0},        {"norm.weight", 4, 0}};
    torch_writer writer = {0};
    PUT(&writer.object, "}(");
    for (size_t i = 0; i < LDR_COUNT(matrices); i++) {
        pickle_text(&writer.object, matrices[i].name);
        pickle_matrix(&writer, matrices[i].rows, matrices[i].columns, i == 10 ? values : NULL);
    }
    PUT(&writer.object, "u");
    save_torch(&writer, text_of("meta/consolidated.%02d.pth", shard), flags);
}

START_TEST(shards_whose_norms_disagree_are_refused) {
    static const int containers[] = {0, TORCH_NO_CRC, TORCH_LEGACY};
    write_text("meta/params.json",
               "{\"dim\": 4, \"n_layers\": 1, \"n_heads\": 2, \"multiple_of\": 4, "
               "\"norm_eps\": 1e-5, \"vocab_size\": 6}");
    write_meta_shard(0, 1, containers[_i]);
    write_meta_shard(1, 1, containers[_i]);
    ldr_weights_free(load_on_host("meta", ""));
    shell("loader verify meta");
    write_meta_shard(1, 2, containers[_i]);
    assert_refused("meta", "layers.0.ffn_norm.weight differs between meta/consolidated.00.pth and");
    command_result result = run_command("loader verify meta");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "disagree");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_pinned_folder_stays_what_it_was, 0, 2);
    tcase_add_test(tests, a_link_that_is_turned_never_mixes_two_models);
    tcase_add_loop_test(tests, loads_go_on_while_an_export_is_replaced, 0, 2);
    tcase_add_loop_test(tests, a_rewrite_is_noticed_though_size_and_time_are_the_same, 0,
                        LDR_COUNT(changes));
    tcase_add_loop_test(tests, files_of_two_fine_tunes_do_not_mix, 0, 2);
    tcase_add_loop_test(tests, the_earlier_export_stays_until_every_rank_is_replaced, 0, 4);
    tcase_add_loop_test(tests, shards_whose_norms_disagree_are_refused, 0, 3);
}
