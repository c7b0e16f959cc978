/* The `loader` command: its commands, its flags, and one run's arguments. */
#ifndef LOADER_CLI_CLI_H
#define LOADER_CLI_CLI_H

#include <loader/loader.h>

#include <stdio.h>

enum { CLI_DONE = 0, CLI_FAILED = 1, CLI_USAGE = 2 }; /* exit statuses */

#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Flags come in groups, and a command names those that bear on it. */
enum {
    CLI_GENERAL = 1 << 0,
    CLI_PLUGINS = 1 << 1,
    CLI_MODEL = 1 << 2,
    CLI_RANKS = 1 << 3,
    CLI_PLACING = 1 << 4,
    CLI_READING = 1 << 5,
    CLI_LOADING = 1 << 6,
    CLI_EXPORT = 1 << 7,
    CLI_PLAN = 1 << 8,
    CLI_SUMMARY = 1 << 9,
    CLI_SERVE = 1 << 10,
    CLI_CLIENT = 1 << 11
};

typedef struct cli_flag {
    const char *name;  /* NULL ends the table */
    const char *value; /* as help shows it; NULL for a switch */
    uint64_t group;
    const char *help;
    bool own; /* not an option of the library's, and so refused outside its group's commands */
} cli_flag;

typedef struct cli_run cli_run;

typedef struct cli_command {
    const char *name;     /* one word or two; NULL ends the table */
    const char *operands; /* as help shows them */
    size_t fewest, most;  /* operands */
    unsigned groups;
    int (*run)(const cli_run *run); /* gives the exit status */
    const char *help, *example;
} cli_command;

/* The first command is the default. */
extern const cli_command cli_commands[];
extern const cli_flag cli_flags[];

struct cli_run {
    const cli_command *command;
    bool named;            /* the command was spelled out */
    const char **operands; /* those after the command's name */
    size_t operand_count;
    struct cli_given {
        const cli_flag *flag;
        const char *value;
    } * given; /* in order */
    size_t given_count;
    bool help, json;
    ldr_options *options; /* with every flag that is the library's */
    ldr_info *settings;   /* their report */
};

/* Sorts the arguments into a command, operands and flags. Each gives an exit status. */
int cli_parse(int count, char **arguments, cli_run *run);
/* Checks them against the command, and makes the options and their report. */
int cli_prepare(cli_run *run);
void cli_release(cli_run *run);
/* A flag's last value, "true" for a switch; NULL if it was not given. */
const char *cli_value(const cli_run *run, const char *name);

void cli_print_overview(FILE *stream);
/* For one command, or for all if it is NULL. */
void cli_print_help(const cli_command *command);

int cli_load(const cli_run *run);
int cli_export(const cli_run *run);
int cli_plan(const cli_run *run);
int cli_summary(const cli_run *run);
int cli_verify(const cli_run *run);
int cli_config(const cli_run *run);
int cli_plugins(const cli_run *run);
int cli_plugins_new(const cli_run *run);
int cli_plugins_check(const cli_run *run);
int cli_serve(const cli_run *run);
int cli_serve_list(const cli_run *run);
int cli_serve_unload(const cli_run *run);
int cli_load_through_server(const cli_run *run);
int cli_export_through_server(const cli_run *run, const char *out);

#endif
