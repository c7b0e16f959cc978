#include "tests/support/checkpoints.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"

#include <stdio.h>
#include <string.h>

#define MATRIX(key, rows, columns) \
    { "base_model.model." key, LDR_F32, 2, {rows, columns}, NULL }
#define VECTOR(key, rows) \
    { "base_model.model." key, LDR_F32, 1, {rows}, NULL }
#define FACTORS(module, rank) \
    MATRIX(module ".lora_A.weight", rank, 5), MATRIX(module ".lora_B.weight", 3, rank)
#define OPEN_WITH(options, ...)                              \
    open_with((options), (const test_tensor[]){__VA_ARGS__}, \
              LDR_COUNT(((const test_tensor[]){__VA_ARGS__})))

static ldr_status open_with(const char *options, const test_tensor *tensors, size_t count) {
    write_text("a/adapter_config.json", text_of("{\"peft_type\": \"LORA\", %s}", options));
    ck_assert(write_safetensors("a/adapter_model.safetensors", tensors, count, 1));
    return open_adapter("a");
}

static const ldr_lora_delta *change_of(const char *name) {
    for (size_t i = 0; i < opened_adapter.changes.count; i++)
        if (strcmp(opened_adapter.changes.items[i].name, name) == 0)
            return &opened_adapter.changes.items[i];
    ck_abort_msg("nothing changes %s", name);
    return NULL;
}

START_TEST(computes_the_scale) {
    assert_ok(OPEN_WITH("\"r\": 4, \"lora_alpha\": 6", FACTORS("m.q", 4)));
    const ldr_lora_delta *change = change_of("m.q.weight");
    ck_assert(change->scale == 1.5F && !change->transposed && !change->replacement);
    ck_assert(change->a->shape[1] == 5 && change->b->shape[0] == 3);
    assert_ok(OPEN_WITH("\"r\": 4.0, \"lora_alpha\": 6e0, \"use_rslora\": true", FACTORS("q", 4)));
    ck_assert(change_of("q.weight")->scale == 3);
    assert_ok(OPEN_WITH("\"fan_in_fan_out\": true", FACTORS("q", 8)));
    ck_assert(change_of("q.weight")->scale == 1 && change_of("q.weight")->transposed);
}
END_TEST

START_TEST(takes_the_first_pattern_that_matches_a_whole_ending) {
    assert_ok(OPEN_WITH("\"r\": 4, \"lora_alpha\": 4, \"rank_pattern\": {\"up\": 2},"
                        "\"alpha_pattern\": {\"^m\\\\.\\\\d\\\\.(?!up).*\": 12, \"up|q\": 20}",
                        FACTORS("m.1.q", 4), FACTORS("m.1.up", 2), FACTORS("m.10.q", 4),
                        FACTORS("m.10.gate_up", 4), FACTORS("up.x", 4)));
    ck_assert(change_of("m.1.q.weight")->scale == 3);
    ck_assert(change_of("m.1.up.weight")->scale == 10);
    ck_assert(change_of("m.10.q.weight")->scale == 5);
    ck_assert(change_of("m.10.gate_up.weight")->scale == 1);
    ck_assert(change_of("up.x.weight")->scale == 1);
}
END_TEST

/* The expected values are those of Python's re.match(r"(.*\.)?(KEY)$", path), key by key. */
START_TEST(a_name_in_a_pattern_is_a_regular_expression_too) {
    assert_ok(OPEN_WITH("\"r\": 1, \"lora_alpha\": 9, \"alpha_pattern\": {\"^b.q\": 1, "
                        "\"a\\\\.q\": 2, \"c.[qk]\": 3, \"c.q\": 4, \"m.a.q\": 5, \"a.q\": 6, "
                        "\"k\": 7, \".*\\\\.k\": 8}",
                        FACTORS("b.q", 1), FACTORS("m.b.q", 1), FACTORS("m.a.q", 1),
                        FACTORS("m.a_q", 1), FACTORS("n.a_q", 1), FACTORS("m.c.q", 1),
                        FACTORS("m.ba.q", 1), FACTORS("m.k", 1)));
    const char *modules[] = {"b.q", "m.b.q", "m.a.q", "m.a_q", "n.a_q", "m.c.q", "m.ba.q", "m.k"};
    const float alphas[] = {1, 9, 2, 5, 6, 3, 9, 7};
    for (size_t i = 0; i < LDR_COUNT(modules); i++)
        ck_assert_float_eq(change_of(text_of("%s.weight", modules[i]))->scale, alphas[i]);
}
END_TEST

