/* Tables that the built-in plugins do not have: other indices, conditions by layer, mistakes. */
#include "host/layout/layout.h"
#include "tests/support/support.h"

static const ldr_value values[] = {
    {"layers", "2"},   {"hidden", "4"}, {"heads", "4"}, {"kv_heads", "2"},
    {"head_dim", "3"}, {"ffn", "6"},    {"vocab", "5"},
};
static const ldr_value indices[] = {{"expert", "3"}};

static ldr_schema schema;
static ldr_packing packing;

static ldr_status build(const ldr_part *parts, uint32_t count, ldr_layout layout) {
    static ldr_variant variant;
    variant = (ldr_variant){.values = LDR_TABLE(values),
                            .parts = {parts, count, sizeof *parts},
                            .indices = LDR_TABLE(indices)};
    ldr_schema_free(&schema);
    LDR_TRY(ldr_schema_build(&variant, &(ldr_scope){0}, NULL, &schema, &test_error));
    return ldr_packing_build(&schema, layout, false, &schema.arena, &packing, &test_error);
}

START_TEST(experts_stack_in_the_layers_that_have_them) {
    const ldr_part parts[] = {
        {"last", "z", "hidden", NULL, NULL, NULL, LDR_SPLIT_NONE, LDR_PART_LAST_STAGE},
        {"l{layer}.up", "l{layer}.e{expert}", "ffn", "hidden", NULL, "layer % 2", LDR_SPLIT_ROWS,
         0},
    };
    assert_ok(build(parts, 2, LDR_LAYOUT_FUSED));
    ck_assert_int_eq(packing.count, 2);
    ck_assert_str_eq(packing.packs[0].name, "l1.up");
    ck_assert_str_eq(packing.packs[0].members[2]->source, "l1.e2");
    ck_assert_int_eq(ldr_pack_extent(&packing.packs[0], 2).rows, 9);
    ck_assert_str_eq(packing.packs[1].name, "last");
}
END_TEST

START_TEST(grouped_heads_interleave_by_key_value_head) {
    const ldr_part parts[] = {
        {"t", "s", "12", "4", "heads", NULL, LDR_SPLIT_ROWS, LDR_PART_INTERLEAVED},
        {"t", "s", "6", "4", "kv_heads", NULL, LDR_SPLIT_SHARED, LDR_PART_INTERLEAVED},
    };
    assert_ok(build(parts, 2, LDR_LAYOUT_HF));
    ldr_slice key = ldr_slice_of(packing.packs, 1, LDR_UNSPLIT);
    ck_assert(key.runs == 2 && key.run_rows == 3 && key.first_row == 6 && key.step == 9);
    key = ldr_slice_of(packing.packs, 1, (ldr_position){3, 4});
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
        assert_fails(build(cases[i].parts, cases[i].parts[1].target ? 2 : 1, LDR_LAYOUT_FUSED),
                     LDR_ERROR_MODEL, cases[i].words);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, experts_stack_in_the_layers_that_have_them);
    tcase_add_test(tests, grouped_heads_interleave_by_key_value_head);
    tcase_add_test(tests, tables_that_cannot_be_followed_are_refused);
}
