#include "terminal.h"

#include <inttypes.h>
#include <stdarg.h>

static char rank_label[32];

void cli_name_rank(int64_t rank) {
    if (rank >= 0)
        snprintf(rank_label, sizeof rank_label, "rank %" PRId64 ": ", rank);
}

void cli_message(const char *kind, const char *format, ...) {
    char text[sizeof(ldr_error) + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ldr_make_printable(text);
    cli_progress_hide();
    /* One call, so that the lines of ranks that share a stream do not mix. */
    fprintf(stderr, "loader: %s%s: %s\n", rank_label, kind, text);
}

int cli_fail(const ldr_error *error) {
    if (error->status == LDR_ERROR_CANCELLED && cli_interruption())
        cli_message("cancelled", "interrupted by %s", cli_interruption());
    else
        cli_message("error", "%s", error->message);
    return error->status == LDR_ERROR_USAGE ? CLI_USAGE : CLI_FAILED;
}