/* Only what must be tried one by one counts against the limit of 10,000. */
START_TEST(takes_a_pattern_for_each_of_many_modules) {
    ldr_pattern_table table = {0};
    for (int i = 0; i < 30000; i++)
        assert_ok(ldr_pattern_table_add(
            &table, text_of("layers.%d.experts.%d.up", i / 300, i % 300), i, &test_error));
    ck_assert_uint_eq(table.outlines.count + table.expressions.count, 2 * 3);
    double value = -1;
    assert_ok(ldr_pattern_table_find(&table, "m.layers.41.experts.7.up", &value, &test_error));
    ck_assert(value == 41 * 300 + 7);
    ldr_pattern_table_free(&table);
}
END_TEST

/* Of the modules m.h.0.q, m.h.0.k, m.h.1.q and head, those that peft gives factors. */
static const char *const targetings[][2] = {
    {"\"target_modules\": [\"q\", \"k\", \"head\"]", "0.q 0.k 1.q head"},
    {"\"target_modules\": [\"q\", \"ead\"]", "0.q 1.q"},
    {"\"target_modules\": \"m.*0.*|head\"", "0.q 0.k head"},
    {"\"target_modules\": \"all-linear\", \"exclude_modules\": [\"1.q\"]", "0.q 0.k head"},
    {"\"target_modules\": [\"q\", \"k\"], \"exclude_modules\": \".*q\"", "0.k"},
    {"\"target_modules\": [\"q\", \"head\"], \"modules_to_save\": [\"h.1\"]", "0.q head"},
    {"\"target_modules\": [\"q\", \"k\"], \"layers_to_transform\": 1", "1.q"},
    {"\"target_modules\": [\"q\", \"k\"], \"layers_to_transform\": []", "0.q 0.k 1.q"},
    {"\"target_modules\": [\"q\", \"m.h.1.q\", \"head\"], \"layers_to_transform\": [0], "
     "\"layers_pattern\": [\"blocks\", \"h\"]",
     "0.q 1.q head"},
};

#define FOUR_MODULES \
    FACTORS("m.h.0.q", 8), FACTORS("m.h.0.k", 8), FACTORS("m.h.1.q", 8), FACTORS("head", 8)

START_TEST(merges_only_what_the_configuration_targets) {
    assert_ok(OPEN_WITH(targetings[_i][0], FOUR_MODULES));
    const char *merged = "";
    for (size_t i = 0; i < opened_adapter.changes.count; i++) {
        const char *name = opened_adapter.changes.items[i].name;
        name += name[0] == 'm' ? strlen("m.h.") : 0;
        merged = text_of("%s %.*s", merged, (int)(strlen(name) - strlen(".weight")), name);
    }
    ck_assert_str_eq(merged + 1, targetings[_i][1]);
    if (opened_adapter.changes.count == 4)
        ck_assert_str_eq(last_warning, "");
    else
        assert_contains(last_warning, "As in peft, those are not merged");
}
END_TEST

