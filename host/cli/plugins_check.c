/* `loader plugins check`. A child process does the work, since a plugin may crash, exit or hang. */
#include "report.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 120 };

/* Sends the report, or {"status", "error"} if the check could not be made. */
static bool send_result(const cli_run *run, FILE *channel) {
    ldr_error error;
    ldr_info *report = NULL;
    const char *model = run->operand_count > 1 ? run->operands[1] : NULL;
    if (ldr_plugin_check(run->operands[0], model, run->options, &report, &error) == LDR_OK) {
        fputs(ldr_info_json(report), channel);
        ldr_info_free(report);
    } else {
        json_t *failure = json_pack("{siss}", "status", (int)error.status, "error", error.message);
        json_dumpf(failure, channel, 0);
        json_decref(failure);
    }
    return fclose(channel) == 0;
}

static _Noreturn void run_child(const cli_run *run, int descriptor) {
    static const int fatal[] = {SIGSEGV, SIGBUS, SIGFPE, SIGINT, SIGTERM, SIGHUP, SIGALRM};
    for (size_t i = 0; i < CLI_COUNT(fatal); i++)
        signal(fatal[i], SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(PATIENCE_SECONDS);
    dup2(STDERR_FILENO, STDOUT_FILENO); /* whatever the plugin prints stays out of the report */
    FILE *channel = fdopen(descriptor, "w");
    _exit(channel && send_result(run, channel) ? EXIT_SUCCESS : EXIT_FAILURE);
}

static json_t *crash_report(const char *path, int status) {
    cli_text how =
        !WIFSIGNALED(status) ? cli_format("ended the process with status %d", WEXITSTATUS(status))
        : WTERMSIG(status) == SIGALRM ? cli_format("did not finish in %d seconds", PATIENCE_SECONDS)
                                      : cli_format("crashed with signal %d (%s)", WTERMSIG(status),
                                                   strsignal(WTERMSIG(status)));
    cli_append(&how, "; a plugin is constant data, so look for a constructor, or for a pointer or "
                     "a count in its tables that is wrong");
    json_t *shown = json_string(path); /* NULL unless it is UTF-8 */
    return json_pack("{sbso?sns[]s[]s[]s[]s[{sssnsbss+}]}", "ok", false, "path", shown, "plugin",
                     "warnings", "unjudged", "missing", "unused", "checks", "name", "interface",
                     "variant", "ok", false, "message",
                     cli_format("plugin %s ", shown ? path : "file").text, how.text);
}

/* NULL, after a message, if no child could be run. */
static json_t *check_in_child(const cli_run *run) {
    int ends[2];
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, the child's status would be lost */
    if (pipe(ends) != 0) {
        cli_message("error", "cannot make a pipe: %s", strerror(errno));
        return NULL;
    }
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        run_child(run, ends[1]);
    if (child < 0)
        cli_message("error", "cannot start a process: %s", strerror(errno));
    close(ends[1]);
    json_t *result = child < 0 ? NULL : json_loadfd(ends[0], 0, NULL);
    close(ends[0]);
    if (child < 0)
        return NULL;

    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    if (result && status == 0)
        return result;
    json_decref(result);
    result = crash_report(run->operands[0], status);
    if (!result)
        (void)cli_out_of_memory();
    return result;
}

static void print_unmatched(const json_t *report, const char *key, const char *title) {
    const json_t *names = json_object_get(report, key), *item;
    size_t i;
    if (json_array_size(names) > 0)
        printf("\n%s (%zu):\n", title, json_array_size(names));
    json_array_foreach(names, i, item) {
        const char *nearest = cli_text_at(item, "nearest");
        puts(cli_format("  %s%s%s", cli_text_at(item, "name"), *nearest ? "    nearest: " : "",
                        nearest)
                 .text);
    }
}

/* Failures go to stderr too, like those of every other command. */
static void print_checks(const json_t *report, bool quietly) {
    const json_t *check;
    size_t i;
    json_array_foreach(json_object_get(report, "checks"), i, check) {
        const char *variant = cli_text_at(check, "variant");
        cli_text label =
            cli_format("%s%s%s", variant, *variant ? ": " : "", cli_text_at(check, "name"));
        const char *message = cli_text_at(check, "message");
        bool passed = json_is_true(json_object_get(check, "ok"));
        if (!quietly && passed)
            puts(cli_format("ok      %s: %s", label.text, message).text);
        else if (!quietly)
            printf("FAILED  %s\n", label.text);
        if (!passed) {
            fflush(stdout);
            cli_message("error", "%s", message);
        }
    }
    fflush(stdout);
    json_array_foreach(json_object_get(report, "warnings"), i, check) {
        cli_message("warning", "%s", json_string_value(check));
    }
}

static void print_unjudged(const json_t *report) {
    const json_t *roles = json_object_get(report, "unjudged"), *item;
    size_t i;
    if (json_array_size(roles) > 0)
        printf("\nRoles whose shape and split were not judged (%zu):\n", json_array_size(roles));
    json_array_foreach(roles, i, item) {
        bool unknown = strcmp(cli_text_at(item, "reason"), "unknown") == 0;
        puts(cli_format("  %s: %s    %s", cli_text_at(item, "variant"), cli_text_at(item, "role"),
                        unknown ? "its meaning is the plugin's own"
                                : "no generated model uses its row; an .example can")
                 .text);
    }
}

static int print_result(const cli_run *run, const json_t *result) {
    if (json_object_get(result, "error")) {
        ldr_error error = {.status = (ldr_status)cli_int_at(result, "status")};
        snprintf(error.message, sizeof error.message, "%s", cli_text_at(result, "error"));
        return cli_fail(&error);
    }
    print_checks(result, run->json);
    bool passed = json_is_true(json_object_get(result, "ok"));
    if (run->json) {
        json_dumpf(result, stdout, 0);
        putchar('\n');
    } else {
        print_unjudged(result);
        print_unmatched(result, "missing", "In the tables, but not in the model");
        print_unmatched(result, "unused", "In the model, but not in the tables");
        if (passed)
            puts("\nNo model was run, so weights of one shape may be mixed up, and the description "
                 "wrong.\nTo prove both: python -m weightloader.prove MODEL --plugin FILE");
    }
    return passed ? CLI_DONE : CLI_FAILED;
}

int cli_plugins_check(const cli_run *run) {
    json_t *result = check_in_child(run);
    int status = result ? print_result(run, result) : CLI_FAILED;
    json_decref(result);
    return status;
}
