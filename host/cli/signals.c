#include "terminal.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Launchers often send a signal twice, so only one that comes this much later forces the end. */
enum { PATIENCE_SECONDS = 3 };

static atomic_bool deferred;
static atomic_int noted;
static atomic_long noted_at;

static const char *signal_name(int number) {
    return number == SIGINT ? "Ctrl-C" : number == SIGTERM ? "SIGTERM" : "SIGHUP";
}

static void on_signal(int number) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (!noted) {
        noted_at = now.tv_sec;
        noted = number;
    }
    if (deferred && now.tv_sec - noted_at < PATIENCE_SECONDS)
        return;
    char message[64];
    char *end = stpcpy(stpcpy(message, "loader: cancelled: interrupted by "), signal_name(number));
    *end++ = '\n';
    ssize_t written = write(STDERR_FILENO, message, (size_t)(end - message));
    (void)written;
    _exit(CLI_FAILED);
}

void cli_catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, hangup;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* as by nohup */
        sigaction(SIGHUP, &action, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

void cli_defer_signals(bool defer) {
    /* Once a signal is being answered, its repeats must not cut the clean-up short. */
    deferred = defer || noted;
}

const char *cli_interruption(void) {
    return noted ? signal_name(noted) : NULL;
}
