#include "tests/support/checkpoints.h"
#include "tests/support/pickles.h"

#include <stdio.h>
#include <sys/stat.h>

#define OPTIMIZER(rank) "zero_pp_rank_" #rank "_mp_rank_00_optim_states.pt"

static void save_run(int stage, int ranks) {
    write_text("run/latest", "global_step7\n");
    write_text("run/config.json", "{}");
    mkdir("run/global_step7", 0777);
    save_zero("run/global_step7", stage, ranks, 0);
}

static void assert_parameters(void) {
    ck_assert_str_eq(opened.format, "zero");
    ck_assert_uint_eq(opened.tensors.count, 6);
    assert_counts_up("a", 0, 35);
    assert_counts_up("b", 100, 3);
    assert_counts_up("c", 200, 8);
    assert_counts_up("f", 500, 7);
    assert_counts_up("u", 2000, 2);
    ck_assert_ptr_eq(stored_named("tied")->pieces, stored_named("a")->pieces);
    ck_assert(stored_named("f")->frozen && !stored_named("a")->frozen);
    ck_assert_str_eq(opened.config_path, "run/config.json");
}

START_TEST(rebuilds_each_stage) {
    static const int counts[] = {1, 2, 3, 5, 12}; /* rank 10 sorts before rank 2 as text */
    for (size_t i = 0; i < LDR_COUNT(counts); i++) {
        save_run(_i, counts[i]);
        assert_ok(open_checkpoint("run"));
        assert_parameters();
        ck_assert_int_eq(opened.zero3_ranks, _i == 3 ? counts[i] : 0);
    }
    assert_ok(open_checkpoint("run/global_step7/"));
    assert_parameters();
}
END_TEST

START_TEST(names_every_missing_rank) {
    save_run(3, 3);
    remove("run/global_step7/" OPTIMIZER(0));
    remove("run/global_step7/" OPTIMIZER(2));
    remove("run/global_step7/zero_pp_rank_1_mp_rank_00_model_states.pt");
    assert_fails(open_checkpoint("run"), LDR_ERROR_NOT_FOUND,
                 OPTIMIZER(0) ", " OPTIMIZER(2) ", zero_pp_rank_1_mp_rank_00_model_states.pt");
    remove("run/global_step7/" OPTIMIZER(1));
    assert_fails(open_checkpoint("run"), LDR_ERROR_NOT_FOUND, "optim_states.pt, which hold");
    write_text("run/latest", "global_step8");
    assert_fails(open_checkpoint("run"), LDR_ERROR_NOT_FOUND, "global_step8 is missing");
    write_text("run/latest", "../elsewhere");
    assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, "a folder beside it");
}
END_TEST

START_TEST(refuses_files_of_other_runs) {
    save_run(2, 3);
    save_run(2, 2);
    assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, "rank 2, but its partition_count is 2");
    rename("run/global_step7/" OPTIMIZER(2), "run/global_step7/" OPTIMIZER(1));
    assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, "partition_count differs");
    write_text("run/global_step7/bf16_" OPTIMIZER(0), "");
    assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, "two runs");
    remove("run/global_step7/bf16_" OPTIMIZER(0));
    write_text("run/global_step7/mp_rank_01_model_states.pt", "");
    assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, "parallelism");
}
END_TEST

START_TEST(refuses_shapes_that_do_not_fill_the_partitions) {
    static const char *const words[] = {"fewer elements", "more elements"};
    save_run(2, 2);
    for (int i = 0; i < 2; i++) {
        torch_writer writer = {0};
        PUT(&writer.object, "}U\14param_shapes(}U\1a");
        pickle_integers(&writer.object, (int64_t[]){i ? 41 : 36}, 1);
        PUT(&writer.object, "s}ls");
        save_torch(&writer, "run/global_step7/mp_rank_00_model_states.pt", 0);
        assert_fails(open_checkpoint("run"), LDR_ERROR_MODEL, words[i]);
    }
}
END_TEST

START_TEST(falls_back_to_the_module_with_a_warning) {
    save_run(1, 1);
    remove("run/global_step7/" OPTIMIZER(0));
    assert_ok(open_checkpoint("run"));
    assert_contains(last_warning, "fp32 weights are missing");
    ck_assert_str_eq(opened.weights_prefix, "module.");
    assert_counts_up("module.u", 2000, 2);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, rebuilds_each_stage, 1, 4);
    tcase_add_test(tests, names_every_missing_rank);
    tcase_add_test(tests, refuses_files_of_other_runs);
    tcase_add_test(tests, refuses_shapes_that_do_not_fill_the_partitions);
    tcase_add_test(tests, falls_back_to_the_module_with_a_warning);
}
