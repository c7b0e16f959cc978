/* Figures as people read them, and tables of them. */
#ifndef LOADER_CLI_FORMAT_H
#define LOADER_CLI_FORMAT_H

#include "host/base/text.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CLI_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Returned by value, for use as an argument: printf("%s", cli_count(n).text). */
typedef struct cli_text {
    char text[1024];
} cli_text;

/* Both make the text printable, and cut off what does not fit. */
cli_text cli_format(const char *format, ...) CLI_PRINTF(1);
void cli_append(cli_text *text, const char *format, ...) CLI_PRINTF(2);

cli_text cli_rate(uint64_t bytes, double seconds);     /* "3.21 GiB/s" */
cli_text cli_duration(double seconds);                 /* "84 ms", "1.25 s" */
cli_text cli_count(int64_t count);                     /* "6.7 B" */
cli_text cli_grouped(double number, int decimals);     /* "13,476.831" */
cli_text cli_plural(int64_t count, const char *thing); /* "1 file", "2 files" */
cli_text cli_bar(double fraction, int cells);

/* Set `alignment` and zero the rest. Cells are added row by row. */
typedef struct cli_table {
    const char *alignment; /* a letter per column: l for left, r for right */
    char **cells;
    size_t count, capacity;
    bool failed;
} cli_table;

void cli_cell(cli_table *table, const char *format, ...) CLI_PRINTF(2);
/* Prints and frees the table; if `ruled`, with lines below its first and last rows. False, after an
 * error message, if memory ran out. */
bool cli_print_table(cli_table *table, const char *indent, bool ruled);

#endif
