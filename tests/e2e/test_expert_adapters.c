/* Adapters on stacks of experts, against a model that a plain loop merged. */
#include "tests/support/adapted_experts.h"
#include "tests/support/loading.h"
#include "tests/support/support.h"

START_TEST(a_merge_gives_the_merged_model) {
    write_adapted_experts(_i);
    for (int i = 0; i < ADAPTED_EXPERT_LOADS; i++)
        assert_same_weights(
            load_on_host("merged", adapted_expert_loads[i]),
            load_on_host("model", text_of("%s lora=adapter", adapted_expert_loads[i])));
}
END_TEST

START_TEST(so_does_one_into_the_stored_names_or_an_export_of_ranks) {
    write_adapted_experts(_i);
    assert_same_weights(load_on_host("merged", "layout=raw"),
                        load_on_host("model", "layout=raw lora=adapter"));
    export_to("model", "layout=fused tp=4 ep=2", "ranks");
    assert_same_weights(load_on_host("merged", "layout=vllm tp=2"),
                        load_on_host("ranks", "layout=vllm tp=2 lora=adapter"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_merge_gives_the_merged_model, 0, ADAPTED_EXPERT_KINDS);
    tcase_add_loop_test(tests, so_does_one_into_the_stored_names_or_an_export_of_ranks, 0,
                        ADAPTED_EXPERT_KINDS);
}
