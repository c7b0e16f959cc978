/* `loader plugins new` and `loader plugins check`, as the author of a plugin meets them. */
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <glob.h>
#include <string.h>

enum { RELEASED, TODAYS };

/* Builds acme.so from one of the two templates, claiming LLaMA, after a sed script. */
static void build_plugin(int template, const char *edit) {
    write_text("edit.sed", text_of("s/== 'acme'/== 'llama'/\n%s\n", edit));
    command_result result = run_command(
        "loader plugins new acme && %s sed -i -f edit.sed acme/acme.c && %s -shared -fPIC -Wall "
        "-fvisibility=hidden -Wl,-z,defs -Iacme/include acme/acme.c -o acme.so",
        template == RELEASED ? "cp " TEST_SOURCE_DIR "/tests/compat/1.0/template.c acme/acme.c &&"
                             : "",
        TEST_COMPILER);
    ck_assert_msg(result.status == 0, "%s", result.err);
}

static void assert_passes(const char *arguments) {
    command_result result =
        run_command("mkdir -p scratch && TMPDIR=scratch loader plugins check %s", arguments);
    ck_assert_msg(result.status == 0, "%s%s", result.out, result.err);
    assert_contains(result.out, "round trip");
    ck_assert_int_eq(run_command("rmdir scratch").status, 0);
}

START_TEST(the_template_loads_what_the_llama_plugin_loads) {
    build_plugin(_i, "");
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_passes("acme.so model");
    command_result result = run_command("loader export model --plugin ./acme.so --tp 4 --out a && "
                                        "loader export model --plugin llama --tp 4 --out b");
    ck_assert_int_eq(result.status, 0);
    size_t size, other_size;
    const char *ours = read_file("a/rank-00003.safetensors", &size);
    const char *theirs = read_file("b/rank-00003.safetensors", &other_size);
    uint64_t header, other_header;
    memcpy(&header, ours, sizeof header);
    memcpy(&other_header, theirs, sizeof other_header);
    ck_assert_uint_eq(size - header, other_size - other_header);
    ck_assert_mem_eq(ours + 8 + header, theirs + 8 + other_header, size - 8 - header);
}
END_TEST

START_TEST(a_block_of_the_base_is_left_out_as_the_recipe_says) {
    build_plugin(TODAYS, "s/.base_prefix.*/.base = \\&ldr_decoder,/\n"
                         "s/.*post_attention_layernorm.*/{NULL, .as = \"ffn_norm\"},/");
    ck_assert(write_model("model", &SMALL_MODEL));
    assert_contains(run_command("loader plugins check ./acme.so model").out,
                    "not in the tables (3):\n  model.layers.0.post_attention_layernorm.weight");
}
END_TEST

/* Both plugins are named acme, and the second has k and v the other way round. */
START_TEST(an_export_is_refused_by_another_plugin_of_its_name) {
    ck_assert(write_model("model", &SMALL_MODEL));
    build_plugin(_i, "");
    command_result result = run_command("loader export model --plugin ./acme.so --out out && "
                                        "loader out --plugin ./acme.so && rm -r acme");
    ck_assert_int_eq(result.status, 0);
    build_plugin(_i,
                 _i == RELEASED
                     ? "s/k_proj/K/; s/v_proj/k_proj/; s/n.K/n.v_proj/"
                     : "s/.self_attn\"}/.self_attn\", .rename = \"k_proj=v_proj v_proj=k_proj\"}/");
    ck_assert_int_eq(run_command("loader model --plugin ./acme.so").status, 0);
    result = run_command("loader out --plugin-dir . --layout hf");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "was not exported through this plugin acme");
    assert_contains(result.err, "k_proj");
}
END_TEST

START_TEST(an_export_without_rules_binds_to_no_newer_family) {
    build_plugin(TODAYS, "s/LINEAGE(\"acme/LINEAGE(\"llama/");
    const char *load = "loader " TEST_SOURCE_DIR "/tests/compat/export-v1/fused --layout hf";
    ck_assert_int_eq(run_command("%s", load).status, 0);
    command_result result = run_command("%s --plugin ./acme.so", load);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "exported with the 1.0 plugin llama");
}
END_TEST

