#include "host/base/text.h"
#include "host/server/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

void server_log(const char *format, ...) {
    char line[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    ldr_make_printable(line);
    struct timespec now;
    struct tm utc;
    char date[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    fprintf(stderr, "%s.%03ldZ loader: %s\n", date, now.tv_nsec / 1000000, line);
}
