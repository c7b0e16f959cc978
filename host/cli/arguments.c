/* From the command line to a command, its operands and the library's options. */
#include "cli.h"
#include "terminal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const cli_flag *find_flag(const char *name, size_t length) {
    for (const cli_flag *flag = cli_flags; flag->name; flag++) {
        size_t same = 0;
        while (same < length && flag->name[same] == (name[same] == '_' ? '-' : name[same]))
            same++;
        if (same == length && !flag->name[same])
            return flag;
    }
    return NULL;
}

/* How many letters to add, drop or change to turn `typed` into `name`. */
static size_t edit_distance(const char *typed, size_t typed_length, const char *name) {
    size_t row[32], length = strnlen(name, CLI_COUNT(row) - 1);
    for (size_t j = 0; j < CLI_COUNT(row); j++)
        row[j] = j;
    for (size_t i = 0; i < typed_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t changed = diagonal + (typed[i] != name[j - 1]);
            size_t resized = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = changed < resized ? changed : resized;
        }
    }
    return row[length];
}

static int unknown_flag(const char *argument) {
    const char *name = argument + strspn(argument, "-"), *nearest = NULL;
    size_t length = strcspn(name, "="), least = length > 3 ? 3 : 1;
    for (const cli_flag *flag = cli_flags; flag->name; flag++) {
        size_t distance = edit_distance(name, length, flag->name);
        if (distance < least) {
            least = distance;
            nearest = flag->name;
        }
    }
    if (nearest)
        return cli_usage_error("unknown option %s; did you mean --%s?", argument, nearest);
    return cli_usage_error("unknown option %s; `loader --help` lists the options", argument);
}

/* Takes the flag at arguments[*at], and perhaps the argument after it. */
static int parse_flag(int count, char **arguments, int *at, cli_run *run) {
    const char *argument = arguments[*at];
    argument = strcmp(argument, "-h") == 0 ? "--help" : argument;
    const char *equals = strchr(argument, '='), *value = equals ? equals + 1 : "true";
    const cli_flag *flag =
        argument[1] == '-' ? find_flag(argument + 2, strcspn(argument + 2, "=")) : NULL;
    if (!flag)
        return unknown_flag(argument);
    if (equals && flag->own && !flag->value)
        return cli_usage_error("--%s takes no value", flag->name);
    if (flag->value && !equals) {
        bool follows = *at + 1 < count && strncmp(arguments[*at + 1], "--", 2) != 0;
        value = follows ? arguments[++*at] : "";
    }
    if (flag->value && !*value)
        return cli_usage_error("--%s needs a value: --%s %s", flag->name, flag->name, flag->value);
    const char *earlier = flag->own ? cli_value(run, flag->name) : NULL;
    if (earlier && strcmp(earlier, value) != 0)
        return cli_usage_error("--%s is given twice, as %s and %s", flag->name, earlier, value);
    run->given[run->given_count++] = (struct cli_given){flag, value};
    return CLI_DONE;
}

/* How many of the first operands spell this name; 0 if they do not. */
static size_t words_matched(const cli_run *run, const char *name) {
    for (size_t i = 0; i < run->operand_count; i++) {
        size_t length = strcspn(name, " ");
        if (strlen(run->operands[i]) != length || strncmp(run->operands[i], name, length) != 0)
            return 0;
        if (!name[length])
            return i + 1;
        name += length + 1;
    }
    return 0;
}

static void drop_operands(cli_run *run, size_t count) {
    run->operand_count -= count;
    memmove(run->operands, run->operands + count, run->operand_count * sizeof *run->operands);
}

static void pick_command(cli_run *run) {
    if (words_matched(run, "help")) {
        drop_operands(run, 1);
        run->help = true;
    }
    size_t longest = 0;
    run->command = cli_commands;
    for (const cli_command *command = cli_commands; command->name; command++) {
        size_t words = words_matched(run, command->name);
        if (words > longest) {
            longest = words;
            run->command = command;
        }
    }
    run->named = longest > 0;
    drop_operands(run, longest);
}

