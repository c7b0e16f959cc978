/* `loader config`. */
#include "report.h"

#include <stdlib.h>

static void add_value(cli_table *table, const json_t *value) {
    if (json_is_string(value) || json_is_null(value)) {
        cli_cell(table, "%s", json_is_null(value) ? "-" : json_string_value(value));
        return;
    }
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    table->failed = table->failed || !text;
    cli_cell(table, "%s", text ? text : "");
    free(text);
}

/* A list takes a row per item, and a section a row per key. */
static void add_setting(cli_table *table, const char *key, json_t *value, const char *source) {
    const char *inner_key;
    json_t *inner;
    if (json_object_size(value) + json_array_size(value) == 0) {
        cli_cell(table, "%s", key);
        add_value(table, json_is_array(value) ? json_null() : value);
        cli_cell(table, "%s", source);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        add_setting(table, key, json_array_get(value, i), i == 0 ? source : "");
    json_object_foreach(value, inner_key, inner) {
        add_setting(table, cli_format("%s.%s", key, inner_key).text, inner, source);
    }
}

static int print_settings(const cli_run *run, json_t *report) {
    (void)run;
    cli_table table = {.alignment = "lll"};
    json_t *sources = json_object_get(report, "sources"), *source;
    const char *key;
    cli_cell(&table, "Setting");
    cli_cell(&table, "Value");
    cli_cell(&table, "Source");
    json_object_foreach(sources, key, source) {
        add_setting(&table, key, json_object_get(report, key), json_string_value(source));
    }
    return cli_print_table(&table, "", true) ? CLI_DONE : CLI_FAILED;
}

int cli_config(const cli_run *run) {
    ldr_error error;
    ldr_info *report = NULL;
    if (ldr_options_report(run->options, &report, &error) != LDR_OK)
        return cli_fail(&error);
    int status = cli_report(run, report, print_settings);
    ldr_info_free(report);
    return status;
}
