/* `loader plugins`. */
#include "report.h"

static cli_text joined(const json_t *texts) {
    cli_text text = {""};
    for (size_t i = 0; i < json_array_size(texts); i++)
        cli_append(&text, "%s%s", i > 0 ? ", " : "", json_string_value(json_array_get(texts, i)));
    return text;
}

static void add_line(cli_table *table, const char *label, const char *text) {
    cli_cell(table, "%s", label);
    cli_cell(table, "%s", text);
}

static int print_plugins(const cli_run *run, json_t *report) {
    (void)run;
    cli_table table = {.alignment = "ll"};
    json_t *item;
    size_t i;
    if (json_array_size(json_object_get(report, "plugins")) == 0)
        puts("No plugins were found.");
    json_array_foreach(json_object_get(report, "plugins"), i, item) {
        add_line(&table, cli_text_at(item, "name"), cli_text_at(item, "description"));
        add_line(&table, "  variants", joined(json_object_get(item, "variants")).text);
        add_line(&table, "  file", cli_text_at(item, "path"));
        add_line(&table, "", "");
    }
    json_array_foreach(json_object_get(report, "skipped"), i, item) {
        add_line(&table, "Skipped", cli_text_at(item, "path"));
        add_line(&table, "  because", cli_text_at(item, "reason"));
        add_line(&table, "", "");
    }
    json_array_foreach(json_object_get(report, "searched"), i, item) {
        add_line(&table, i == 0 ? "Searched" : "", json_string_value(item));
    }
    return cli_print_table(&table, "", false) ? CLI_DONE : CLI_FAILED;
}

int cli_plugins(const cli_run *run) {
    ldr_error error;
    ldr_info *report = NULL;
    if (ldr_plugins(run->options, &report, &error) != LDR_OK)
        return cli_fail(&error);
    int status = cli_report(run, report, print_plugins);
    ldr_info_free(report);
    return status;
}