START_TEST(a_1_0_plugin_comes_before_a_newer_built_in_one_of_its_name) {
    ck_assert(write_model("model", &SMALL_MODEL));
    build_plugin(RELEASED, "s/PLUGIN(\"acme/PLUGIN(\"mixtral/; s/== 'llama'/== 'mixtral'/");
    command_result result = run_command("sed -i 's/\"llama\"/\"mixtral\"/' model/config.json && "
                                        "loader model --plugin-dir . --json");
    assert_contains(result.out, "\"variant\": \"acme\"");
    assert_contains(result.out, "\"layout\": \"fused\"");
}
END_TEST

START_TEST(new_overwrites_nothing_and_refuses_bad_names) {
    write_text("taken/taken.c", "mine");
    command_result result = run_command("loader plugins new taken");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "exists");
    ck_assert_str_eq(read_file("taken/taken.c", NULL), "mine");
    ck_assert_int_eq(run_command("loader plugins new \"it's\"").status, 2);
    ck_assert_int_eq(run_command("loader plugins new ..").status, 2);
    ck_assert_int_eq(run_command("loader plugins new").status, 2);

    assert_contains(run_command("loader plugins new taken/x-1/ --json").out, "\"name\": \"x-1\"");
    assert_contains(read_file("taken/x-1/x-1.c", NULL), "LDR_LINEAGE(\"x-1\"");
    ck_assert_str_eq(read_file("taken/x-1/include/loader/plugin.h", NULL),
                     read_file(TEST_SOURCE_DIR "/sdk/include/loader/plugin.h", NULL));

    ck_assert_int_eq(run_command("ulimit -f 1; loader plugins new large").status, 1);
    ck_assert(!file_exists("large"));
}
END_TEST

/* The last are those of the first release, as they were built then. */
static const char *const shipped[] = {"lib/loader/plugins/*.so", "examples/gpt2.so",
                                      "lib/loader/plugins/families/*.so", "compat/plugins/*.so"};

