#include "terminal.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { GAP = 2 };

static bool make_room(cli_table *table) {
    if (table->count < table->capacity)
        return true;
    size_t capacity = 2 * table->capacity + 64;
    char **cells = reallocarray(table->cells, capacity, sizeof *cells);
    if (cells) {
        table->cells = cells;
        table->capacity = capacity;
    }
    return cells != NULL;
}

void cli_cell(cli_table *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (make_room(table) && vasprintf(&table->cells[table->count], format, arguments) >= 0)
        ldr_make_printable(table->cells[table->count++]);
    else
        table->failed = true;
    va_end(arguments);
}

static int width_of(const char *text) {
    int width = 0;
    for (; *text; text++)
        width += (*text & 0xC0) != 0x80;
    return width;
}

/* Blanks are owed until there is text after them, so that no line ends in any. */
static void print_row(char *const *cells, const char *alignment, const int *widths) {
    int owed = 0;
    for (size_t i = 0; alignment[i]; i++) {
        int spare = widths[i] - width_of(cells[i]);
        owed += alignment[i] == 'r' ? spare : 0;
        if (*cells[i]) {
            printf("%*s%s", owed, "", cells[i]);
            owed = 0;
        }
        owed += (alignment[i] == 'r' ? 0 : spare) + (widths[i] > 0 ? GAP : 0);
    }
    putchar('\n');
}

static void print_rule(const char *indent, const int *widths, size_t columns) {
    int length = -GAP;
    for (size_t i = 0; i < columns; i++)
        length += widths[i] > 0 ? widths[i] + GAP : 0;
    fputs(indent, stdout);
    for (int i = 0; i < length; i++)
        putchar('-');
    putchar('\n');
}

bool cli_print_table(cli_table *table, const char *indent, bool ruled) {
    size_t columns = strlen(table->alignment);
    int *widths = calloc(columns, sizeof *widths);
    table->failed |= !widths;
    for (size_t i = 0; !table->failed && i < table->count; i++)
        if (width_of(table->cells[i]) > widths[i % columns])
            widths[i % columns] = width_of(table->cells[i]);
    for (size_t i = 0; !table->failed && i + columns <= table->count; i += columns) {
        fputs(indent, stdout);
        print_row(table->cells + i, table->alignment, widths);
        if (ruled && (i == 0 || i + columns == table->count))
            print_rule(indent, widths, columns);
    }
    for (size_t i = 0; i < table->count; i++)
        free(table->cells[i]);
    free(table->cells);
    free(widths);
    if (table->failed)
        (void)cli_out_of_memory();
    return !table->failed;
}
