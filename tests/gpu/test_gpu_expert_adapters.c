/* Adapters on stacks of experts, merged on a GPU. */
#include "tests/gpu/loads.h"
#include "tests/support/adapted_experts.h"

START_TEST(a_merge_has_the_bits_of_the_host_load) {
    write_adapted_experts(_i);
    use_gpus("256MiB");
    for (int i = 0; i < ADAPTED_EXPERT_LOADS; i++) {
        const char *what = text_of("%s lora=adapter", adapted_expert_loads[i]);
        ck_assert_int_eq(devices_of_load(what, "device=cuda:0"), ON_GPU_0);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_merge_has_the_bits_of_the_host_load, 0, ADAPTED_EXPERT_KINDS);
}