START_TEST(the_shipped_plugins_pass) {
    glob_t found;
    ck_assert_int_eq(glob(built(shipped[_i]), 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_passes(found.gl_pathv[i]);
    globfree(&found);
}
END_TEST

#define EXTRA_PART(part) "s/^ *{.target = \"final_norm.weight\"/" part ",\\n&/"

/* Yuan 2 does store them so. */
START_TEST(gate_and_up_the_other_way_round_is_a_warning) {
    build_plugin(RELEASED, "s/gate_proj/G/; s/up_proj/gate_proj/; s/mlp.G/mlp.up_proj/");
    command_result result = run_command("loader plugins check ./acme.so");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.err, "ffn.gate and ffn.up look swapped");
}
END_TEST

START_TEST(what_was_not_looked_at_is_listed) {
    build_plugin(RELEASED, EXTRA_PART("{FUSED(\"gain\"), STORED(\"gain\"), \"hidden\"},"
                                      "{\"late\", \"late\", \"hidden\", .when = \"layers > 99\"}"));
    command_result result = run_command("loader plugins check ./acme.so");
    ck_assert_int_eq(result.status, 0);
    assert_contains(result.out,
                    "not judged (2):\n  acme: gain    its meaning is the plugin's own\n"
                    "  acme: late    no generated model uses its row; an .example can\n");
}
END_TEST

START_TEST(a_model_is_generated_from_tables_of_other_styles) {
    build_plugin(RELEASED, "s/\"$vocab_size\"/\"rows('model.embed_tokens.weight')\"/\n"
                           "s/\"$intermediate_size\"/\"floor(hidden * $text.ratio \\/ 9)\"/\n"
                           "s/\"$hidden_size\"/\"$d_model ?? $text.width\"/\n"
                           "s/^ *{.target = \"final_norm.weight\"/"
                           "{\"layers.{layer}.gain\", STORED(\"gain\"), \"$gains\", "
                           ".when = \"layer % 2 \\&\\& has('model.layers.{layer}.gain')\"},\\n&/");
    assert_passes("acme.so");
    ck_assert_int_eq(run_command("RANK=1 WORLD_SIZE=3 loader plugins check acme.so").status, 0);
}
END_TEST

static const char *const conditions[] = {
    "layer >= $first",         "layer < min($last, 3)", "find($layers, layer) != null",
    "layer < length($layers)", "layer >= _first",
};

START_TEST(a_key_of_a_condition_is_given_a_value_of_its_kind) {
    build_plugin(TODAYS, text_of("s/.as = \"ffn_norm\"/&, .when = \"%s\"/\n"
                                 "s/{\"_ffn_bias/{\"_first\", \"$start ?? $first\"}, &/",
                                 conditions[_i]));
    command_result result = run_command("loader plugins check ./acme.so");
    ck_assert_msg(result.status == 0, "%s", result.err);
    ck_assert_ptr_null(strstr(result.out, "not judged"));
}
END_TEST

static const struct {
    const char *edit, *check, *words;
    int template;
} faults[] = {
    {"s/\"$mlp_bias\"/\"mlp_bias\"/", "shapes", "unknown name", TODAYS},
    {"s/\"ffn_norm\"/\"attn_norm\"/", "shapes", "two weights have the role attn_norm", TODAYS},
    {"s/.mlp\"}/.mlp\", .rename = \"up_proj\"}/", "interface", "pairs old=new", TODAYS},
    {"s/\"$mlp_bias\"/\"$moe ? refuse('it has experts') : false\"/", "shapes",
     "give the family an .example", TODAYS},
    {"s/.base_prefix.*/.base = families,/", "interface", "its own base", TODAYS},
    {"s/.base_prefix.*/.flags = 64,/", "interface", "needs a newer loader", TODAYS},
    {"s/^#define LINEAR.*/#define LINEAR 0/", "shapes", "layers.0.attn.qkv.weight has the shape",
     RELEASED},
    {"s/\"kv_heads \\* head_dim\"/\"kv_head * head_dim\"/", "shapes", "kv_head", RELEASED},
    {"s/== 'llama'/== (/", "shapes", "$model_type == (", RELEASED},
    {"s/LDR_SPLIT_COLUMNS/LDR_SPLIT_NONE/", "splits", "layers.0.attn.out.weight", RELEASED},
    {"s/LDR_PART_LAST_STAGE/0/", "splits", "it needs LDR_PART_LAST_STAGE", RELEASED},
    {"s/k_proj/K/; s/v_proj/k_proj/; s/n.K/n.v_proj/", "names", "attn.k and attn.v look swapped",
     RELEASED},
    {"s/input_layern/I/; s/post_attention_layern/input_layern/; s/Iorm/post_attention_layernorm/",
     "names", "attn_norm and ffn_norm look swapped", RELEASED},
    {"s/ffn.gate.weight/ffn.gaet.weight/", "names", "ffn.gaet.weight looks misspelt", RELEASED},
    {"/v_proj.weight/,+2d", "shapes", "layers.0.attn.qkv.weight has the shape", RELEASED},
    {"s/.groups = \"kv_heads\",//; s/LDR_SPLIT_SHARED/LDR_SPLIT_NONE/", "splits",
     "needs LDR_SPLIT_SHARED", RELEASED},
    {EXTRA_PART("{FUSED(\"attn.q_norm\"), STORED(\"self_attn.q_norm.weight\"), \"head_dim\", "
                ".split = LDR_SPLIT_ROWS}"),
     "splits", "attn.q_norm is split along head_dim", RELEASED},
    {EXTRA_PART("{FUSED(\"expert.down\"), STORED(\"mlp.w2\"), \"hidden\", \"ffn\", .split = "
                "LDR_SPLIT_ROWS}"),
     "splits", "expert.down is split along hidden", RELEASED},
    {"/MODULE(\"lm_head\"/d", "coverage", "lm_head.weight lies in no module", RELEASED},
    {"s/^ *{.target = \"final_norm.weight\"/"
     "{\"final_norm.bias\", \"model.norm.bias\", \"ffn\", .when = \"$bias\"},\\n&/",
     "shapes", "when bias is true: final_norm.bias", RELEASED},
    {"s/.parts = LDR_TABLE(parts)/.parts = {(void *)8, 3, sizeof parts[0]}/", "interface",
     "crashed with signal", RELEASED},
    {"$a __attribute__((constructor)) static void start(void) { __builtin_trap(); }", "interface",
     "crashed with signal", RELEASED},
    {"$a void _exit(int); __attribute__((constructor)) static void start(void) { _exit(0); }",
     "interface", "ended the process with status 0", RELEASED},
};

START_TEST(a_fault_is_named) {
    build_plugin(faults[_i].template, faults[_i].edit);
    command_result result = run_command("loader plugins check ./acme.so");
    ck_assert_int_eq(result.status, 1);
    assert_contains(strstr(result.out, "FAILED") ? strstr(result.out, "FAILED") : "",
                    faults[_i].check);
    assert_contains(result.err, faults[_i].words);
    result = run_command("loader plugins check ./acme.so --json");
    ck_assert_int_eq(result.status, 1);
    ck_assert_ptr_eq(strstr(result.out, "{\"ok\": false"), result.out);
}
END_TEST

START_TEST(unmatched_names_are_listed_on_both_sides) {
    /* Also where the author has yet to claim the model. */
    build_plugin(TODAYS, text_of("s/.mlp\"}/.mlp\", .rename = \"up_proj=up\"}/; %s",
                                 _i ? "s/== 'llama'/== 'acme'/" : ""));
    test_model model = SMALL_MODEL;
    model.tied = true;
    ck_assert(write_model("model", &model));
    command_result result = run_command("loader plugins check ./acme.so model");
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, _i ? "no family claims" : "3 tensors are missing");
    assert_contains(result.out, "not in the model (3):\n  model.layers.0.mlp.up.weight    nearest: "
                                "model.layers.0.mlp.up_proj.weight\n");
    assert_contains(result.out, "not in the tables (3):\n");
    assert_contains(result.out, "  model.layers.2.mlp.up_proj.weight    nearest: "
                                "model.layers.2.mlp.up.weight\n");
}
END_TEST

