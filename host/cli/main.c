#include "cli.h"
#include "terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* If a standard stream is closed, an export's file could take its number and receive messages. */
static void fill_closed_streams(void) {
    int descriptor = open("/dev/null", O_RDONLY);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO)
        descriptor = open("/dev/null", O_RDONLY);
    if (descriptor >= 0)
        close(descriptor);
}

/* Every shard of a model stays open, and so does each client of a server. The library leaves the
 * limit alone, since a program that uses select() depends on it. */
static void allow_all_open_files(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static int dispatch(cli_run *run) {
    if (run->help) {
        cli_print_help(run->named ? run->command : NULL);
        return CLI_DONE;
    }
    if (cli_value(run, "version")) {
        printf(run->json ? "{\"version\": \"%s\"}\n" : "loader %s\n", ldr_version());
        return CLI_DONE;
    }
    int status = cli_prepare(run);
    return status == CLI_DONE ? run->command->run(run) : status;
}

/* A report that did not arrive is a failure. A reader such as `head` that left needs no message. */
static int finish_output(int status) {
    errno = 0;
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    if (errno != EPIPE && errno != 0)
        cli_message("error", "cannot write to standard output: %s", strerror(errno));
    return status == CLI_DONE ? CLI_FAILED : status;
}

int main(int count, char **arguments) {
    if (count < 2) {
        cli_print_overview(stderr);
        return CLI_USAGE;
    }
    fill_closed_streams();
    allow_all_open_files();
    cli_catch_signals();
    cli_run run;
    int status = cli_parse(count, arguments, &run);
    if (status == CLI_DONE)
        status = dispatch(&run);
    cli_release(&run);
    return finish_output(status);
}
