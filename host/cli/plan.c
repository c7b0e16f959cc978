/* `loader plan`. */
#include "report.h"

#include <unistd.h>

static void add_device(const json_t *report, const json_t *device, int cells, cli_table *table) {
    uint64_t bytes = (uint64_t)cli_int_at(device, "bytes");
    uint64_t budget = (uint64_t)cli_int_at(device, "budget");
    double fill = budget > 0 ? (double)bytes / (double)budget : 0;
    cli_cell(table, "%s", cli_device_name(device).text);
    cli_cell(table, "%s", cli_bar(fill, cells).text);
    cli_cell(table, "%.0f%%", fill * 100);
    cli_cell(table, "%s", ldr_size_text(bytes).text);
    cli_cell(table, "%s", ldr_size_text(budget).text);
    cli_cell(table, "%s", cli_device_contents(report, device).text);
}

static void describe_reserves(const json_t *devices, cli_table *details) {
    const char *label = "Reserve";
    for (size_t i = 0; i < json_array_size(devices); i++) {
        const json_t *device = json_array_get(devices, i);
        uint64_t reserve = (uint64_t)cli_int_at(device, "reserve");
        if (reserve == 0)
            continue;
        cli_cell(details, "%s", label);
        cli_cell(details, "%s kept free on %s", ldr_size_text(reserve).text,
                 cli_device_name(device).text);
        label = "";
    }
}

/* Whether there are GPUs, and part of the model is not on them. */
static bool spills(const json_t *devices) {
    for (size_t i = 0; i < json_array_size(devices); i++) {
        const json_t *device = json_array_get(devices, i);
        if (json_is_string(json_object_get(device, "id")) && cli_int_at(device, "tensors") > 0)
            return json_array_size(devices) > 1;
    }
    return false;
}

static int print_plan(const cli_run *run, json_t *report) {
    static const char *const titles[] = {"Device", "Fill", "", "Weights", "Budget", "Holds"};
    const json_t *devices = json_object_get(report, "devices");
    cli_table details = {.alignment = "ll"}, bars = {.alignment = "llrrrl"};
    printf("%s fits%s: %s\n", cli_format("%s", run->operands[0]).text,
           spills(devices) ? " only with host memory" : "",
           ldr_size_text((uint64_t)cli_int_at(report, "bytes")).text);
    cli_describe_model(report, &details);
    describe_reserves(devices, &details);
    if (!cli_print_table(&details, "  ", false))
        return CLI_FAILED;
    int cells = cli_terminal_width(STDOUT_FILENO) >= 100 ? 24 : 10;
    for (size_t i = 0; i < CLI_COUNT(titles); i++)
        cli_cell(&bars, "%s", titles[i]);
    for (size_t i = 0; i < json_array_size(devices); i++)
        add_device(report, json_array_get(devices, i), cells, &bars);
    putchar('\n');
    return cli_print_table(&bars, "  ", false) ? CLI_DONE : CLI_FAILED;
}

int cli_plan(const cli_run *run) {
    ldr_error error;
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;
    if (ldr_open(run->operands[0], run->options, &model, &error) == LDR_OK)
        ldr_plan_new(model, &plan, &error);
    int status = plan ? cli_report(run, ldr_plan_info(plan), print_plan) : cli_fail(&error);
    ldr_plan_free(plan);
    ldr_model_free(model);
    return status;
}
