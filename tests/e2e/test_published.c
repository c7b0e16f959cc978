/* The built-in families against published.hjson, and against their table in the docs. */
#include "host/json/hjson.h"
#include "tests/support/loading.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static json_t *published(void) {
    size_t size;
    const char *text = read_file(TEST_SOURCE_DIR "/tests/e2e/published.hjson", &size);
    json_t *models;
    assert_ok(ldr_hjson_parse(text, size, LDR_SYNTAX_HJSON, "published", &models, &test_error));
    return models;
}

static json_t *report_of(const char *arguments) {
    command_result result = run_command("loader %s --json", arguments);
    ck_assert_msg(result.status == 0, "%s: %s", arguments, result.err);
    return json_loads(result.out, 0, NULL);
}

static void assert_number(const char *model, const json_t *facts, const char *key,
                          json_int_t found) {
    json_int_t expected = json_integer_value(json_object_get(facts, key));
    ck_assert_msg(found == expected, "%s has %lld %s, not %lld", model, expected, key, found);
}

static void write_config(const char *model, const json_t *facts) {
    write_text(text_of("%s/config.json", model), "");
    ck_assert_int_eq(
        json_dump_file(json_object_get(facts, "config"), text_of("%s/config.json", model), 0), 0);
}

START_TEST(a_configuration_gives_the_published_count) {
    json_t *models = published(), *facts;
    const char *model;
    json_object_foreach(models, model, facts) {
        if (!json_object_get(facts, "parameters"))
            continue;
        write_config(model, facts);
        json_t *report = report_of(text_of("summary ./%s --depth 1", model));
        assert_number(model, facts, "parameters",
                      json_integer_value(json_object_get(report, "total_params")));
        json_decref(report);
    }
    json_decref(models);
}
END_TEST

typedef struct totals {
    json_int_t tensors, values, bytes;
} totals;

/* `entry` is name:shape[:dtype]. */
static void list_tensor(FILE *header, char *entry, totals *sum) {
    const char *name = strsep(&entry, ":");
    char *shape = strsep(&entry, ":");
    json_int_t values = 1, width = !entry ? 2 : strcmp(entry, "F32") == 0 ? 4 : 1;
    fprintf(header, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[", sum->tensors++ ? ',' : '{', name,
            entry ? entry : "BF16");
    for (const char *axis; (axis = strsep(&shape, "x"));) {
        values *= strtoll(axis, NULL, 10);
        fprintf(header, "%s%s", axis, shape ? "," : "");
    }
    fprintf(header, "],\"data_offsets\":[%lld,%lld]}", sum->bytes, sum->bytes + values * width);
    sum->values += values;
    sum->bytes += values * width;
}

/* The file has its real size, and all but its header is a hole. */
static totals write_hollow(const char *path, const char *stored) {
    write_text("expand", text_of("tensors=(%s); echo \"${tensors[@]}\"", stored));
    ck_assert_int_eq(run_command("bash expand > tensors").status, 0);
    FILE *file = fopen(path, "we");
    ck_assert(file && fseek(file, sizeof(uint64_t), SEEK_SET) == 0);
    totals sum = {0};
    for (char *rest = read_file("tensors", NULL); *rest;)
        list_tensor(file, strsep(&rest, " \n"), &sum);
    fputc('}', file);
    long end = ftell(file);
    uint64_t length = (uint64_t)end - sizeof length;
    ck_assert(fseek(file, 0, SEEK_SET) == 0 && fwrite(&length, sizeof length, 1, file) == 1);
    ck_assert(fclose(file) == 0 && truncate(path, end + sum.bytes) == 0);
    return sum;
}

START_TEST(the_published_names_and_shapes_fit) {
    json_t *models = published(), *facts;
    const char *model;
    json_object_foreach(models, model, facts) {
        const char *stored = json_string_value(json_object_get(facts, "stored"));
        if (!stored)
            continue;
        write_config(model, facts);
        totals sum = write_hollow(text_of("%s/model.safetensors", model), stored);
        assert_number(model, facts, "tensors", sum.tensors);
        assert_number(model, facts, "values", sum.values);
        json_t *report = report_of(text_of("plan ./%s --layout hf --max-memory cpu=1TiB", model));
        assert_number(model, facts, "loaded",
                      json_integer_value(json_object_get(report, "tensors")));
        json_decref(report);
    }
    json_decref(models);
}
END_TEST

/* A row is | `plugin` | `type`, `type` | words |. Adds "plugin type" to `listed` for each type. */
static void check_row(char *row, json_t *listed) {
    strsep(&row, "`");
    const char *plugin = strsep(&row, "`");
    strsep(&row, "|");
    for (char *types = strsep(&row, "|"); strsep(&types, "`") && types;) {
        const char *type = strsep(&types, "`");
        write_text(
            "m/config.json",
            text_of("{\"model_type\": \"%s\", \"num_layers\": 1, \"num_hidden_layers\": 2%s}", type,
                    strcmp(type, "chatglm") ? ""
                                            : ", \"hidden_size\": 8, \"num_attention_heads\": 2, "
                                              "\"ffn_hidden_size\": 4, \"padded_vocab_size\": 5"));
        ldr_model *model;
        assert_ok(try_open("m", "", &model));
        json_t *info = json_loads(ldr_info_json(ldr_model_info(model)), 0, NULL);
        ck_assert_str_eq(json_string_value(json_object_get(info, "plugin")), plugin);
        const char *variant = json_string_value(json_object_get(info, "variant"));
        json_object_set_new(listed, text_of("%s %s", plugin, variant), json_true());
        json_decref(info);
        ldr_model_free(model);
    }
}

START_TEST(the_docs_list_every_family_under_its_plugin) {
    /* No model_type selects these. */
    json_t *listed = json_pack("{sbsb}", "llama meta", true, "chatglm chatglm-6b", true);
    char *page = strstr(read_file(TEST_SOURCE_DIR "/docs/families.md", NULL), "| Plugin |");
    ck_assert_ptr_nonnull(page);
    for (char *row; (row = strsep(&page, "\n")) && *row;)
        if (strncmp(row, "| `", 3) == 0)
            check_row(row, listed);
    json_t *report = report_of("plugins"), *plugin, *variant;
    size_t i, j, count = 0;
    json_array_foreach(json_object_get(report, "plugins"), i, plugin) {
        json_array_foreach(json_object_get(plugin, "variants"), j, variant) {
            const char *name = text_of("%s %s", json_string_value(json_object_get(plugin, "name")),
                                       json_string_value(variant));
            ck_assert_msg(json_object_get(listed, name), "docs/families.md lacks %s", name);
            count++;
        }
    }
    ck_assert_uint_eq(count, json_object_size(listed));
    json_decref(report);
    json_decref(listed);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_configuration_gives_the_published_count);
    tcase_add_test(tests, the_published_names_and_shapes_fit);
    tcase_add_test(tests, the_docs_list_every_family_under_its_plugin);
}
