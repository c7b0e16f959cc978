/* `loader serve list` and `loader serve unload`. */
#include "../server/server.h"
#include "report.h"

#include <inttypes.h>

static cli_text ranks_of(const json_t *model) {
    int64_t ranks = cli_int_at(model, "tp") * cli_int_at(model, "pp");
    if (ranks <= 1)
        return cli_format("-");
    if (json_is_integer(json_object_get(model, "rank")))
        return cli_format("%" PRId64 " of %" PRId64, cli_int_at(model, "rank"), ranks);
    return cli_format("all %" PRId64, ranks);
}

static const char *or_dash(const char *text) {
    return *text ? text : "-";
}

static void add_row(cli_table *table, const json_t *model, const char *state) {
    cli_cell(table, "%s", or_dash(cli_text_at(model, "name")));
    cli_cell(table, "%s%s", state,
             json_is_true(json_object_get(model, "pinned")) ? ", pinned" : "");
    cli_cell(table, "%s", ldr_size_text((uint64_t)cli_int_at(model, "allocated")).text);
    cli_cell(table, "%" PRId64, cli_int_at(model, "clients"));
    cli_cell(table, "%s", or_dash(cli_text_at(model, "layout")));
    cli_cell(table, "%s", json_object_get(model, "dtypes") ? cli_dtypes(model, false).text : "-");
    cli_cell(table, "%s", ranks_of(model).text);
    cli_cell(table, "%s", or_dash(cli_text_at(model, "lora")));
    cli_cell(table, "%s", or_dash(cli_text_at(model, "path")));
}

static int print_models(const cli_run *run, json_t *answer) {
    (void)run;
    static const char *const titles[] = {"Name",  "State", "Memory",  "Clients", "Layout",
                                         "Dtype", "Rank",  "Adapter", "Path"};
    cli_table table = {.alignment = "llrrlllll"};
    for (size_t i = 0; i < CLI_COUNT(titles); i++)
        cli_cell(&table, "%s", titles[i]);
    json_t *model;
    size_t i;
    json_array_foreach(json_object_get(answer, "models"), i, model) {
        add_row(&table, model, cli_text_at(model, "state"));
    }
    json_array_foreach(json_object_get(answer, "unloaded"), i, model) {
        add_row(&table, model, "unloaded");
    }
    if (!cli_print_table(&table, "", false))
        return CLI_FAILED;
    json_array_foreach(json_object_get(answer, "models"), i, model) {
        const char *message = cli_text_at(json_object_get(model, "error"), "message");
        if (*message)
            printf("\n%s\n", cli_format("%s: %s", cli_text_at(model, "name"), message).text);
    }
    return CLI_DONE;
}

static int print_unloaded(const cli_run *run, json_t *answer) {
    int64_t clients = cli_int_at(answer, "clients");
    printf("Unloaded %s", cli_format("%s", run->operands[0]).text);
    if (clients > 0)
        printf("; its memory stays in use by %s", cli_plural(clients, "client").text);
    putchar('\n');
    return CLI_DONE;
}

/* Lists the models if `name` is NULL. */
static int ask(const cli_run *run, const char *name, cli_printer print) {
    const char *socket = ldr_info_text(run->settings, "server", NULL);
    if (!socket)
        return cli_usage_error("--server is missing; usage: loader %s %s%s--server SOCKET",
                               run->command->name, run->command->operands, name ? " " : "");
    ldr_error error;
    json_t *answer;
    int status = CLI_DONE;
    if ((name ? server_unload(socket, name, &answer, &error)
              : server_list(socket, &answer, &error)) != LDR_OK)
        status = cli_fail(&error);
    else if (!run->json)
        status = print(run, answer);
    else if (json_dumpf(answer, stdout, 0) != 0 || putchar('\n') == EOF)
        status = CLI_FAILED;
    json_decref(answer);
    return status;
}

int cli_serve_list(const cli_run *run) {
    return ask(run, NULL, print_models);
}

int cli_serve_unload(const cli_run *run) {
    return ask(run, run->operands[0], print_unloaded);
}