START_TEST(says_when_the_targets_are_of_no_use) {
    assert_fails(OPEN_WITH("\"target_modules\": [\"v\"]", FOUR_MODULES), LDR_ERROR_MODEL,
                 "leaves out 4 of the 4 modules");
    assert_ok(OPEN_WITH("\"target_modules\": \"(?a)\\\\N{DIGIT ONE}\"", FOUR_MODULES));
    assert_contains(last_warning, "all of the adapter is merged");
    ck_assert_uint_eq(opened_adapter.changes.count, 4);
    assert_ok(OPEN_WITH("\"target_modules\": \"m.q\"", FACTORS("m._orig_mod.q", 8)));
    ck_assert_str_eq(last_warning, "");
}
END_TEST

START_TEST(takes_the_trained_one_of_three_copies) {
    const char *saves = "\"modules_to_save\": [\"head\"]";
    assert_ok(OPEN_WITH(saves, MATRIX("head.modules_to_save.weight", 5, 3),
                        MATRIX("head.original_module.weight", 5, 3), MATRIX("head.weight", 5, 3)));
    ck_assert_uint_eq(opened_adapter.changes.count, 1);
    ck_assert_str_eq(change_of("head.weight")->replacement->name, "base_model.model.head.weight");
    ck_assert(change_of("head.weight")->replacement_is_trained);
    assert_ok(OPEN_WITH(saves, MATRIX("head.original_module.weight", 5, 3),
                        MATRIX("head.modules_to_save.default.weight", 5, 3)));
    assert_contains(change_of("head.weight")->replacement->name, "modules_to_save");
    assert_fails(OPEN_WITH(saves, MATRIX("head.original_module.weight", 5, 3)), LDR_ERROR_MODEL,
                 "trained copy of it is missing");
}
END_TEST

START_TEST(sorts_every_tensor_into_a_change) {
    assert_ok(OPEN_WITH("\"r\": 2, \"use_dora\": true, \"bias\": \"all\","
                        "\"modules_to_save\": [\"head\"]",
                        MATRIX("e.lora_embedding_A", 2, 5), MATRIX("e.lora_embedding_B", 3, 2),
                        VECTOR("e.lora_magnitude_vector", 3), MATRIX("e.base_layer.weight", 5, 3),
                        VECTOR("q.base_layer.bias", 3), MATRIX("lm_head.weight", 5, 3)));
    ck_assert_uint_eq(opened_adapter.changes.count, 3);
    const ldr_lora_delta *embedding = change_of("e.weight");
    ck_assert(embedding->transposed && embedding->magnitude && embedding->replacement);
    ck_assert(!embedding->replacement_is_trained);
    ck_assert(change_of("q.bias")->replacement_is_trained && !change_of("q.bias")->a);
    ck_assert(change_of("lm_head.weight")->replacement_is_trained);
}
END_TEST

START_TEST(reads_a_pickled_adapter) {
    torch_writer writer = {0};
    write_text("a/adapter_config.json", "\xEF\xBB\xBF{\"r\": 2,\r\n\"peft_type\": \"LORA\"}");
    assert_fails(open_adapter("a"), LDR_ERROR_NOT_FOUND, "adapter_model.safetensors");
    PUT(&writer.object, "}");
    save_torch(&writer, "a/adapter_model.bin", 0);
    assert_fails(open_adapter("a"), LDR_ERROR_MODEL, "empty adapter");
    PUT(&writer.object, "}(");
    pickle_text(&writer.object, "base_model.model.q.lora_A.default.weight");
    pickle_matrix(&writer, 2, 5, NULL);
    pickle_text(&writer.object, "base_model.model.q.lora_B.default.weight");
    pickle_matrix(&writer, 3, 2, NULL);
    PUT(&writer.object, "u");
    save_torch(&writer, "a/adapter_model.bin", 0);
    assert_ok(open_adapter("a/adapter_model.bin"));
    ck_assert(change_of("q.weight")->scale == 4);
    remove("a/adapter_config.json");
    assert_fails(open_adapter("a"), LDR_ERROR_NOT_FOUND, "adapter_config.json is missing");
}
END_TEST

