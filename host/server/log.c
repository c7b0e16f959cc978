#include "host/base/text.h"
#include "host/server/state.h"

#include <stdarg.h>
#include <stdio.h>

void server_log(const char *format, ...) {
    char line[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    ldr_make_printable(line);
    for (char *end = line; (end = strchr(end, '\n'));)
        *end = ' ';
    fprintf(stderr, "loader: %s\n", line);
}
