#include "cli.h"

#include <string.h>

static const struct {
    unsigned groups;
    const char *title;
} sections[] = {
    {CLI_MODEL | CLI_PLUGINS, "What to load"},
    {CLI_RANKS, "Parallel ranks"},
    {CLI_PLACING, "Where to put it"},
    {CLI_READING | CLI_LOADING | CLI_CLIENT, "Reading"},
    {CLI_EXPORT, "Export"},
    {CLI_PLAN, "Plan"},
    {CLI_SUMMARY, "Summary"},
    {CLI_SERVE, "Server"},
    {CLI_GENERAL, "General"},
};

static const char what_model_is[] =
    "MODEL is a folder, a weights file, an org/name in the Hugging Face cache,\n"
    "or a URL: hf://org/name, s3://bucket/prefix or https://host/path.";

static void print_entry(FILE *stream, const char *prefix, const char *name, const char *value,
                        const char *help) {
    enum { HELP_COLUMN = 27 };
    int used = fprintf(stream, "  %s%s %s", prefix, name, value ? value : "");
    if (used >= HELP_COLUMN) {
        fputc('\n', stream);
        used = 0;
    }
    fprintf(stream, "%*s%s\n", HELP_COLUMN - used, "", help);
}

static void print_flags(unsigned groups) {
    for (size_t i = 0; i < CLI_COUNT(sections); i++) {
        bool titled = false;
        for (const cli_flag *flag = cli_flags; flag->name; flag++) {
            if (!(flag->group & groups & sections[i].groups))
                continue;
            if (!titled)
                printf("\n%s:\n", sections[i].title);
            titled = true;
            print_entry(stdout, "--", flag->name, flag->value, flag->help);
        }
    }
}

void cli_print_overview(FILE *stream) {
    fprintf(stream,
            "loader takes a checkpoint from disk to GPU memory, in an engine's layout.\n\n"
            "Usage: loader [COMMAND] [MODEL] [OPTION]...\n%s\n\nCommands (%s is the default):\n",
            what_model_is, cli_commands->name);
    for (const cli_command *command = cli_commands; command->name; command++)
        print_entry(stream, "", command->name, command->operands, command->help);
    fputs("\nExamples:\n"
          "  loader hf://HuggingFaceTB/SmolLM2-135M-Instruct --cache --dtype fp16\n"
          "  loader plan ./llama-70b --max-memory 0=80GiB,1=80GiB\n"
          "\n`loader COMMAND --help` shows a command's options.\n",
          stream);
}

void cli_print_help(const cli_command *command) {
    if (!command) {
        cli_print_overview(stdout);
        print_flags(~0U);
        puts("\nExit status: 0 done; 1 the model, a device or the disk is at fault;\n"
             "2 the command line or the configuration is.");
        return;
    }
    printf("loader %s: %s\n\nUsage: loader %s %s%s[OPTION]...\n", command->name, command->help,
           command->name, command->operands, *command->operands ? " " : "");
    if (strstr(command->operands, "MODEL"))
        puts(what_model_is);
    print_flags(command->groups | CLI_GENERAL);
    if (command->example)
        printf("\nExample:\n  loader %s %s\n", command->name, command->example);
}