START_TEST(what_is_not_the_plugins_fault_is_an_error) {
    const char *llama = built("lib/loader/plugins/llama.so");
    ck_assert_int_eq(run_command("loader plugins check absent.so").status, 2);
    command_result result = run_command("loader plugins check %s ./absent", llama);
    ck_assert_int_eq(result.status, 1);
    assert_contains(result.err, "absent");
    result = run_command("TMPDIR=/nonexistent loader plugins check %s", llama);
    assert_contains(result.err, "TMPDIR");
    ck_assert_ptr_null(strstr(result.out, "FAILED"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, the_template_loads_what_the_llama_plugin_loads, RELEASED,
                        TODAYS + 1);
    tcase_add_loop_test(tests, an_export_is_refused_by_another_plugin_of_its_name, RELEASED,
                        TODAYS + 1);
    tcase_add_test(tests, a_block_of_the_base_is_left_out_as_the_recipe_says);
    tcase_add_test(tests, an_export_without_rules_binds_to_no_newer_family);
    tcase_add_test(tests, a_1_0_plugin_comes_before_a_newer_built_in_one_of_its_name);
    tcase_add_test(tests, new_overwrites_nothing_and_refuses_bad_names);
    tcase_add_loop_test(tests, the_shipped_plugins_pass, 0, LDR_COUNT(shipped));
    tcase_add_test(tests, gate_and_up_the_other_way_round_is_a_warning);
    tcase_add_test(tests, what_was_not_looked_at_is_listed);
    tcase_add_test(tests, a_model_is_generated_from_tables_of_other_styles);
    tcase_add_loop_test(tests, a_key_of_a_condition_is_given_a_value_of_its_kind, 0,
                        LDR_COUNT(conditions));
    tcase_add_loop_test(tests, a_fault_is_named, 0, LDR_COUNT(faults));
    tcase_add_loop_test(tests, unmatched_names_are_listed_on_both_sides, 0, 2);
    tcase_add_test(tests, what_is_not_the_plugins_fault_is_an_error);
}
