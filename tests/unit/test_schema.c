/* Tables that the built-in plugins do not have: other indices, conditions by layer, mistakes. */
#include "host/base/text.h"
#include "host/layout/slice.h"
#include "host/model/description.h"
#include "tests/support/support.h"

#include <loader/blocks.h>

static const ldr_value values[] = {
    {"layers", "2"},   {"hidden", "4"}, {"heads", "4"}, {"kv_heads", "2"},
    {"head_dim", "3"}, {"ffn", "6"},    {"vocab", "5"},
};
static const ldr_value indices[] = {{"expert", "3"}};

static ldr_arena arena;
static ldr_schema schema;
static ldr_layout_tensors layout;

static ldr_status build_known(ldr_known_family family, const char *config, const char *name) {
    static ldr_known_family known;
    static ldr_tables tables;
    static json_t *file;
    known = family;
    ldr_schema_free(&schema);
    json_decref(file);
    file = json_loads(config, 0, NULL);
    LDR_TRY(ldr_tables_of(&known, &arena, &tables, &test_error));
    LDR_TRY(ldr_schema_build(&tables, &(ldr_scope){.file = file}, NULL, &schema, &test_error));
    return ldr_layout_build(&schema, &(ldr_layout_choice){.name = name}, &arena, &layout,
                            &test_error);
}

static ldr_status build(const ldr_part *parts, uint32_t count, const char *name) {
    static ldr_variant variant;
    variant = (ldr_variant){.values = LDR_TABLE(values),
                            .parts = {parts, count, sizeof *parts},
                            .indices = LDR_TABLE(indices)};
    return build_known((ldr_known_family){.variant = &variant}, "{}", name);
}

static ldr_status build_family(const ldr_family *family, const char *config, const char *name) {
    return build_known((ldr_known_family){.family = family}, config, name);
}

static ldr_slice second_slice(ldr_position position) {
    ldr_geometry geometry = ldr_geometry_of(layout.items, position);
    ldr_next_slice(&geometry);
    return ldr_next_slice(&geometry);
}

/* The shape of that tensor at a position, or "absent". */
static const char *shape_of(const char *name, ldr_position position) {
    for (size_t i = 0; i < layout.count; i++) {
        ldr_geometry geometry = ldr_geometry_of(&layout.items[i], position);
        int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
        int ndim = ldr_geometry_shape(&geometry, shape);
        if (ldr_equal(layout.items[i].name, name) && geometry.sheets > 0)
            return text_of("%s", ldr_shape_text(shape, ndim).text);
    }
    return "absent";
}

START_TEST(an_index_that_only_a_1_0_source_has_joins_along_rows) {
    const ldr_part parts[] = {
        {"last", "z", "hidden", NULL, NULL, NULL, LDR_SPLIT_NONE, LDR_PART_LAST_STAGE},
        {"l{layer}.up", "l{layer}.e{expert}", "ffn", "hidden", NULL, "layer % 2", LDR_SPLIT_ROWS},
    };
    assert_ok(build(parts, 2, "fused"));
    ck_assert_int_eq(layout.count, 2);
    ck_assert_str_eq(layout.items[0].members[2].weight->name, "l1.e2");
    ck_assert_str_eq(shape_of("l1.up", (ldr_position){0, 2, 1}), "[9, 4]");
    ck_assert_str_eq(layout.items[1].name, "last");
}
END_TEST

START_TEST(grouped_heads_interleave_by_key_value_head) {
    const ldr_part parts[] = {
        {"t", "s", "12", "4", "heads", NULL, LDR_SPLIT_ROWS, LDR_PART_INTERLEAVED},
        {"t", "s", "6", "4", "kv_heads", NULL, LDR_SPLIT_SHARED, LDR_PART_INTERLEAVED},
    };
    assert_ok(build(parts, 2, "hf"));
    ldr_slice key = second_slice(LDR_UNSPLIT);
    ck_assert(key.runs == 2 && key.run_rows == 3 && key.first_row == 6 && key.step == 9);
    key = second_slice((ldr_position){3, 4, 1});
    ck_assert(key.runs == 1 && key.row == 3 && key.rows == 3 && key.first_row == 3);
}
END_TEST

