/* `loader load` and `loader export`. */
#include "report.h"

#include <string.h>

static bool print_profile(const json_t *profile) {
    static const char *const stages[] = {"open", "plan",        "allocate",  "compile",
                                         "read", "page_faults", "transform", "upload"};
    static const char *const titles[] = {"Stage", "Time", "Bytes", "Rate"};
    cli_table table = {.alignment = "lrrr"};
    for (size_t i = 0; i < CLI_COUNT(titles); i++)
        cli_cell(&table, "%s", titles[i]);
    for (size_t i = 0; i < CLI_COUNT(stages); i++) {
        const json_t *stage = json_object_get(profile, stages[i]);
        double seconds = cli_real_at(stage, "seconds");
        uint64_t bytes = (uint64_t)cli_int_at(stage, "bytes");
        cli_cell(&table, "%s", stages[i]);
        cli_cell(&table, "%s", seconds > 0 ? cli_duration(seconds).text : "-");
        cli_cell(&table, "%s", bytes > 0 ? ldr_size_text(bytes).text : "-");
        cli_cell(&table, "%s", cli_rate(bytes, seconds).text);
    }
    putchar('\n');
    if (!cli_print_table(&table, "  ", true))
        return false;
    const json_t *network = json_object_get(profile, "network");
    if (network)
        printf("  Network: %s in %s, %s retried\n",
               ldr_size_text((uint64_t)cli_int_at(network, "bytes")).text,
               cli_plural(cli_int_at(network, "requests"), "request").text,
               cli_grouped((double)cli_int_at(network, "retries"), 0).text);
    printf("  Read mode: %s, on %s\n  Bottleneck: %s\n", cli_text_at(profile, "mode"),
           cli_plural(cli_int_at(profile, "threads"), "thread").text,
           cli_text_at(profile, "bottleneck"));
    return true;
}

/* Prints the headline, the table of details, and the profile if it was asked for. */
static int print_outcome(const cli_run *run, const char *verb, const json_t *report,
                         cli_table *details) {
    uint64_t bytes = (uint64_t)cli_int_at(report, "bytes");
    uint64_t bytes_read = (uint64_t)cli_int_at(report, "bytes_read");
    double seconds = cli_real_at(report, "seconds");
    const json_t *profile = json_object_get(report, "profile");
    printf("%s %s: %s in %s\n", verb, cli_format("%s", run->operands[0]).text,
           ldr_size_text(bytes).text, cli_duration(seconds).text);
    if (bytes_read > 0) {
        cli_cell(details, "Read");
        cli_cell(details, "%s at %s", ldr_size_text(bytes_read).text,
                 cli_rate(bytes_read, seconds).text);
    }
    if (!cli_print_table(details, "  ", false))
        return CLI_FAILED;
    return !cli_value(run, "profile") || !profile || print_profile(profile) ? CLI_DONE : CLI_FAILED;
}

int cli_print_load(const cli_run *run, json_t *report) {
    cli_table details = {.alignment = "ll"};
    const json_t *devices = json_object_get(report, "devices");
    const char *label = "Memory";
    cli_describe_model(report, &details);
    for (size_t i = 0; i < json_array_size(devices); i++) {
        const json_t *device = json_array_get(devices, i);
        if (cli_int_at(device, "tensors") == 0)
            continue;
        cli_cell(&details, "%s", label);
        cli_cell(&details, "%s on %s: %s",
                 ldr_size_text((uint64_t)cli_int_at(device, "bytes")).text,
                 cli_device_name(device).text, cli_device_contents(report, device).text);
        label = "";
    }
    const json_t *server = json_object_get(report, "server");
    if (server) {
        cli_cell(&details, "Server");
        cli_cell(&details, "%s, %s", cli_text_at(server, "name"),
                 json_is_true(json_object_get(server, "shared")) ? "shared" : "newly loaded");
    }
    return print_outcome(run, server ? "Attached" : "Loaded", report, &details);
}

int cli_print_export(const cli_run *run, json_t *report) {
    enum { FILES_SHOWN = 6 };
    cli_table details = {.alignment = "ll"};
    const json_t *files = json_object_get(report, "files");
    size_t count = json_array_size(files);
    cli_describe_model(report, &details);
    cli_cell(&details, "Wrote");
    cli_cell(&details, "%s to %s", cli_plural((int64_t)count, "file").text, cli_value(run, "out"));
    for (size_t i = 0; i < count && i < FILES_SHOWN; i++) {
        const char *path = json_string_value(json_array_get(files, i));
        cli_cell(&details, "%s", "");
        if (i + 1 == FILES_SHOWN && count > FILES_SHOWN)
            cli_cell(&details, "and %zu more", count - i);
        else
            cli_cell(&details, "%s", path ? basename(path) : "");
    }
    return print_outcome(run, "Exported", report, &details);
}

int cli_load(const cli_run *run) {
    if (ldr_info_text(run->settings, "server", NULL))
        return cli_load_through_server(run);
    ldr_error error;
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    if (ldr_open(run->operands[0], run->options, &model, &error) == LDR_OK &&
        ldr_plan_new(model, &plan, &error) == LDR_OK) {
        cli_progress_begin(run, "Loading");
        ldr_load(plan, cli_progress, NULL, &weights, &error);
        cli_progress_end();
    }
    int status =
        weights ? cli_report(run, ldr_weights_info(weights), cli_print_load) : cli_fail(&error);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    return status;
}

int cli_export(const cli_run *run) {
    const char *out = cli_value(run, "out");
    if (!out)
        return cli_usage_error("--out is missing; usage: loader export MODEL --out DIR");
    if (ldr_info_text(run->settings, "server", NULL))
        return cli_export_through_server(run, out);
    ldr_error error;
    ldr_model *model = NULL;
    ldr_info *report = NULL;
    if (ldr_open(run->operands[0], run->options, &model, &error) == LDR_OK) {
        cli_progress_begin(run, "Exporting");
        ldr_export(model, out, cli_progress, NULL, &report, &error);
        cli_progress_end();
    }
    int status = report ? cli_report(run, report, cli_print_export) : cli_fail(&error);
    ldr_info_free(report);
    ldr_model_free(model);
    return status;
}
