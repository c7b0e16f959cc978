/* What goes to stderr, and how a run is interrupted: messages, the progress bar and signals. */
#ifndef LOADER_CLI_TERMINAL_H
#define LOADER_CLI_TERMINAL_H

#include "cli.h"
#include "format.h"

/* Prints "loader: KIND: ...", with the rank if there is one, in place of any progress bar. */
void cli_message(const char *kind, const char *format, ...) CLI_PRINTF(2);
void cli_name_rank(int64_t rank);

/* Each prints an error and gives the exit status. */
int cli_fail(const ldr_error *error);
#define cli_usage_error(...) (cli_message("error", __VA_ARGS__), CLI_USAGE)
#define cli_out_of_memory() (cli_message("error", "out of host memory"), CLI_FAILED)

/* Makes Ctrl-C and SIGTERM end the run with a message, and a closed pipe or a file size limit fail
 * the write that meets it. */
void cli_catch_signals(void);
/* While deferred, such a signal is only noted, so that the work can stop and clean up. */
void cli_defer_signals(bool defer);
/* "Ctrl-C", "SIGTERM" and so on once one was noted; else NULL. */
const char *cli_interruption(void);

/* Pass cli_progress, with a NULL context, to a call between these two. It draws a bar if stderr is
 * a terminal, and cancels the call after a signal. */
void cli_progress_begin(const cli_run *run, const char *activity);
bool cli_progress(void *context, uint64_t done, uint64_t total);
void cli_progress_end(void);
/* Takes the bar off the screen until it is next drawn. */
void cli_progress_hide(void);

/* The columns of the terminal at this descriptor, or 80. */
int cli_terminal_width(int descriptor);

#endif