START_TEST(tables_that_cannot_be_followed_are_refused) {
    static const struct {
        ldr_part parts[2];
        const char *words;
    } cases[] = {
        {{{.target = "t", .source = "l{layer}", .rows = "4"}}, "lack {layer}?"},
        {{{.target = "t", .source = "s", .rows = "hidden / 3"}}, "whole number"},
        {{{.target = "t", .source = "s", .rows = "4", .groups = "3"}}, "do not divide"},
        {{{.target = "t", .source = "s", .rows = "4", .split = LDR_SPLIT_COLUMNS}}, "a vector"},
        {{{.target = "t", .source = "s", .rows = "4", .split = LDR_SPLIT_SHARED}}, "its groups"},
        {{{.target = "t{block}", .source = "s", .rows = "4"}}, "unknown index"},
        {{{.target = "t", .source = "a", .rows = "4", .columns = "2"},
          {.target = "t", .source = "b", .rows = "4", .columns = "3"}},
         "differ in their columns"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++)
        assert_fails(build(cases[i].parts, cases[i].parts[1].target ? 2 : 1, "fused"),
                     LDR_ERROR_MODEL, cases[i].words);
}
END_TEST

static const ldr_use sparse_uses[] = {
    {&ldr_mlp, LDR_LAYER "mlp", .when = "!sparse"},
    {&ldr_experts, LDR_LAYER "mlp.experts", .when = "sparse"},
};
static const ldr_value sparse_layers[] = {
    {"ffn", "sparse ? ffn : 2 * ffn"},
    {"sparse", "find($dense_layers, layer) == null"},
};
static const ldr_family sparse = {
    .base = &ldr_decoder,
    .defaults = "num_hidden_layers: 2, hidden_size: 8, num_attention_heads: 4, vocab_size: 7,"
                "intermediate_size: 6, num_local_experts: 5, dense_layers: [0]",
    .uses = LDR_TABLE(sparse_uses),
    .layer_values = LDR_TABLE(sparse_layers)};

START_TEST(values_may_depend_on_the_layer_and_on_later_ones) {
    assert_ok(build_family(&sparse, "{}", "vllm"));
    ck_assert_str_eq(shape_of("model.layers.0.mlp.gate_up_proj.weight", LDR_UNSPLIT), "[24, 8]");
    ck_assert_str_eq(shape_of("model.layers.1.mlp.gate_up_proj.weight", LDR_UNSPLIT), "absent");
    json_t *description = ldr_description(&schema, false);
    char *lists = json_dumps(json_object_get(description, "per_layer"), JSON_SORT_KEYS);
    ck_assert_str_eq(lists,
                     "{\"ffn\": [12, 6], \"sparse\": [false, true], \"window\": [null, null]}");
    free(lists);
    json_decref(description);
}
END_TEST

START_TEST(a_null_key_does_not_take_its_default) {
    assert_ok(build_family(&sparse, "{\"dense_layers\": null}", "vllm"));
    ck_assert_str_eq(shape_of("model.layers.0.mlp.experts.w2_weight", LDR_UNSPLIT), "[5, 8, 6]");
}
END_TEST

START_TEST(the_first_runs_of_experts_have_one_more) {
    const char *stacked = "model.layers.1.mlp.experts.w13_weight";
    assert_ok(build_family(&sparse, "{}", "vllm"));
    ck_assert_str_eq(shape_of(stacked, (ldr_position){1, 2, 1}), "[5, 6, 8]");
    ck_assert_str_eq(shape_of(stacked, (ldr_position){1, 4, 2}), "[3, 6, 8]");
    ck_assert_str_eq(shape_of(stacked, (ldr_position){2, 4, 2}), "[2, 6, 8]");
    assert_ok(build_family(&sparse, "{}", "hf"));
    const char *apart = "model.layers.1.mlp.experts.3.down_proj.weight";
    ck_assert_str_eq(shape_of(apart, (ldr_position){0, 2, 2}), "absent");
    ck_assert_str_eq(shape_of(apart, (ldr_position){1, 2, 2}), "[8, 6]");
}
END_TEST

START_TEST(a_wrapper_renames_its_base_and_adds_a_tower) {
    static const ldr_value tower_indices[] = {{"block", "$.vision.depth"}};
    static const ldr_use tower[] = {
        {&ldr_parameter, "eye.patch", .as = "vision.patch", .with = "shape=4,3,2,2 bias=true"},
        {&ldr_mlp, "eye.{block}.mlp", .as = "vision.{block}.ffn", .with = "hidden=4 ffn=10"},
    };
    static const ldr_family wrapper = {.base = &sparse,
                                       .rename = "model=text.model",
                                       .text_config = "text",
                                       .uses = LDR_TABLE(tower),
                                       .indices = LDR_TABLE(tower_indices)};
    const char *config = "{\"text\": {\"vocab_size\": 9}, \"vision\": {\"depth\": 2}}";
    assert_ok(build_family(&wrapper, config, "hf"));
    ck_assert_str_eq(shape_of("text.model.embed_tokens.weight", LDR_UNSPLIT), "[9, 8]");
    ck_assert_str_eq(shape_of("eye.patch.weight", LDR_UNSPLIT), "[4, 3, 2, 2]");
    ck_assert_str_eq(shape_of("eye.patch.bias", LDR_UNSPLIT), "[4]");
    assert_ok(build_family(&wrapper, config, "fused"));
    ck_assert_str_eq(shape_of("vision.1.ffn.up.weight", LDR_UNSPLIT), "[4, 10]");
}
END_TEST

START_TEST(families_that_cannot_be_followed_are_refused) {
    static const ldr_use twice[] = {{&ldr_mlp, LDR_LAYER "a"}, {&ldr_mlp, LDR_LAYER "b"}};
    static const ldr_value circle[] = {{"hidden", "wide"}, {"wide", "2 * hidden"}};
    static const ldr_value refusal[] = {{"_", "$vocab_size == 7 ? refuse('seven is odd') : null"}};
    assert_fails(build_family(&(ldr_family){.base = &sparse, .uses = LDR_TABLE(twice)}, "{}", "hf"),
                 LDR_ERROR_MODEL, "two weights have the role ffn.gate");
    assert_fails(
        build_family(&(ldr_family){.base = &sparse, .values = LDR_TABLE(circle)}, "{}", "hf"),
        LDR_ERROR_MODEL, "depends on itself");
    assert_fails(
        build_family(&(ldr_family){.base = &sparse, .values = LDR_TABLE(refusal)}, "{}", "hf"),
        LDR_ERROR_MODEL, "seven is odd");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, an_index_that_only_a_1_0_source_has_joins_along_rows);
    tcase_add_test(tests, grouped_heads_interleave_by_key_value_head);
    tcase_add_test(tests, tables_that_cannot_be_followed_are_refused);
    tcase_add_test(tests, values_may_depend_on_the_layer_and_on_later_ones);
    tcase_add_test(tests, a_null_key_does_not_take_its_default);
    tcase_add_test(tests, the_first_runs_of_experts_have_one_more);
    tcase_add_test(tests, a_wrapper_renames_its_base_and_adds_a_tower);
    tcase_add_test(tests, families_that_cannot_be_followed_are_refused);
}
