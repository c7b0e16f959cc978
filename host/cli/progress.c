/* The progress bar. It uses no escape sequences, so any terminal shows it. */
#include "terminal.h"

#include <math.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define SECONDS_PER_FRAME 0.05

static struct {
    const char *activity; /* NULL if no bar is shown */
    double started, drawn;
    int columns; /* that the bar now takes on the screen */
} bar;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int cli_terminal_width(int descriptor) {
    struct winsize size;
    return ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

static cli_text time_left(uint64_t done, uint64_t total, double elapsed) {
    if (done == 0)
        return cli_format("-:--");
    double seconds = ceil(elapsed * (double)(total - done) / (double)done);
    return cli_format("%.0f:%02.0f", floor(seconds / 60), fmod(seconds, 60));
}

static void draw(uint64_t done, uint64_t total, double elapsed) {
    enum { WIDEST_BAR = 30, NARROWEST_BAR = 8 };
    double fraction = total > 0 ? (double)done / (double)total : 0;
    int width = cli_terminal_width(STDERR_FILENO) - 1; /* the last column would wrap */
    cli_text figures =
        cli_format("%3d%% of %s  %11s  %s left", (int)(fraction * 100), ldr_size_text(total).text,
                   cli_rate(done, elapsed).text, time_left(done, total, elapsed).text);
    int label = (int)strlen(bar.activity) + 2, text = (int)strlen(figures.text);
    int cells = width - label - text < WIDEST_BAR ? width - label - text : WIDEST_BAR;
    int columns = cells >= NARROWEST_BAR ? label + cells + text : text < width ? text : width;
    int stale = bar.columns > columns && bar.columns <= width ? bar.columns - columns : 0;
    if (cells >= NARROWEST_BAR)
        fprintf(stderr, "\r%s %s %s%*s", bar.activity, cli_bar(fraction, cells).text, figures.text,
                stale, "");
    else
        fprintf(stderr, "\r%.*s%*s", columns, figures.text, stale, "");
    bar.columns = columns;
}

void cli_progress_begin(const cli_run *run, const char *activity) {
    /* Launched ranks share one terminal, so only the first draws. */
    bool shown = isatty(STDERR_FILENO) && ldr_info_int(run->settings, "local_rank", 0) == 0;
    bar.activity = shown ? activity : NULL;
    bar.started = 0;
    cli_defer_signals(true);
}

bool cli_progress(void *context, uint64_t done, uint64_t total) {
    (void)context;
    double time = now();
    if (bar.started == 0)
        bar.started = time;
    if (bar.activity && (time - bar.drawn >= SECONDS_PER_FRAME || done == total)) {
        draw(done < total ? done : total, total, time - bar.started);
        bar.drawn = time;
    }
    return !cli_interruption();
}

void cli_progress_hide(void) {
    if (bar.columns == 0)
        return;
    int width = cli_terminal_width(STDERR_FILENO) - 1, echoed = (int)strlen("^C");
    fprintf(stderr, "\r%*s\r", bar.columns + echoed < width ? bar.columns + echoed : width, "");
    bar.columns = 0;
}

void cli_progress_end(void) {
    cli_progress_hide();
    bar.activity = NULL;
    cli_defer_signals(false);
}