int cli_parse(int count, char **arguments, cli_run *run) {
    *run = (cli_run){.operands = calloc((size_t)count, sizeof *run->operands),
                     .given = calloc((size_t)count, sizeof *run->given)};
    if (!run->operands || !run->given)
        return cli_out_of_memory();
    bool flags_ended = false;
    for (int at = 1; at < count; at++) {
        if (flags_ended || arguments[at][0] != '-')
            run->operands[run->operand_count++] = arguments[at];
        else if (strcmp(arguments[at], "--") == 0)
            flags_ended = true;
        else if (parse_flag(count, arguments, &at, run) != CLI_DONE)
            return CLI_USAGE;
    }
    pick_command(run);
    run->help = run->help || cli_value(run, "help");
    run->json = cli_value(run, "json") != NULL;
    return CLI_DONE;
}

const char *cli_value(const cli_run *run, const char *name) {
    for (size_t i = run->given_count; i > 0; i--)
        if (strcmp(run->given[i - 1].flag->name, name) == 0)
            return run->given[i - 1].value;
    return NULL;
}

/* A first word that is no command is the model, unless it looks like a slip. */
static int check_command(const cli_run *run) {
    const char *word = run->operand_count > 0 ? run->operands[0] : "";
    if (run->named || !*word || strchr(word, '/') || access(word, F_OK) == 0)
        return CLI_DONE;
    size_t length = strlen(word), slips = length > 5 || run->operand_count > 1 ? 2 : 1;
    for (const cli_command *command = cli_commands; command->name; command++)
        if (edit_distance(word, length, command->name) <= slips)
            return cli_usage_error("unknown command \"%s\"; did you mean %s?", word, command->name);
    if (run->operand_count > 1)
        return cli_usage_error("unknown command \"%s\"; `loader --help` lists the commands", word);
    return CLI_DONE;
}

static int check_operands(cli_run *run) {
    const cli_command *command = run->command;
    const char *name = ldr_info_text(run->settings, "name", NULL);
    if (name && (command->groups & CLI_LOADING)) {
        if (run->operand_count > 0)
            return cli_usage_error("--name stands in place of MODEL, so give only one of them");
        run->operands[run->operand_count++] = name;
    }
    if (run->operand_count < command->fewest)
        return cli_usage_error("an argument is missing; usage: loader %s %s", command->name,
                               command->operands);
    if (run->operand_count > command->most)
        return cli_usage_error("unexpected argument \"%s\"; usage: loader %s %s",
                               run->operands[command->most], command->name, command->operands);
    return CLI_DONE;
}

static int misplaced_flag(const cli_run *run, const cli_flag *flag) {
    const cli_command *home = cli_commands;
    while (home[1].name && !(home->groups & flag->group))
        home++;
    return cli_usage_error("--%s is an option of `loader %s`, not of `loader %s`", flag->name,
                           home->name, run->command->name);
}

static void print_warning(void *context, const char *message) {
    (void)context;
    cli_message("warning", "%s", message);
}

int cli_prepare(cli_run *run) {
    if (check_command(run) != CLI_DONE)
        return CLI_USAGE;
    ldr_error error;
    ldr_status status = ldr_options_new(&run->options, &error);
    for (size_t i = 0; status == LDR_OK && i < run->given_count; i++) {
        const cli_flag *flag = run->given[i].flag;
        if (!flag->own)
            status = ldr_options_set(run->options, flag->name, run->given[i].value, &error);
        else if (!(flag->group & (run->command->groups | CLI_GENERAL)))
            return misplaced_flag(run, flag);
    }
    if (status == LDR_OK)
        status = ldr_options_report(run->options, &run->settings, &error);
    if (status != LDR_OK)
        return cli_fail(&error);
    /* Only now, or the configuration's warnings would come twice. */
    ldr_options_on_warning(run->options, print_warning, NULL);
    cli_name_rank(ldr_info_int(run->settings, "rank", -1));
    return check_operands(run);
}

void cli_release(cli_run *run) {
    ldr_info_free(run->settings);
    ldr_options_free(run->options);
    free(run->operands);
    free(run->given);
}
