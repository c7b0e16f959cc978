/* The profile of a load. */
#include "host/load/profile.h"
#include "tests/support/loading.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

START_TEST(the_longest_stage_is_the_bottleneck) {
    static const char *const words[LDR_PHASE_COUNT] = {
        "opening",          "planning",    "allocating",    "compiling",
        "memory bandwidth", "page faults", "the processor", "the GPU"};
    ldr_profile profile = {.seconds = {1, 1, 1, 1, 1, 1, 1, 1}};
    profile.seconds[_i] = 2;
    json_t *json = ldr_profile_json(&profile);
    assert_contains(json_string_value(json_object_get(json, "bottleneck")), words[_i]);
    json_decref(json);
}
END_TEST

START_TEST(a_load_accounts_for_compiling) {
    ck_assert(write_model("model", &SMALL_MODEL));
    ldr_weights *weights = load_on_host("model", "");
    json_t *report = json_loads(ldr_info_json(ldr_weights_info(weights)), 0, NULL);
    double open = 0, compile = 0;
    ck_assert(!json_unpack(report, "{s:{s:{s:f}, s:{s:f}}}", "profile", "open", "seconds", &open,
                           "compile", "seconds", &compile));
    ck_assert(open > 0 && compile > 0);
    assert_contains(run_command("loader model --device cpu --profile").out, "  compile ");
    json_decref(report);
    ldr_weights_free(weights);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, the_longest_stage_is_the_bottleneck, 0, LDR_PHASE_COUNT);
    tcase_add_test(tests, a_load_accounts_for_compiling);
}