START_TEST(refuses_what_a_plain_merge_would_get_wrong) {
    static const char *const cases[][2] = {
        {"\"init_lora_weights\": \"pissa_niter_4\"", "pissa_niter_4"},
        {"\"init_lora_weights\": \"olora\"", "olora"},
        {"\"init_lora_weights\": \"loftq\"", "loftq"},
        {"\"layer_replication\": [[0, 2]]", "layer_replication"},
        {"\"alora_invocation_tokens\": [1]", "aLoRA"},
        {"\"trainable_token_indices\": {\"e\": [1]}", "trainable_token_indices"},
        {"\"lora_bias\": true", "lora_bias"},
        {"\"use_next_years_variant\": true", "use_next_years_variant"},
        {"\"use_rslora\": \"false\"", "use_rslora must be true or false"},
        {"\"r\": \"8\"", "r must be a whole number"},
        {"\"r\": 0", "r must be a whole number"},
        {"\"lora_alpha\": NaN", "lora_alpha must be a finite number"},
        {"\"rank_pattern\": {\"(\": 8}", "not a regular expression"},
        {"\"r\": 4", "expected lora_A [4, in] and lora_B [out, 4]; found [8, 5]"},
        {"\"use_dora\": true", "lora_magnitude_vector of q is missing"},
    };
    assert_ok(OPEN_WITH("\"init_lora_weights\": \"gaussian\", \"loftq_config\": {}, "
                        "\"arrow_config\": null, \"use_qalora\": false",
                        FACTORS("q", 8)));
    for (size_t i = 0; i < LDR_COUNT(cases); i++)
        assert_fails(OPEN_WITH(cases[i][0], FACTORS("q", 8)), LDR_ERROR_MODEL, cases[i][1]);
    write_text("a/adapter_config.json", "{\"peft_type\": \"IA3\"}");
    assert_fails(open_adapter("a"), LDR_ERROR_MODEL, "type \"IA3\"");
}
END_TEST

START_TEST(leaves_no_tensor_unused) {
    const char *plain = "\"r\": 2";
    assert_fails(OPEN_WITH(plain, MATRIX("q.lora_A.weight", 2, 5)), LDR_ERROR_MODEL,
                 "lora_B is missing");
    assert_fails(OPEN_WITH(plain, FACTORS("q", 2), VECTOR("q.lora_B.bias", 3)), LDR_ERROR_MODEL,
                 "q.lora_B.bias is not supported");
    assert_fails(OPEN_WITH(plain, FACTORS("q", 2), VECTOR("q.lora_magnitude_vector", 3)),
                 LDR_ERROR_MODEL, "use_dora is not set");
    assert_fails(OPEN_WITH(plain, VECTOR("q.bias", 3), VECTOR("q.base_layer.bias", 3)),
                 LDR_ERROR_MODEL, "twice");
    assert_fails(OPEN_WITH(plain, VECTOR("q.lora_A.weight", 0)), LDR_ERROR_MODEL, "ZeRO-3");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, computes_the_scale);
    tcase_add_test(tests, takes_the_first_pattern_that_matches_a_whole_ending);
    tcase_add_test(tests, a_name_in_a_pattern_is_a_regular_expression_too);
    tcase_add_test(tests, takes_a_pattern_for_each_of_many_modules);
    tcase_add_loop_test(tests, merges_only_what_the_configuration_targets, 0,
                        LDR_COUNT(targetings));
    tcase_add_test(tests, says_when_the_targets_are_of_no_use);
    tcase_add_test(tests, takes_the_trained_one_of_three_copies);
    tcase_add_test(tests, sorts_every_tensor_into_a_change);
    tcase_add_test(tests, reads_a_pickled_adapter);
    tcase_add_test(tests, refuses_what_a_plain_merge_would_get_wrong);
    tcase_add_test(tests, leaves_no_tensor_unused);
}
