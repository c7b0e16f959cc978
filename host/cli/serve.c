/* `loader serve`, and `load` and `export` with --server. */
#include "../server/server.h"
#include "report.h"

#include <string.h>

/* A flag takes the place of the configuration's key of the same name. */
static bool add_flags(const cli_run *run, json_t *stated) {
    for (size_t i = 0; i < run->given_count; i++) {
        const cli_flag *flag = run->given[i].flag;
        if (flag->group != CLI_SERVE)
            continue;
        cli_text key = cli_format("%s", flag->name);
        for (char *dash = key.text; (dash = strchr(dash, '-'));)
            *dash = '_';
        if (json_object_set_new(stated, key.text, json_string_nocheck(run->given[i].value)) != 0)
            return false;
    }
    return true;
}

int cli_serve(const cli_run *run) {
    json_t *settings = cli_tree(run->settings), *section = json_object_get(settings, "serve");
    json_t *stated = json_is_object(section) ? json_incref(section) : json_object();
    ldr_error error;
    int status = CLI_DONE;
    if (!settings || !stated || !add_flags(run, stated))
        status = cli_out_of_memory();
    else if (server_run(run->options, stated, &error) != LDR_OK)
        status = cli_fail(&error);
    json_decref(stated);
    json_decref(settings);
    return status;
}

static ldr_weights *attach(const cli_run *run, ldr_error *error) {
    ldr_weights *weights = NULL;
    cli_progress_begin(run, "Loading");
    const char *path = ldr_info_text(run->settings, "name", NULL) ? NULL : run->operands[0];
    ldr_attach(path, run->options, cli_progress, NULL, &weights, error);
    cli_progress_end();
    return weights;
}

int cli_load_through_server(const cli_run *run) {
    ldr_error error;
    ldr_weights *weights = attach(run, &error);
    int status =
        weights ? cli_report(run, ldr_weights_info(weights), cli_print_load) : cli_fail(&error);
    ldr_weights_free(weights);
    return status;
}

/* An export needs no GPU, so a model that cannot be placed on them goes to host memory. */
static bool fall_back_to_host(const cli_run *run, const ldr_error *error) {
    return (error->status == LDR_ERROR_DEVICE || error->status == LDR_ERROR_MEMORY) &&
           strcmp(ldr_info_text(run->settings, "device", ""), "auto") == 0 &&
           !ldr_info_text(run->settings, "max_memory", NULL) &&
           ldr_options_set(run->options, "device", "cpu", NULL) == LDR_OK;
}

int cli_export_through_server(const cli_run *run, const char *out) {
    ldr_error error;
    ldr_info *report = NULL;
    ldr_weights *weights = attach(run, &error);
    if (!weights && fall_back_to_host(run, &error))
        weights = attach(run, &error);
    if (weights) {
        cli_progress_begin(run, "Exporting");
        ldr_weights_export(weights, run->options, out, cli_progress, NULL, &report, &error);
        cli_progress_end();
    }
    int status = report ? cli_report(run, report, cli_print_export) : cli_fail(&error);
    ldr_info_free(report);
    ldr_weights_free(weights);
    return status;
}
